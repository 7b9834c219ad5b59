//! Finding things in a recording.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{HostRecord, Recording};
use crate::model::{
    Attachment, DeviceHooks, Fact, Flow, Hook, Host, Link, Listener, Listing, Netns, NetnsId, Network,
    ProxyRules, Query, RuleHit, Table, TrackedFlow,
};

/// The one namespace, on all traced hosts, that has an address.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub name: &'a str,
    pub host: &'a Host,
    pub netns: &'a Netns,
}

impl Owner<'_> {
    pub(crate) fn is(&self, node: &str, netns: NetnsId) -> bool {
        self.name == node && self.netns.id == netns
    }

    pub fn is_pod(&self) -> bool {
        self.netns.id != self.host.netns.id
    }
}

impl HostRecord {
    pub fn attached(&self, hook: Hook, target: &str) -> bool {
        self.attachments
            .iter()
            .any(|each| each.hook == hook && each.target == target && each.failure.is_none())
    }

    /// Whether a packet that this host did not report really was not there.
    pub fn saw_everything(&self) -> bool {
        let tracepoints = ["netif_receive_skb", "net_dev_queue", "kfree_skb"];
        self.blind.is_none()
            && !self.unflushed
            && self.lost_events == 0
            && tracepoints.iter().all(|name| self.attached(Hook::Tracepoint, name))
    }

    pub fn is_reduced(&self) -> bool {
        Attachment::why_reduced(&self.attachments).is_some()
    }

    fn readings_of_proxy_rules(&self) -> impl DoubleEndedIterator<Item = (&Query, &ProxyRules)> {
        self.facts.iter().filter_map(|(query, fact)| match fact {
            Some(Fact::ProxyRules(rules)) => Some((query, rules)),
            _ => None,
        })
    }

    /// As the best informed selector found them before the probes.
    pub fn proxy_rules(&self) -> Option<(&Query, &ProxyRules)> {
        self.readings_of_proxy_rules().rfind(|(query, _)| matches!(query, Query::ProxyRules(_)))
    }

    pub fn has_rewritten_proxy_rules(&self) -> bool {
        let ways = |rules: &ProxyRules| {
            rules
                .frontends
                .iter()
                .map(|each| (each.protocol, each.address, each.backends.clone()))
                .sorted()
                .collect_vec()
        };
        let again =
            self.readings_of_proxy_rules().find(|(query, _)| matches!(query, Query::ProxyRulesAgain(_)));
        self.proxy_rules().zip(again).is_some_and(|((_, first), (_, second))| ways(first) != ways(second))
    }

    pub fn cannot_tell_drops_apart(&self) -> bool {
        self.attachments.iter().any(|each| each.target == Attachment::SYMBOLS)
    }

    pub fn sees_udp_delivery(&self) -> bool {
        self.attached(Hook::Kprobe, "__udp_enqueue_schedule_skb") || self.attached(Hook::Cgroup, "ingress")
    }
}

