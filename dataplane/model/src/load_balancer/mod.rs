//! The addresses of LoadBalancer Services: which Service gets which, and which nodes can serve them.

mod addresses;
mod allocator;
mod choice;
mod cluster;
mod leases;
mod pools;
mod served;

pub use addresses::Addresses;
pub use allocator::{Assignment, Plan, plan};
pub use cluster::{Applicant, Asked, Cluster, Condition, NodeAddresses, Pool, Request, Usage};
pub use leases::{Holder, Lease, LeaseWrite, Release};
pub use pools::PoolReport;
pub use served::{Fitness, Served, ServedAddress, ServedAddresses};
