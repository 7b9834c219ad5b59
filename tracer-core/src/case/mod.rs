//! One recording with its journeys, and the questions that several stages ask of it.

pub mod balancers;
pub mod clients;
pub(crate) mod counters;
pub mod dependencies;
pub mod devices;
pub mod from_rules;
pub mod neighbours;
pub mod new_rules;
pub mod patch;
pub mod pod_ranges;
pub mod proposal;
pub(crate) mod rate_limits;
pub mod routing;
pub(crate) mod status;

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result};

use self::patch::Patch;
use crate::{
    journey::{self, Hop, HopKind, Journey, rules},
    model::{
        Aim, AttachedProgram, Cluster, KernelCheck, Leg, NetnsId, Network, ObjectName, ProbeId,
        ProgramAttachment, ProxiedFrontend, Service, ServicePort, is_private,
    },
    recording::{Recording, Setup},
    words::{list, quote},
};

pub struct Case<'a> {
    pub recording: &'a Recording,
    pub setup: &'a Setup,
    /// In the order of their ids.
    pub journeys: Vec<Journey<'a>>,
}

impl<'a> Case<'a> {
    pub(crate) fn of(recording: &'a Recording) -> Result<Self> {
        let setup = recording.setup.as_ref().context("the recording ends before its trace began")?;
        Ok(Self { recording, setup, journeys: journey::all(recording) })
    }

    /// For the questions about state alone, where the journeys are kept elsewhere.
    pub(crate) fn without_journeys(recording: &'a Recording) -> Option<Self> {
        Some(Self { recording, setup: recording.setup.as_ref()?, journeys: Vec::new() })
    }

