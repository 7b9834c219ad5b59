//! What a recording holds about real connections.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::Recording;
use crate::model::{Connections, Fact, Peer};

#[derive(Clone, Debug, Default)]
pub struct ConnectionRecord {
    pub by_host: BTreeMap<String, Arc<Connections>>,
    pub peers: BTreeMap<IpAddr, Peer>,
}

impl Recording {
    /// Each with its host: an observer's sums, or the sockets that a trace has read.
    pub fn real_connections(&self) -> impl Iterator<Item = (&str, &Connections)> + Clone {
        let observed = self.connections.by_host.iter().map(|(host, sums)| (host.as_str(), &**sums));
        let read = self.hosts.iter().flat_map(|(host, record)| {
            record.facts.values().filter_map(move |fact| match fact {
                Some(Fact::Connections(sums)) => Some((host.as_str(), &**sums)),
                _ => None,
            })
        });
        observed.chain(read)
    }
}
