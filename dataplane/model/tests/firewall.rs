//! Openings in random firewalls.

use nodeweir_model::arbitrary::seeded;
use nodeweir_model::firewall::*;
use nodeweir_model::{Family, Protocol};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const OURS: &str = "NODEWEIR-TEST";
const OPENINGS: [Opening; 2] = [Opening::FROM_PODS, Opening::Marked(4)];

fn packet(link: &str, port: u16) -> Packet {
    Packet {
        hook: Hook::Forward,
        family: Family::V4,
        arrives_on: Interface { name: link.into(), index: 2 },
        leaves_on: Interface::default(),
        source: None,
        destination: None,
        protocol: Protocol::Tcp,
        port,
        mark: 0,
        is_established: false,
        is_translated: false,
    }
}

/// Rules that match all packets or one of three ports, and may jump to the chain `next`.
fn rules(next: Option<&'static str>) -> impl Strategy<Value = Vec<FirewallRule>> {
    let actions =
        [Action::Accept, Action::Refuse, Action::Continue, next.map_or(Action::Return, |it| Action::Jump(it.into()))];
    let rule =
        (prop::option::weighted(0.8, 1..4_u16), select(actions.to_vec())).prop_map(|(port, action)| FirewallRule {
            id: 0,
            conditions: port.map_or(Vec::new(), |it| Opening::Port(Protocol::Tcp, it).conditions()),
            action,
        });
    vec(rule, 0..5)
}

fn firewall() -> impl Strategy<Value = Ruleset> {
    (any::<bool>(), rules(Some("theirs")), rules(None)).prop_map(|(drops_by_policy, forward, theirs)| {
        let forward = FirewallChain { hook: Some(Hook::Forward), drops_by_policy, rules: forward };
        Ruleset {
            chains: [
                ("FORWARD".into(), forward),
                ("theirs".into(), FirewallChain { rules: theirs, ..FirewallChain::default() }),
            ]
            .into(),
        }
    })
}

fn open(firewall: &Ruleset, chain: OpeningChain, openings: &[Opening]) -> Ruleset {
    let (mut opened, Some(edit)) = (firewall.clone(), chain.plan(firewall, openings)) else { return firewall.clone() };
    opened.chains.remove(OURS);
    opened.chains.get_mut("FORWARD").unwrap().rules.retain(|rule| rule.action.chain() != Some(OURS));
    if let Edit::Write { jump_at } = edit {
        let jump = FirewallRule { id: 0, conditions: Vec::new(), action: Action::Jump(OURS.into()) };
        opened.chains.get_mut("FORWARD").unwrap().rules.insert(jump_at, jump);
        let rules =
            openings.iter().map(|it| FirewallRule { id: 0, conditions: it.conditions(), action: Action::Accept });
        opened.chains.insert(OURS.into(), FirewallChain { rules: rules.collect(), ..FirewallChain::default() });
    }
    opened
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn one_edit_opens_and_one_undoes_it(firewall in firewall(), place in select(&[JumpPosition::First, JumpPosition::Last][..])) {
        let chain = OpeningChain { name: OURS, hook: Hook::Forward, place };
        let opened = open(&firewall, chain, &OPENINGS);
        prop_assert_eq!(chain.plan(&opened, &OPENINGS), None);
        prop_assert_eq!(&open(&opened, chain, &[]), &firewall);
        for port in 1..5 {
            let blocks = |firewall: &Ruleset, link| firewall.blocks(&packet(link, port)).is_some();
            prop_assert_eq!(blocks(&opened, "eth0"), blocks(&firewall, "eth0"), "others' traffic");
            // Last, the openings undo the default, and no rule that names a port.
            let block = firewall.blocks(&packet("nwp1", port));
            let names_port = |it: &Block| it.rule.is_some_and(|at| !firewall.rules(it.chain)[at].conditions.is_empty());
            match block {
                Some(block) if place == JumpPosition::Last && names_port(&block) => prop_assert!(blocks(&opened, "nwp1")),
                Some(block) if place == JumpPosition::Last && block.chain == "theirs" => {}
                _ => prop_assert!(!blocks(&opened, "nwp1")),
            }
        }
    }
}

#[test]
fn a_rule_that_cannot_be_read_makes_a_block_uncertain_only_if_it_could_pass_the_packet() {
    for (action, is_certain) in [(Action::Accept, false), (Action::Return, false), (Action::Refuse, true)] {
        let rules = vec![FirewallRule { id: 1, conditions: vec![Condition::Unknown], action }];
        let chains =
            [("FORWARD".into(), FirewallChain { hook: Some(Hook::Forward), drops_by_policy: true, rules })].into();
        let expected = Block { base_chain: "FORWARD", chain: "FORWARD", rule: None, is_certain };
        assert_eq!(Ruleset { chains }.blocks(&packet("eth0", 1)), Some(expected));
    }
}

#[test]
fn the_first_place_is_kube_proxys_and_never_above_another_plugins_policy() {
    let chain = OpeningChain { name: OURS, hook: Hook::Forward, place: JumpPosition::First };
    for (jumps, jump_at) in
        [(&["DOCKER", "cali-FORWARD"][..], 0), (&["cali-FORWARD", "DOCKER"], 1), (&["A", "B", "KUBE-FORWARD"], 2)]
    {
        let rules =
            jumps.iter().map(|&to| FirewallRule { id: 0, conditions: Vec::new(), action: Action::Jump(to.into()) });
        let forward = FirewallChain { hook: Some(Hook::Forward), drops_by_policy: true, rules: rules.collect() };
        let firewall = Ruleset { chains: [("FORWARD".into(), forward)].into() };
        assert_eq!(chain.plan(&firewall, &OPENINGS), Some(Edit::Write { jump_at }));
    }
}
