//! Who had an address at a time, and which workload a pod belongs to.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    net::IpAddr,
};

use itertools::Itertools as _;

use crate::model::{Holder, Host, Netns, NodeHistory, Period, Pod, Tenancy};

/// Kubernetes makes up the ends of names from these, so that they spell no words.
const RANDOM_CHARACTERS: &str = "bcdfghjklmnpqrstvwxz2456789";

/// All nodes' tenancies, each with its node.
pub struct Parties<'a>(HashMap<IpAddr, Vec<(&'a str, &'a Tenancy)>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PodName<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
}

pub type Holders = BTreeMap<IpAddr, Holder>;

/// A pod that is shutting down has its address for longer than the kubelet has its name, and keeps the `earlier` one.
pub fn holders(host: &Host, pods: &[Pod], earlier: &Holders) -> Holders {
    let of_pod = |address: IpAddr| {
        let named =
            pods.iter().find(|pod| pod.addresses.contains(&address)).map(|pod| Holder::Pod(pod.full_name()));
        (address, named.or_else(|| earlier.get(&address).cloned()).unwrap_or(Holder::Unnamed))
    };
    let of_pods = host.pods.iter().flat_map(Netns::addresses).map(|own| of_pod(own.addr()));
    of_pods.chain(host.netns.addresses().map(|own| (own.addr(), Holder::Node))).collect()
}

impl<'a> Parties<'a> {
    pub fn of(histories: impl Iterator<Item = (&'a str, &'a NodeHistory)>) -> Self {
        let all = histories.flat_map(|(node, history)| {
            history.tenancies.iter().map(move |each| (each.address, (node, each)))
        });
        Self(all.into_group_map())
    }

    /// Each with its node. An address that is used again within that time has had several.
    pub fn holders(&self, address: IpAddr, period: Period) -> impl Iterator<Item = (&'a str, &'a Holder)> {
        let during = self
            .0
            .get(&address)
            .into_iter()
            .flatten()
            .filter(move |(_, each)| each.period.is_near(period, 0));
        during.map(|&(node, each)| (node, &each.holder))
    }

    pub fn node(&self, address: IpAddr, period: Period) -> Option<&'a str> {
        self.holders(address, period).map(|(node, _)| node).all_equal_value().ok()
    }

    pub fn pod(&self, address: IpAddr, period: Period) -> Option<PodName<'a>> {
        self.holders(address, period).filter_map(|(_, holder)| PodName::of(holder)).all_equal_value().ok()
    }

    pub fn is_nodes_own(&self, address: IpAddr, node: &str, period: Period) -> bool {
        self.holders(address, period).contains(&(node, &Holder::Node))
    }

    /// "deploy/shop/checkout", "pod/shop/db-0", a node's name, or the address.
    pub fn name(&self, address: IpAddr, period: Period) -> String {
        let node = || self.node(address, period).filter(|node| self.is_nodes_own(address, node, period));
        let pod = self.pod(address, period).map(|pod| pod.to_string());
        pod.or_else(|| node().map(|node| format!("node/{node}"))).unwrap_or_else(|| address.to_string())
    }
}

impl<'a> PodName<'a> {
    pub fn of(holder: &'a Holder) -> Option<Self> {
        let Holder::Pod(full_name) = holder else { return None };
        full_name.split_once('/').map(|(namespace, name)| Self { namespace, name })
    }

    /// Its name without what its controller has added, since a monitor has only the name to go by.
    pub fn workload(self) -> &'a str {
        let without_index = || self.name.rsplit_once('-').filter(|(_, index)| index.parse::<u32>().is_ok());
        self.cron_job()
            .or_else(|| self.deployment())
            .or_else(|| without_random_end(self.name, 5..=5))
            .or_else(|| Some(without_index()?.0))
            .unwrap_or(self.name)
    }

    fn deployment(self) -> Option<&'a str> {
        without_random_end(without_random_end(self.name, 5..=5)?, 6..=10)
            .filter(|_| self.cron_job().is_none())
    }

    /// Each of its Jobs is named by the minute that it was due.
    fn cron_job(self) -> Option<&'a str> {
        let (name, minute) = without_random_end(self.name, 5..=5)?.rsplit_once('-')?;
        (minute.len() == 8 && minute.parse::<u32>().is_ok()).then_some(name)
    }
}

fn without_random_end(name: &str, lengths: std::ops::RangeInclusive<usize>) -> Option<&str> {
    let (stem, end) = name.rsplit_once('-')?;
    (lengths.contains(&end.len()) && end.chars().all(|c| RANDOM_CHARACTERS.contains(c))).then_some(stem)
}

/// As `--from` takes it. A Deployment's pods go by its name.
impl fmt::Display for PodName<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.deployment() {
            Some(deployment) => write!(out, "deploy/{}/{deployment}", self.namespace),
            None => write!(out, "pod/{}/{}", self.namespace, self.name),
        }
    }
}
