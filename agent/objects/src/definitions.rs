//! Makes the CustomResourceDefinitions, and checks that the files in `deploy` have them.

use std::path::Path;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::bgp_peer::BgpPeerSpec;
use crate::custom::{AddressLeaseSpec, AddressPoolSpec, AddressPoolStatus};
use crate::egress_address::{EgressAddressSpec, EgressAddressStatus};

const FILES: [&str; 2] = ["deploy/crds.yaml", "deploy/helm/nodeweir/crds/crds.yaml"];

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.to_value()
}

/// Each column has a name, a type and a path.
fn definition(kind: &str, spec: Value, status: Option<Value>, columns: &[[&str; 3]]) -> Value {
    let singular = kind.to_lowercase();
    let plural = format!("{singular}{}", if singular.ends_with('s') { "es" } else { "s" });
    let columns = columns.iter().chain([&["Age", "date", ".metadata.creationTimestamp"]]);
    let columns = columns.map(|[name, kind, path]| json!({"name": name, "type": kind, "jsonPath": path}));
    let mut version = json!({
        "name": "v1alpha1", "served": true, "storage": true,
        "additionalPrinterColumns": Vec::from_iter(columns),
        "schema": {"openAPIV3Schema": {"type": "object", "required": ["spec"], "properties": {"spec": spec}}},
    });
    if let Some(status) = status {
        version["schema"]["openAPIV3Schema"]["properties"]["status"] = status;
        version["subresources"] = json!({"status": {}});
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.nodeweir.io")},
        "spec": {
            "group": "nodeweir.io", "scope": "Cluster",
            "names": {"kind": kind, "singular": singular, "plural": plural},
            "versions": [version],
        },
    })
}

/// With `NODEWEIR_WRITE_CRDS` set, it writes them.
#[test]
fn the_files_have_the_definitions_of_our_types() {
    let pool_columns = [
        ["Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#],
        ["IPv4 used", "integer", ".status.ipv4.used"],
        ["IPv4 free", "integer", ".status.ipv4.free"],
        ["IPv6 used", "integer", ".status.ipv6.used"],
        ["IPv6 free", "integer", ".status.ipv6.free"],
    ];
    let lease_columns =
        [["Namespace", "string", ".spec.services[0].namespace"], ["Service", "string", ".spec.services[0].name"]];
    let peer_columns = [
        ["Address", "string", ".spec.peerAddress"],
        ["Interface", "string", ".spec.interface"],
        ["My ASN", "integer", ".spec.myASN"],
        ["Peer ASN", "integer", ".spec.peerASN"],
        ["BFD", "boolean", ".spec.bfd"],
    ];
    let egress_columns = [
        ["Addresses", "string", ".spec.addresses"],
        ["Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#],
        ["IPv4 gateway", "string", ".status.ipv4.gateway"],
        ["IPv6 gateway", "string", ".status.ipv6.gateway"],
        ["Outranked", "string", r#".status.conditions[?(@.type=="Outranked")].status"#],
    ];
    let egress_status = Some(schema::<EgressAddressStatus>());
    let all = [
        definition("AddressPool", schema::<AddressPoolSpec>(), Some(schema::<AddressPoolStatus>()), &pool_columns),
        definition("AddressLease", schema::<AddressLeaseSpec>(), None, &lease_columns),
        definition("BGPPeer", schema::<BgpPeerSpec>(), None, &peer_columns),
        definition("EgressAddress", schema::<EgressAddressSpec>(), egress_status, &egress_columns),
    ];
    let documents = all.each_ref().map(|definition| serde_saphyr::to_string(definition).unwrap());
    for file in FILES {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(file);
        if std::env::var_os("NODEWEIR_WRITE_CRDS").is_some() {
            let heading = "# Made from the types in agent/objects by \"make manifest\".\n";
            std::fs::write(&path, heading.to_owned() + &documents.join("---\n")).unwrap();
        }
        let found: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(path).unwrap()).unwrap();
        assert!(found == all, "{file} is out of date; run `make manifest`");
    }
}