    pub const fn cluster(&self) -> &'a Cluster {
        &self.setup.subject.cluster
    }

    pub const fn service(&self) -> Option<&'a Service> {
        self.setup.subject.service.as_ref()
    }

    pub fn journey(&self, id: ProbeId) -> Option<&Journey<'a>> {
        self.journeys
            .binary_search_by_key(&id, |journey| journey.probe.id)
            .ok()
            .map(|index| &self.journeys[index])
    }

    pub(crate) fn journey_or_successor(&self, id: ProbeId) -> Option<&Journey<'a>> {
        self.journey(id).or_else(|| self.journeys.iter().find(|each| each.probe.replaces == Some(id)))
    }

    /// What kprobes saw stop this packet, or a later one that ended in the same way.
    pub(crate) fn stopped_by(&self, journey: &Journey<'a>) -> Option<&'a KernelCheck> {
        let source = |journey: &Journey| journey.end().packet.flow.source.ip();
        let alike = self
            .journeys
            .iter()
            .filter(|each| each.stopped_by().is_some() && each.manner() == journey.manner());
        journey
            .stopped_by()
            .or_else(|| alike.min_by_key(|each| source(each) != source(journey))?.stopped_by())
    }

    /// The Service and the port of it that a probe was for.
    pub fn port(&self, journey: &Journey) -> Option<(&'a Service, &'a ServicePort)> {
        let service = self.service()?;
        Some((service, service.port(journey.probe.service_port)?))
    }

    /// The node whose job it was to translate a probe of the Service, if the probe got there.
    pub fn entry_node(&self, journey: &Journey<'a>) -> Option<&'a str> {
        // Something unwatched may have translated it on the way.
        let untranslated =
            journey.leg(Leg::Request).filter(|hop| hop.packet.flow.destination == journey.probe.to);
        let mut in_host_netns = untranslated.filter(|hop| journey.is_in_host_netns(hop)).map(|hop| hop.node);
        match &journey.probe.aim {
            Aim::NodePort(node) => in_host_netns.find(|each| each == node),
            Aim::ClusterIp | Aim::External => in_host_netns.find(|each| self.is_node(each)),
            _ => None,
        }
    }

    /// Whether an outside client called a private address that nothing shows it to have a way to.
    pub(crate) fn may_lack_a_way(&self, journey: &Journey) -> bool {
        let (source, to) = (&journey.probe.source, journey.probe.to.ip());
        let own = self.recording.host(&source.host).and_then(|host| host.netns(source.netns));
        let is_on_link = own.is_some_and(|own| own.addresses().any(|subnet| subnet.contains(&to)));
        let has_got_through = self.journeys.iter().any(|each| {
            each.probe.source == *source
                && is_private(each.probe.to.ip())
                && (each.outcome.is_success() || each.hops.iter().any(|hop| hop.node != source.host))
        });
        source.is_outside() && is_private(to) && !is_on_link && !has_got_through
    }

    /// As opposed to an outside client.
    pub fn is_node(&self, host: &str) -> bool {
        !self.setup.sources.iter().any(|source| source.host == host && source.is_outside())
    }

    /// What a node's Service rules say about the probed address. `None` if they could not be read.
    pub fn frontends(&self, node: &str, journey: &Journey) -> Option<Vec<&'a ProxiedFrontend>> {
        let frontends = &self.recording.proxy_rules(node)?.frontends;
        Some(frontends.iter().filter(|each| each.serves(journey.probe.protocol, journey.probe.to)).collect())
    }

    pub fn network(&self, hop: &Hop) -> Option<&'a Network> {
        self.recording.network(hop.node, hop.netns)
    }

    pub fn pod_name(&self, address: IpAddr) -> Option<&'a str> {
        let endpoint =
            || self.service()?.endpoints().find(|endpoint| endpoint.address.ip() == address)?.pod.as_deref();
        let is_node = self.cluster().nodes_with(address).next().is_some();
        self.cluster().pod_with(address).map(|pod| pod.name.as_str()).or_else(endpoint).filter(|_| !is_node)
    }

    /// Whether a pod has it on a further interface, as from Multus or a VPN, and is known by another.
    pub(crate) fn is_secondary(&self, address: IpAddr) -> bool {
        let is_listed = |link: &crate::model::Link| {
            link.addresses.iter().any(|own| self.cluster().pod_with(own.addr()).is_some())
        };
        self.recording.owner(address).is_some_and(|owner| {
            owner.is_pod()
                && owner.netns.links.iter().any(is_listed)
                && !owner.netns.link_with(address).is_some_and(is_listed)
        })
    }

    /// The node that has this address, or that runs the pod that has it.
    pub fn node_of(&self, address: IpAddr) -> Option<&'a str> {
        let by_agent = self.recording.owner(address).map(|owner| owner.name);
        let by_api = || {
            let registered = itertools::Itertools::exactly_one(self.cluster().nodes_with(address))
                .ok()
                .map(|node| node.name.as_str());
            let endpoint = || {
                self.service()?.endpoints().find(|endpoint| endpoint.address.ip() == address)?.node.as_deref()
            };
            let in_range = || {
                self.cluster()
                    .nodes
                    .iter()
                    .find(|node| node.pod_ranges.iter().any(|range| range.contains(&address)))
            };
            let pod = || self.cluster().pod_with(address)?.node.as_deref();
            registered.or_else(pod).or_else(endpoint).or_else(|| Some(in_range()?.name.as_str()))
        };
        by_agent.or_else(by_api)
    }

    /// The traced host that has this MAC, on a device of its own or of a pod.
    pub(crate) fn host_with_mac(&self, mac: &str) -> Option<&'a str> {
        self.recording.known_hosts().find_map(|(name, host)| {
            let mut links = host.namespaces().flat_map(|netns| &netns.links);
            links.any(|link| link.mac.as_deref() == Some(mac)).then_some(name)
        })
    }

    /// Whether the target is a name, which only all steps together can show to work.
    pub(crate) fn is_about_name(&self) -> bool {
        matches!(self.setup.subject.goal, crate::model::Goal::Name { .. })
            && self.recording.dns.setup.is_some()
    }

    /// " (pod jira-0)", " (nuc2)" or nothing.
    pub fn whose(&self, address: IpAddr) -> String {
        let is_nodes = self.recording.owner(address).is_some_and(|owner| !owner.is_pod())
            || self.cluster().nodes_with(address).count() == 1;
        match (self.pod_name(address), self.node_of(address)) {
            (Some(pod), _) => format!(" (pod {pod})"),
            (None, Some(node)) if is_nodes => format!(" ({node})"),
            _ => {
                let owner = self.recording.owner(address);
                let container = owner.and_then(|owner| self.recording.container(owner.name, owner.netns.id));
                container.map_or(String::new(), |name| format!(" (container {name})"))
            }
        }
    }

    pub fn named(&self, address: SocketAddr) -> String {
        let shown = if address.port() == 0 { address.ip().to_string() } else { address.to_string() };
        shown + &self.whose(address.ip())
    }

    /// Whether nothing shows that the traced hosts belong to a cluster.
    pub(crate) fn has_no_kubernetes(&self) -> bool {
        has_no_kubernetes(self.recording, self.cluster())
    }

    /// "pod jira-0" or "container web" for such a namespace, `None` for the node's own.
    pub fn pod_at(&self, node: &str, netns: NetnsId) -> Option<String> {
        let pod = self.recording.host(node)?.pods.iter().find(|pod| pod.id == netns)?;
        let name = pod.addresses().find_map(|address| self.pod_name(address.addr())).map(str::to_owned);
        let container = self.recording.container(node, netns).map(str::to_owned).filter(|_| name.is_none());
        let kind = if container.is_some() || self.has_no_kubernetes() { "container" } else { "pod" };
        Some(format!(
            "{kind} {}",
            name.or(container).or(pod.addresses().next().map(|address| address.addr().to_string()))?
        ))
    }

    /// The addresses that share a pod's place in the rules: its node's range, or else its own alone.
    pub(crate) fn range_around(&self, node: &str, pod: IpAddr) -> ipnet::IpNet {
        let of_node = self.cluster().node(node).into_iter().flat_map(|node| node.pod_ranges.iter().copied());
        let device = self.recording.host(node).and_then(|host| routing::device_to_pod(host, pod));
        let of_bridge = device.into_iter().flat_map(|link| &link.addresses).map(ipnet::IpNet::trunc);
        of_node.chain(of_bridge).find(|range| range.contains(&pod)).unwrap_or(pod.into())
    }

    /// " in pod jira-0", or nothing on the node itself.
    pub fn inside(&self, hop: &Hop) -> String {
        self.inside_of(hop.node, hop.netns)
    }

    pub fn inside_of(&self, node: &str, netns: NetnsId) -> String {
        self.pod_at(node, netns).map_or(String::new(), |pod| format!(" in {pod}"))
    }

    /// "packets to 10.0.0.1:80 (pod a)", or the like for replies and for a tunnel.
    pub(crate) fn traffic_at(&self, hop: &Hop) -> String {
        match (hop.packet.tunnel, hop.packet.leg) {
            (Some(tunnel), _) => format!("the overlay's outer packets ({tunnel})"),
            (None, Leg::Reply) => format!("replies from {}", self.named(hop.packet.flow.source)),
            (None, _) => format!("packets to {}", self.named(hop.packet.flow.destination)),
        }
    }

    /// A command for a node, made to act in one of its namespaces.
    pub fn command_in(&self, node: &str, netns: NetnsId, command: &str) -> String {
        let path = self
            .recording
            .host(node)
            .and_then(|host| host.pods.iter().find(|pod| pod.id == netns))
            .map(|pod| &pod.path);
        path.map_or(command.to_owned(), |path| format!("nsenter --net={} {command}", quote(path)))
    }

    pub fn kubectl(&self, namespace: &str, arguments: &str) -> String {
        format!("{} -n {} {arguments}", self.setup.kubectl, quote(namespace))
    }

    /// A `kubectl patch` that replaces one value.
    pub(crate) fn replacement(
        &self,
        namespace: &str,
        kind: &str,
        name: &str,
        path: &str,
        value: impl serde::Serialize,
    ) -> Patch {
        self.patch_of(Some(namespace), kind, name).with("replace", path, value)
    }

    /// With no operation yet.
    pub(crate) fn patch_of(&self, namespace: Option<&str>, kind: &str, name: &str) -> Patch {
        let arguments = format!("patch {kind} {}", quote(name));
        let command = namespace.map_or_else(
            || format!("{} {arguments}", self.setup.kubectl),
            |namespace| self.kubectl(namespace, &arguments),
        );
        Patch { object: ObjectName::new(kind, namespace, name), command, operations: Vec::new() }
    }

    /// The TC programs that were the first to get a packet that a device received.
    pub fn programs_at(&self, hop: &Hop) -> Vec<&'a AttachedProgram> {
        let hooks = hop.device.and_then(|device| self.recording.device_hooks(hop.node, hop.netns, device));
        let programs = hooks.into_iter().flat_map(|hooks| &hooks.programs);
        programs
            .filter(|each| {
                hop.kind == HopKind::Receive && !each.egress && each.attachment != ProgramAttachment::Xdp
            })
            .collect()
    }

    /// One line of evidence on where a journey ended.
    pub fn describe_end(&self, journey: &Journey) -> String {
        let end = journey.end();
        let packet = match (end.packet.leg, end.packet.tunnel) {
            (_, Some(tunnel)) => format!("the {} packet {}", tunnel.kind.name(), tunnel.flow),
            (Leg::Reply, None) => format!("the reply {}", end.packet.flow),
            (_, None) => format!("the packet {}", end.packet.flow),
        };
        let place = format!(
            "{}{}",
            end.device.map_or(String::new(), |device| format!(" at {device}")),
            self.inside(end)
        );
        match (end.kind, journey.socket_end()) {
            (HopKind::Drop(drop_info), _) => format!("{} dropped {packet}{place}: {drop_info}", end.node),
            (HopKind::Send, Some(crate::model::SocketEnd::Failed(error))) => {
                format!("{} sent no packet to {}{place}: {error}", end.node, journey.probe.to)
            }
            (HopKind::Transmit, _) => format!("{} sent {packet}{place}, and it was not seen again", end.node),
            _ => format!("{} last saw {packet}{place}", end.node),
        }
    }

    /// One line of evidence on the translation of the probed address, with its rule if known.
    pub fn translation(&self, journey: &Journey) -> Option<String> {
        let hop = journey.last_dnat().or_else(|| Some(journey.rewritten_in_connect()?.0))?;
        let called =
            if let HopKind::Translate(_, before) = hop.kind { before.destination } else { journey.probe.to };
        let rule = rules::printed(journey, hop).map(|rule| rule.to_string());
        let rule =
            rule.or_else(|| translator(journey, hop)).map_or(String::new(), |rule| format!(" ({rule})"));
        Some(format!("{} translated {called} to {}{rule}", hop.node, hop.packet.flow.destination))
    }
}

/// What made a translation, where that was no firewall rule.
pub fn translator(journey: &Journey, hop: &Hop) -> Option<String> {
    let in_ipvs = journey
        .virtual_server(hop)
        .map(|server| format!("IPVS virtual server {}, scheduler {}", server.address, server.scheduler));
    let in_connect = journey.rewritten_in_connect().filter(|(rewrite, _)| std::ptr::eq(*rewrite, hop));
    in_connect.map(|(_, programs)| format!("in connect(), by {}", list(programs))).or(in_ipvs)
}

pub fn has_no_kubernetes(recording: &Recording, cluster: &Cluster) -> bool {
    let is_node = |(name, host): (&str, &crate::model::Host)| {
        let rules = recording.hosts[name].proxy_rules();
        host.kubelet_flags_file.is_some() || rules.is_some_and(|(_, rules)| !rules.backends.is_empty())
    };
    cluster.gaps == [Cluster::NO_KUBECONFIG]
        && cluster.pods.is_empty()
        && !recording.known_hosts().any(is_node)
}
