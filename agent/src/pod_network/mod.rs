//! The node's side of the pod network.

mod host_ports;
pub mod install;
mod routes;
mod sync;
mod tunnel;

pub use host_ports::HostPorts;
pub use routes::PROTOCOL as ROUTE_PROTOCOL;
pub use sync::PodNetwork;
pub use tunnel::name as tunnel_name;
