//! wrk against nginx through a ClusterIP. Unlike the other workloads, it includes real programs and the scheduler.

use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_lab::*;

use super::paths::Network;
use super::rounds::Rounds;
use crate::chart;
use crate::figure::Figure;
use crate::report::{Column, Table};

const ROUNDS: usize = 9;
/// With the header that asks for each.
const WORKLOADS: [(&str, &str); 2] =
    [("Kept alive", "Connection: keep-alive"), ("A connection for each request", "Connection: close")];

pub fn compare(cluster: &Cluster, network: &Network) -> Table {
    let [a, b] = &network.kube_proxy_nodes;
    let peer = Site::start(cluster, a.foreign_pod("peer-wrk"), b.foreign_pod("peer-nginx"));
    let [a, b] = &network.fast_path_nodes;
    let ours = Site::start(cluster, chart::open_pod(cluster, a, "wrk"), chart::open_pod(cluster, b, "nginx"));
    let sites = [peer, ours];

    let mut rows = ["kube-proxy", "Fast path"].map(Column::new);
    for (label, header) in WORKLOADS {
        let mut rounds = Rounds::new(sites.len());
        for round in 0..ROUNDS {
            // They take turns to go first, so that a steady drift favours neither.
            for index in [round % 2, 1 - round % 2] {
                rounds.record(index, sites[index].time_per_request(header));
            }
        }
        for (index, row) in rows.iter_mut().enumerate() {
            let value = 1e-3 / rounds.seconds(index);
            row.add(label, Figure::Compared { value, unit: "thousand/s", ratio: rounds.speed_ratio(index, 0) });
        }
    }
    Table::grid("packets-http", "Requests of wrk to nginx, and their rate as a ratio to kube-proxy's", "Path", rows)
}

struct Site {
    client: Host,
    address: SocketAddr,
    _nginx: Process,
}

impl Site {
    fn start(cluster: &Cluster, client: Pod, server: Pod) -> Self {
        let address = cluster.service(&server.name, json!({}), &[&server]).cluster_ip(V4);
        // nginx takes its port.
        drop(server.server);
        let nginx = start_nginx(cluster, &server.host);
        eventually("nginx answers", || client.get(address, "/").is_some_and(|reply| reply.status == 200));
        Self { client: client.host, address, _nginx: nginx }
    }

    /// The inverse of the rate, over one second, which is wrk's shortest run.
    fn time_per_request(&self, header: &str) -> Duration {
        let mut wrk = self.client.command(cache("http/usr/bin/wrk"));
        wrk.env("LD_LIBRARY_PATH", cache("http/lib"));
        wrk.args(["--threads=1", "--connections=32", "--duration=1s", "--header", header]);
        let report = run(wrk.arg(format!("http://{}/", self.address)));
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "requests failed: {report}");
        let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:")).unwrap();
        Duration::from_secs(1).div_f64(rate.trim().parse().unwrap())
    }
}

/// One process, so that no worker outlives it. All its files are in the lab.
fn start_nginx(cluster: &Cluster, host: &Host) -> Process {
    let folder = cluster.path(&host.name);
    let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"].map(|it| format!("{it}_temp_path {it};"));
    let configuration = format!(
        "daemon off;
         master_process off;
         pid nginx.pid;
         events {{}}
         http {{
           {}
           access_log off;
           keepalive_requests 1000000;
           server {{ listen {PORT}; return 200 'hello'; }}
         }}",
        temporary.concat()
    );
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("nginx.conf"), configuration).unwrap();
    let mut nginx = host.command(cache("http/usr/sbin/nginx"));
    host.spawn("nginx", nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder))
}
