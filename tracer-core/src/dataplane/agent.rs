//! The daemon that programs a data plane on one node: its state, and how to restart it.

use super::{NodeView, Remedy};
use crate::{
    case::Case,
    case::proposal::{Edits, Proposal},
    model::{Daemon, Labels, Statement, SystemPod, Topic},
    words::quote,
};

/// k3s has kube-proxy, flannel and a policy controller in its one process.
pub const K3S: [&str; 3] = ["k3s-server", "k3s-agent", "k3s"];

pub struct Agent {
    pub name: &'static str,
    /// Its pod has one of these.
    pub labels: &'static [(&'static str, &'static str)],
    pub processes: &'static [&'static str],
    /// The processes of distributions that have it built in.
    pub built_into: &'static [&'static str],
    pub bgp_speakers: &'static [&'static str],
}

impl Agent {
    pub const fn new(
        name: &'static str,
        labels: &'static [(&'static str, &'static str)],
        processes: &'static [&'static str],
    ) -> Self {
        Self { name, labels, processes, built_into: &[], bgp_speakers: &[] }
    }

    pub fn has_labels(&self, labels: &Labels) -> bool {
        self.labels.iter().any(|&(key, value)| labels.get(key).is_some_and(|own| own == value))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Policies,
    Routes,
    Services,
}

pub struct AgentState<'a> {
    pub name: &'static str,
    pub node: &'a str,
    pub pod: Option<&'a SystemPod>,
    process: Option<&'a Daemon>,
    is_built_in: bool,
    /// Both the node's pods and its processes were read.
    is_fully_read: bool,
}

impl<'a> AgentState<'a> {
    pub fn of(agent: &'static Agent, node: &NodeView<'a>) -> Self {
        let pods = node.recording.cni.pods.get(node.name);
        let own = pods.into_iter().flatten().filter(|pod| agent.has_labels(&pod.labels));
        // During a rollout the old pod is still listed.
        let pod = own.min_by_key(|pod| pod.unready.is_some());
        let process = node.process(agent.processes);
        let host = node.process(agent.built_into).filter(|_| pod.is_none() && process.is_none());
        Self {
            name: agent.name,
            node: node.name,
            pod,
            process: process.or(host),
            is_built_in: host.is_some(),
            is_fully_read: pods.is_some() && node.recording.daemons(node.name).is_some(),
        }
    }

    /// What its pod says, if that was asked.
    pub fn statement<'c>(&self, case: &Case<'c>) -> Option<&'c Statement> {
        self.pod.and_then(|pod| case.recording.statement(&Topic::pod_named(&pod.namespace, &pod.name)))
    }

    pub const fn is_found(&self) -> bool {
        self.pod.is_some() || self.process.is_some()
    }

    pub const fn is_absent(&self) -> bool {
        self.is_fully_read && !self.is_found()
    }

    pub fn is_down(&self) -> bool {
        self.is_absent()
            || self.pod.is_some_and(|pod| pod.unready.is_some())
            || self.process.is_some_and(|process| process.is_stopped)
    }

    pub fn evidence(&self) -> Option<String> {
        let Self { name, node, .. } = self;
        let is_stopped = self.process.is_some_and(|process| process.is_stopped);
        let process = match self.process {
            Some(_) if is_stopped => ", and its process is stopped by a signal",
            None if self.is_fully_read => ", and no process of that name runs",
            _ => "",
        };
        Some(match (self.pod, self.process) {
            (Some(pod), _) => {
                let state =
                    pod.unready.as_ref().map_or("is ready".to_owned(), |why| format!("is not ready ({why})"));
                format!("{name}'s pod on {node}, {}/{}, {state}{process}", pod.namespace, pod.name)
            }
            (None, Some(host)) if self.is_built_in => {
                format!("{name} on {node} is part of {}{process}", host.name)
            }
            (None, Some(_)) if is_stopped => format!("{name} on {node} is stopped by a signal"),
            _ if self.is_absent() => format!("{node} has no pod and no process of {name}"),
            _ => return None,
        })
    }

    /// Has no command where a restart is not known to help.
    pub fn restart(&self, case: &Case) -> Remedy {
        let name = self.name;
        let unit = self.process.and_then(|process| process.unit.as_deref());
        let remedy = match (self.pod, self.process, unit) {
            (Some(pod), ..) => self.restart_pod(case, pod),
            (None, Some(_), Some(unit)) => Remedy {
                commands: vec![Proposal::repair(
                    Edits::Restart,
                    format!("systemctl restart {}", quote(unit)),
                )],
                ..Remedy::advice(format!(
                    "Read its log with `journalctl -u {}`, and restart that service. Running pods stay:",
                    quote(unit)
                ))
            },
            _ if self.is_absent() => Remedy::advice(format!(
                "Get {name} running there. `{} get daemonsets -A` shows whether it is meant to run on every \
                 node.",
                case.setup.kubectl
            )),
            _ => Remedy::advice(format!("Restart {name} there.")),
        };
        Remedy { evidence: self.evidence().into_iter().collect(), ..remedy }
    }

    fn restart_pod(&self, case: &Case, pod: &SystemPod) -> Remedy {
        let kubectl = |verb: &str| case.kubectl(&pod.namespace, &format!("{verb} {}", quote(&pod.name)));
        let why = pod.unready.as_deref().unwrap_or_default();
        if why.contains("CrashLoop") {
            return Remedy::advice(format!(
                "{} keeps failing, so a restart will not help. Mend what makes it end.",
                self.name
            ));
        }
        if ["Image", "Error", "Pending"].iter().any(|word| why.contains(word)) {
            return Remedy::advice(format!("Mend what keeps {} from starting there.", self.name));
        }
        let advice = format!("Restart {}", self.name);
        match self.process {
            _ if !pod.is_static => Remedy {
                commands: vec![Proposal::repair(Edits::Restart, kubectl("delete pod")).through_api()],
                ..Remedy::advice(format!("{advice}:"))
            },
            Some(process) => Remedy {
                commands: vec![Proposal::repair(
                    Edits::Restart,
                    format!("pkill -KILL --ns $$ --nslist net -x {}", quote(&process.name)),
                )],
                ..Remedy::advice(format!(
                    "{advice}. Deleting a static pod does nothing, but the kubelet starts its process again:"
                ))
            },
            None => Remedy::advice(format!("{advice}. It is a static pod, which the kubelet there runs.")),
        }
    }
}
