use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use nodeweir_model::arbitrary::{self, Change, ip, seeded};
use nodeweir_model::flows::{Allowed, Flow, Review};
use nodeweir_model::services::{
    Element, FrontendKind, Layout, Masquerade, Planner, Selection, ServicePort, ServiceRoute,
};
use nodeweir_model::watchdog::{Fault, Watchdog};
use nodeweir_model::{Family, Frontend, Protocol};
use proptest::collection::vec;
use proptest::prelude::*;

fn routes(planner: &Planner) -> BTreeMap<Frontend, ServiceRoute> {
    planner.routes().map(|(frontend, route)| (frontend, route.clone())).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_plan_depends_on_the_objects_and_not_on_their_history(changes in vec(arbitrary::change(), 1..40)) {
        let mut planner = Planner::default();
        let mut told = BTreeMap::new();
        for change in &changes {
            change.apply(&mut planner);
            for (frontend, route) in planner.plan().routes {
                told.insert(frontend, route);
            }
        }
        let fresh = Change::outcome(changes.iter());
        prop_assert_eq!(told.into_iter().filter_map(|(at, route)| Some((at, route?))).collect::<BTreeMap<_, _>>(), routes(&fresh));
        prop_assert_eq!(Family::ALL.map(|it| planner.no_local_endpoints(it)), Family::ALL.map(|it| fresh.no_local_endpoints(it)));
    }

    #[test]
    fn an_allocated_address_is_never_lost_to_a_chosen_one(changes in vec(arbitrary::change(), 1..30)) {
        let planner = Change::outcome(changes.iter());
        let services: BTreeMap<_, _> =
            changes.iter().filter_map(|it| if let Change::Service(name, service) = it { Some((name, service)) } else { None }).collect();
        for service in services.into_values().flatten() {
            for (&ip, port) in service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(move |port| (ip, port))) {
                let route = planner.route(Frontend::Address { ip, protocol: port.protocol, port: port.port });
                prop_assert_eq!(route.map(|route| route.kind), Some(FrontendKind::ClusterIp));
            }
        }
    }

    #[test]
    fn a_diff_holds_only_what_differs(changes in vec(arbitrary::change(), 1..40), is_ipv6: bool) {
        let is_own = |frontend: Frontend| frontend.family() == Family::ALL[usize::from(is_ipv6)];
        let mut planner = Planner::default();
        let mut layout = Layout::new(Masquerade::OffCluster);
        let mut elements = BTreeSet::<Element>::new();
        for change in &changes {
            change.apply(&mut planner);
            let diff = layout.update(planner.plan().routes.iter().filter(|it| is_own(it.0)).map(|(frontend, route)| (*frontend, route.as_ref())));
            prop_assert!(diff.added.iter().all(|element| !diff.removed.contains(element)));
            prop_assert!(diff.removed.iter().all(|element| elements.remove(element)));
            prop_assert!(diff.added.into_iter().all(|element| elements.insert(element)));
        }
        prop_assert!(layout.update(planner.routes().filter(|it| is_own(it.0)).map(|(frontend, route)| (frontend, Some(route)))).is_empty());
    }

    #[test]
    fn selection_ignores_the_order_of_slices_and_never_starves(slices in vec(arbitrary::slice(), 0..4)) {
        let port = ServicePort { name: "UDP".into(), protocol: Protocol::Udp, port: 53, node_port: None };
        let selection = Selection::new(&port, slices.iter(), Some("east"));
        prop_assert_eq!(&selection, &Selection::new(&port, slices.iter().rev(), Some("east")));
        let usable = slices.iter().flat_map(|slice| &slice.endpoints).any(|it| it.ready && !it.terminating);
        prop_assert!(!usable || !selection.cluster.endpoints.is_empty());
        for endpoint in selection.cluster.endpoints.iter().chain(&*selection.local.endpoints) {
            prop_assert!(selection.serving.contains(endpoint), "a new flow would be deleted at once");
        }
    }

    #[test]
    fn only_flows_to_a_frontend_under_review_can_be_stale(host in 1..4_u8, port in 52..55_u16, endpoint in 1..3_u8) {
        let at = |network, host, port| SocketAddr::new(ip(Family::V4, network, host), port);
        let allowed = Allowed::Endpoints([at(244, 1, 53)].into());
        let frontend = |address| Frontend::bound_to(address, Protocol::Udp);
        let review = Review {
            frontends: [(frontend(at(96, 1, 53)), allowed.clone()), (frontend(at(96, 1, 54)).on_node(), allowed)].into_iter().collect(),
            node_addresses: vec![ip(Family::V4, 96, 2)],
        };
        let stale = review.is_stale(Protocol::Udp, Flow { addressed_to: at(96, host, port), delivered_to: at(244, endpoint, 53), is_associated: false });
        prop_assert_eq!(stale, matches!((host, port), (1, 53) | (2, 54)) && endpoint != 1);
    }

    #[test]
    fn the_cache_is_trusted_only_after_ten_answers_in_a_row(probes in vec(prop::bool::weighted(0.9), 1..60)) {
        let mut watchdog = Watchdog::DISTRUSTING;
        for &answered in &probes {
            watchdog.observe(if answered { Ok(()) } else { Err(Fault::Hung) });
        }
        prop_assert_eq!(watchdog.trusts(), probes.ends_with(&[true; 10]));
    }
}
