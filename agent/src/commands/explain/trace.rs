//! Follows a connection from node to node, and gives one verdict.
//!
//! No agent can ask another, so the kubectl plugin carries the trace. It runs this on the node that the last run has
//! named, until a run prints the report instead.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use nodeweir_model::Protocol;
use serde::{Deserialize, Serialize};

use super::answer::Explanation;
use super::text;
use crate::commands::client::{self, ClientFlags, Inquiry, Query, aligned, stale_notice};
use crate::declaration::explanation::{ConnectionVerdict, Endpoint, FrontendReport, OtherNode, Outcome};

/// The client's node, one that has the NodePort, and the server's.
const MAX_HOPS: usize = 3;
/// Bounds the time that a Service with endpoints on many nodes takes.
const MAX_VISITS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Relay {
    /// This is the node that the last run has named.
    Answer,
    /// That node cannot be asked.
    Skip,
}

#[derive(Default, Deserialize, Serialize)]
struct Trace {
    /// The first is the operator's question.
    steps: Vec<Hop>,
    visits: usize,
}

#[derive(Deserialize, Serialize)]
struct Hop {
    /// `None` for the node on which the trace began.
    at: Option<OtherNode>,
    query: Query,
    hops: usize,
    answer: Option<Explanation>,
    /// Why there will be no answer.
    error: Option<String>,
}

#[derive(Serialize)]
struct Report {
    verdict: ConnectionVerdict,
    /// For every verdict on the way, except `allowed`.
    reasons: BTreeSet<String>,
    steps: Vec<Hop>,
}

pub fn run(query: Query, relay: Relay, client: &ClientFlags) -> Result<()> {
    let trace: Option<Trace> = serde_json::from_reader(std::io::stdin()).context("cannot read the trace")?;
    let mut trace = trace.unwrap_or_else(|| Trace { steps: vec![Hop::new(None, query, 1)], visits: 0 });
    trace.visit(|query| match relay {
        Relay::Answer => Ok(nodeweir_cni::agent::ask(&client.state_dir, &Inquiry::Explain(query.clone()))?),
        Relay::Skip => Err(anyhow!("its agent cannot be asked")),
    });
    let next = match trace.next_node().filter(|_| trace.visits < MAX_VISITS) {
        Some(Some(OtherNode::Name(node))) => format!("node {node}"),
        Some(Some(OtherNode::OfPod(pod))) => format!("pod {pod}"),
        _ => return client.output.print_without_text(trace.report()?, Report::text, Report::remove_text),
    };
    client::print(&format!("ask {next}\n{}\n", serde_json::to_string(&trace)?)).map(drop)
}

impl Hop {
    fn new(at: Option<OtherNode>, query: Query, hops: usize) -> Self {
        Self { at, query, hops, answer: None, error: None }
    }

    fn is_open(&self) -> bool {
        self.answer.is_none() && self.error.is_none()
    }
}

/// The question that the endpoint's node must answer.
fn onward(frontend: &FrontendReport, endpoint: &Endpoint) -> Option<(Option<OtherNode>, Query)> {
    let target = endpoint.address.to_string();
    let from = Some(endpoint.source?.to_string());
    Some((
        Some(endpoint.next.clone()?),
        Query { target, pod_addresses: Vec::new(), from, protocol: Some(frontend.protocol.clone()) },
    ))
}

impl Trace {
    fn next_node(&self) -> Option<Option<OtherNode>> {
        self.steps.iter().find(|step| step.is_open()).map(|step| step.at.clone())
    }

