//! How soon a router's kernel has a node's routes, a change of one, and a dead node's removal.

use std::time::{Duration, Instant};

use nodeweir_lab::bgp::{Make, Neighbour, PEERS, ROUTER_ASN, Router};
use nodeweir_lab::*;

use crate::chart;
use crate::figure::{Figure, median};
use crate::report::{Column, Table};

/// Each has an address of both families.
const SERVICES: usize = 2500;
const ROUNDS: usize = 20;
const DEATHS: usize = 5;
const DEADLINE: Duration = Duration::from_secs(30);
const REST: Duration = Duration::from_millis(500);

struct Rig<'a> {
    cluster: &'a Cluster,
    nodes: [Node; 2],
    pods: [Pod; 2],
    client: Host,
    /// Its policy is `Local`.
    service: Service<'a>,
}

/// The time from the start of `action` until the router's kernel has reported `count` more routes with this text.
fn time(router: &Router, text: &str, count: usize, action: impl FnOnce()) -> Duration {
    let monitor = router.monitor();
    let began = Instant::now();
    action();
    while monitor.log().matches(text).count() < count {
        assert!(began.elapsed() < DEADLINE, "the router has not changed {count} routes with {text}");
        std::thread::sleep(Duration::from_millis(1 + count as u64 / 500));
    }
    began.elapsed()
}

fn worst(times: &[Duration]) -> Figure {
    Figure::Time(*times.iter().max().unwrap())
}

impl Rig<'_> {
    fn wait_for_bfd(&self) {
        let is_up = |node: &Node| node.metric("nodeweir_bgp_bfd_up") + node.metric("nodeweir_bgp_session_up") == 2.0;
        self.nodes.iter().for_each(|node| eventually("BFD is up", || is_up(node)));
        // BFD's usual intervals, and the router's work on the routes, must have begun and ended.
        std::thread::sleep(6 * REST);
    }

    fn measure(&self, name: &str, make: Make) -> Column {
        let Self { cluster, nodes, pods, client, service } = self;
        let neighbours = nodes.each_ref().map(|node| Neighbour { uses_bfd: true, ..Neighbour::at(node.address(V4)) });
        let router = Router::of_make(make, &cluster.router, ROUTER_ASN, &neighbours);
        let mut column = Column::new(name);
        std::thread::sleep(6 * REST);

        let only_first = json!({"matchLabels": {"topology.kubernetes.io/zone": format!("zone-{}", nodes[0].name)}});
        let connect = || cluster.peer("top", json!({"bfd": true, "nodeSelector": only_first}));
        let start = time(&router, " dev br10 proto b", 2 * SERVICES, connect);
        column.add("From a new BGPPeer to the last of its routes", Figure::Time(start));
        cluster.peer("top", json!({"bfd": true}));
        self.wait_for_bfd();

        let frontend = service.frontends()[0];
        let route = format!("{} ", frontend.ip());
        let traffic = Traffic::start(client, Udp, &[frontend]);
        let mut withdrawals = Vec::new();
        let mut announcements = Vec::new();
        for _ in 0..ROUNDS {
            withdrawals.push(time(&router, &route, 1, || service.set_pods(&[&pods[0]])));
            std::thread::sleep(REST);
            announcements.push(time(&router, &route, 1, || service.set_pods(&[&pods[0], &pods[1]])));
            std::thread::sleep(REST);
        }
        column.add("From a new endpoint to its node's route, median", median(announcements.clone()));
        column.add("The same, worst of 20", worst(&announcements));
        column.add("From an endpoint's removal to that of the route, median", median(withdrawals.clone()));
        column.add("The same, worst of 20", worst(&withdrawals));
        column.add("Datagrams lost in those 40 changes", Figure::Count(traffic.finish().failed.into()));

        let die = || {
            std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
            let removal = time(&router, &route, 1, || cluster.set_port(&nodes[1], "nomaster"));
            std::thread::sleep(4 * REST);
            cluster.set_port(&nodes[1], "master br10");
            self.wait_for_bfd();
            removal
        };
        column.add("From a node's death to a route's removal, worst of 5", worst(&[(); DEATHS].map(|()| die())));
        cluster.api.delete(&format!("{PEERS}/top"));
        router.routes([frontend.ip()], &[]);
        column
    }
}

pub fn run() -> Vec<Table> {
    let cluster = chart::cluster();
    cluster.allow_load_balancers();
    cluster.pool("routed", &["172.20.0.0/16", "2001:db8:77::/112"], json!({"announce": ["BGP"]}));
    let nodes = ["a", "b"].map(|name| chart::node(&cluster, name, &[]));
    let pods = nodes.each_ref().map(|node| chart::open_pod(&cluster, node, &format!("web-{}", node.name)));
    let ports = json!([{"name": "udp", "protocol": "UDP", "port": 80}]);
    let spec = json!({"spec": {"allocateLoadBalancerNodePorts": false, "ports": ports}});
    let local = merge(spec.clone(), json!({"spec": {"externalTrafficPolicy": "Local"}}));
    let service = cluster.balancer("local", local, &[&pods[0], &pods[1]]);
    for number in 1..SERVICES {
        cluster.balancer(&format!("web-{number}"), spec.clone(), &[&pods[0]]);
    }
    let _controller = cluster.controller(&[]);
    for node in &nodes {
        let count = || node.status()["bgpRoutes"].as_array().unwrap().len();
        within(Duration::from_mins(10), || if count() == 2 * SERVICES { Ok(()) } else { Err(count()) });
    }
    let rig = Rig { cluster: &cluster, nodes, pods, client: cluster.host("client", Subnet::Far), service };
    let columns = [rig.measure("BIRD 2.0", Make::Bird), rig.measure("FRR 8.4", Make::Frr)];
    vec![Table::variants("bgp", "Two nodes announce 5,000 addresses over BGP", columns)]
}
