//! Cuts a check into its parts: pairs of nodes, outside hosts and Services.

use itertools::Itertools as _;
use nettrace_core::{
    model::{ApiCaller, ControlPlane, DnsSetup, Pod, Protocol, Service},
    names::Name,
    plan::{pairs::Pairs, services::ServiceBatcher},
    recording::{Mode, Part, Recording, Role, Setup, SharedPods, StepEntry},
    target::Target,
    words::list,
};

use super::{scope::OutsideHost, traces::Trace};
use crate::{cluster::workloads::Scalable, flags::Flags, resolve::control_plane, run::command_line};

/// One after another, and each takes seconds if it fails.
const MAX_DIALLED: usize = 16;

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

#[derive(Default)]
pub struct Parts {
    pub of_services: Vec<Part>,
    pub others: Vec<Part>,
    pub traces: Vec<Trace>,
    /// To be recorded before the parts are opened.
    pub entries: Vec<StepEntry>,
    pub pods: SharedPods,
}

pub fn cut(recording: &Recording, setup: &Setup, inventory: Inventory, flags: &Flags) -> Parts {
    let mut parts = Parts::default();
    parts.add_services(recording, setup, &inventory, flags);
    parts.traces.extend(inventory.dns.and_then(|dns| Trace::lookups(recording, setup, dns, flags)));
    let pairs = Pairs::new(recording, setup);
    // A pair's port is closed, which `addr` would call a fault.
    let again = command_line::nettrace(Mode::Check, &Target::Everything, flags);
    let between_nodes = if flags.from.is_empty() { pairs.parts(&again) } else { Vec::new() };
    let podless = pairs.nodes_without_a_pod();
    if !podless.is_empty() && flags.from.is_empty() {
        parts.entries.push(StepEntry::Unchecked(format!(
            "No pod runs on {} to probe from or to. Only the node itself was tried.",
            list(podless)
        )));
    }
    let outside = inventory.outside.into_iter().map(|OutsideHost { target, name, to }| {
        (Role::Egress(name), pairs.egress_part(to, command_line::nettrace(Mode::Trace, &target, flags)))
    });
    let first = parts.of_services.last().map_or(0, |part| part.index + 1);
    for (index, (role, part)) in (first..).zip(between_nodes.into_iter().chain(outside)) {
        parts.entries.push(StepEntry::Role(index, role));
        parts.others.push(parts.pods.share(Part { index, ..part }));
    }
    parts
}

impl Parts {
    fn add_services(&mut self, recording: &Recording, setup: &Setup, inventory: &Inventory, flags: &Flags) {
        let mut batcher = ServiceBatcher::new(recording, setup, &inventory.pods);
        let api_servers = control_plane::sources(recording, &inventory.control_plane);
        let called = (&inventory.callers[..], &inventory.control_plane);
        let mut dials = 0;
        for (index, mut service) in (0..).zip(inventory.services.iter().cloned()) {
            let (name, idle) = (Name::of(&service), scaled_to_zero(&service, &inventory.workloads));
            // An alias has no endpoints of its own to lack.
            service.ports.retain(|_| service.kind != "ExternalName" && idle.is_none());
            self.entries.extend(idle.map(|workloads| StepEntry::Role(index, Role::ScaledToZero(workloads))));
            let is_called = inventory.callers.iter().any(|(called, caller)| {
                *called == name
                    && service
                        .ports
                        .iter()
                        .any(|port| (port.protocol, port.port) == (Protocol::Tcp, caller.port))
            });
            let command = command_line::nettrace(Mode::Trace, &Target::Service(name, None), flags);
            let mut part = batcher.part(index, service, command);
            part.sources.extend(api_servers.iter().filter(|_| is_called).cloned());
            if api_servers.is_empty()
                && let Some(trace) = Trace::dials(setup, &part, called, flags)
            {
                dials += 1;
                self.traces.extend((dials <= MAX_DIALLED).then_some(trace));
            }
            self.of_services.push(self.pods.share(part));
        }
        if inventory.callers.is_empty() {
            return;
        }
        self.entries.push(StepEntry::ControlPlane(inventory.control_plane.clone()));
        if let rest @ 1.. = dials.saturating_sub(MAX_DIALLED) {
            self.entries.push(StepEntry::Unchecked(format!(
                "Not tested: the API server's own calls to {rest} more Services. `nettrace svc NAME` has it \
                 dial one."
            )));
        }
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