    /// Answers the open questions to the [next node](Self::next_node), and adds those that follow from the answers.
    fn visit(&mut self, ask: impl Fn(&Query) -> Result<Explanation>) {
        let here = self.next_node();
        let mut further = Vec::new();
        self.visits += 1;
        for step in self.steps.iter_mut().filter(|step| step.is_open() && here.as_ref() == Some(&step.at)) {
            match ask(&step.query) {
                Ok(Explanation { client_node: Some(node), .. }) if step.at.is_none() => step.at = Some(node),
                Ok(mut answer) => {
                    // Where no protocol stands out, one verdict is about TCP.
                    if step.query.protocol.is_none() && !answer.frontends.iter().any(FrontendReport::is_translated) {
                        answer.frontends.retain(|frontend| frontend.protocol == Protocol::Tcp.name());
                    }
                    let endpoints =
                        answer.frontends.iter().flat_map(|it| it.chosen().map(move |endpoint| (it, endpoint)));
                    let questions = endpoints.filter_map(|(frontend, endpoint)| onward(frontend, endpoint));
                    further.extend(questions.map(|(at, query)| Hop::new(at, query, step.hops + 1)));
                    step.answer = Some(answer);
                }
                Err(error) => step.error = Some(format!("{error:#}")),
            }
        }
        for step in further.into_iter().filter(|step| step.hops <= MAX_HOPS) {
            if self.find(&step.at, &step.query).is_none() {
                self.steps.push(step);
            }
        }
    }

    fn find(&self, at: &Option<OtherNode>, query: &Query) -> Option<&Hop> {
        self.steps.iter().find(|step| step.query == *query && step.at == *at)
    }

    fn report(self) -> Result<Report> {
        let first = self.steps.first().context("the trace is empty")?;
        let mut reasons = BTreeSet::new();
        let place = first.at.as_ref().map(|node| format!("{node}: ")).unwrap_or_default();
        let answer = first.answer.as_ref().ok_or_else(|| anyhow!("{place}{}", first.error.as_deref().unwrap_or("")))?;
        Ok(Report { verdict: self.verdict(answer, 1, &mut reasons), reasons, steps: self.steps })
    }

    fn verdict(&self, answer: &Explanation, hops: usize, reasons: &mut BTreeSet<String>) -> ConnectionVerdict {
        let node = &answer.node;
        let mut verdicts = Vec::new();
        for (frontend, path) in answer.frontends.iter().flat_map(|it| it.paths.iter().map(move |path| (it, path))) {
            if path.outcome != Outcome::Forwarded || path.verdict == Some(ConnectionVerdict::Mixed) {
                let reason = path.reason.iter().chain(frontend.chosen().map(|endpoint| &endpoint.reason));
                reasons.extend(reason.map(|reason| format!("On Node {node}: {reason}")));
            }
            verdicts.push(path.verdict(|endpoint| {
                reasons.extend(endpoint.text.denials.iter().map(|denial| format!("On Node {node}: {denial}")));
                let Some((at @ Some(next), query)) = &onward(frontend, endpoint) else {
                    return endpoint.verdict.unwrap_or(ConnectionVerdict::Undecided);
                };
                match self.find(at, query).filter(|_| hops < MAX_HOPS) {
                    Some(Hop { answer: Some(answer), .. }) => self.verdict(answer, hops + 1, reasons),
                    step => {
                        let error = step.and_then(|step| step.error.as_deref()).unwrap_or("it has not been asked");
                        reasons.insert(format!("The rest is up to {next}, but {error}"));
                        ConnectionVerdict::Undecided
                    }
                }
            }));
        }
        ConnectionVerdict::of_any(verdicts)
    }
}

impl Report {
    fn remove_text(&mut self) {
        self.steps.iter_mut().filter_map(|step| step.answer.as_mut()).for_each(Explanation::remove_text);
    }

    fn text(&self) -> String {
        let answers = self.steps.iter().filter_map(|step| step.answer.as_ref());
        let frontends = answers.flat_map(|answer| answer.frontends.iter().map(move |frontend| (answer, frontend)));
        let part = |(answer, frontend): (&Explanation, _)| {
            format!("{}On Node {}: {}\n", stale_notice(answer.stale.as_ref()), answer.node, text::frontend(frontend))
        };
        let reasons = aligned(2, self.reasons.iter().map(|reason| [reason.clone()]));
        let verdict = self.steps[0].query.from.as_ref().map(|_| text::verdict_line(self.verdict) + "\n" + &reasons);
        frontends.map(part).chain(verdict).collect()
    }
}
