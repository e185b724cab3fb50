//! BGP: announces load balancers' addresses and the node's pod ranges to routers, and learns nothing from them.

mod assignment;
mod bfd;
mod connection;
mod diagnosis;
mod discovery;
mod failure;
mod memory;
mod openings;
mod passwords;
mod path;
mod peers;
mod plan;
mod planner;
mod report;
mod speaker;

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use tracing::warn;

use self::assignment::Parting;
use self::planner::Planner;
use self::report::Board;
use crate::declaration::examination::{ok, warning};
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section};
use crate::options::{Flags, Options, Span, Switch};
use crate::runtime::process::ShutdownSensor;
use crate::runtime::{Runtime, Worker};
use crate::sources::{Facts, Readiness, Sources};

/// How long an exit waits for the routers to hear of it.
const PARTING_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "BGP")]
pub struct Bgp {
    /// Announce to the routers that BGPPeers name [default: on with --load-balancer or --egress-addresses]
    #[arg(long, switch = false, default_value = None)]
    bgp: Option<bool>,
    /// How long routers keep this node's routes while its agent is down
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    bgp_restart_time: Span,
    /// Where the Secrets with BGP passwords are
    #[arg(long, value_name = "NS", default_value = "kube-system")]
    bgp_secret_namespace: String,
    #[arg(skip)]
    board: Board,
}

impl Feature for Bgp {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[planner::TABLE],
            openings: &[openings::CHAIN],
            status_keys: &["bgpSessions", "bgpRoutes"],
            ..Declaration::named("bgp")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        self.bgp.unwrap_or(flags.has_edge())
    }

    fn publish(&self, facts: &Facts) {
        facts.announced_addresses.publish(Default::default(), Readiness::Ready);
        facts.reaches_router.publish(Default::default(), Readiness::Ready);
    }

    fn validate(&self, _: &Options, _: &Facts) -> Result<()> {
        let seconds = self.bgp_restart_time.0.as_secs();
        ensure!((1..=4095).contains(&seconds), "--bgp-restart-time must be from 1s to 4095s, as BGP carries no more");
        Ok(())
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let settings = planner::Settings {
            restart_time: self.bgp_restart_time.0,
            secret_namespace: self.bgp_secret_namespace.clone(),
        };
        let planner = planner::start(settings, self.board.clone(), options, runtime, sources)?;
        let measured = self.board.clone();
        runtime.metrics.on_scrape(move || measured.read().samples());
        Ok(Box::new(Started { planner, board: self.board.clone(), shutdown: ShutdownSensor::start(&runtime.scope)? }))
    }

    fn examine(&self, _: &Options, _: &Facts, examination: &mut Examination) {
        examination.must_list(peers::query());
        diagnosis::examine(&self.board.read(), examination);
    }

    fn examine_while_off(&self, facts: &Facts, examination: &mut Examination) {
        if let Some(routes) = facts.bgp_routes.get() {
            examination.check("bgp", || match routes.keys().next() {
                Some(address) => warning(
                    format!("the AddressPool of {address} asks for BGP, which is turned off"),
                    "set the chart's bgp.enabled, or --bgp",
                ),
                None => ok("it is off, and no address needs it"),
            });
        }
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.file(cleanup.folders.state_dir.join(memory::FILE));
    }
}

struct Started {
    planner: Worker<Planner>,
    shutdown: ShutdownSensor,
    board: Board,
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        let overview = self.board.read();
        Ok(vec![Section::of(&overview.session_rows())?, Section::of(&overview.route_rows())?])
    }

    fn steps(&self) -> Vec<Step> {
        let board = self.board.clone();
        vec![Step::new(Stage::Link, move |journey| {
            let overview = board.read();
            journey.frontends.iter_mut().for_each(|frontend| overview.explain(frontend));
            Ok(())
        })]
    }

    async fn stop(&self) {
        if self.board.read().peers.is_empty() {
            return;
        }
        let parting = if self.shutdown.is_machine_stopping().await { Parting::SHUTDOWN } else { Parting::Restart };
        let parted = async { self.planner.ask(|planner| planner.part(parting)).await.await };
        if tokio::time::timeout(PARTING_TIME, parted).await.is_err() {
            warn!("exiting before every BGP router has heard of it");
        }
    }
}
