//! What agents cost the API server in a large cluster.

mod herd;
mod one_agent;
mod population;

use self::population::{Population, Size};
use crate::report::Table;

const SMALL: Size = Size { nodes: 200, pods: 6000, namespaces: 60 };
/// Kubernetes' limit of pods. With etcd in memory it needs about 12 GiB.
const LARGE: Size = Size { nodes: 2000, pods: 150_000, namespaces: 1500 };

pub fn run() -> Vec<Table> {
    let small = std::thread::spawn(|| {
        let population = Population::create(SMALL);
        (one_agent::measure(&population), herd::measure(&population))
    });
    let (one_agent, herd) = small.join().unwrap();
    vec![one_agent, herd, one_agent::measure(&Population::create(LARGE))]
}
