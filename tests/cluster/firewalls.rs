//! Nodes whose firewall drops by default.
