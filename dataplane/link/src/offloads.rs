//! What a link's device does in place of the kernel, as `ethtool --show-features` lists it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use nodeweir_model::nic::LinkFeatures;

use crate::Error;
use crate::error::optional;
use crate::netlink::{Attributes, BUFFER_BYTES, Bus, GenericClient, Socket, attribute, nested, text};

// The commands, their attributes, and those of their header and of a set of bits, from `ethtool_netlink.h`.
const GET_FEATURES: u8 = 11;
const SET_FEATURES: u8 = 12;
const HEADER: u16 = 1;
const CHANGEABLE: u16 = 2;
const WANTED: u16 = 3;
const ACTIVE: u16 = 4;
const LINK_INDEX: u16 = 1;
const BITS: u16 = 3;
const BIT: u16 = 1;
const BIT_NAME: u16 = 2;
const BIT_IS_SET: u16 = 3;

/// Whether the device can cut an offloaded packet inside a UDP tunnel into datagrams. False if the kernel does not say.
pub fn segments_tunnels(link: u32) -> Result<bool, Error> {
    Ok(optional(features(link))?.is_some_and(|it| it.active.contains("tx-udp_tnl-segmentation")))
}

/// `link` is in this thread's namespace.
pub fn features(link: u32) -> Result<LinkFeatures, Error> {
    let mut found = LinkFeatures::default();
    let outcome = ask(GET_FEATURES, link, &[], |answer| {
        let bits = |kind| answer.get(kind).and_then(|it| it.get(BITS)).into_iter().flat_map(|it| it.all());
        let name = |(_, bit): (u16, Attributes)| bit.text(BIT_NAME).map(String::from);
        let names = |kind| -> BTreeSet<String> { bits(kind).filter_map(name).collect() };
        // Only this set also lists the bits that are off.
        let changeable = bits(CHANGEABLE).filter(|(_, bit)| bit.get(BIT_IS_SET).is_some()).filter_map(name).collect();
        found = LinkFeatures { all: names(CHANGEABLE), changeable, wanted: names(WANTED), active: names(ACTIVE) };
    });
    outcome.map(|()| found).map_err(Error::during("read a link's offloads"))
}

/// The kernel may still leave a feature off, if one that it depends on is.
pub fn want_features(link: u32, wanted: &BTreeMap<String, bool>) -> Result<(), Error> {
    let bit = |(name, &is_on): (&String, &bool)| {
        nested(BIT, &[text(BIT_NAME, name), if is_on { attribute(BIT_IS_SET, &[]) } else { Vec::new() }].concat())
    };
    let bits = nested(WANTED, &nested(BITS, &wanted.iter().flat_map(bit).collect::<Vec<u8>>()));
    ask(SET_FEATURES, link, &bits, |_| ()).map_err(Error::during("set a link's offloads"))
}

fn ask(command: u8, link: u32, more: &[u8], mut each: impl FnMut(Attributes)) -> io::Result<()> {
    let mut client = GenericClient::connect(Socket::open(Bus::Generic, BUFFER_BYTES)?, "ethtool")?;
    let header = nested(HEADER, &attribute(LINK_INDEX, &link.to_ne_bytes()));
    client.ask(command, libc::NLM_F_ACK, &[&header, more].concat(), |answer| each(answer.attributes()))
}
