//! The kubelet's two calls to a DRA driver.

use std::collections::HashMap;
use std::fs;

use prost::Message;

use super::Claim;
use crate::Node;

#[derive(Message)]
struct Request {
    #[prost(message, optional, tag = "1")]
    claim: Option<Identity>,
}

#[derive(Message)]
struct Identity {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message)]
struct Prepared {
    #[prost(map = "string, message", tag = "1")]
    claims: HashMap<String, PrepareOutcome>,
}

#[derive(PartialEq, Message)]
struct PrepareOutcome {
    #[prost(string, tag = "2")]
    error: String,
}

#[derive(Message)]
struct Unprepared {
    #[prost(map = "string, message", tag = "1")]
    claims: HashMap<String, UnprepareOutcome>,
}

#[derive(PartialEq, Message)]
struct UnprepareOutcome {
    #[prost(string, tag = "1")]
    error: String,
}

impl Node {
    /// The error is what the pod's Event would say.
    pub fn prepare(&self, claim: &Claim) -> Result<(), String> {
        outcome(&self.call_driver::<Prepared>("NodePrepareResources", claim)?.claims[&claim.uid].error)
    }

    pub fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        outcome(&self.call_driver::<Unprepared>("NodeUnprepareResources", claim)?.claims[&claim.uid].error)
    }

    fn call_driver<T: Message + Default>(&self, method: &str, Claim { name, uid, .. }: &Claim) -> Result<T, String> {
        const HEADER: usize = 5;
        let claim = Some(Identity { namespace: "default".into(), uid: uid.clone(), name: name.clone() });
        let body = Request { claim }.encode_to_vec();
        let file = self.folder(uid);
        fs::write(&file, [&[0], &(body.len() as u32).to_be_bytes()[..], &body].concat()).unwrap();
        self.try_sh(&format!(
            "curl -sS --max-time 120 --http2-prior-knowledge --noproxy '*' -H content-type:application/grpc \
             --unix-socket {} --data-binary @{1} -o {1} http://localhost/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}",
            self.folder("kubelet/plugins/dra.nodeweir.io/dra.sock").display(),
            file.display(),
        ))?;
        Ok(T::decode(&fs::read(file).unwrap()[HEADER..]).unwrap())
    }
}

fn outcome(error: &str) -> Result<(), String> {
    if error.is_empty() { Ok(()) } else { Err(error.into()) }
}
