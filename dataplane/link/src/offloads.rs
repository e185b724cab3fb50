//! What a link's device does in place of the kernel, as `ethtool --show-features` lists it.

use crate::Error;
use crate::error::optional;
use crate::netlink::{BUFFER_BYTES, Bus, GenericClient, Socket, attribute, nested};

// The command, its attributes, and those of its header and of a set of bits, from `ethtool_netlink.h`.
const GET_FEATURES: u8 = 11;
const HEADER: u16 = 1;
const ACTIVE: u16 = 4;
const LINK_INDEX: u16 = 1;
const BITS: u16 = 3;
const BIT_NAME: u16 = 2;

/// Whether the device can cut an offloaded packet inside a UDP tunnel into datagrams. False if the kernel does not say.
pub fn segments_tunnels(link: u32) -> Result<bool, Error> {
    let read = || {
        let mut client = GenericClient::connect(Socket::open(Bus::Generic, BUFFER_BYTES)?, "ethtool")?;
        let header = nested(HEADER, &attribute(LINK_INDEX, &link.to_ne_bytes()));
        let mut is_active = false;
        client.ask(GET_FEATURES, libc::NLM_F_ACK, &header, |answer| {
            let mut bits =
                answer.attributes().get(ACTIVE).and_then(|it| it.get(BITS)).into_iter().flat_map(|it| it.all());
            is_active = bits.any(|(_, bit)| bit.text(BIT_NAME) == Some("tx-udp_tnl-segmentation"));
        })?;
        Ok(is_active)
    };
    Ok(optional(read().map_err(Error::during("read a link's offloads")))?.unwrap_or(false))
}
