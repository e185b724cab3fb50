//! The election of floating addresses, under partitions, delays and crashes. The times are simulated.

mod link;

use std::collections::BTreeSet;
use std::time::Duration;

use link::{GRACE, Link, Machine, Router, mac};
use nodeweir_model::arbitrary::seeded;
use nodeweir_model::floating::Answerer;
use nodeweir_model::floating::Willingness::{Fallback, Leaving, Preferred};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const ADDRESSES: usize = 8;
/// With frames that take up to 10 ms.
const FAILOVER: u64 = 600;

fn only_those_of_the_lost_have_moved(before: &[usize], link: &Link, lost: &[usize]) {
    link.is_served();
    for (old, new) in before.iter().zip(link.holders()) {
        assert_eq!(*old != new, lost.contains(old), "from {old} to {new}");
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_addresses_of_dead_nodes_move_at_once_and_stay_when_those_return(
        seed: u64, nodes in 2..7_usize, phase in 0..500_u64, router in select(&[Router::Quiet, Router::Missing]),
    ) {
        let mut link = Link::with_router(router, seed, nodes, ADDRESSES);
        link.run(phase);
        let before = link.holders();
        let lost = Vec::from_iter(0..1 + seed as usize % (nodes - 1));
        lost.iter().for_each(|&node| link.crash(node));
        link.run(FAILOVER);
        only_those_of_the_lost_have_moved(&before, &link, &lost);

        let after = link.holders();
        lost.iter().for_each(|&node| link.start_agent(node));
        link.run_while_checking(3000, |link| assert_eq!(link.holders(), after));
    }

    #[test]
    fn a_side_that_was_cut_off_gives_up_all_that_it_has(
        seed: u64, nodes in 2..7_usize, length in 0..4000_u64, has_agents: bool, restarts: bool,
    ) {
        let mut link = Link::new(seed, nodes, ADDRESSES);
        let before = link.holders();
        let lost = Vec::from_iter(0..1 + seed as usize % (nodes - 1));
        for &node in &lost {
            link.machines[node].side = 1;
            link.machines[node].agent.take_if(|_| !has_agents);
        }
        link.run(FAILOVER);
        only_those_of_the_lost_have_moved(&before, &link, &lost);

        if has_agents && restarts {
            link.run(2000);
            link.start_agent(0);
        }
        link.run(length);
        let after = link.holders();
        lost.iter().for_each(|&node| link.machines[node].side = 0);
        link.run(2000);
        assert_eq!(link.holders(), after);
        link.is_served();
    }

    #[test]
    fn a_node_that_returns_after_its_successor_has_died_wins_the_router_back(seed: u64, length in 1000..9000_u64) {
        let mut link = Link::new(seed, 2, ADDRESSES);
        link.machines[0].side = 1;
        link.run(length);
        link.crash(1);
        link.machines[0].side = 0;
        link.run(2000);
        link.is_served();
    }

    #[test]
    fn a_node_that_returns_leaves_the_addresses_that_have_moved_meanwhile(seed: u64, length in 0..3000_u64) {
        let mut link = Link::with_router(Router::Chatty, seed, 4, 3 * ADDRESSES);
        link.machines[0].side = 1;
        link.run(FAILOVER);
        link.crash(1);
        link.run(FAILOVER + length);
        let before = link.holders();
        link.machines[0].side = 0;
        link.run(2000);
        assert_eq!(link.holders(), before);
    }

    #[test]
    fn one_of_two_nodes_wins_nothing_by_a_cut_and_takes_all_if_the_router_dies_too(seed: u64, length in 1900..2400_u64) {
        let mut link = Link::with_router(Router::Chatty, seed, 2, ADDRESSES);
        link.machines[0].side = 1;
        link.run(length);
        link.machines[0].side = 0;
        link.run(2000);
        assert_eq!(link.holders(), [1; ADDRESSES]);
        link.is_served();

        link.router = Router::Missing;
        link.crash(1);
        link.run(2500);
        link.is_served();
    }

    #[test]
    fn a_router_that_has_been_away_does_not_slow_a_later_failover(seed: u64) {
        let mut link = Link::with_router(Router::Missing, seed, 2, ADDRESSES);
        link.router = Router::Quiet;
        link.crash(0);
        link.run(FAILOVER);
        link.is_served();
    }

    #[test]
    fn no_restart_of_agents_moves_an_address(
        seed: u64, nodes in 1..5_usize, restarts in vec((0..5_usize, 0..1500_u64), 1..12),
    ) {
        let mut link = Link::new(seed, nodes, ADDRESSES);
        let before = link.holders();
        for (node, pause) in restarts {
            if link.machines[node % nodes].agent.take().is_none() {
                link.start_agent(node % nodes);
            }
            link.run_while_checking(pause, |link| assert_eq!(link.holders(), before));
        }
        link.is_served();
    }

    #[test]
    fn a_node_without_an_agent_is_replaced_when_it_dies_or_its_grace_ends(seed: u64, dies: bool) {
        let mut link = Link::new(seed, 3, ADDRESSES);
        let before = link.holders();
        link.machines[before[0]].agent = None;
        link.run(if dies { 2000 } else { GRACE.as_millis() as u64 });
        assert_eq!(link.holders(), before);
        if dies {
            link.crash(before[0]);
        }
        link.run(if dies { FAILOVER } else { 1000 });
        only_those_of_the_lost_have_moved(&before, &link, &before[..1]);
    }

    #[test]
    fn a_leaving_node_hands_over_without_a_gap_and_answers_only_as_the_last(seed: u64) {
        let mut link = Link::new(seed, 3, ADDRESSES);
        let is_answered = |link: &Link| assert!(link.addresses.iter().all(|&it| !link.answering(it).is_empty()));
        link.set_willingness(2, Some(Fallback));
        for (leaving, expected) in [(0, vec![1, 2]), (1, vec![2]), (2, vec![2])] {
            link.set_willingness(leaving, Some(Leaving));
            link.run_while_checking(300, is_answered);
            assert!(link.holders().iter().all(|holder| expected.contains(holder)));
            link.is_served();
        }
        link.set_willingness(2, Some(Fallback));
        link.run(300);
        link.set_willingness(0, Some(Preferred));
        link.run(2000);
        assert_eq!(link.holders(), [2; ADDRESSES]);
    }

    #[test]
    fn another_machine_keeps_its_address_until_it_lets_go(seed: u64, is_first: bool) {
        let mut link = Link::new(seed, 3, ADDRESSES);
        let address = if is_first { link::address(ADDRESSES) } else { link.addresses[0] };
        let mut foreign = Machine::default();
        foreign.is_foreign = true;
        foreign.entries.insert(address);
        link.machines.push(foreign);
        if is_first {
            link.addresses.push(address);
            (0..3).for_each(|node| link.set_willingness(node, Some(Preferred)));
        } else {
            link.run(6000);
        }
        link.cache.insert(address, 3);
        link.run_while_checking(GRACE.as_millis() as u64 + 2000, |link| {
            assert_eq!((link.answering(address), link.cache[&address]), (vec![3], 3));
        });
        for node in 0..3 {
            let answerer = link.answerer(node, address);
            assert!(matches!(answerer, Answerer::OtherMachine { mac: found, .. } if found == mac(3)), "{answerer:?}");
        }
        link.machines[3].entries.clear();
        link.run(1000);
        link.is_served();
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    KillAgent,
    StartAgent,
    MoveToSide(u8),
    Wish(usize),
}

fn fault() -> impl Strategy<Value = Fault> {
    let plain = select(&[Fault::Crash, Fault::KillAgent, Fault::StartAgent, Fault::StartAgent][..]);
    prop_oneof![2 => plain, 1 => (0..3_u8).prop_map(Fault::MoveToSide), 1 => (0..4_usize).prop_map(Fault::Wish)]
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn two_seconds_after_any_faults_exactly_one_willing_node_answers(
        seed: u64, faults in vec((fault(), 0..4_usize, 0..900_u64), 1..25),
    ) {
        let mut link = Link::new(seed, 4, ADDRESSES);
        link.loss = (seed % 4) as f64 / 10.0;
        link.longest_delay = Duration::from_millis(seed % 200);
        for (fault, node, pause) in faults {
            match fault {
                Fault::Crash => link.crash(node),
                Fault::KillAgent => link.machines[node].agent = None,
                Fault::StartAgent => link.start_agent(node),
                Fault::MoveToSide(side) => link.machines[node].side = side,
                Fault::Wish(wish) => link.set_willingness(node, [Preferred, Fallback, Leaving].get(wish).copied()),
            }
            link.run(pause);
        }
        link.loss = 0.0;
        link.longest_delay = Duration::from_millis(10);
        link.set_willingness(0, Some(Preferred));
        for node in 0..4 {
            link.machines[node].side = 0;
            if link.machines[node].agent.is_none() {
                link.start_agent(node);
            }
        }
        link.run(2000);
        let holders = link.holders();
        assert!(holders.iter().all(|&holder| link.machines[holder].willingness > Some(Leaving)));
        link.run_while_checking(3000, |link| assert_eq!(link.holders(), holders));
        for (&address, &holder) in link.addresses.iter().zip(&holders) {
            for node in 0..4 {
                let other = Answerer::Node(holder.to_string().into());
                assert_eq!(link.answerer(node, address), if node == holder { Answerer::ThisNode } else { other });
            }
        }
        // Holders that were cut off together, or only briefly, cannot know of a successor that has died since.
        if !link.cache.values().eq(&holders) {
            link.run(61_000);
        }
        link.is_served();
    }
}

/// It returns at each point of its bids and probes.
#[test]
fn a_node_that_hears_nothing_takes_nothing_then_or_on_its_return() {
    let mut link = Link::with_router(Router::Chatty, 1, 6, 3 * ADDRESSES);
    for length in (200..600).chain(1000..1200).step_by(10).chain([2 * GRACE.as_millis() as u64]) {
        let before = link.machines[0].entries.clone();
        let takes_nothing = |link: &Link| assert!(link.machines[0].entries.is_subset(&before));
        link.machines[0].side = 1;
        link.run_while_checking(length, takes_nothing);
        link.machines[0].side = 0;
        link.run_while_checking(1000, takes_nothing);
    }
}

#[test]
fn a_lone_node_stays_quiet_through_lost_frames_and_the_loss_of_its_router() {
    let mut link = Link::new(1, 1, 100);
    let stays_quiet = |link: &mut Link| {
        link.frames = 0;
        link.run(10_000);
        assert!(link.frames <= 250, "{} frames in ten seconds", link.frames);
    };
    link.loss = 0.2;
    stays_quiet(&mut link);
    link.router = Router::Missing;
    link.addresses.extend((100..200).map(link::address));
    link.set_willingness(0, Some(Preferred));
    link.run(7000);
    link.is_served();
    stays_quiet(&mut link);
}

/// The manual's budgets also have room for the frames of kernels and clients.
#[test]
fn a_thousand_addresses_on_twenty_nodes_fail_over_as_fast_as_one_and_within_the_budget() {
    let mut link = Link::new(1, 20, 1000);
    let before = link.holders();
    assert_eq!(BTreeSet::from_iter(&before).len(), 20);
    link.frames = 0;
    link.run(1000);
    let steady = std::mem::take(&mut link.frames);
    assert!(steady <= 15 * 20, "{steady} frames a second");

    link.crash(0);
    link.run(FAILOVER);
    only_those_of_the_lost_have_moved(&before, &link, &[0]);
    link.run(5000 - FAILOVER);
    let moved = before.iter().filter(|&&holder| holder == 0).count();
    let extra = link.frames - 5 * steady;
    assert!(extra <= 4 * moved + 25 * 20, "{extra} frames for {moved} addresses");
}
