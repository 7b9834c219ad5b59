//! The firewalls' limits that a probe counts against. One that is used up locks real clients out.

use std::{collections::HashMap, net::SocketAddr};

use crate::{
    model::{Fact, Probe, Query, RateLimit},
    recording::Recording,
};

/// Probes take one part in this many, and the rest is left to real clients.
const SHARE: u32 = 3;

/// With the node that has each.
pub fn all(recording: &Recording) -> Vec<(&str, &RateLimit)> {
    let of_hosts =
        recording.hosts.keys().filter_map(|name| match recording.fact(name, &Query::RateLimits)? {
            Fact::RateLimits(limits) => Some(limits.iter().map(move |limit| (name.as_str(), limit))),
            _ => None,
        });
    of_hosts.flatten().collect()
}

/// Whether the probe may meet it, before or after translation.
pub fn applies(case: &Recording, (node, limit): (&str, &RateLimit), probe: &Probe) -> bool {
    let port = case.setup.as_ref().and_then(|setup| setup.subject.service.as_ref()?.port(probe.service_port));
    let backends = port
        .filter(|_| probe.aim.is_frontend())
        .into_iter()
        .flat_map(|port| port.serving().map(|each| each.address));
    let is_counted = |to: SocketAddr| {
        let is_nodes_own = || case.host(node).is_some_and(|host| host.netns.has(to.ip()));
        (limit.ports.is_empty()
            || limit.ports.iter().any(|&(first, last)| (first..=last).contains(&to.port())))
            && (!limit.is_for_input || is_nodes_own())
    };
    limit.protocol.is_none_or(|protocol| protocol == probe.protocol)
        && backends.chain([probe.to]).any(is_counted)
}

/// How many more probes each host may send toward each limit.
pub struct Budget<'a> {
    limits: Vec<(&'a str, &'a RateLimit)>,
    used: HashMap<(usize, String), u32>,
}

impl<'a> Budget<'a> {
    /// `cases` are the trace, or its open parts.
    pub fn left(recording: &'a Recording, cases: &[&Recording]) -> Self {
        let mut budget = Self { limits: all(recording), used: HashMap::new() };
        for case in cases.iter().copied().chain(&recording.sealed) {
            case.probes.values().for_each(|record| budget.spend(case, &record.probe));
        }
        budget
    }

    fn met(&self, case: &Recording, probe: &Probe) -> Vec<usize> {
        (0..self.limits.len()).filter(|&index| applies(case, self.limits[index], probe)).collect()
    }

    fn spend(&mut self, case: &Recording, probe: &Probe) {
        for index in self.met(case, probe) {
            *self.used.entry((index, probe.source.host.clone())).or_default() += 1;
        }
    }

    /// The limit that leaves no room for this probe.
    pub fn obstacle(&self, case: &Recording, probe: &Probe) -> Option<(&'a str, &'a RateLimit)> {
        let is_used_up = |&index: &usize| {
            let limit = self.limits[index].1;
            let counted = self.used.iter().filter(|((own, host), _)| {
                *own == index && (!limit.is_per_source || *host == probe.source.host)
            });
            counted.map(|(_, used)| used).sum::<u32>() >= (limit.allowed / SHARE).max(1)
        };
        self.met(case, probe).into_iter().find(is_used_up).map(|index| self.limits[index])
    }

    /// Whether there was room for it.
    pub fn take(&mut self, cases: &[&Recording], probe: &Probe) -> bool {
        let is_own = |case: &&&Recording| case.part.as_ref().map(|part| part.index) == probe.part;
        let Some(case) = cases.iter().find(is_own).filter(|_| !self.limits.is_empty()) else { return true };
        let has_room = self.obstacle(case, probe).is_none();
        if has_room {
            self.spend(case, probe);
        }
        has_room
    }
}

/// A limit that has kept probes from being sent.
pub fn reached(case: &Recording) -> Option<(&str, &RateLimit)> {
    let budget = Budget::left(case, &[case]);
    case.probes.values().find_map(|record| budget.obstacle(case, &record.probe))
}
