//! What a recording holds about names.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use itertools::Itertools as _;

use super::{ProbeRecord, Recording};
use crate::model::{
    DnsAnswer, DnsSetup, Fact, Flow, Host, KubeletDns, Leg, NetnsId, NewFlow, ProbeId, Query, Question,
    Sighting, Zone,
};

/// A busy server sends the same query again and again.
const MAX_NEW_FLOWS: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct DnsRecord {
    pub setup: Option<DnsSetup>,
    pub questions: BTreeMap<ProbeId, Question>,
    pub answers: BTreeMap<ProbeId, DnsAnswer>,
    /// With the host that saw each.
    pub new_flows: Vec<(String, NewFlow)>,
    /// Where a server has sent each query on to.
    passed_on: BTreeMap<ProbeId, Vec<SocketAddr>>,
}

impl DnsRecord {
    pub(super) fn add_new_flow(&mut self, host: String, flow: NewFlow) {
        if self.new_flows.len() < MAX_NEW_FLOWS {
            self.new_flows.push((host, flow));
        }
    }
}

impl Recording {
    pub fn zones(&self, host: &str, netns: NetnsId, address: SocketAddr) -> Option<&[Zone]> {
        match self.fact(host, &Query::DnsServer { netns, address })? {
            Fact::DnsServer(zones) => Some(zones),
            _ => None,
        }
    }

    pub fn kubelet_dns(&self, host: &str) -> Option<&KubeletDns> {
        match self.fact(host, &Query::KubeletDns)? {
            Fact::KubeletDns(settings) => Some(settings),
            _ => None,
        }
    }

    /// The kernel knows a query by its id and name alone. A server that passes it on may keep both, and
    /// another client may draw the same id. Leaves the probe only the sightings that are its own.
    pub(super) fn forget_other_queries(&mut self, id: ProbeId, latest_host: &str) {
        let (Some(record), Some(host)) = (self.probes.get(&id), self.host(latest_host)) else { return };
        let probe = &record.probe;
        let mut passed_on: Vec<SocketAddr> = self.dns.passed_on.get(&id).cloned().unwrap_or_default();
        passed_on.extend(upstreams(record, latest_host, host));

        let is_another_pods = |client: SocketAddr| {
            self.owner(client.ip()).is_some_and(|owner| {
                owner.is_pod() && (owner.name, owner.netns.id) != (&probe.source.host, probe.source.netns)
            })
        };
        let is_own = |(_, each): &(String, Sighting)| {
            let Flow { source, destination, .. } = each.packet.flow;
            let (client, server) =
                if each.packet.leg == Leg::Reply { (destination, source) } else { (source, destination) };
            !passed_on.contains(&server) && (each.packet.leg == Leg::Error || !is_another_pods(client))
        };
        if !record.sightings.iter().all(is_own) {
            let own = record.sightings.iter().filter(|each| is_own(each)).cloned().collect();
            Arc::make_mut(&mut self.dns).passed_on.insert(id, passed_on.into_iter().unique().collect());
            if let Some(record) = self.probe_mut(id) {
                record.sightings = own;
            }
        }
    }
}

/// Where a server on this host has sent the probe's query on to, as that query or only its answer shows.
fn upstreams(record: &ProbeRecord, name: &str, host: &Host) -> Vec<SocketAddr> {
    let here = record.sightings.iter().filter(|(by, each)| by == name && each.packet.leg == Leg::Request);
    let mut servers = here.map(|(_, each)| each.packet.flow.destination);
    let arrival =
        servers.find(|to| to.ip().is_loopback() || host.namespaces().any(|netns| netns.has(to.ip())));
    let is_to_server = |to: SocketAddr| {
        arrival.is_some_and(|server| server.ip() == to.ip())
            && Some(to.port()) != record.from.map(|own| own.port())
    };
    let answers = record.sightings.iter().map(|(_, each)| each.packet).filter(|each| each.leg == Leg::Reply);
    let answerers = answers.filter(|each| is_to_server(each.flow.destination)).map(|each| each.flow.source);
    servers.chain(answerers).filter(|&to| to != record.probe.to && Some(to) != arrival).collect()
}
