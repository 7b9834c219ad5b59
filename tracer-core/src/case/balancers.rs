//! Who answers ARP for a load balancer's address.
//!
//! A node's own probes cannot tell, since its Service rules translate that address before anything is sent.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    model::{Fact, LinkRole, Query},
    recording::{Mode, Recording},
};

/// No node hears its own answer, so it takes two.
const MAX_ASKERS: usize = 3;
const MAX_ADDRESSES: usize = 2;

/// The Service's balancer addresses that are no node's own. Only IPv4 has ARP.
pub fn addresses(recording: &Recording) -> Vec<IpAddr> {
    let Some(setup) = recording.setup.as_ref().filter(|setup| setup.mode == Mode::Trace) else {
        return Vec::new();
    };
    let subject = &setup.subject;
    let is_called =
        |address: &IpAddr| recording.probes.values().any(|record| record.probe.to.ip() == *address);
    let all = subject.service.iter().flat_map(|service| service.balancer_ips.iter().copied());
    let virtual_ips =
        all.filter(|&address| address.is_ipv4() && subject.cluster.nodes_with(address).next().is_none());
    virtual_ips.filter(is_called).take(MAX_ADDRESSES).collect()
}

pub fn queries(recording: &Recording) -> Vec<(&str, Query)> {
    let of_address = |address: IpAddr| {
        let nodes = recording.known_hosts().filter(move |(name, host)| {
            let mut subnets = host
                .netns
                .links
                .iter()
                .filter(|link| link.role != LinkRole::PodPort)
                .flat_map(|link| &link.addresses);
            // An outside client may lack the privilege.
            recording.hosts[*name].attachments.iter().any(|each| each.failure.is_none())
                && subnets.any(|own| own.contains(&address) && own.addr() != address)
        });
        // The announcing node hears nothing, and would wait to the end every time.
        let (askers, macs) = heard(recording, &Query::PromptAnnouncers(address));
        let is_silent = !askers.is_empty() && macs.is_empty();
        let query = if is_silent { Query::Announcers(address) } else { Query::PromptAnnouncers(address) };
        nodes.take(MAX_ASKERS).map(move |(name, _)| (name, query.clone()))
    };
    addresses(recording).into_iter().flat_map(of_address).collect()
}

/// The hosts that asked, and all the MACs that answered.
pub fn answers(recording: &Recording, address: IpAddr) -> (Vec<&str>, Vec<&str>) {
    let prompt = heard(recording, &Query::PromptAnnouncers(address));
    if prompt.1.is_empty() { heard(recording, &Query::Announcers(address)) } else { prompt }
}

fn heard<'a>(recording: &'a Recording, query: &Query) -> (Vec<&'a str>, Vec<&'a str>) {
    let answers = recording.known_hosts().filter_map(|(name, _)| match recording.fact(name, query)? {
        Fact::Announcers(macs) => Some((name, macs)),
        _ => None,
    });
    let (askers, macs): (Vec<&str>, Vec<&Vec<String>>) = answers.unzip();
    (askers, macs.into_iter().flatten().map(String::as_str).sorted().dedup().collect())
}
