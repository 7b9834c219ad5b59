//! Random changes that no rule was written for. Plain clients say whether the Service still works.

mod changes;

use std::{collections::BTreeMap, fmt, sync::Mutex};

use anyhow::Result;
use fastrand::Rng;
use itertools::{Itertools as _, iproduct};

use self::changes::{Change, Site};
use crate::{
    answer::{Answer, Finding},
    client::Client,
    lab::{Lab, NODES},
    sandbox::with_lab,
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Score {
    /// The clients work, and the verdict is healthy.
    Works,
    /// A client failed before the trace, and works after it, as when a stale neighbour entry has expired.
    Healed,
    /// A finding names the rule, route, setting, entry, queue or address that was changed.
    Named,
    /// A finding is at a changed node, and does not name the change.
    NodeOnly,
    Inconclusive,
    FalselyHealthy,
    FalseAlarm,
    WrongNode,
}

#[derive(Default)]
pub struct Tally(BTreeMap<Score, u64>);

impl Tally {
    fn count(&self, scores: &[Score]) -> u64 {
        scores.iter().filter_map(|score| self.0.get(score)).sum()
    }

    pub fn meets_the_target(&self) -> bool {
        let failing = self.count(&[Score::Named, Score::NodeOnly, Score::Inconclusive]);
        self.count(&[Score::FalselyHealthy, Score::FalseAlarm, Score::WrongNode]) == 0
            && self.count(&[Score::Named]) * 100 >= failing * 90
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            (Score::Works, "working, and called healthy"),
            (Score::FalseAlarm, "working, and not called healthy"),
            (Score::Healed, "failing before the trace, and working after it"),
            (Score::Named, "failing, and the change is named"),
            (Score::NodeOnly, "failing, and only its node is named"),
            (Score::Inconclusive, "failing, and inconclusive"),
            (Score::FalselyHealthy, "failing, and called healthy"),
            (Score::WrongNode, "failing, and an unchanged node is blamed"),
        ];
        write!(out, "{} runs", self.0.values().sum::<u64>())?;
        rows.iter().try_for_each(|&(score, words)| write!(out, "\n{:>5}  {words}", self.count(&[score])))
    }
}

#[derive(Clone, Copy, Debug)]
enum Scope {
    Node,
    Pod,
    /// The same change on each.
    AllNodes,
}

/// One lab after its changes.
struct Trial {
    scope: Scope,
    /// Those that were changed, or whose pod was.
    nodes: Vec<String>,
    changes: Vec<Change>,
    /// The first client that fails, with its error.
    failure: Option<String>,
    /// The trace named no fault, and every client works after it.
    has_healed: bool,
    answer: Answer,
}

pub fn run(first_seed: u64, runs: u64, jobs: usize) -> Result<Tally> {
    crate::chaos::each_seed(first_seed, runs, jobs, one)
}

fn one(seed: u64, tally: &Mutex<Tally>) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let trial = with_lab(World::draw(rng.u64(..1 << 40)), |lab| {
        let trial = Trial::run(lab, rng)?;
        lab.keep_recording(&format!("unlisted-{seed}"))?;
        Ok(trial)
    })?;
    let score = trial.score();
    *tally.lock().expect("no holder panics").0.entry(score).or_default() += 1;

    let scripts = trial.changes.iter().map(|change| &change.script).unique().join("; ");
    println!("{seed:>6}  {:<15} {:<9} {scripts}", format!("{score:?}"), format!("{:?}", trial.scope));
    if score > Score::Named {
        let details = format!(
            "on {}; {}\n{}",
            trial.nodes.join(", "),
            trial.failure.unwrap_or_default(),
            trial.answer.digest()
        );
        println!("        {}", details.replace('\n', "\n        "));
    }
    Ok(())
}

impl Trial {
    fn run(lab: &Lab, rng: &mut Rng) -> Result<Self> {
        let scope = [Scope::Node, Scope::Node, Scope::Pod, Scope::AllNodes][rng.usize(..4)];
        let nodes = match scope {
            Scope::AllNodes => NODES.to_vec(),
            _ if rng.bool() => vec![lab.backend().node],
            _ => vec![NODES[rng.usize(..NODES.len())]],
        };
        let mut changes = Vec::new();
        for _ in 0..rng.usize(1..3) {
            let distance = rng.usize(1..NODES.len());
            let seed = rng.u64(..);
            changes.extend(nodes.iter().map(|&node| {
                let peer = (node + distance) % NODES.len();
                let site = if matches!(scope, Scope::Pod) {
                    Site::pod(lab, node, peer)
                } else {
                    Site::node(lab, node, peer)
                };
                site.draw(&mut Rng::with_seed(seed))
            }));
        }
        // The kernel refuses some, such as a bridge port's setting on a device that is none.
        changes.retain(|change| change.netns.sh(&change.script).is_ok());

        let failure = first_failure(lab);
        let answer = lab.trace(&lab.svc())?;
        let has_healed = failure.is_some() && answer.verdict != "broken" && first_failure(lab).is_none();
        let nodes = nodes.into_iter().map(|node| lab.name(node)).collect();
        Ok(Self { scope, nodes, changes, failure, has_healed, answer })
    }

    fn score(&self) -> Score {
        let findings = &self.answer.findings;
        match (self.failure.is_some(), self.answer.verdict.as_str()) {
            (false, "healthy") => Score::Works,
            (false, _) => Score::FalseAlarm,
            _ if self.has_healed => Score::Healed,
            (true, "healthy") => Score::FalselyHealthy,
            (true, "inconclusive") => Score::Inconclusive,
            _ if findings.iter().any(|finding| self.blames_unchanged_node(finding)) => Score::WrongNode,
            _ if findings.iter().any(|finding| self.names_a_change(finding)) => Score::Named,
            _ => Score::NodeOnly,
        }
    }

    /// A finding between nodes names both ends, of which one may be unchanged.
    fn blames_unchanged_node(&self, finding: &Finding) -> bool {
        let mut are_changed = finding.nodes.iter().map(|node| self.nodes.contains(node));
        if finding.node.is_some() { are_changed.contains(&false) } else { !are_changed.contains(&true) }
    }

    fn names_a_change(&self, finding: &Finding) -> bool {
        let text = finding.text();
        self.changes.iter().any(|change| change.marks.iter().all(|mark| text.contains(mark)))
    }
}

fn first_failure(lab: &Lab) -> Option<String> {
    clients(lab)
        .iter()
        .find_map(|client| Some(format!("{} to {}: {}", client.from.0, client.to, client.check().err()?)))
}

/// Each node, a pod on each, and each of the Service's pods, to all that is meant for them.
fn clients(lab: &Lab) -> Vec<Client> {
    let pods =
        NODES.iter().map(|&node| lab.shell_pod(node)).chain(lab.backends().cloned()).map(|pod| pod.netns);
    let nodes = NODES.map(|node| lab.node(node));
    let inside = lab.backends().map(|pod| lab.endpoint(pod)).chain([lab.cluster_ip()]).collect_vec();
    let calls = iproduct!(pods.chain(nodes.clone()), inside)
        .chain(iproduct!(nodes, NODES.map(|node| lab.node_port(node))));
    // The Service's own addresses lead to each backend by chance.
    let is_direct = |to| lab.backends().count() == 1 || lab.backends().any(|pod| lab.endpoint(pod) == to);
    let tries = |to| if is_direct(to) { 1 } else { 10 };
    calls.map(|(from, to)| Client { tries: tries(to), ..Client::new(&from, to) }).collect()
}
