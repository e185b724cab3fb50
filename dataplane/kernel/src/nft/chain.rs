//! Chains, and the hooks of base chains.

use super::Rule;

#[derive(Clone, Copy, Debug)]
pub enum Hook {
    Prerouting = libc::NF_INET_PRE_ROUTING as isize,
    Input = libc::NF_INET_LOCAL_IN as isize,
    Forward = libc::NF_INET_FORWARD as isize,
    Output = libc::NF_INET_LOCAL_OUT as isize,
    Postrouting = libc::NF_INET_POST_ROUTING as isize,
}

#[derive(Clone, Debug)]
pub struct Chain {
    pub name: String,
    pub(super) base: Option<(&'static str, Hook, i32)>,
    pub(super) rules: Vec<Rule>,
}

impl Chain {
    pub fn plain(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { name: name.into(), base: None, rules: rules.into_iter().collect() }
    }

    /// Sees the first packet of each connection, unless an earlier chain has translated it.
    pub fn nat(name: &str, hook: Hook, priority: i32, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { base: Some(("nat", hook, priority)), ..Self::plain(name, rules) }
    }

    /// A chain on the output hook, after which a packet with a new mark is routed again.
    pub fn route(name: &str, priority: i32, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { base: Some(("route", Hook::Output, priority)), ..Self::plain(name, rules) }
    }

    /// For a table of ARP, whose input hook has the number of IP's prerouting.
    pub fn arp_input(name: &str, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self::filter(name, Hook::Prerouting, 0, rules)
    }

    pub fn is_base(&self) -> bool {
        self.base.is_some()
    }

    pub fn filter(name: &str, hook: Hook, priority: i32, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { base: Some(("filter", hook, priority)), ..Self::plain(name, rules) }
    }
}
