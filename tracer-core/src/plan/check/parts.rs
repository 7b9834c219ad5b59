//! Cuts a check into its parts: pairs of nodes, outside hosts and Services.

use std::{net::SocketAddr, time::Duration};

use itertools::Itertools as _;

use super::{CheckTask, pairs::Pairs, services::ServiceBatcher, traces::InnerTrace};
use crate::{
    model::{ApiCaller, ControlPlane, DnsSetup, Labels, Pod, Protocol, Service},
    names::Name,
    plan::sources,
    recording::{Entry, Part, Recording, Role, Setup, SharedPods, StepEntry},
    target::Target,
    words::list,
};

/// They are traced one after another, and each takes seconds if it fails.
const MAX_CALLED_SERVICES: usize = 16;

/// What the API says there is to check.
pub struct Inventory {
    pub services: Vec<Service>,
    pub pods: Vec<Pod>,
    pub workloads: Vec<Scalable>,
    /// The webhooks and `APIService`s that name one of `services`.
    pub callers: Vec<(Name, ApiCaller)>,
    pub control_plane: ControlPlane,
    pub outside: Vec<OutsideHost>,
    pub dns: Option<DnsSetup>,
}

/// A `Deployment` or a `StatefulSet`.
pub struct Scalable {
    /// As `--from` spells it.
    pub name: String,
    pub namespace: String,
    /// Of its pods.
    pub labels: Labels,
    pub wants_pods: bool,
}

pub struct OutsideHost {
    pub target: Target,
    pub name: String,
    pub to: (SocketAddr, Protocol),
}

/// What the flags say.
pub struct Settings<'a> {
    /// What to type to trace this target alone.
    pub command: &'a dyn Fn(&Target) -> String,
    pub has_named_sources: bool,
    pub timeout: Duration,
    /// For each whole trace in the check.
    pub trace_timeout: Duration,
    pub is_dry_run: bool,
}

struct Cutter<'a> {
    recording: &'a Recording,
    setup: &'a Setup,
    settings: &'a Settings<'a>,
    traces: Vec<InnerTrace>,
    entries: Vec<StepEntry>,
    pods: SharedPods,
}

/// With the entries that must be recorded before the task begins.
pub fn cut(
    recording: &Recording,
    setup: &Setup,
    inventory: Inventory,
    settings: &Settings,
) -> (CheckTask, Vec<Entry>) {
    let mut udp_ports = inventory
        .services
        .iter()
        .flat_map(|service| &service.ports)
        .filter(|port| port.protocol == Protocol::Udp);
    let has_datagrams = inventory.outside.iter().any(|host| host.to.1 == Protocol::Udp)
        || udp_ports.any(|port| setup.probe_style(port.protocol, port.port).is_some());

    let mut cutter = Cutter {
        recording,
        setup,
        settings,
        traces: Vec::new(),
        entries: Vec::new(),
        pods: SharedPods::default(),
    };
    let of_services = cutter.services(&inventory);
    let mut parts = cutter.networks(of_services.last().map_or(0, |part| part.index + 1), inventory.outside);
    parts.extend(of_services);

    let Cutter { mut traces, entries, pods, .. } = cutter;
    traces.extend(inventory.dns.and_then(|dns| InnerTrace::lookups(recording, setup, dns, settings)));
    let task = CheckTask {
        parts,
        traces,
        has_datagrams,
        timeout: settings.timeout,
        is_dry_run: settings.is_dry_run,
    };
    (task, entries.into_iter().map(|entry| Entry::Step(Box::new(entry))).chain(pods.entries()).collect())
}

impl Cutter<'_> {
    fn services(&mut self, inventory: &Inventory) -> Vec<Part> {
        let mut batcher = ServiceBatcher::new(self.recording, self.setup, &inventory.pods);
        let api_servers = sources::api_servers(self.recording, &inventory.control_plane);
        let mut parts = Vec::new();
        for (index, mut service) in (0..).zip(inventory.services.iter().cloned()) {
            let idle = scaled_to_zero(&service, &inventory.workloads);
            // An alias has no endpoints of its own to lack.
            service.ports.retain(|_| service.kind != "ExternalName" && idle.is_none());
            self.entries.extend(idle.map(|workloads| StepEntry::Role(index, Role::ScaledToZero(workloads))));

            let callers = ApiCaller::of_service(&inventory.callers, &service);
            let command = (self.settings.command)(&Target::Service(Name::of(&service), None));
            let mut part = batcher.part(index, service, command);
            if !callers.is_empty() {
                part.sources.extend(api_servers.iter().cloned());
                let control_plane =
                    ControlPlane { callers, addresses: inventory.control_plane.addresses.clone() };
                self.traces.extend(InnerTrace::api_call(self.setup, &part, control_plane, self.settings));
            }
            parts.push(self.pods.share(part));
        }
        if !inventory.callers.is_empty() {
            self.entries.push(StepEntry::ControlPlane(inventory.control_plane.clone()));
        }
        if let rest @ 1.. = self.traces.len().saturating_sub(MAX_CALLED_SERVICES) {
            self.traces.truncate(MAX_CALLED_SERVICES);
            self.entries.push(StepEntry::Unchecked(format!(
                "Not tested: the API server's own calls to {rest} more Services. `nettrace svc NAME` tests one."
            )));
        }
        parts
    }

    /// Those between the nodes, and to the outside hosts.
    fn networks(&mut self, first_index: u32, outside: Vec<OutsideHost>) -> Vec<Part> {
        let pairs = Pairs::new(self.recording, self.setup);
        let mut parts = Vec::new();
        if !self.settings.has_named_sources {
            // A pair's port is closed, which `addr` would call a fault. So its command is the check's.
            parts = pairs.parts(&self.setup.command);
            let podless = pairs.nodes_without_a_pod();
            self.entries.extend((!podless.is_empty()).then(|| {
                StepEntry::Unchecked(format!(
                    "No pod runs on {} to probe from or to. Only the node itself was tried.",
                    list(podless)
                ))
            }));
        }
        for OutsideHost { target, name, to } in outside {
            parts.push((Role::Egress(name), pairs.egress_part(to, (self.settings.command)(&target))));
        }
        let numbered = (first_index..).zip(parts).map(|(index, (role, part))| {
            self.entries.push(StepEntry::Role(index, role));
            self.pods.share(Part { index, ..part })
        });
        numbered.collect()
    }
}

/// The workloads that it selects, if it has no endpoints and none of them wants a pod.
fn scaled_to_zero(service: &Service, workloads: &[Scalable]) -> Option<String> {
    let is_selected = |each: &&Scalable| {
        each.namespace == service.namespace
            && service.selector.iter().all(|(key, value)| each.labels.get(key) == Some(value))
    };
    let selected = workloads.iter().filter(is_selected).collect_vec();
    let is_idle = !selected.is_empty() && selected.iter().all(|each| !each.wants_pods);
    (is_idle && !service.selector.is_empty() && service.lacks_endpoints())
        .then(|| list(selected.iter().map(|each| &each.name)))
}