impl Recording {
    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.get(name)?.host.as_deref()
    }

    /// The hosts whose agents answered, even if they have stopped since.
    pub fn known_hosts(&self) -> impl Iterator<Item = (&str, &Host)> {
        self.hosts.iter().filter_map(|(name, record)| Some((name.as_str(), record.host.as_deref()?)))
    }

    /// Whether there are too many nodes for each to send every probe.
    pub(crate) fn is_large(&self) -> bool {
        const MOST_NODES_IN_FULL: usize = 10;
        self.hosts.len() > MOST_NODES_IN_FULL
    }

    pub fn is_live(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(|record| record.host.is_some() && record.blind.is_none())
    }

    pub fn saw_everything(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(HostRecord::saw_everything)
    }

    pub fn is_reduced(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(HostRecord::is_reduced)
    }

    pub fn lost_events(&self) -> u64 {
        self.hosts.values().fold(0, |sum, record| sum.saturating_add(record.lost_events))
    }

    pub fn link(&self, host: &str, netns: NetnsId, name: &str) -> Option<&Link> {
        self.host(host)?.netns(netns)?.link(name)
    }

    pub fn owners(&self, address: IpAddr) -> impl Iterator<Item = Owner<'_>> {
        self.known_hosts().filter_map(move |(name, host)| {
            Some(Owner { name, host, netns: host.namespaces().find(|netns| netns.has(address))? })
        })
    }

    /// `None` if no traced host has the address, or more than one.
    pub fn owner(&self, address: IpAddr) -> Option<Owner<'_>> {
        self.owners(address).exactly_one().ok()
    }

    pub fn hits(&self, host: &str, netns: NetnsId, flow: Flow) -> &[RuleHit] {
        self.hosts.get(host).and_then(|record| record.hits.get(&(netns, flow))).map_or(&[], Vec::as_slice)
    }

    pub fn fact(&self, host: &str, query: &Query) -> Option<&Fact> {
        self.hosts.get(host)?.facts.get(query)?.as_ref()
    }

    pub fn proxy_rules(&self, host: &str) -> Option<&ProxyRules> {
        if self.part.is_some() {
            self.rules_of_many.get(host).map(AsRef::as_ref)
        } else {
            Some(self.hosts.get(host)?.proxy_rules()?.1)
        }
    }

    /// The whole table if that was read, else the one chain.
    pub fn listing(&self, host: &str, netns: NetnsId, table: &Table, chain: &str) -> Option<&Listing> {
        [None, Some(chain.to_owned())].into_iter().find_map(|chain| {
            match self.fact(host, &Query::Rules { netns, table: table.clone(), chain })? {
                Fact::Rules(listing) => Some(listing.as_ref()),
                _ => None,
            }
        })
    }

    pub fn network(&self, host: &str, netns: NetnsId) -> Option<&Network> {
        match self.fact(host, &Query::Network(netns))? {
            Fact::Network(network) => Some(network),
            _ => None,
        }
    }

    pub fn host_network(&self, host: &str) -> Option<&Network> {
        self.network(host, self.host(host)?.netns.id)
    }

    pub fn listeners(&self, host: &str, netns: NetnsId) -> Option<&[Listener]> {
        match self.fact(host, &Query::Listeners(netns))? {
            Fact::Listeners(listeners) => Some(listeners),
            _ => None,
        }
    }

    pub fn tables(&self, host: &str, netns: NetnsId) -> &[Table] {
        match self.fact(host, &Query::Tables(netns)) {
            Some(Fact::Tables(tables)) => tables,
            _ => self.network(host, netns).map_or(&[], |network| &network.firewall_tables),
        }
    }

    /// The name of the Docker or Podman container that has this namespace.
    pub(crate) fn container(&self, host: &str, netns: NetnsId) -> Option<&str> {
        let Fact::Containers(all) = self.fact(host, &Query::Containers)? else { return None };
        all.iter().find(|(_, own)| *own == netns).map(|(name, _)| name.as_str())
    }

    pub(crate) fn daemons(&self, host: &str) -> Option<&[crate::model::Daemon]> {
        if let Fact::Daemons(daemons) = self.fact(host, &Query::Daemons)? { Some(daemons) } else { None }
    }

    /// Every conntrack entry that was read, with its host.
    pub fn tracked_flows(&self) -> impl Iterator<Item = (&str, &TrackedFlow)> {
        self.hosts.iter().flat_map(|(name, record)| {
            let flows = record.facts.values().flatten().filter_map(|fact| match fact {
                Fact::Conntrack(flows) => Some(flows),
                _ => None,
            });
            flows.flatten().map(move |flow| (name.as_str(), flow))
        })
    }

    pub(crate) fn qdisc(&self, host: &str, netns: NetnsId, device: &str) -> Option<&crate::model::Qdisc> {
        match self.fact(host, &Query::Qdisc { netns, device: device.to_owned() })? {
            Fact::Qdisc(qdisc) => Some(qdisc),
            _ => None,
        }
    }

    pub fn device_hooks(&self, host: &str, netns: NetnsId, name: &str) -> Option<&DeviceHooks> {
        match self.fact(host, &Query::Device { netns, name: name.to_owned() })? {
            Fact::Device(hooks) => Some(hooks),
            _ => None,
        }
    }
}
