//! What each node allows, and what each gap costs.

use std::sync::Arc;

use serde::Serialize;

use super::{BAD, GOOD, STRONG, UNSURE, json, page::Page, terminal};
use crate::{
    model::{Attachment, Connections, Fact, Hook, Host},
    recording::{HostRecord, Recording},
    words::{count, list},
};

#[derive(Serialize)]
pub struct Checkup {
    schema: u32,
    api: Check,
    nodes: Vec<NodeCheckup>,
}

#[derive(Serialize)]
struct NodeCheckup {
    node: String,
    kernel: Option<String>,
    checks: Vec<Check>,
    attachments: Vec<Attachment>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    /// What a trace loses by it.
    cost: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Partial,
    Missing,
}

impl Check {
    fn new(name: &'static str, result: Result<String, String>, cost: &'static str) -> Self {
        match result {
            Ok(detail) => Self { name, status: Status::Ok, detail, cost: None },
            Err(detail) => Self { name, status: Status::Missing, detail, cost: Some(cost) },
        }
    }
}

impl Checkup {
    /// `context` is the kubeconfig's, or why the API did not answer.
    pub fn of(recording: &Recording, context: Result<String, String>, local_node: Option<String>) -> Self {
        let place = local_node.map_or("this machine is not one of its nodes".to_owned(), |node| {
            format!("this machine is node {node}")
        });
        let cost = "Services are read from kube-proxy's rules, and the pod and node commands do not work.";
        let nodes = recording.hosts.iter().map(|(name, record)| NodeCheckup {
            node: name.clone(),
            kernel: record.host.as_ref().map(|host| host.kernel.clone()),
            checks: checks(record, recording.connections.by_host.get(name).map(Arc::as_ref)),
            attachments: record.attachments.clone(),
        });
        Self {
            schema: 1,
            api: Check::new("API", context.map(|context| format!("context {context}; {place}")), cost),
            nodes: nodes.collect(),
        }
    }

    pub fn can_trace(&self) -> bool {
        self.nodes.iter().all(|node| node.checks[0].status == Status::Ok)
    }
}

fn checks(record: &HostRecord, connections: Option<&Connections>) -> Vec<Check> {
    let pods = record.host.as_ref().map_or(0, |host| host.pods.len());
    let started = record.blind.clone().map_or(Ok(format!("runs, and sees {}", count(pods, "pod"))), Err);
    let agent = Check::new(
        "agent",
        started,
        "Nothing can be traced here. Faults that the API shows are still found.",
    );
    if record.blind.is_some() {
        return vec![agent];
    }
    let hooks = |name, hook, cost| {
        let (held, failed): (Vec<&Attachment>, Vec<&Attachment>) = record
            .attachments
            .iter()
            .filter(|each| each.hook == hook)
            .partition(|each| each.failure.is_none());
        let reasons = list(failed.iter().filter_map(|each| each.failure.as_ref()));
        match (&held[..], &failed[..]) {
            ([], []) => Check::new(name, Err("nothing to attach to".to_owned()), cost),
            ([], _) => Check::new(name, Err(reasons), cost),
            (_, []) => Check::new(name, Ok(list(held.iter().map(|each| &each.target))), cost),
            _ => Check {
                status: Status::Partial,
                ..Check::new(
                    name,
                    Err(format!("not {}: {reasons}", list(failed.iter().map(|each| &each.target)))),
                    cost,
                )
            },
        }
    };
    let why_no_delivery = record
        .attachments
        .iter()
        .find(|each| each.hook == Hook::Cgroup)
        .and_then(|each| each.failure.clone());
    let delivery = if record.sees_udp_delivery() {
        Ok("seen at the socket".to_owned())
    } else {
        Err(why_no_delivery.unwrap_or_default())
    };
    let others = record.host.as_deref().into_iter().flat_map(Host::other_data_paths).collect::<Vec<_>>();
    let mut proxy = record.facts.values().flatten().map(|fact| match fact {
        Fact::ProxyRules(rules) if !rules.backends.is_empty() => {
            Ok(format!("kube-proxy's are in {}", list(&rules.backends)))
        }
        Fact::Unknown(why) => Err(why.clone()),
        _ if others.is_empty() => Err("kube-proxy has none in iptables, nftables or IPVS".to_owned()),
        _ => Err(format!("there are none to read, and {} may handle Services here", list(&others))),
    });
    vec![
        agent,
        hooks(
            "tracepoints",
            Hook::Tracepoint,
            "Traces are reduced to devices, firewall rules and the node's state. Other drops go unseen, and \
             are inconclusive.",
        ),
        hooks(
            "drop reasons",
            Hook::DropReasons,
            "Drops are known only by function. The causes found are the same, with less evidence.",
        ),
        hooks("TC programs", Hook::Tc, "With some network cards, a packet's arrival on the node is missed."),
        hooks(
            "kprobes",
            Hook::Kprobe,
            "-v shows fewer steps inside the node, and a drop by netfilter that no traced rule explains \
             stays inferred.",
        ),
        hooks("rule trace", Hook::RuleTrace, "A firewall's drop is found, but its rule is not named."),
        Check::new(
            "UDP delivery",
            delivery,
            "A silent UDP server counts as reached when its namespace receives the packet and drops nothing.",
        ),
        observer(connections),
        Check::new("data path", Ok(data_path(record)), ""),
        Check::new(
            "Service rules",
            proxy.next().unwrap_or(Err("not read".to_owned())),
            "Services can be traced only with the API, and stale rules are found only when a probe meets \
             them.",
        ),
    ]
}

fn observer(connections: Option<&Connections>) -> Check {
    let result = match connections.map(|sums| &sums.polled_because) {
        Some(None) => Ok("each is seen when it ends".to_owned()),
        Some(Some(why)) => Err(why.clone()),
        None => Err("not read".to_owned()),
    };
    let cost = "`app` and `watch` only poll sockets, and miss short connections, refusals and resets.";
    Check::new("connections", result, cost)
}

fn data_path(record: &HostRecord) -> String {
    let links = record.host.as_deref().into_iter().flat_map(|host| &host.netns.links).filter(|link| link.up);
    let tunnels = links.filter_map(|link| Some(format!("{} ({})", link.encapsulation?.name(), link.name)));
    let parts: Vec<String> =
        tunnels.chain(record.host.as_deref().into_iter().flat_map(Host::other_data_paths)).collect();
    if parts.is_empty() { "plain routing".to_owned() } else { list(parts) }
}

pub fn json(checkup: &Checkup) -> String {
    json::document(checkup)
}

pub fn text(checkup: &Checkup, width: usize) -> String {
    let mut page = Page::default();
    let write = |page: &mut Page, check: &Check| {
        let (style, word) = match check.status {
            Status::Ok => (GOOD, "  ok"),
            Status::Partial => (UNSURE, "  partial"),
            Status::Missing => (BAD, "  missing"),
        };
        page.paragraph(style, word, &format!("{}: {}", check.name, check.detail));
        check.cost.iter().for_each(|cost| page.paragraph(style, "", cost));
    };
    page.line(&[(STRONG, "cluster".to_owned())]);
    write(&mut page, &checkup.api);
    for node in &checkup.nodes {
        page.gap();
        page.line(&[(
            STRONG,
            node.kernel.as_ref().map_or(node.node.clone(), |kernel| format!("{}, Linux {kernel}", node.node)),
        )]);
        node.checks.iter().for_each(|check| write(&mut page, check));
    }
    terminal::render(&page, width)
}
