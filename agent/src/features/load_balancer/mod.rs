//! LoadBalancer Services: nominates this node to answer for the addresses that its rules serve, or to announce them.

mod explain;
mod nominator;
mod pools;
mod stance;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use tokio::runtime::Handle;

use self::pools::KnownPools;
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Declaration, Examination, Feature, Running, Section};
use crate::options::{Flags, Options};
use crate::runtime::Runtime;
use crate::sources::api::{Api, load_balancers};
use crate::sources::{Facts, Readiness, Sources};

#[derive(clap::Args)]
pub struct LoadBalancer {
    #[arg(skip)]
    pools: KnownPools,
}

impl Feature for LoadBalancer {
    fn declaration(&self) -> Declaration {
        Declaration { status_keys: &["addressPools"], ..Declaration::named("load-balancer") }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.load_balancer
    }

    fn publish(&self, facts: &Facts) {
        facts.nominations.publish(Default::default(), Readiness::Pending);
        facts.bgp_routes.publish(Default::default(), Readiness::Pending);
    }

    fn validate(&self, options: &Options, facts: &Facts) -> Result<()> {
        ensure!(
            !self.is_on(&options.flags) || facts.service_proxy.is_published(),
            "--load-balancer needs --services, since a node answers for an address only once its own rules serve it"
        );
        Ok(())
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        nominator::start(self.pools.clone(), options, runtime, sources)?;
        Ok(Box::new(Started { pools: self.pools.clone(), api: sources.api.clone(), tasks: Handle::current() }))
    }

    fn examine(&self, _: &Options, _: &Facts, examination: &mut Examination) {
        examination.must_list(load_balancers::pools());
        examination.check("address-pools", || self.pools.assess());
    }
}

#[derive(Clone)]
struct Started {
    pools: KnownPools,
    api: Api,
    tasks: Handle,
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.pools.rows())?])
    }

    fn steps(&self) -> Vec<Step> {
        let Self { pools, api, tasks } = self.clone();
        vec![Step::new(Stage::Link, move |journey| {
            tasks.block_on(explain::add(journey, &pools, &api));
            Ok(())
        })]
    }
}
