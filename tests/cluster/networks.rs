//! The pod network on the networks that nodes really have.
