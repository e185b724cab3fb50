//! The controller's requests. Each write succeeds only if its object has not changed since the plan was made.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use kube::Resource;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use nodeweir_model::Family;
use nodeweir_model::directory::Labels;
use nodeweir_model::load_balancer::{Assignment, Holder, LeaseWrite, Pool, PoolReport, Release, Usage};
use nodeweir_model::services::Name;
use nodeweir_objects::custom::{AddressCounts, AddressLeaseSpec, AddressPoolStatus, LeaseHolder, StatusCondition};
use nodeweir_objects::{AddressLease, AddressPool, Namespace, Service};
use serde_json::json;
use tracing::info;

use super::objects;
use crate::sources::api::conditions::condition;
use crate::sources::api::convert::{labels, name};
use crate::sources::api::load_balancers::{self, ASSIGNED};
use crate::sources::api::{Api, call, report_failed_allocation};

pub struct Writer<'a>(pub &'a Api);

impl Writer<'_> {
    fn services(&self, service: &Name) -> kube::Api<Service> {
        kube::Api::namespaced_with(self.0.client.clone(), service.namespace(), &())
    }

    fn all<K: Resource<DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::all(self.0.client.clone())
    }

    pub async fn report(&self, name: &Name, pool: &Pool, report: &PoolReport) -> Result<()> {
        let range = |range: RangeInclusive<IpAddr>| format!("{}-{}", range.start(), range.end());
        let counts = |Usage { used, free }| AddressCounts { used, free };
        let ready = condition("Ready", &report.condition, ["Accepted", "Invalid"]);
        let status = AddressPoolStatus {
            addresses: report.accepted.ranges().map(range).collect(),
            ipv4: counts(report.usage[Family::V4]),
            ipv6: counts(report.usage[Family::V6]),
            conditions: vec![StatusCondition { observed_generation: Some(pool.generation), ..ready }],
        };
        let mut patch = json!({"metadata": {"resourceVersion": pool.version.to_string()}, "status": status});
        // A change of the counts is no transition.
        if pool.condition.as_ref() == Some(&report.condition) {
            patch["status"].as_object_mut().map(|status| status.remove("conditions"));
        }
        let written =
            call(self.all::<AddressPool>().patch_status(name.name(), &PatchParams::default(), &Patch::Merge(patch)))
                .await;
        written.map(drop).with_context(|| format!("cannot write the status of AddressPool {name}"))
    }

    /// Returns the lease's new version, or `None` if it is gone.
    pub async fn write_lease(
        &self,
        LeaseWrite { address, replaces, pool, holders }: &LeaseWrite,
    ) -> Result<Option<AddressLease>> {
        let name = objects::lease_name(*address);
        let resource_version = replaces.map(|version| version.to_string());
        let holder = |Holder { service, uid, service_version, terms }: &Holder| LeaseHolder {
            namespace: service.namespace().into(),
            name: service.name().into(),
            uid: uid.clone(),
            resource_version: service_version.to_string(),
            terms: (*terms).into(),
        };
        let body = json!({
            "apiVersion": AddressLease::api_version(&()), "kind": AddressLease::kind(&()),
            "metadata": {"name": name, "resourceVersion": resource_version},
            "spec": AddressLeaseSpec { pool: pool.clone(), services: holders.iter().map(holder).collect() },
        });
        let requests = kube::core::Request::new(AddressLease::url_path(&(), None));
        let written = if holders.is_empty() {
            let unchanged = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
            call(self.all::<AddressLease>().delete(&name, &unchanged)).await.map(|_| None)
        } else {
            let request = match replaces {
                Some(_) => requests.replace(&name, &PostParams::default(), body.to_string().into())?,
                None => requests.create(&PostParams::default(), body.to_string().into())?,
            };
            call(self.0.client.request(request)).await.map(Some)
        };
        written.with_context(|| format!("cannot write AddressLease {name}"))
    }

    /// Call it once the assignment's leases are written.
    pub async fn write_status(&self, assignment: &Assignment) -> Result<Service> {
        let Assignment { service, version, addresses, condition: assigned, .. } = assignment;
        let entry = match assigned {
            Some(assigned) => json!(condition(ASSIGNED, assigned, ["Assigned", "AllocationFailed"])),
            None => json!({"type": ASSIGNED, "$patch": "delete"}),
        };
        let mut patch =
            json!({"metadata": {"resourceVersion": version.to_string()}, "status": {"conditions": [entry]}});
        if let Some(addresses) = addresses {
            patch["status"]["loadBalancer"]["ingress"] = addresses.iter().map(|ip| json!({"ip": ip})).collect();
        }
        let written = call(self.services(service).patch_status(
            service.name(),
            &PatchParams::default(),
            &Patch::Strategic(patch),
        ))
        .await;
        let written = written.with_context(|| format!("cannot write the status of Service {service}"))?;
        if let Some(addresses) = addresses {
            info!(%service, ?addresses, "changed a Service's addresses");
        }
        Ok(written)
    }

    pub async fn warn(&self, service: &Name, uid: &str, message: &str) -> Result<()> {
        info!(%service, "cannot give a Service what it asks for: {message}");
        report_failed_allocation(&self.0.client, service, uid, message).await
    }

    /// Whether the holder is known to be gone, or to have let go.
    pub async fn may_release(&self, Release { write, unless_present }: &Release) -> Result<bool> {
        let Some(holder) = unless_present else { return Ok(true) };
        let found = call(self.services(&holder.service).get_opt(holder.service.name())).await;
        let found = found.with_context(|| format!("cannot read Service {}", holder.service))?;
        let same = found.as_ref().and_then(objects::applicant).filter(|service| service.uid == holder.uid);
        Ok(same.is_none_or(|service| holder.has_let_go(write.address, service.version, &service.addresses)))
    }

    /// Past any cache.
    pub async fn current_pools(&self) -> Result<Vec<(Name, Pool)>> {
        let pools =
            call(self.all::<AddressPool>().list(&ListParams::default())).await.context("cannot list AddressPools")?;
        Ok(pools.into_iter().map(|pool| (name(&pool), load_balancers::pool(pool))).collect())
    }

    /// Past any cache.
    pub async fn current_namespaces(&self) -> Result<Vec<(Name, Labels)>> {
        let all = call(self.all::<Namespace>().list(&ListParams::default())).await.context("cannot list namespaces")?;
        Ok(all.iter().map(|namespace| (name(namespace), labels(namespace))).collect())
    }
}
