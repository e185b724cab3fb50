//! How long an egress address is away when its gateway is lost.

use std::io::Read;
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::bgp::{Neighbour, ROUTER_ASN, Router};
use nodeweir_lab::egress::{Partner, near_addresses, on_nodes};
use nodeweir_lab::*;

use crate::figure::Figure;
use crate::report::{Column, Table};
use crate::{chart, packets};

const ROUNDS: usize = 10;
const ASKING_PERIOD: Duration = Duration::from_millis(2);
const DEADLINE: Duration = Duration::from_secs(20);
/// The lost node is back, and stands by again.
const QUIET: Duration = Duration::from_secs(4);

struct Rig<'a> {
    cluster: &'a Cluster,
    gateways: &'a [Node; 2],
    partner: &'a Partner,
}

impl Rig<'_> {
    fn gateway_of(&self, address: IpAddr) -> &Node {
        let holds = |node: &&Node| {
            let rows = node.status()["egressAddresses"].take();
            rows.as_array().unwrap().iter().any(|row| row["address"] == json!(address) && row["state"] == "this-node")
        };
        within(DEADLINE, || self.gateways.iter().find(holds).ok_or("no gateway"))
    }

    /// Returns the times until a new flow is answered, and until an idle connection is reset.
    fn lose(&self, pod: &Pod, address: IpAddr) -> [Duration; 2] {
        let to = self.partner.at(Family::of(address), PORT);
        self.partner.sees(pod, &[address]);
        let gateway = self.gateway_of(address);
        let idle = pod.flow(Tcp, to);
        idle.ask();
        idle.0.set_read_timeout(Some(DEADLINE)).unwrap();
        // So that the loss falls anywhere between two heartbeats.
        thread::sleep(Duration::from_millis(fastrand::u64(..300)));
        let began = Instant::now();
        self.cluster.set_port(gateway, "nomaster");
        let reset = thread::spawn(move || (&idle.0).read(&mut [0]).map_err(|_| began.elapsed()).unwrap_err());
        let flow = pod.flow(Udp, to);
        flow.0.set_nonblocking(true).unwrap();
        while flow.ask() != Outcome::from(self.partner, address) {
            assert!(began.elapsed() < DEADLINE, "{address} does not come back");
            thread::sleep(ASKING_PERIOD);
        }
        let times = [began.elapsed(), reset.join().unwrap()];
        self.cluster.set_port(gateway, "master br10");
        times
    }

    /// `settle` waits until both gateways could take over.
    fn measure(&self, name: &str, pod: &Pod, addresses: [IpAddr; 2], settle: impl Fn()) -> Column {
        let mut column = Column::new(name);
        let mut slowest_reset = Duration::ZERO;
        for (address, label) in addresses.into_iter().zip(["Failover in IPv4", "Failover in IPv6"]) {
            let mut slowest = Duration::ZERO;
            for _ in 0..ROUNDS {
                settle();
                thread::sleep(QUIET);
                let [failover, reset] = self.lose(pod, address);
                slowest = slowest.max(failover);
                slowest_reset = slowest_reset.max(reset);
            }
            column.add(label, Figure::Time(slowest));
        }
        column.add("Until an idle connection is reset", Figure::Time(slowest_reset));
        column
    }
}

fn failover() -> Table {
    let cluster = chart::cluster();
    cluster.allow_load_balancers();
    let gateways = ["one", "two"].map(|name| chart::node(&cluster, name, &[]));
    let worker = chart::node(&cluster, "worker", &[]);
    let partner = Partner::of(cluster.host("partner", Subnet::Far));
    let on_gateways = on_nodes(&["one", "two"]);
    let floating = near_addresses(230);
    let routed = ["198.51.100.7", "2001:db8:7::7"].map(|text| text.parse().unwrap());
    cluster.egress_address("floating", &floating, on_gateways.clone());
    cluster.egress_address("routed", &routed, merge(json!({"announce": ["BGP"]}), on_gateways.clone()));
    let neighbours = gateways.each_ref().map(|node| Neighbour { uses_bfd: true, ..Neighbour::at(node.address(V4)) });
    let _router = Router::start(&cluster.router, ROUTER_ASN, &neighbours);
    cluster.peer("top", merge(json!({"bfd": true}), on_gateways));
    let pods = ["floating/first", "routed/second"].map(|name| cluster.pod(&worker, name, json!({})));
    partner.sees(&pods[0], &floating);
    partner.sees(&pods[1], &routed);

    let rig = Rig { cluster: &cluster, gateways: &gateways, partner: &partner };
    let have_bfd = || {
        let is_up = |node: &Node| node.metric("nodeweir_bgp_bfd_up") + node.metric("nodeweir_bgp_session_up") == 2.0;
        within(Duration::from_mins(3), || gateways.iter().all(is_up).then_some(()).ok_or("no BFD"));
    };
    let mut columns = Vec::new();
    cluster.api.restart(&cluster, || {
        columns.push(rig.measure("BGP with BFD", &pods[1], routed, have_bfd));
        columns.insert(0, rig.measure("ARP and NDP", &pods[0], floating, || ()));
    });
    Table::variants("egress", "An egress gateway is cut off while the API server is away; worst of 10", columns)
}

pub fn run() -> Vec<Table> {
    // A lab belongs to its thread.
    let parts: [fn() -> Table; 2] = [packets::egress::cost, failover];
    parts.into_iter().map(|part| thread::spawn(part).join().unwrap()).collect()
}
