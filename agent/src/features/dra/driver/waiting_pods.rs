//! The other pods that wait for a prepared claim. The kubelet does not tell us of them.

use anyhow::Result;
use nodeweir_model::dra::Prepared;
use nodeweir_model::services::Name;
use tokio::sync::watch;
use tracing::warn;

use super::Driver;
use crate::features::dra::api::{self, ClaimingPod, Reservation};
use crate::runtime::{Due, Worker};
use crate::sources::Sources;
use crate::sources::api::Need;

impl Driver {
    /// Only a PodGroup's claim does not list its pods, so the first such claim starts the watch of the node's pods.
    pub(super) fn follow_waiting_pods(
        node_name: &str,
        claims_need: watch::Receiver<Need>,
        worker: &Worker<Self>,
        sources: &Sources,
    ) {
        let logged = |outcome: Result<()>| {
            outcome.unwrap_or_else(|error| warn!("{error:#}"));
            Due::Never
        };
        let (need, pods_need) = watch::channel(Need::NotYet);
        let pods = api::claiming_pods(node_name).once_needed(pods_need).unawaited();
        sources.follow(pods, worker, move |this: &mut Self, name, pod| logged(this.note_claiming_pod(name, pod)));
        let node_name = node_name.to_owned();
        let reservations = api::reservations().once_needed(claims_need).unawaited();
        sources.follow(reservations, worker, move |this: &mut Self, _, reservation| {
            let Some(reservation) = reservation else { return Due::Never };
            if reservation.is_of_group && reservation.node_name.as_ref() == Some(&node_name) {
                need.send_replace(Need::Begun);
            }
            logged(this.note_reservation(reservation))
        });
    }

    /// Also notes the classes that the claim's record lacks.
    fn note_reservation(&mut self, reservation: Reservation) -> Result<()> {
        let Reservation { claim_uid, pod_uids, is_of_group, classes, .. } = reservation;
        let Some(stored) = self.store.get(&claim_uid) else { return Ok(()) };
        let mut claim = stored.clone();
        if !is_of_group {
            claim.waiting_pods.clear();
        }
        add_waiting(&mut claim, pod_uids.iter());
        for (attachment, class) in claim.attachments.iter_mut().zip(classes) {
            attachment.class.get_or_insert(class);
        }
        if claim == *stored { Ok(()) } else { self.save(claim) }
    }

    fn note_claiming_pod(&mut self, name: Name, pod: Option<ClaimingPod>) -> Result<()> {
        let old = match pod {
            Some(pod) => self.claiming_pods.insert(name, pod),
            None => self.claiming_pods.remove(&name),
        };
        for stored in Vec::from_iter(self.store.claims().cloned()) {
            let mut claim = stored.clone();
            claim.waiting_pods.retain(|uid| old.as_ref().is_none_or(|old| old.uid != *uid));
            self.add_claiming_pods(&mut claim);
            if claim != stored {
                self.save(claim)?;
            }
        }
        Ok(())
    }

    pub(super) fn add_claiming_pods(&self, claim: &mut Prepared) {
        let name = Name::new(&claim.namespace, &claim.name);
        add_waiting(claim, self.claiming_pods.values().filter(|pod| pod.claims.contains(&name)).map(|pod| &pod.uid));
    }
}

fn add_waiting<'a>(claim: &mut Prepared, uids: impl Iterator<Item = &'a String>) {
    claim.waiting_pods.extend(uids.filter(|uid| **uid != claim.pod_uid).cloned());
    claim.waiting_pods.sort();
    claim.waiting_pods.dedup();
}
