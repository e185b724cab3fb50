//! Which endpoints of a Service port get new connections, and why.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::HashMap;
use thin_vec::ThinVec;

use super::{Endpoint, Locality, ServicePort, Slice};
use crate::{Family, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    NodeHint,
    ZoneHint,
    Ready,
    /// No endpoint is ready, so the terminating ones that are still serving are used.
    Terminating,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub basis: Basis,
    /// Sorted.
    pub endpoints: Arc<[SocketAddr]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub cluster: Choice,
    pub local: Choice,
    /// Where existing UDP and SCTP flows may stay, sorted. Empty for TCP.
    pub serving: Arc<[SocketAddr]>,
    /// Where established SCTP associations may stay: every endpoint in a slice, sorted. Empty for TCP and UDP.
    pub listed: Arc<[SocketAddr]>,
    /// Usable endpoints that may run here, and so may reach themselves through the Service.
    pub hairpin: ThinVec<IpAddr>,
}

type Candidate<'a> = (SocketAddr, &'a Endpoint);

/// One slice's endpoints, with the number that it gives a Service port.
pub(super) type Listing<'a> = (u16, &'a [Endpoint]);

/// What the slices of one family list for each port.
pub(super) struct Listings<'a>(HashMap<(&'a str, Protocol), Vec<Listing<'a>>>);

impl<'a> Listings<'a> {
    pub fn new(slices: &[&'a Slice], family: Family) -> Self {
        let mut this = Self(HashMap::default());
        for slice in slices.iter().filter(|slice| slice.family == family) {
            for port in slice.ports.iter() {
                this.0.entry((&port.name, port.protocol)).or_default().push((port.port, &slice.endpoints));
            }
        }
        this
    }

    pub fn of(&self, port: &'a ServicePort) -> &[Listing<'a>] {
        self.0.get(&(&*port.name, port.protocol)).map_or(&[], Vec::as_slice)
    }
}

impl Selection {
    pub fn new<'a>(port: &ServicePort, slices: impl Iterator<Item = &'a Slice>, zone: Option<&str>) -> Self {
        Self::of(port.protocol, &listings(port, slices), zone)
    }

    pub(super) fn of(protocol: Protocol, listings: &[Listing], zone: Option<&str>) -> Self {
        let all = merge(listings);
        let serving = |e: &Endpoint| protocol != Protocol::Tcp && (e.serving || e.ready);
        let hairpin = |e: &Endpoint| e.runs != Locality::Elsewhere && (e.ready || draining(e));
        Self {
            cluster: hinted(&all, zone).unwrap_or_else(|| usable(&all, |_| true)),
            local: usable(&all, |e| e.runs == Locality::Here),
            serving: addresses(&all, serving),
            listed: addresses(&all, |_| protocol == Protocol::Sctp),
            hairpin: addresses(&all, hairpin).iter().map(SocketAddr::ip).collect(),
        }
    }
}

pub(crate) fn candidates<'a>(port: &ServicePort, slices: impl Iterator<Item = &'a Slice>) -> Vec<Candidate<'a>> {
    merge(&listings(port, slices))
}

fn listings<'a>(port: &ServicePort, slices: impl Iterator<Item = &'a Slice>) -> Vec<Listing<'a>> {
    let targets = slices.flat_map(|slice| slice.ports.iter().map(|target| (target, &slice.endpoints[..])));
    targets
        .filter(|(it, _)| it.name == port.name && it.protocol == port.protocol)
        .map(|(it, all)| (it.port, all))
        .collect()
}

fn merge<'a>(listings: &[Listing<'a>]) -> Vec<Candidate<'a>> {
    let mut all = Vec::new();
    for &(port, endpoints) in listings {
        all.extend(endpoints.iter().map(|e| (SocketAddr::new(e.ip, port), e)));
    }
    // If several slices list an endpoint, its most usable copy wins, whatever the order of the slices.
    all.sort_unstable_by_key(|&(address, e)| (address, e.terminating, !e.ready, !e.serving, e));
    all.dedup_by_key(|(address, _)| *address);
    all
}

fn hinted(all: &[Candidate], zone: Option<&str>) -> Option<Choice> {
    let follow = |basis, has_hint: &dyn Fn(&Endpoint) -> bool, for_us: &dyn Fn(&Endpoint) -> bool| {
        let complete = all.iter().all(|(_, e)| !e.ready || has_hint(e));
        let endpoints = complete.then(|| addresses(all, |e| e.ready && for_us(e)))?;
        (!endpoints.is_empty()).then_some(Choice { basis, endpoints })
    };
    let in_zone = |e: &Endpoint| e.zone_hints.iter().any(|hint| Some(&**hint) == zone);
    follow(Basis::NodeHint, &|e| e.node_hint != Locality::Unstated, &|e| e.node_hint == Locality::Here)
        .or_else(|| follow(Basis::ZoneHint, &|e| !e.zone_hints.is_empty(), &in_zone))
}

fn usable(all: &[Candidate], eligible: impl Fn(&Endpoint) -> bool) -> Choice {
    let ready = addresses(all, |e| e.ready && eligible(e));
    if ready.is_empty() {
        Choice { basis: Basis::Terminating, endpoints: addresses(all, |e| draining(e) && eligible(e)) }
    } else {
        Choice { basis: Basis::Ready, endpoints: ready }
    }
}

fn draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

fn addresses(all: &[Candidate], wanted: impl Fn(&Endpoint) -> bool) -> Arc<[SocketAddr]> {
    let addresses: Vec<_> = all.iter().filter(|(_, e)| wanted(e)).map(|(address, _)| *address).collect();
    // The default takes no memory.
    if addresses.is_empty() { Arc::default() } else { addresses.into() }
}
