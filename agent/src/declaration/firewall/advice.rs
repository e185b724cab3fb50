//! Names a blocking rule, and the command that opens it, in the words of the tool that keeps the firewall.

use nodeweir_kernel::firewalls::Backend;
use nodeweir_model::firewall::{Block, Opening, Ruleset};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::traffic::Traffic;

pub fn rule(backend: &Backend, ruleset: &Ruleset, family: Family, block: &Block) -> String {
    let chain = block.chain.escape_debug();
    let place = match backend {
        Backend::Nftables { family, table } => format!("nftables chain {family} {} {chain}", table.escape_debug()),
        _ => format!("{} chain {chain}", iptables(backend, family)),
    };
    match (block.rule, backend) {
        (None, _) => format!("the policy of {place}"),
        (Some(index), Backend::Nftables { .. }) => {
            format!("the rule with handle {} in {place}", ruleset.rules(block.chain)[index].id)
        }
        (Some(index), _) => format!("rule {} of {place}", index + 1),
    }
}

pub fn command(backend: &Backend, ruleset: &Ruleset, traffic: &Traffic, block: &Block) -> String {
    let opening = traffic.opening;
    let family = traffic.packet.family;
    // ufw's commands cannot override a rule that comes before its own.
    let is_ufw = ruleset.chains.keys().any(|chain| chain.starts_with("ufw"))
        && (block.rule.is_none() || block.chain.contains("-reject-"));
    match backend {
        Backend::Nftables { table, .. } if table == "firewalld" => firewalld(traffic),
        Backend::Nftables { family, table } => {
            let [table, chain] = [table, block.base_chain].map(|name| name.escape_default());
            format!("nft 'insert rule {family} {table} {chain} {} accept'", nft_match(opening))
        }
        _ => ufw(opening).filter(|_| is_ufw).unwrap_or_else(|| {
            format!("{} -I {} {} -j ACCEPT", iptables(backend, family), block.base_chain, iptables_match(opening))
        }),
    }
}

fn iptables(backend: &Backend, family: Family) -> String {
    let program = if family == Family::V4 { "iptables" } else { "ip6tables" };
    format!("{program}-{}", if *backend == Backend::IptablesLegacy { "legacy" } else { "nft" })
}

fn iptables_match(opening: Opening) -> String {
    match opening {
        Opening::Established => "-m conntrack --ctstate RELATED,ESTABLISHED".into(),
        Opening::Marked(bits) => format!("-m mark --mark {bits:#x}/{bits:#x}"),
        Opening::From(links) => format!("-i {links}+"),
        Opening::To(links) => format!("-o {links}+"),
        Opening::Port(protocol, port) => format!("-p {} --dport {port}", protocol.name().to_lowercase()),
    }
}

fn nft_match(opening: Opening) -> String {
    match opening {
        Opening::Established => "ct state established,related".into(),
        Opening::Marked(bits) => format!("meta mark & {bits:#x} != 0"),
        Opening::From(links) => format!("iifname \"{links}*\""),
        Opening::To(links) => format!("oifname \"{links}*\""),
        Opening::Port(protocol, port) => format!("{} dport {port}", protocol.name().to_lowercase()),
    }
}

fn ufw(opening: Opening) -> Option<String> {
    match opening {
        Opening::Established | Opening::Marked(_) => None,
        Opening::From(links) => Some(format!("ufw route allow in on {links}+")),
        Opening::To(links) => Some(format!("ufw route allow out on {links}+")),
        Opening::Port(protocol, port) => Some(format!("ufw allow {port}/{}", protocol.name().to_lowercase())),
    }
}

fn firewalld(traffic: &Traffic) -> String {
    let change = match (traffic.opening, traffic.pods) {
        (Opening::Port(protocol, port), _) => format!("--add-port={port}/{}", protocol.name().to_lowercase()),
        (Opening::From(links) | Opening::To(links), _) if links != POD_LINK_PREFIX => {
            format!("--zone=trusted --add-interface={links}+")
        }
        (_, Some(pods)) => format!("--zone=trusted --add-source={pods}"),
        (_, None) => format!("--zone=trusted --add-interface={POD_LINK_PREFIX}+"),
    };
    format!("firewall-cmd --permanent {change} && firewall-cmd --reload")
}
