//! A check keeps thousands of parts, and most of each is what its probes met. That is compressed when the part is
//! sealed, and unpacked for one part at a time.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    io::{BufWriter, Read as _},
    net::SocketAddr,
    sync::Arc,
};

use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use serde::{Deserialize, Serialize};

use super::{HostRecord, ProbeRecord, Recording};
use crate::model::{Flow, Leg, RuleHit, Sighting};

/// Compressed [`Evidence`].
#[derive(Clone, Debug)]
pub(super) struct Packed(Arc<[u8]>);

/// What one part's probes met, each item with the host that reported it.
#[derive(Serialize, Deserialize)]
struct Evidence<'a> {
    /// For each probe, in the order of their ids.
    sightings: Vec<Cow<'a, [(String, Sighting)]>>,
    hits: Vec<(Cow<'a, str>, Cow<'a, [RuleHit]>)>,
}

impl Packed {
    fn of(evidence: &Evidence) -> Self {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
        serde_json::to_writer(BufWriter::new(&mut encoder), evidence).expect("all keys are strings");
        Self(encoder.finish().expect("memory takes every write").into())
    }

    fn evidence(&self) -> Evidence<'static> {
        let mut json = Vec::new();
        DeflateDecoder::new(&self.0[..]).read_to_end(&mut json).expect("it was compressed here");
        serde_json::from_slice(&json).expect("it was written here")
    }
}

/// The hosts as packed parts share them.
pub(super) fn without_hits(hosts: &BTreeMap<String, HostRecord>) -> BTreeMap<String, HostRecord> {
    let mut hosts = hosts.clone();
    for record in hosts.values_mut() {
        record.hits = std::collections::HashMap::new();
    }
    hosts
}

impl Recording {
    /// Takes a part's sightings and rule hits out, and compresses them. `hosts` replaces its own.
    pub(super) fn pack(mut self, hosts: Arc<BTreeMap<String, HostRecord>>) -> Self {
        let sightings = self.probes.values().map(|record| Cow::from(&record.sightings[..])).collect();
        self.packed = Some(Packed::of(&Evidence { sightings, hits: self.own_hits() }));
        for record in self.probes.values_mut() {
            *record = Arc::new(ProbeRecord {
                probe: record.probe.clone(),
                closed: record.closed.clone(),
                sightings: Vec::new(),
                rules_traced_in: record.rules_traced_in.clone(),
                ..**record
            });
        }
        Self { hosts, ..self }
    }

    /// A probe's source port is its own, so a request's hits count whatever it was translated to.
    fn own_hits(&self) -> Vec<(Cow<'_, str>, Cow<'_, [RuleHit]>)> {
        let sightings = self.probes.values().flat_map(|record| &record.sightings);
        let packets = sightings.map(|(_, each)| &each.packet);
        let flows: HashSet<Flow> = packets.clone().flat_map(|packet| [packet.flow, packet.outer()]).collect();
        let requests = packets.filter(|packet| packet.leg == Leg::Request).map(|packet| packet.flow.source);
        let sources: HashSet<SocketAddr> =
            requests.chain(self.probes.values().filter_map(|record| record.from)).collect();

        let mut own = Vec::new();
        for (host, record) in self.hosts.iter() {
            let hits = record.hits.iter();
            let hits = hits.filter(|((_, flow), _)| sources.contains(&flow.source) || flows.contains(flow));
            own.extend(hits.map(|(_, hits)| (Cow::from(host), Cow::from(hits))));
        }
        own
    }

    pub(crate) const fn is_packed(&self) -> bool {
        self.packed.is_some()
    }

    /// A sealed part as it was when it was open.
    pub(crate) fn unpacked(&self) -> Self {
        let mut part = self.clone();
        let Some(packed) = part.packed.take() else { return part };
        let Evidence { sightings, hits } = packed.evidence();
        for (record, sightings) in part.probes.values_mut().zip(sightings) {
            Arc::make_mut(record).sightings = sightings.into_owned();
        }
        for (host, hits) in hits {
            let key = (hits[0].netns, hits[0].flow);
            part.host_mut(host.into_owned()).hits.insert(key, hits.into_owned());
        }
        part.with_own_surroundings()
    }
}
