//! Many Services in a real API server, and one host that plays all their endpoints.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// With the allocator of 1.34, each Service takes longer to create than the last, and 50,000 take over half an hour.
const BITMAP_ALLOCATOR: &[&str] = &["--emulated-version=1.33", "--feature-gates=MultiCIDRServiceAllocator=false"];
pub const ENDPOINTS: u32 = 5;

pub struct Fleet {
    pub cluster: Cluster,
    pub backend: Host,
    /// Endpoints from here on have never been used.
    unused: AtomicU32,
}

pub fn service_address(number: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(0x0a60_0100 + number), 80).into()
}

pub fn endpoint_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a80_0001 + number)
}

/// Those that a Service starts with.
pub fn endpoints_of(service: u32) -> Range<u32> {
    service * ENDPOINTS..(service + 1) * ENDPOINTS
}

fn wide_slice(number: u32) -> Range<u32> {
    100 * number + 10..100 * number + 110
}

impl Fleet {
    pub fn new(size: u32, spec: &Value) -> Self {
        let cluster = Cluster::start_with(if size > 10_000 { BITMAP_ALLOCATOR } else { &[] });
        let backend = cluster.host("backend", Subnet::Near);
        backend.ip("route add local 10.128.0.0/10 dev lo");
        let listener = backend.enter(|| TcpListener::bind(("0.0.0.0", PORT))).unwrap();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                if let Ok(SocketAddr::V4(own)) = stream.local_addr() {
                    // The client resets the connection, so that neither side keeps its port.
                    let _ = stream.write_all(&own.ip().octets()).and_then(|()| stream.read(&mut [0]));
                }
            }
        });
        let fleet = Self { cluster, backend, unused: AtomicU32::new(1 << 20) };
        in_parallel("Services", size, |number| {
            fleet.create_service(number, spec);
            fleet.write_slice("POST", number, 0, endpoints_of(number));
        });
        fleet
    }

    /// Waits until the API server has finished with earlier writes, and uses under a tenth of a core.
    pub fn settle(&self) {
        eventually("the API server is idle", || {
            let before = self.cluster.api.cpu();
            thread::sleep(Duration::from_millis(500));
            self.cluster.api.cpu() - before < Duration::from_millis(50)
        });
    }

    pub fn unused_endpoint(&self) -> u32 {
        self.unused.fetch_add(1, Ordering::Relaxed)
    }

    pub fn create_service(&self, number: u32, spec: &Value) {
        let spec = merge(
            json!({"clusterIP": service_address(number).ip(), "ports": [{"name": "http", "port": 80}]}),
            spec.clone(),
        );
        let service = json!({"metadata": {"name": format!("s{number}")}, "spec": spec});
        self.cluster
            .api
            .send("POST", "/api/v1/namespaces/default/services", "application/json", &service.to_string())
            .unwrap();
    }

    /// Endpoints have the fields that the EndpointSlice controller gives them.
    pub fn write_slice(&self, method: &str, service: u32, part: u32, endpoints: impl IntoIterator<Item = u32>) {
        let endpoint = |number| {
            json!({
                "addresses": [endpoint_address(number)], "nodeName": "backend",
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("pod-{number}"), "uid": format!("{number:036}")},
            })
        };
        let name = format!("s{service}-{part}");
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": format!("s{service}")}},
            "addressType": "IPv4", "ports": [{"name": "http", "port": PORT}],
            "endpoints": endpoints.into_iter().map(endpoint).collect::<Vec<_>>(),
        });
        let path = if method == "POST" { SLICES.into() } else { format!("{SLICES}/{name}") };
        self.cluster.api.send(method, &path, "application/json", &slice.to_string()).unwrap();
    }

    /// Gives the Service this many slices of 100 endpoints.
    pub fn widen(&self, service: u32, slices: u32) {
        (0..slices).for_each(|it| self.write_slice(if it == 0 { "PUT" } else { "POST" }, service, it, wide_slice(it)));
    }

    /// Replaces one endpoint of a [widened](Self::widen) Service with this many.
    pub fn change_wide(&self, service: u32, count: u32) {
        self.write_slice("PUT", service, 0, wide_slice(0).skip(1).chain((0..count).map(|_| self.unused_endpoint())));
    }

    /// Replaces one of the Service's endpoints, and returns the new one.
    pub fn replace_endpoint(&self, service: u32) -> u32 {
        let new = self.unused_endpoint();
        self.write_slice("PUT", service, 0, endpoints_of(service).skip(1).chain([new]));
        new
    }
}

pub fn in_parallel(what: &str, count: u32, work: impl Fn(u32) + Sync) {
    let next = AtomicU32::new(0);
    let worker = || {
        while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < count) {
            work(number);
            if (number + 1) % 2000 == 0 {
                eprintln!("created {} of {count} {what}", number + 1);
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(worker))));
}

/// From this thread's namespace. Returns the time of the handshake, and the endpoint that answered.
pub fn connect(to: SocketAddr, patience: Duration) -> Option<(Duration, Ipv4Addr)> {
    let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .set_linger(Some(Duration::ZERO))
        .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(1))))
        .unwrap();
    let started = Instant::now();
    socket.connect_timeout(&to.into(), patience).ok()?;
    let handshake = started.elapsed();
    let mut octets = [0; 4];
    socket.read_exact(&mut octets).ok().map(|()| (handshake, octets.into()))
}

/// The endpoint that must answer.
#[derive(Clone, Copy)]
pub enum Sought {
    Any,
    This(u32),
    Other(Ipv4Addr),
}

impl From<Option<u32>> for Sought {
    fn from(endpoint: Option<u32>) -> Self {
        endpoint.map_or(Self::Any, Self::This)
    }
}

/// The time from `started` until the Service answers.
pub fn until_reached(client: &Host, service: u32, sought: impl Into<Sought>, started: Instant) -> Duration {
    let sought = sought.into();
    let reached = || {
        connect(service_address(service), Duration::from_millis(1)).is_some_and(|(_, found)| match sought {
            Sought::Any => true,
            Sought::This(endpoint) => found == endpoint_address(endpoint),
            Sought::Other(address) => found != address,
        })
    };
    client.enter(|| {
        while !reached() {
            assert!(started.elapsed() < Duration::from_mins(15), "Service {service} never worked");
            // Leaves the cores to the proxy, and costs about one part in a hundred.
            thread::sleep(started.elapsed() / 500);
        }
    });
    started.elapsed()
}
