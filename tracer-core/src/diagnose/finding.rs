//! Findings and notes, and how many explanations of one fault become one finding.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools as _;
use serde::Serialize;

use crate::{journey::Journey, model::ProbeId, words::list};

const MAX_EVIDENCE: usize = 8;

/// The codes are fixed. Each has an entry in `docs/causes.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(test, derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    BadChecksum,
    BpfDrop,
    BridgeNetfilterOff,
    CidrMismatch,
    CidrOverlap,
    ConnectionReset,
    ConntrackClash,
    ConntrackFull,
    Firewall,
    ForwardingOff,
    HairpinOff,
    KernelDrop,
    LinkDown,
    ListenQueueFull,
    LostBetweenNodes,
    Misrouted,
    MissingServiceRules,
    Mtu,
    NeighbourTableFull,
    NeighbourUnreachable,
    NetworkPolicy,
    NoEndpoints,
    NoLocalEndpoints,
    NoRoute,
    NotListening,
    OverlayMisconfigured,
    RpFilter,
    StaleConntrack,
    StaleServiceRules,
    WrongNodeAddress,
}

impl Cause {
    pub const fn is_kube_proxys(self) -> bool {
        matches!(self, Self::MissingServiceRules | Self::StaleServiceRules)
    }

    pub fn code(self) -> String {
        serde_json::to_value(self).ok().and_then(|code| Some(code.as_str()?.to_owned())).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// Seen happen to the packet.
    Observed,
    /// Concluded from the state of a node or the API.
    Inferred,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FixCommand {
    /// Where to run it, as root. `None` for wherever kubectl works.
    pub node: Option<String>,
    pub run: String,
}

#[derive(Debug)]
pub struct Finding {
    pub cause: Cause,
    /// Where the fix goes. `None` for a fault in an API object or between nodes.
    pub node: Option<String>,
    pub nodes: Vec<String>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub advice: String,
    pub commands: Vec<FixCommand>,
    pub basis: Basis,
    /// Those that it explains, the most telling first.
    pub probes: Vec<ProbeId>,
    /// The parts of a check or a watch that it explains.
    pub parts: Vec<u32>,
}

impl Finding {
    /// The commands under headings such as "On a and b:". Nodes that need the same share one.
    pub fn command_groups(&self) -> Vec<(Option<String>, Vec<&str>)> {
        let of = |node: &Option<String>| {
            self.commands.iter().filter(|each| each.node == *node).map(|each| each.run.as_str()).collect_vec()
        };
        let nodes = self.commands.iter().map(|each| &each.node).unique().sorted().collect_vec();
        let groups = nodes
            .iter()
            .map(|node| of(node))
            .unique_by(|runs| runs.iter().copied().sorted().collect_vec())
            .map(|runs| {
                let alike = nodes
                    .iter()
                    .filter(|node| of(node).into_iter().sorted().eq(runs.iter().copied().sorted()));
                let names = alike.filter_map(|node| node.as_ref()).collect_vec();
                let named = if names.len() > 2 { names.iter().join(", ") } else { list(&names) };
                ((!names.is_empty()).then(|| format!("On {named}:")), runs)
            });
        groups.collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    pub code: &'static str,
    pub summary: String,
    /// A command that would find out more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// A probe whose path shows it.
    #[serde(skip)]
    pub probe: Option<ProbeId>,
}

impl Note {
    pub fn new(code: &'static str, summary: impl Into<String>) -> Self {
        Self { code, summary: summary.into(), next: None, probe: None }
    }

    pub fn next(self, command: impl Into<String>) -> Self {
        Self { next: Some(command.into()), ..self }
    }
}

pub enum Explanation {
    Fault(Box<Blame>),
    ByDesign(Note),
}

/// One rule's account of one probe.
#[derive(Clone)]
pub struct Blame {
    cause: Cause,
    key: String,
    /// Stands in for the key where several faults are to be told as one.
    group: Option<String>,
    part: Option<u32>,
    node: Option<String>,
    involved: Vec<String>,
    what: String,
    evidence: Vec<String>,
    advice: String,
    /// Who gains access to what through the commands.
    exposed: Vec<(String, String)>,
    commands: Vec<FixCommand>,
    basis: Basis,
    probe: Option<(ProbeId, usize)>,
}

impl Blame {
    /// `what` continues the sentence "On <nodes>, …".
    pub fn on(node: &str, cause: Cause, what: impl Into<String>) -> Self {
        Self { node: Some(node.to_owned()), ..Self::elsewhere(cause, what) }
    }

    /// For a fault in an API object or between nodes. `what` is a whole sentence.
    pub fn elsewhere(cause: Cause, what: impl Into<String>) -> Self {
        let what = what.into();
        let (involved, evidence, commands) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            cause,
            key: what.clone(),
            group: None,
            part: None,
            node: None,
            involved,
            what,
            evidence,
            advice: String::new(),
            exposed: Vec::new(),
            commands,
            basis: Basis::Observed,
            probe: None,
        }
    }

    /// Blames with the same cause and key are one fault. The default key is the wording.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: key.into(), ..self }
    }

    pub fn involving(mut self, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.involved.extend(nodes.into_iter().map(Into::into));
        self
    }

    pub fn evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn advice(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    pub fn opening(mut self, what: String, to_whom: String) -> Self {
        self.exposed.push((to_whom, what));
        self
    }

    /// Commands for the node that is blamed.
    pub fn run(self, commands: impl IntoIterator<Item = String>) -> Self {
        let node = self.node.clone();
        self.run_on(node.as_deref(), commands)
    }

    pub fn run_on(mut self, node: Option<&str>, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands
            .extend(commands.into_iter().map(|run| FixCommand { node: node.map(str::to_owned), run }));
        self
    }

    pub fn observed_if(self, was_seen: bool) -> Self {
        Self { basis: if was_seen { Basis::Observed } else { Basis::Inferred }, ..self }
    }

    pub fn inferred(self) -> Self {
        self.observed_if(false)
    }

    /// A translated probe shows more of the story, and a longer path more again.
    pub fn explaining(self, journey: &Journey) -> Self {
        let nodes = journey.hops.iter().map(|hop| hop.node).unique().count();
        let weight = 4 * usize::from(journey.dnat().is_some())
            + 4 * usize::from(journey.probe.aim.is_frontend())
            + nodes.min(3);
        Self { probe: Some((journey.probe.id, weight)), ..self }
    }

    pub fn in_part(self, part: Option<u32>) -> Self {
        Self { part, ..self }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.cause, &self.key, &self.node) == (other.cause, &other.key, &other.node)
    }

    fn fault(&self) -> (Cause, String) {
        (self.cause, self.group.as_ref().unwrap_or(&self.key).clone())
    }

    #[expect(clippy::unnecessary_wraps, reason = "it ends every rule, and rules return options")]
    pub fn found(self) -> Option<Explanation> {
        Some(Explanation::Fault(Box::new(self)))
    }
}

pub fn merge(blames: Vec<Blame>) -> Vec<Finding> {
    let keys = blames.iter().map(Blame::fault).unique().collect_vec();
    let mut groups = blames.into_iter().into_group_map_by(Blame::fault);
    let findings = keys.iter().filter_map(|key| groups.remove(key)).map(finding);
    findings.sorted_by_key(|finding| Reverse(finding.probes.len())).collect()
}

/// For many Services: one cause on the same nodes is one finding, whichever addresses it hits.
/// What is wrong with one Service's own pods or objects stays apart.
pub fn merge_by_node(mut blames: Vec<Blame>) -> Vec<Finding> {
    const OF_ONE_SERVICE: [Cause; 5] = [
        Cause::ListenQueueFull,
        Cause::NetworkPolicy,
        Cause::NoEndpoints,
        Cause::NoLocalEndpoints,
        Cause::NotListening,
    ];
    let nodes = blames.iter().filter_map(|blame| Some((blame.fault(), blame.node.clone()?))).into_group_map();
    let nodes: HashMap<(Cause, String), String> =
        nodes.into_iter().map(|(fault, nodes)| (fault, nodes.iter().sorted().dedup().join(" "))).collect();
    for blame in &mut blames {
        blame.group = if OF_ONE_SERVICE.contains(&blame.cause) && blame.node.is_some() {
            // Services in front of the same pod share its fault.
            Some(blame.what.clone())
        } else {
            nodes.get(&blame.fault()).cloned()
        };
    }
    merge(blames)
}

fn finding(mut blames: Vec<Blame>) -> Finding {
    let counts = blames.iter().filter_map(|blame| blame.node.clone()).counts();
    blames.sort_by_key(|blame| {
        let count = blame.node.as_ref().map_or(0, |node| counts[node]);
        (Reverse(count), blame.node.clone(), blame.basis, Reverse(blame.probe.map(|(_, weight)| weight)))
    });
    let first = &blames[0];
    let blamed = blames.iter().filter_map(|blame| blame.node.clone()).unique().collect_vec();
    let involved = blames.iter().flat_map(|blame| blame.involved.iter().cloned()).sorted();
    Finding {
        cause: first.cause,
        node: first.node.clone(),
        summary: if first.node.is_some() {
            format!("On {}, {}", list(blamed.iter().sorted()), first.what)
        } else {
            first.what.clone()
        },
        nodes: blamed.into_iter().chain(involved).unique().collect(),
        // Each node's best account, before any node's second.
        evidence: (blames
            .iter()
            .unique_by(|blame| (&blame.node, &blame.involved, &blame.key))
            .flat_map(|blame| &blame.evidence))
        .unique()
        .take(MAX_EVIDENCE)
        .cloned()
        .collect(),
        advice: [first.advice.clone()].into_iter().chain(exposure(&blames)).join(" "),
        commands: blames.iter().flat_map(|blame| blame.commands.iter().cloned()).unique().collect(),
        basis: blames.iter().map(|blame| blame.basis).min().unwrap_or(Basis::Inferred),
        probes: blames.iter().filter_map(|blame| blame.probe).map(|(id, _)| id).collect(),
        parts: blames.iter().filter_map(|blame| blame.part).unique().collect(),
    }
}

/// Of all nodes' commands together, which can differ in how much they open.
fn exposure(blames: &[Blame]) -> impl Iterator<Item = String> {
    let exposed = blames.iter().flat_map(|blame| blame.exposed.iter().cloned()).unique();
    let by_client = exposed.into_group_map().into_iter().sorted();
    by_client.map(|(to_whom, opened)| format!("This opens {} to {to_whom}.", list(opened.iter().sorted())))
}
