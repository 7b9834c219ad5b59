//! A real packet in a probe's shape, as release 0.2 had it. [`super::observations`] replaces this.

use std::net::SocketAddr;

use super::observations;
pub use super::observations::{ends, port_of};
use crate::{
    journey::Journey,
    model::{Cluster, Service, Sighting, SocketEnd, Symptom},
    recording::{Observation, ProbeRecord, Recording},
};

pub(super) fn as_probe(observation: &Observation) -> ProbeRecord {
    ProbeRecord { closed: Some((SocketEnd::Abandoned, u64::MAX)), ..observation.record().clone() }
}

#[deprecated(note = "use `observations::of`")]
pub fn unnamed(symptom: Symptom, sightings: Vec<(String, Sighting)>) -> Option<ProbeRecord> {
    observations::of(symptom, sightings).as_ref().map(as_probe)
}

#[deprecated(note = "use `observations::servers`")]
pub fn servers(recording: &Recording, record: &ProbeRecord) -> Vec<SocketAddr> {
    observations::servers(&Journey::of(recording, record))
}

#[deprecated(note = "use `observations::identified`")]
pub fn name(
    record: &mut ProbeRecord,
    index: u32,
    recording: &Recording,
    cluster: &Cluster,
    service: Option<&Service>,
) {
    if let Some(observation) = Observation::migrated(record.clone()) {
        *record = as_probe(&observations::identified(&observation, index, recording, cluster, service));
    }
}
