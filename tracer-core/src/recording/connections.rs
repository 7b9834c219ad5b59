//! What a recording holds about real connections.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::Recording;
use crate::model::{Connections, Fact, NodeHistory, Peer, Query};

#[derive(Clone, Debug, Default)]
pub struct ConnectionRecord {
    pub by_host: BTreeMap<String, Arc<Connections>>,
    pub peers: BTreeMap<IpAddr, Peer>,
}

impl Recording {
    /// Each with its node.
    pub fn histories(&self) -> impl Iterator<Item = (&str, &NodeHistory)> + Clone {
        self.hosts.iter().flat_map(|(host, record)| {
            record.facts.values().filter_map(move |fact| match fact {
                Some(Fact::History(history)) => Some((host.as_str(), &**history)),
                _ => None,
            })
        })
    }

    /// Why a node that was asked for its history gave none.
    pub fn why_no_history(&self, node: &str) -> Option<&str> {
        let record = self.hosts.get(node)?;
        let refusal = record.facts.iter().find_map(|asked| match asked {
            (Query::History(_), Some(Fact::Unknown(why))) => Some(why.as_str()),
            _ => None,
        });
        refusal.or(record.blind.as_deref())
    }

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
