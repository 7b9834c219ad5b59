//! A history file as bytes: gzip members of one JSON line each, a header and then intervals.
//!
//! Each member has a checksum, so a write that was torn costs only its own interval.

use std::io::Read as _;

use anyhow::{Result, ensure};
use flate2::bufread::GzDecoder;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    changes::{self, MOST_IN_AN_AREA},
    counts::{self, FlowCounts, MOST_FAILURES, MOST_TRAFFIC},
    refusals,
};
use crate::{
    model::{Interval, total},
    protocol::{MAX_FRAME_BYTES, frame},
    recording::format::gzipped,
};

const FORMAT: &str = "nettrace-history";
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

pub fn header() -> Vec<u8> {
    gzipped(&frame(&Header { format: FORMAT.to_owned(), version: VERSION }))
}

pub fn member(interval: &Interval) -> Vec<u8> {
    gzipped(&frame(interval))
}

/// The intervals up to the first damage.
pub fn read(mut bytes: &[u8]) -> Result<impl Iterator<Item = Interval>> {
    let header = next::<Header>(&mut bytes).filter(|header| header.format == FORMAT);
    let version = header.map(|header| header.version);
    ensure!(
        version <= Some(VERSION),
        "a later release wrote it, and this nettrace reads history files up to version {VERSION}: upgrade it"
    );
    Ok(std::iter::from_fn(move || version.and_then(|_| next(&mut bytes))))
}

fn next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let mut line = Vec::new();
    GzDecoder::new(bytes).take(MAX_FRAME_BYTES as u64).read_to_end(&mut line).ok()?;
    serde_json::from_slice(&line).ok()
}

/// One interval for all of a journal's. `None` if it has none.
pub fn added_up(mut intervals: impl Iterator<Item = Interval>) -> Option<Interval> {
    let mut sum = intervals.next()?;
    let (mut failures, mut traffic) = (FlowCounts::up_to(MOST_FAILURES), FlowCounts::up_to(MOST_TRAFFIC));
    failures.extend(sum.failures.drain(..));
    traffic.extend(sum.traffic.drain(..));
    for each in intervals {
        sum.covered.extend(each.covered);
        sum.arrivals_known.extend(each.arrivals_known);
        sum.holders.extend(each.holders);
        refusals::add(&mut sum.refusals, each.refusals);
        sum.uncounted = total([sum.uncounted, each.uncounted]);
        failures.extend(each.failures);
        traffic.extend(each.traffic);
        for change in each.changes {
            changes::add(&mut sum.changes, change, MOST_IN_AN_AREA);
        }
    }
    Some(Interval {
        covered: counts::joined(sum.covered, 0),
        arrivals_known: counts::joined(sum.arrivals_known, 0),
        failures: failures.take(),
        traffic: traffic.take(),
        ..sum
    })
}

/// With ever coarser counts and changes until it has at most so many bytes, or is as coarse as it can be.
pub fn member_within(mut interval: Interval, most_bytes: u64) -> Vec<u8> {
    const FEWEST: usize = 16;
    let mut most = MOST_TRAFFIC;
    loop {
        let bytes = member(&interval);
        if bytes.len() as u64 <= most_bytes || most <= FEWEST {
            return bytes;
        }
        most /= 4;
        interval.traffic = counts::bounded(interval.traffic, most);
        interval.failures = counts::bounded(interval.failures, most);
        for change in std::mem::take(&mut interval.changes) {
            changes::add(&mut interval.changes, change, most / 4);
        }
    }
}
