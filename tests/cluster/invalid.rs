//! Packets that conntrack cannot place in a connection.
