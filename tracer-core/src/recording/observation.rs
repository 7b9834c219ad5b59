//! A real packet that was seen. Nothing of ours sent it, so it has no socket and no second try.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{ProbeRecord, TracedNamespaces};
use crate::model::{Aim, Probe, ProbeId, Protocol, Sighting, Source, Style, Symptom};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Observation {
    symptom: Symptom,
    /// The packet's ends and sightings, in the form that journeys are built from.
    record: ProbeRecord,
}

/// Who sent a real packet, and what they called.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub client: Source,
    pub from: Option<SocketAddr>,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub aim: Aim,
    /// The [`crate::model::ServicePort::index`] that it was for.
    pub service_port: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    part: Option<u32>,
    symptom: Symptom,
    call: Call,
    sightings: Vec<(String, Sighting)>,
}

impl Observation {
    /// `part` is the one that is about it, once there is one. Its number is the packet's id too.
    pub fn new(part: Option<u32>, symptom: Symptom, call: Call, sightings: Vec<(String, Sighting)>) -> Self {
        let Call { client, from, to, protocol, aim, service_port } = call;
        let probe = Probe {
            id: ProbeId(part.unwrap_or(0)),
            source: client,
            to,
            protocol,
            style: Style::Observed(symptom),
            aim,
            service_port,
            replaces: None,
            confirms: None,
            source_port: None,
            part,
        };
        let sent_ns = sightings.first().map_or(0, |(_, first)| first.at_ns);
        Self {
            symptom,
            record: ProbeRecord {
                from,
                sent_ns,
                sightings,
                ..ProbeRecord::new(probe, TracedNamespaces::default())
            },
        }
    }

    /// From the form that format version 2 has. `None` for a probe that was sent.
    pub(crate) fn migrated(record: ProbeRecord) -> Option<Self> {
        let Style::Observed(symptom) = record.probe.style else { return None };
        Some(Self { symptom, record: ProbeRecord { closed: None, ..record } })
    }

    pub const fn symptom(&self) -> Symptom {
        self.symptom
    }

    pub fn call(&self) -> Call {
        let Probe { source, to, protocol, aim, service_port, .. } = self.record.probe.clone();
        Call { client: source, from: self.record.from, to, protocol, aim, service_port }
    }

    /// With the host that saw each.
    pub fn sightings(&self) -> &[(String, Sighting)] {
        &self.record.sightings
    }

    pub(crate) const fn record(&self) -> &ProbeRecord {
        &self.record
    }
}

impl From<Stored> for Observation {
    fn from(Stored { part, symptom, call, sightings }: Stored) -> Self {
        Self::new(part, symptom, call, sightings)
    }
}

impl From<Observation> for Stored {
    fn from(observation: Observation) -> Self {
        let (call, Observation { symptom, record }) = (observation.call(), observation);
        Self { part: record.probe.part, symptom, call, sightings: record.sightings }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        journey::{self, Origin},
        protocol::frame,
        recording::{Entry, format},
        report::Answer,
        samples,
    };

    #[test]
    fn an_old_watch_reads_the_same_once_it_is_written_anew() {
        let (_, text) = samples::all().find(|(name, _)| name == "conntrack-clash").unwrap();
        let rewrite = |line: &str| match serde_json::from_str(line).unwrap() {
            Entry::Observed(record) => {
                frame(&Entry::Observation(Box::new(Observation::migrated(*record).unwrap())))
            }
            entry => frame(&entry),
        };
        let bytes: Vec<u8> =
            format::header().into_iter().chain(text.lines().skip(1).flat_map(rewrite)).collect();
        let (old, new) = (format::read(text.as_bytes()).unwrap(), format::read(&bytes[..]).unwrap());
        assert_eq!(Answer::of(&old).unwrap().json(true), Answer::of(&new).unwrap().json(true));

        let journeys = journey::all(&old.sealed[0]);
        assert_eq!((journeys[0].origin(), journeys[0].socket_end()), (Origin::Seen(Symptom::Dropped), None));
        assert_eq!(old.probes_sent().count(), 0);
    }
}
