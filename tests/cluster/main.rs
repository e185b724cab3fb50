//! The agent against a real API server, with namespaces as nodes and pods.

mod api_faults;
mod commands;
mod conntrack;
mod dns;
mod dra;
mod drop_in;
mod faults;
mod forgery;
mod host_ports;
mod localhost;
mod parity;
mod pod_network;
mod policy;
mod released;
mod second_agent;
mod services;
mod staleness;
mod start_up;
mod switches;
mod takeover;
mod tenants;
