//! The names by which a pod has found its servers, for `flows` and `explain`. No verdict depends on them.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use nodeweir_model::policy::DomainName;

const MOST_SERVERS: NonZeroUsize = NonZeroUsize::new(512).unwrap();
/// Of one server. Many sites share the addresses of a CDN.
const MOST_NAMES: usize = 4;
/// Programs use an address for longer than its TTL.
const MEMORY: Duration = Duration::from_hours(1);

/// Each server's names, the latest first, with the time of each answer.
pub struct AskedNames(LruCache<IpAddr, Vec<(DomainName, Instant)>>);

impl Default for AskedNames {
    fn default() -> Self {
        Self(LruCache::sparse(MOST_SERVERS))
    }
}

impl AskedNames {
    pub fn note(&mut self, name: &DomainName, servers: impl Iterator<Item = IpAddr>, now: Instant) {
        for server in servers.take(MOST_SERVERS.get()) {
            let names = self.0.get_or_insert_mut(server, Vec::new);
            names.retain(|(other, _)| other != name);
            names.truncate(MOST_NAMES - 1);
            names.insert(0, (name.clone(), now));
        }
    }

    pub fn servers_of(&self, name: &DomainName, now: Instant) -> Vec<IpAddr> {
        self.0.iter().map(|(&server, _)| server).filter(|&server| self.of(server, now).contains(name)).collect()
    }

    pub fn of(&self, server: IpAddr, now: Instant) -> Vec<DomainName> {
        let recent = self.0.peek(&server).into_iter().flatten().filter(|(_, time)| now < *time + MEMORY);
        recent.map(|(name, _)| name.clone()).collect()
    }
}

#[test]
fn a_server_has_its_latest_few_names_for_an_hour() {
    let mut asked = AskedNames::default();
    let server = IpAddr::from([192, 0, 2, 1]);
    let now = Instant::now();
    for name in ["a.io", "b.io", "c.io", "d.io", "b.io", "e.io"] {
        asked.note(&name.parse().unwrap(), [server].into_iter(), now);
    }
    assert_eq!(Vec::from_iter(asked.of(server, now).iter().map(DomainName::as_str)), ["e.io", "b.io", "d.io", "c.io"]);
    assert_eq!(asked.of(server, now + MEMORY), []);
    asked.note(&"a.io".parse().unwrap(), (0..100_000_u32).map(|it| it.to_be_bytes().into()), now);
    assert_eq!(asked.0.len(), MOST_SERVERS.get());
}
