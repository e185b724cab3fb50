//! An Ethernet frame that this node sends.

use etherparse::{EtherType, Ethernet2Header};
use nodeweir_model::Mac;

pub(super) const BROADCAST: Mac = Mac([0xff; 6]);

pub(super) struct Frame {
    pub to: Mac,
    pub ether_type: EtherType,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn bytes(&self, from: Mac) -> Vec<u8> {
        let header = Ethernet2Header { source: from.0, destination: self.to.0, ether_type: self.ether_type };
        [&header.to_bytes()[..], &self.payload].concat()
    }
}
