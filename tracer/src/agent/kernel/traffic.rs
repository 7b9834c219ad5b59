//! The maps through which the programs follow and count real traffic.

use std::{
    collections::{self, HashSet},
    net::IpAddr,
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
};
use nettrace_core::model::{Followed, MAX_TARGETS, Protocol, Rates, Tally};
use tracer_ebpf::{
    headers::{TCP, UDP},
    traffic::{self, PortSet, Site, StreamKey, Target},
};

use super::{events::Decoder, take_map};

#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
pub const SIZES: [(&str, u32); 4] =
    [("TARGETS", MAX_TARGETS as u32), ("STREAMS", 4096), ("SITES", 1024), ("ENDING", 16_384)];

type Tallies<const KEY: usize> = HashMap<MapData, [u8; KEY], [u8; size_of::<traffic::Tally>()]>;

pub struct Traffic {
    targets: HashMap<MapData, [u8; size_of::<Target>()], u8>,
    ports: Array<MapData, PortSet>,
    shares: Array<MapData, u64>,
    streams: Tallies<{ size_of::<StreamKey>() }>,
    sites: Tallies<{ size_of::<Site>() }>,
    followed: HashSet<Target>,
    /// Each tally's count as it was last reported.
    reported: collections::HashMap<u32, u64>,
}

impl Traffic {
    pub fn take(programs: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            targets: take_map(programs, "TARGETS")?,
            ports: take_map(programs, "PORTS")?,
            shares: take_map(programs, "SHARES")?,
            streams: take_map(programs, "STREAMS")?,
            sites: take_map(programs, "SITES")?,
            followed: HashSet::new(),
            reported: collections::HashMap::new(),
        })
    }

    pub fn follow(&mut self, followed: &[Followed]) -> Result<()> {
        let wanted: HashSet<Target> = followed.iter().take(MAX_TARGETS).map(target).collect();
        for &gone in self.followed.difference(&wanted) {
            self.targets.remove(&bytemuck::cast(gone))?;
        }
        for &new in wanted.difference(&self.followed) {
            self.targets.insert(bytemuck::cast::<_, [u8; size_of::<Target>()]>(new), 1, 0)?;
        }
        let is_any_port = wanted.iter().any(|target| target.protocol == 0);
        let mut ports: PortSet = [if is_any_port { u8::MAX } else { 0 }; _];
        for port in wanted.iter().map(|target| u16::from_be_bytes(target.port)) {
            ports[usize::from(port >> 3)] |= 1 << (port & 7);
        }
        self.followed = wanted;
        Ok(self.ports.set(0, ports, 0)?)
    }

    pub fn sample_at(&mut self, rates: Rates) -> Result<()> {
        Ok((0..)
            .zip(rates)
            .try_for_each(|(class, rate)| self.shares.set(class, (1 << 32) >> rate.min(32), 0))?)
    }

    /// Those that have grown.
    pub fn tallies(&mut self, decoder: &mut Decoder) -> Result<Vec<Tally>> {
        let streams = self.streams.iter().map(|entry| entry.map(|(_, tally)| (None, tally)));
        let sites = self.sites.iter().map(|entry| entry.map(|(site, tally)| (Some(site), tally)));
        let mut grown = Vec::new();
        for entry in streams.chain(sites) {
            let (site, tally) = entry?;
            let traffic::Tally { id, count, .. } = bytemuck::cast(tally);
            let added = count.saturating_sub(self.reported.insert(id, count).unwrap_or(0));
            if added > 0 {
                let unparsed = site.map(bytemuck::cast::<_, Site>).filter(|site| site.kind == 0);
                grown.push(Tally {
                    id,
                    added,
                    unparsed: unparsed.map(|site| decoder.drop_info(site.reason, site.caller)),
                });
            }
        }
        Ok(grown)
    }
}

fn target(followed: &Followed) -> Target {
    let (ip, port, protocol) = match *followed {
        Followed::Port(protocol, to) => {
            (to.ip(), to.port(), if protocol == Protocol::Tcp { TCP } else { UDP })
        }
        Followed::Address(ip) => (ip, 0, 0),
    };
    let mut address = [0; 16];
    match ip {
        IpAddr::V4(ip) => address[..4].copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => address = ip.octets(),
    }
    Target { address, port: port.to_be_bytes(), protocol, padding: 0 }
}
