//! The payload of an advertisement: one protobuf message, after its length, since Ethernet pads short frames.

use std::net::IpAddr;
use std::sync::Arc;

use nodeweir_model::floating::{Claim, Heard, Stage, Willingness};
use nodeweir_model::{Family, Mac};
use prost::Message;

/// It fits every link that carries IPv6.
const LARGEST_PAYLOAD: usize = 1280;
const LONGEST_NAME: usize = 253;

#[derive(Message)]
struct Advertisement {
    #[prost(fixed32, tag = 1)]
    cluster: u32,
    #[prost(bool, tag = 2)]
    is_ipv6: bool,
    #[prost(string, tag = 3)]
    node: String,
    #[prost(message, repeated, tag = 4)]
    claims: Vec<WireClaim>,
    /// The MAC of the link's router, if the sender has had to learn it.
    #[prost(bytes = "vec", tag = 5)]
    router: Vec<u8>,
}

#[derive(Message)]
struct WireClaim {
    #[prost(bytes = "vec", tag = 1)]
    address: Vec<u8>,
    #[prost(uint32, tag = 2)]
    stage: u32,
    #[prost(uint32, tag = 3)]
    willingness: u32,
    #[prost(uint64, tag = 4)]
    term: u64,
    #[prost(bytes = "vec", tag = 5)]
    answerer: Vec<u8>,
}

/// Each has its place here as its number.
const WILLINGNESS: [Willingness; 3] = [Willingness::Preferred, Willingness::Fallback, Willingness::Leaving];

/// In the order of their numbers.
fn stages(answerer: Mac) -> [Stage; 6] {
    let standby = |is_node| Stage::Standby { answerer, is_node };
    [Stage::Holding, Stage::Bidding, standby(true), standby(false), Stage::Released, Stage::Withdrawn]
}

/// Whose advertisements these are. Those of another cluster or family are ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Codec {
    pub cluster: u32,
    pub family: Family,
    pub node: Arc<str>,
}

impl Codec {
    /// At least one payload.
    pub fn encode(&self, claims: &[Claim], router: Option<Mac>) -> Vec<Vec<u8>> {
        let is_ipv6 = self.family == Family::V6;
        let router = router.map(|mac| mac.0.into()).unwrap_or_default();
        let mut message =
            Advertisement { cluster: self.cluster, is_ipv6, node: self.node.to_string(), claims: Vec::new(), router };
        // Two bytes hold the length of the whole.
        let empty = 2 + message.encoded_len();
        let mut length = empty;
        let mut payloads = Vec::new();
        for claim in claims.iter().map(encode_claim) {
            let more = 2 + claim.encoded_len();
            if length + more > LARGEST_PAYLOAD {
                payloads.push(message.encode_length_delimited_to_vec());
                message.claims.clear();
                length = empty;
            }
            message.claims.push(claim);
            length += more;
        }
        payloads.push(message.encode_length_delimited_to_vec());
        payloads
    }

    /// Also returns the router, if the sender names one.
    pub fn decode(&self, from: Mac, payload: &[u8]) -> Option<(Heard, Option<Mac>)> {
        let Advertisement { cluster, is_ipv6, node, claims, router } =
            Advertisement::decode_length_delimited(payload).ok()?;
        let is_name = node.len() <= LONGEST_NAME && node.bytes().all(|byte| byte.is_ascii_graphic());
        if cluster != self.cluster || is_ipv6 != (self.family == Family::V6) || !is_name {
            return None;
        }
        let claims = claims.iter().filter_map(decode_claim).collect();
        Some((Heard::Advertisement { from, node: node.into(), claims }, router.try_into().ok().map(Mac)))
    }
}

fn encode_claim(&Claim { address, stage, willingness, term }: &Claim) -> WireClaim {
    let answerer = if let Stage::Standby { answerer, .. } = stage { Some(answerer) } else { None };
    WireClaim {
        address: match address {
            IpAddr::V4(address) => address.octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        },
        stage: stages(answerer.unwrap_or_default()).iter().take_while(|it| **it != stage).count() as u32,
        willingness: WILLINGNESS.iter().take_while(|it| **it != willingness).count() as u32,
        term,
        answerer: answerer.map(|mac| mac.0.into()).unwrap_or_default(),
    }
}

/// `None` also for a stage that only a later version knows.
fn decode_claim(claim: &WireClaim) -> Option<Claim> {
    let ipv4 = <[u8; 4]>::try_from(&claim.address[..]).map(IpAddr::from);
    let answerer = Mac(claim.answerer[..].try_into().unwrap_or_default());
    let stage = *stages(answerer).get(claim.stage as usize)?;
    Some(Claim {
        address: ipv4.or_else(|_| <[u8; 16]>::try_from(&claim.address[..]).map(IpAddr::from)).ok()?,
        stage,
        willingness: *WILLINGNESS.get(claim.willingness as usize)?,
        term: if stage == Stage::Holding { claim.term } else { 0 },
    })
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::{noise, seeded};

    use super::*;

    const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

    fn codec(family: Family) -> Codec {
        Codec { cluster: 7, family, node: "a".into() }
    }

    #[test]
    fn every_version_reads_this_padded_advertisement() {
        let payload = b"\x12\x0d\x07\0\0\0\x1a\x01a\x22\x08\x0a\x04\xc0\0\x02\x09\x20\x05\0\0\0";
        let claim = Claim {
            address: [192, 0, 2, 9].into(),
            stage: Stage::Holding,
            willingness: Willingness::Preferred,
            term: 5,
        };
        let heard = Heard::Advertisement { from: MAC, node: "a".into(), claims: vec![claim] };
        assert_eq!(codec(Family::V4).decode(MAC, payload), Some((heard, None)));
        assert_eq!(codec(Family::V6).decode(MAC, payload), None);
        assert_eq!(Codec { cluster: 8, ..codec(Family::V4) }.decode(MAC, payload), None);
    }

    proptest::proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn any_number_of_claims_arrives_whole_and_noise_has_none(count in 0..400_usize, noise in noise(200)) {
            let claim = |number: usize| Claim {
                address: Family::V6.address(number as u128),
                stage: stages(MAC)[number % 6],
                willingness: WILLINGNESS[number / 6 % 3],
                term: if number.is_multiple_of(6) { u64::MAX } else { 0 },
            };
            let sent = Vec::from_iter((0..count).map(claim));
            let mut received = Vec::new();
            for payload in codec(Family::V6).encode(&sent, Some(MAC)) {
                assert!(payload.len() <= LARGEST_PAYLOAD);
                let decoded = codec(Family::V6).decode(MAC, &payload);
                let Some((Heard::Advertisement { claims, .. }, Some(MAC))) = decoded else { panic!("{decoded:?}") };
                received.extend(claims);
            }
            assert_eq!(received, sent);
            assert_eq!(codec(Family::V6).decode(MAC, &noise), None);
        }
    }
}
