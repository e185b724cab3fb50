//! The fields that we read of each API object.
//!
//! The rest is skipped while parsing, which saves most of the time and memory of a large list. Types
//! are loose, since one object that failed to parse would fail its whole list.

pub mod bgp_peer;
pub mod custom;
#[cfg(test)]
mod definitions;
pub mod egress_address;
pub mod protobuf;
#[cfg(test)]
mod schemas;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Debug;

use compact_str::CompactString;
use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// A kind of object that can be watched.
pub trait Object: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Object for K {}

macro_rules! parts {
    ($(struct $name:ident { $($(#[$serde:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$serde])* pub $field: $type,)* }
    )*};
}

// Here, since it uses the macro above.
pub mod claims;

macro_rules! resources {
    ($($name:ident in $group:literal / $version:literal as $plural:literal { $($field:ident: $type:ty,)* })*) => {$(
        parts! { struct $name { #[serde(deserialize_with = "metadata")] metadata: ObjectMeta, $($field: $type,)* } }

        impl kube::Resource for $name {
            type DynamicType = ();
            type Scope = kube::core::DynamicResourceScope;

            fn kind((): &()) -> Cow<'_, str> { stringify!($name).into() }
            fn group((): &()) -> Cow<'_, str> { $group.into() }
            fn version((): &()) -> Cow<'_, str> { $version.into() }
            fn plural((): &()) -> Cow<'_, str> { $plural.into() }
            fn meta(&self) -> &ObjectMeta { &self.metadata }
            fn meta_mut(&mut self) -> &mut ObjectMeta { &mut self.metadata }
        }
    )*};
}

/// Go writes an empty list as `null`.
type List<T> = Option<Vec<T>>;

resources! {
    Service in "" / "v1" as "services" {
        spec: ServiceSpec,
        status: ServiceStatus,
    }
    EndpointSlice in "discovery.k8s.io" / "v1" as "endpointslices" {
        address_type: CompactString,
        endpoints: List<Endpoint>,
        ports: List<Port>,
    }
    ServiceCIDR in "networking.k8s.io" / "v1" as "servicecidrs" {
        spec: ServiceCidrSpec,
    }
    Pod in "" / "v1" as "pods" {
        spec: PodSpec,
        status: PodStatus,
    }
    Namespace in "" / "v1" as "namespaces" {}
    NetworkPolicy in "networking.k8s.io" / "v1" as "networkpolicies" {
        spec: PolicySpec,
    }
    ClusterNetworkPolicy in "policy.networking.k8s.io" / "v1alpha2" as "clusternetworkpolicies" {
        spec: serde_json::Value,
    }
    MultiNetworkPolicy in "k8s.cni.cncf.io" / "v1beta1" as "multi-networkpolicies" {
        spec: serde_json::Value,
    }
    AdminNetworkPolicy in "policy.networking.k8s.io" / "v1alpha1" as "adminnetworkpolicies" {}
    BaselineAdminNetworkPolicy in "policy.networking.k8s.io" / "v1alpha1" as "baselineadminnetworkpolicies" {}
    ResourceSlice in "resource.k8s.io" / "v1" as "resourceslices" {}
    ResourceClaim in "resource.k8s.io" / "v1" as "resourceclaims" {
        spec: claims::ClaimSpec,
        status: claims::ClaimStatus,
    }
    IPAddress in "networking.k8s.io" / "v1" as "ipaddresses" {
        spec: IpAddressSpec,
    }
    Node in "" / "v1" as "nodes" {
        spec: NodeSpec,
        status: Option<NodeStatus>,
    }
    AddressPool in "nodeweir.io" / "v1alpha1" as "addresspools" {
        spec: custom::AddressPoolSpec,
        status: Option<custom::AddressPoolStatus>,
    }
    EgressAddress in "nodeweir.io" / "v1alpha1" as "egressaddresses" {
        spec: egress_address::EgressAddressSpec,
        status: Option<egress_address::EgressAddressStatus>,
    }
    AddressLease in "nodeweir.io" / "v1alpha1" as "addressleases" {
        spec: custom::AddressLeaseSpec,
    }
    BGPPeer in "nodeweir.io" / "v1alpha1" as "bgppeers" {
        spec: bgp_peer::BgpPeerSpec,
    }
    Secret in "" / "v1" as "secrets" {
        data: Option<BTreeMap<String, ByteString>>,
    }
    CustomResourceDefinition in "apiextensions.k8s.io" / "v1" as "customresourcedefinitions" {}
}

parts! {
    struct Metadata {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<Annotations>,
    }
    struct Annotations {
        #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")] trigger_time: Option<String>,
        #[serde(rename = "kubernetes.io/config.mirror")] mirror: Option<String>,
        #[serde(rename = "nodeweir.io/on-link")] on_link: Option<String>,
        #[serde(rename = "nodeweir.io/address-digest")] address_digest: Option<String>,
        #[serde(rename = "nodeweir.io/settings")] settings: Option<String>,
        #[serde(rename = "nodeweir.io/wireguard-key")] wireguard_key: Option<String>,
        #[serde(rename = "nodeweir.io/mode")] mode: Option<String>,
        #[serde(rename = "k8s.v1.cni.cncf.io/policy-for")] policy_for: Option<String>,
        #[serde(rename = "nodeweir.io/scheduler")] scheduler: Option<String>,
        #[serde(rename = "nodeweir.io/addresses")] addresses: Option<String>,
        #[serde(rename = "metallb.io/loadBalancerIPs")] metallb_addresses: Option<String>,
        #[serde(rename = "metallb.universe.tf/loadBalancerIPs")] old_metallb_addresses: Option<String>,
        #[serde(rename = "nodeweir.io/address-pool")] pool: Option<String>,
        #[serde(rename = "metallb.io/address-pool")] metallb_pool: Option<String>,
        #[serde(rename = "metallb.universe.tf/address-pool")] old_metallb_pool: Option<String>,
        #[serde(rename = "nodeweir.io/share")] share: Option<String>,
        #[serde(rename = "metallb.io/allow-shared-ip")] metallb_share: Option<String>,
        #[serde(rename = "metallb.universe.tf/allow-shared-ip")] old_metallb_share: Option<String>,
    }

    struct IpAddressSpec {
        parent_ref: ParentReference,
    }
    struct ParentReference {
        namespace: String,
        name: String,
    }

    struct ServiceSpec {
        #[serde(rename = "type")] kind: CompactString,
        #[serde(rename = "clusterIP")] cluster_ip: Option<String>,
        #[serde(rename = "clusterIPs")] cluster_ips: List<String>,
        #[serde(rename = "externalIPs")] external_ips: List<String>,
        load_balancer_class: Option<String>,
        // The next four are for the controller, and come only in JSON.
        #[serde(rename = "loadBalancerIP")] load_balancer_ip: Option<String>,
        ip_families: List<String>,
        ip_family_policy: Option<String>,
        selector: Option<BTreeMap<String, String>>,
        load_balancer_source_ranges: List<String>,
        ports: List<Port>,
        internal_traffic_policy: Option<CompactString>,
        external_traffic_policy: Option<CompactString>,
        session_affinity: Option<CompactString>,
        session_affinity_config: AffinityConfig,
        health_check_node_port: Option<i64>,
    }
    struct Port {
        name: Option<CompactString>,
        protocol: Option<CompactString>,
        port: Option<i64>,
        node_port: Option<i64>,
        container_port: Option<i64>,
    }
    struct AffinityConfig {
        #[serde(rename = "clientIP")] client_ip: ClientIpConfig,
    }
    struct ClientIpConfig {
        timeout_seconds: Option<i64>,
    }
    struct ServiceStatus {
        load_balancer: LoadBalancerStatus,
        conditions: List<ServiceCondition>,
    }
    struct ServiceCondition {
        #[serde(rename = "type")] kind: String,
        status: String,
        message: String,
    }
    struct LoadBalancerStatus {
        ingress: List<Ingress>,
    }
    struct Ingress {
        ip: String,
        ip_mode: Option<String>,
    }

    struct Endpoint {
        addresses: List<CompactString>,
        conditions: Conditions,
        node_name: Option<CompactString>,
        hints: Hints,
    }
    struct Conditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }
    struct Hints {
        for_zones: List<Named>,
        for_nodes: List<Named>,
    }
    struct Named {
        name: String,
    }

    struct ServiceCidrSpec {
        cidrs: List<String>,
    }

    struct PodSpec {
        node_name: Option<String>,
        host_network: bool,
        containers: List<Container>,
        init_containers: List<Container>,
    }
    struct Container {
        ports: List<Port>,
    }
    struct PodStatus {
        #[serde(rename = "podIPs")] pod_ips: List<PodIp>,
    }
    struct PodIp {
        ip: String,
    }

    struct PolicySpec {
        pod_selector: LabelSelector,
        policy_types: List<String>,
        ingress: List<PolicyRule>,
        egress: List<PolicyRule>,
    }
    struct PolicyRule {
        #[serde(rename = "from", alias = "to")] peers: List<PolicyPeer>,
        ports: List<PolicyPort>,
    }
    struct PolicyPeer {
        ip_block: Option<IpBlock>,
        namespace_selector: Option<LabelSelector>,
        pod_selector: Option<LabelSelector>,
    }
    struct IpBlock {
        cidr: String,
        except: List<String>,
    }
    struct PolicyPort {
        protocol: Option<String>,
        port: Option<IntOrString>,
        end_port: Option<i64>,
    }
    struct LabelSelector {
        match_labels: Option<BTreeMap<String, String>>,
        match_expressions: List<Expression>,
    }
    struct Expression {
        key: String,
        operator: String,
        values: List<String>,
    }

    struct NodeSpec {
        #[serde(rename = "podCIDR")] pod_cidr: Option<String>,
        #[serde(rename = "podCIDRs")] pod_cidrs: List<String>,
        unschedulable: bool,
        taints: List<Taint>,
    }
    struct Taint {
        key: String,
    }
    struct NodeStatus {
        addresses: List<NodeAddress>,
        conditions: List<NodeCondition>,
    }
    struct NodeCondition {
        #[serde(rename = "type")] kind: String,
        status: String,
        reason: String,
        message: String,
    }
    struct NodeAddress {
        #[serde(rename = "type")] kind: String,
        address: String,
    }
}

/// The label by which a slice names its Service.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";
/// The annotation in which a mirror pod has its static pod's UID.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// The annotation in which an agent publishes its node's on-link prefixes, with commas between them.
pub const ON_LINK: &str = "nodeweir.io/on-link";
/// The annotation in which an agent publishes a digest of its Node's addresses and pod ranges.
pub const ADDRESS_DIGEST: &str = "nodeweir.io/address-digest";
/// The annotation in which an agent publishes the settings that all nodes should share.
pub const SETTINGS: &str = "nodeweir.io/settings";
/// The annotation in which an agent publishes its node's public key.
pub const WIREGUARD_KEY: &str = "nodeweir.io/wireguard-key";
/// The annotation that puts a policy into audit mode.
pub const MODE: &str = "nodeweir.io/mode";
/// The annotation in which a MultiNetworkPolicy names its DeviceClasses.
pub const POLICY_FOR: &str = "k8s.v1.cni.cncf.io/policy-for";
/// The annotation that chooses a Service's scheduler.
pub const SCHEDULER: &str = "nodeweir.io/scheduler";
/// The annotations by which a Service asks for addresses, for a pool, and to share. MetalLB's stand in for them.
pub const ADDRESSES: &str = "nodeweir.io/addresses";
pub const ADDRESS_POOL: &str = "nodeweir.io/address-pool";
pub const SHARE: &str = "nodeweir.io/share";
pub const LOAD_BALANCER_CLASS: &str = "nodeweir.io/load-balancer";
pub const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

impl Annotations {
    fn into_map(self) -> BTreeMap<String, String> {
        let entries = [
            (TRIGGER_TIME, self.trigger_time),
            (MIRROR, self.mirror),
            (ON_LINK, self.on_link),
            (ADDRESS_DIGEST, self.address_digest),
            (SETTINGS, self.settings),
            (WIREGUARD_KEY, self.wireguard_key),
            (MODE, self.mode),
            (POLICY_FOR, self.policy_for),
            (SCHEDULER, self.scheduler),
            (ADDRESSES, self.addresses.or(self.metallb_addresses).or(self.old_metallb_addresses)),
            (ADDRESS_POOL, self.pool.or(self.metallb_pool).or(self.old_metallb_pool)),
            (SHARE, self.share.or(self.metallb_share).or(self.old_metallb_share)),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}

fn metadata<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    let metadata = Metadata::deserialize(input)?;
    Ok(ObjectMeta {
        name: metadata.name,
        namespace: metadata.namespace,
        uid: metadata.uid,
        resource_version: metadata.resource_version,
        generation: metadata.generation,
        creation_timestamp: metadata.creation_timestamp,
        deletion_timestamp: metadata.deletion_timestamp,
        labels: metadata.labels,
        annotations: metadata.annotations.map(Annotations::into_map),
        ..ObjectMeta::default()
    })
}
