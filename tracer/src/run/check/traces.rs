//! What a check tests by a whole trace: the pods' own look-ups, and the calls of an API server that has no agent.

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    dns::survey::CONTROL_NAME,
    model::{ApiCaller, ControlPlane, DnsSetup, Goal, HostName, Subject},
    names::Name,
    plan,
    protocol::Request,
    recording::{Entry, Mode, Part, Recording, Setup, StepEntry},
    target::Target,
};
use tokio::time::Instant;
use tracer_ebpf::dns::MAX_NAMES;

use super::scope::OutsideHost;
use crate::{
    cluster::Api,
    collector::Fleet,
    flags::Flags,
    progress::Progress,
    resolve::{names, target::rules_of},
    run::{api_server, command_line, steps::Steps},
};

/// As many as have their pods listed.
const MAX_RESOLVING_NODES: usize = 64;

pub struct Trace {
    title: String,
    setup: Setup,
    kind: Kind,
}

enum Kind {
    Lookups(DnsSetup),
    Dials(ControlPlane),
}

/// One name of the cluster's, and the first few of `--egress`. `None` if the cluster has no DNS.
pub async fn names_to_resolve(api: &Api, outside: &[OutsideHost]) -> Option<DnsSetup> {
    let named = outside.iter().filter_map(|each| match &each.target {
        Target::Address { host, .. } if host.parse::<std::net::IpAddr>().is_err() => Some(host.as_str()),
        _ => None,
    });
    // One more name tests the upstream.
    let all = [CONTROL_NAME].into_iter().chain(named).unique().take(MAX_NAMES - 1);
    let mut dns = DnsSetup {
        names: all.map(|name| HostName { name: name.to_owned(), record: None }).collect(),
        outside_name: Some(names::upstream_test()),
        ..DnsSetup::default()
    };
    names::look_up(api, &mut dns).await.ok()?;
    dns.has_cluster_dns.then_some(dns)
}

fn of(check: &Setup, subject: Subject, target: &Target, flags: &Flags) -> Setup {
    let command = command_line::nettrace(Mode::Trace, target, flags);
    Setup { subject, sources: Vec::new(), command, mode: Mode::Trace, ..check.clone() }
}

impl Trace {
    /// `None` if there is no pod to ask from.
    pub fn lookups(recording: &Recording, check: &Setup, dns: DnsSetup, flags: &Flags) -> Option<Self> {
        let (name, cluster) = (dns.names.first()?.clone(), check.subject.cluster.clone());
        let sources = if flags.from.is_empty() {
            plan::sources::resolving(recording, &cluster, &dns, &[], false, MAX_RESOLVING_NODES)
        } else {
            check.sources.clone()
        };
        // A pod that has opted out of the cluster's DNS is right not to know its names.
        let is_client = |name: &str| {
            cluster
                .pods
                .iter()
                .find(|pod| pod.full_name() == name)
                .is_some_and(|pod| pod.dns.as_ref().is_none_or(|spec| spec.uses_cluster_dns()))
        };
        let sources = sources.into_iter().filter(|source| is_client(&source.name)).collect_vec();
        let subject = Subject { goal: Goal::Name { name: name.clone(), port: None }, service: None, cluster };
        let setup = Setup { sources, ..of(check, subject, &Target::Dns(name), flags) };
        (!setup.sources.is_empty()).then(|| Self {
            title: "the pods' look-ups".to_owned(),
            setup,
            kind: Kind::Lookups(dns),
        })
    }

    /// `None` unless the API server calls that part's Service, and it has an endpoint.
    pub fn dials(
        check: &Setup,
        part: &Part,
        (callers, plane): (&[(Name, ApiCaller)], &ControlPlane),
        flags: &Flags,
    ) -> Option<Self> {
        let service = part
            .subject
            .service
            .as_ref()
            .filter(|service| !service.ports.is_empty() && !service.lacks_endpoints())?;
        let callers = crate::resolve::control_plane::callers_of(callers.to_vec(), Some(service));
        (!callers.is_empty()).then(|| Self {
            title: format!("the API server's call to {}", service.full_name()),
            setup: of(check, part.subject.clone(), &Target::Service(Name::of(service), None), flags),
            kind: Kind::Dials(ControlPlane { callers, ..plane.clone() }),
        })
    }

    pub const fn follows_real_traffic(&self) -> bool {
        matches!(self.kind, Kind::Dials(_))
    }

    pub fn names(&self) -> Vec<String> {
        let Kind::Lookups(dns) = &self.kind else { return Vec::new() };
        dns.all_names().map(|each| each.name.clone()).collect()
    }

    /// `flags` have the time-out of one trace.
    pub async fn run(self, fleet: &mut Fleet, api: &Api, flags: &Flags, progress: &Progress) -> Result<()> {
        let (Self { title, setup, kind }, deadline) = (self, Instant::now() + flags.timeout());
        fleet.record(Entry::BeginTrace { title, setup: Box::new(setup.clone()) })?;
        let steps = Steps { setup: &setup, api: Some(api), flags, progress };
        match kind {
            Kind::Lookups(dns) => {
                rules_of(&dns.services)
                    .into_iter()
                    .try_for_each(|query| fleet.send_to_all(&Request::Ask(vec![query])))?;
                steps.ask_for_resolvers(fleet, &dns)?;
                steps.open_dns(fleet, dns, deadline).await?;
                steps.trace(fleet, deadline).await?;
            }
            Kind::Dials(plane) => {
                fleet.record_step(StepEntry::ControlPlane(plane))?;
                steps.dial(fleet, api_server::plan(&fleet.recording, &setup)?).await?;
            }
        }
        fleet.record(Entry::EndTrace)
    }
}
