//! The first steps of a request that begins with a name: each source resolves it, and then calls what it got.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ipnet::IpNet;
use itertools::Itertools as _;
use nettrace_core::{
    dns::{
        clients,
        servers::{Server, ServerKind, Servers},
    },
    model::{DNS_PORT, DnsSetup, Goal, Protocol, Query, Service, ServiceSelector, Source, SourceKind},
    plan::{self, names},
    protocol::Request,
    recording::{Entry, Part, Setup},
};
use tokio::time::Instant;

use crate::{
    cluster::{Api, from_rules},
    collector::{self, Fleet, SILENT},
    flags::Flags,
    progress::Progress,
    resolve::{ports, target::rules_of},
};

/// Of a Service's default sources.
const MAX_CLIENTS: usize = 10;

pub struct Steps<'a> {
    pub setup: &'a Setup,
    pub api: Option<&'a Api>,
    pub flags: &'a Flags,
    pub progress: &'a Progress,
}

impl Steps<'_> {
    /// Those that resolve by their own files, and the nodes that ask in place of pods.
    fn sources(&self, dns: &DnsSetup) -> (Vec<Source>, Vec<Source>) {
        let all = self.setup.sources.iter().cloned();
        let is_pod = |source: &Source| source.kind == SourceKind::Pod;
        let is_node = |source: &Source| source.kind == SourceKind::Node;
        if let Goal::Name { name, .. } = &self.setup.subject.goal {
            let (is_internal, has_pods) =
                (name.is_internal(&dns.namesakes), all.clone().any(|source| is_pod(&source)));
            let may_stand_in = |source: &Source| dns.has_cluster_dns && !source.requested && is_node(source);
            // Any other name may be known to the node alone, or to the cluster's DNS alone.
            let own = all.clone().filter(|source| !(is_internal && may_stand_in(source))).collect();
            let is_for_pods = is_internal || !(has_pods || name.name == "localhost");
            return (own, all.filter(|source| is_for_pods && may_stand_in(source)).collect());
        }
        let is_client = |source: &Source| {
            let pod = self.setup.subject.cluster.pods.iter().find(|pod| pod.full_name() == source.name);
            source.requested
                || pod.and_then(|pod| pod.dns.as_ref()).is_none_or(|spec| spec.uses_cluster_dns())
        };
        let pods = all.clone().filter(is_pod).filter(is_client).take(MAX_CLIENTS).collect_vec();
        let nodes = all.filter(|source| is_node(source) && pods.is_empty() && dns.outside_name.is_some());
        let nodes = nodes.take(MAX_CLIENTS).collect();
        (pods, nodes)
    }

    /// Has the agents read the sources' files. It does not wait for them.
    pub fn ask_for_resolvers(&self, fleet: &mut Fleet, dns: &DnsSetup) -> Result<()> {
        let queries =
            clients::queries(&fleet.recording, &self.setup.subject.cluster, &self.sources(dns).0, dns);
        fleet.ask(queries)
    }

    /// Finds the clients and the servers, and opens the DNS step.
    pub async fn open_dns(&self, fleet: &mut Fleet, mut dns: DnsSetup, deadline: Instant) -> Result<()> {
        self.progress.say("reading the resolvers' settings");
        fleet.await_answers(deadline, SILENT).await?;
        let (cluster, (sources, stand_ins)) = (&self.setup.subject.cluster, self.sources(&dns));
        let (mut sought, known): (Vec<IpAddr>, usize) = (Vec::new(), dns.services.len());
        let mut servers: Vec<Server> = Vec::new();
        // A server's configuration names the cluster's domain and the next servers, which may be Services.
        for _ in 0..3 {
            (dns.clients, dns.unknown) = (Vec::new(), Vec::new());
            clients::add(&fleet.recording, cluster, &sources, &mut dns);
            clients::add_stand_ins(&stand_ins, &mut dns);
            servers = names::servers(Servers { recording: &fleet.recording, cluster, setup: &dns });
            let strangers =
                servers.iter().filter(|each| each.kind == ServerKind::Other && each.source.is_none());
            let strangers = strangers
                .map(|each| each.address.ip())
                .filter(|ip| !sought.contains(ip) && may_be_service(&dns, *ip));
            let strangers = strangers.map(|ip| SocketAddr::new(ip, DNS_PORT)).collect_vec();
            sought.extend(strangers.iter().map(SocketAddr::ip));
            let found = self.services_at(fleet, &strangers, Protocol::Udp, deadline).await?;
            dns.services.extend(found.into_iter().filter(Service::serves_dns));
            dns.has_cluster_dns = !dns.services.is_empty();
            fleet.ask(servers.iter().filter_map(|server| {
                let at = server.source.as_ref()?;
                Some((at.host.clone(), Query::DnsServer { netns: at.netns, address: server.address }))
            }))?;
            fleet.await_answers(deadline, SILENT).await?;
        }
        if dns.services.len() > known || dns.services.iter().any(|service| service.from_rules) {
            rules_of(&dns.services)
                .into_iter()
                .try_for_each(|query| fleet.send_to_all(&Request::Ask(vec![query])))?;
        }
        let namespaces =
            servers.iter().filter_map(|server| server.source.as_ref()).map(|at| (at.host.clone(), at.netns));
        for (host, namespaces) in
            namespaces.unique().into_group_map().into_iter().filter(|_| !self.flags.dry_run)
        {
            fleet.send(&host, Request::FollowNewFlows(namespaces))?;
        }
        fleet.await_answers(deadline, SILENT).await?;
        let parts =
            dns.names.first().map(|name| names::dns_parts(self.setup, &dns, name)).unwrap_or_default();
        fleet.record(Entry::Dns(Box::new(dns)))?;
        fleet.record(Entry::Open(parts))
    }

    /// Without the API, the nodes' rules tell.
    async fn services_at(
        &self,
        fleet: &mut Fleet,
        addresses: &[SocketAddr],
        protocol: Protocol,
        deadline: Instant,
    ) -> Result<Vec<Service>> {
        let Some(first) = addresses.first() else { return Ok(Vec::new()) };
        let cluster = &self.setup.subject.cluster;
        if let Some(api) = self.api {
            let ips = addresses.iter().map(SocketAddr::ip).collect_vec();
            let node_port = ips.iter().any(|&ip| cluster.nodes_with(ip).count() == 1).then_some(first.port());
            let share = deadline.min(Instant::now() + self.flags.lookup_time() / 2);
            if let Ok(services) = api.until(share).services_at(&ips, node_port).await {
                return Ok(services);
            }
        }
        // A second reading of the rules would hide that of the target's own Service.
        if self.setup.subject.service.is_some() {
            return Ok(Vec::new());
        }
        let queries = addresses.iter().map(|&to| Query::ProxyRules(ServiceSelector::Address(to))).collect();
        fleet.send_to_all(&Request::Ask(queries))?;
        fleet.await_answers(deadline, SILENT).await?;
        Ok(addresses
            .iter()
            .filter_map(|&to| from_rules::service_at(&fleet.recording, to, protocol))
            .collect())
    }

    /// Opens a part for each address that a source would call.
    pub async fn open_connect(&self, fleet: &mut Fleet, deadline: Instant) -> Result<()> {
        let Goal::Name { ref name, port: Some((protocol, port)) } = self.setup.subject.goal else {
            return Ok(());
        };
        // A forward proxy may be given by its address.
        if let Ok(ip) = name.name.parse() {
            let calls = vec![(SocketAddr::new(ip, port), self.setup.sources.clone())];
            return self.open_calls(fleet, calls, protocol, deadline).await;
        }
        let calls = names::addresses_to_call(&fleet.recording)
            .into_iter()
            .map(|(ip, sources)| (SocketAddr::new(ip, port), sources));
        self.open_calls(fleet, calls.collect(), protocol, deadline).await
    }

    /// Opens a part for each of these addresses.
    pub async fn open_calls(
        &self,
        fleet: &mut Fleet,
        calls: Vec<(SocketAddr, Vec<Source>)>,
        protocol: Protocol,
        deadline: Instant,
    ) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let addresses = calls.iter().map(|(to, _)| *to).collect_vec();
        let mut services =
            fleet.recording.dns.setup.iter().flat_map(|dns| &dns.namesakes).cloned().collect_vec();
        let unknown = addresses
            .iter()
            .copied()
            .filter(|to| !services.iter().any(|service| service.has_address(to.ip())));
        let found = self.services_at(fleet, &unknown.collect_vec(), protocol, deadline).await?;
        let mut cluster = self.setup.subject.cluster.clone();
        if let Some(api) = self.api {
            cluster.add_pods(api.until(deadline).pods_behind_all(&found).await);
        }
        services.extend(found);

        let parts = calls.into_iter().enumerate().map(|(number, (to, sources))| {
            let is_node_port = cluster.nodes_with(to.ip()).count() == 1;
            let at = |is_node_port: bool| {
                services.iter().find_map(|each| ports::at(each.clone(), to, protocol, is_node_port))
            };
            let service = at(false).or_else(|| at(true).filter(|_| is_node_port));
            names::connect_part(
                &fleet.recording,
                (self.setup, &cluster),
                number,
                (to, protocol),
                service,
                sources,
            )
        });
        let parts: Vec<Part> = parts.collect();
        Self::open(fleet, parts, deadline).await
    }

    /// Has the nodes' rules for their Services read first.
    pub async fn open(fleet: &mut Fleet, parts: Vec<Part>, deadline: Instant) -> Result<()> {
        if let Some(query) =
            rules_of(&parts.iter().filter_map(|part| part.subject.service.clone()).collect_vec())
        {
            fleet.send_to_all(&Request::Ask(vec![query]))?;
            fleet.await_answers(deadline, SILENT).await?;
        }
        fleet.record(Entry::Open(parts))
    }

    /// Runs the step that is open.
    pub async fn trace(&self, fleet: &mut Fleet, deadline: Instant) -> Result<()> {
        if !fleet.recording.has_open_parts() {
            return Ok(());
        }
        if !plan::first_probes(&fleet.recording).is_empty() {
            collector::watch_pods(fleet, self.flags.setup_timeout).await?;
            // Too little time to wait for a silent probe would blame the network for our hurry.
            let time = deadline.saturating_duration_since(Instant::now()).max(self.flags.timeout() / 2);
            collector::trace(fleet, self.api, time, |step| self.progress.say(step)).await?;
        }
        fleet.record(Entry::Seal)
    }
}

/// Listing every Service is no small thing, and ClusterIPs come from one range of at most this size.
fn may_be_service(dns: &DnsSetup, address: IpAddr) -> bool {
    let length = if address.is_ipv6() { 64 } else { 12 };
    dns.cluster_dns().is_none_or(|service| {
        service
            .cluster_ips
            .iter()
            .any(|&own| IpNet::new(own, length).is_ok_and(|range| range.contains(&address)))
    })
}
