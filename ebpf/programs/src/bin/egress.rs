//! The egress addresses' backstop. Without the table, it keeps the selected pods' packets from leaving.

#![no_std]
#![no_main]

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::{DROP, NEXT};
use nodeweir_ebpf_common::backstop::{egress_mark, stamp};

nodeweir_ebpf::program!();

/// On the ingress of a selected pod's link. A routing rule drops what still has this mark.
#[classifier]
pub fn nodeweir_await(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    frame.set_mark(frame.mark() & !egress_mark::FIELD | egress_mark::UNJUDGED);
    NEXT
}

/// On the ingress of the tunnel.
#[classifier]
pub fn nodeweir_accept(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    frame.set_mark(egress_mark::UNJUDGED);
    if frame.priority() == stamp::EGRESS_TUNNEL { NEXT } else { DROP }
}

/// On the egress of a gateway's links. The table takes a packet's mark off once it has its address, so this stops one
/// that was in flight when the table went.
#[classifier]
pub fn nodeweir_depart(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    let is_unfinished = frame.mark() & egress_mark::KIND_FIELD == egress_mark::KIND && frame.arrival_link() != 0;
    if is_unfinished { DROP } else { NEXT }
}
