//! The maps through which the programs follow and count real traffic.

use std::{
    collections::{self, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
};
use nettrace_core::{
    model::{Followed, MAX_TARGETS, Protocol, Rates, Tally},
    watch::housekeeping,
};
use tracer_ebpf::{
    headers::{TCP, UDP},
    traffic::{self, PortSet, Site, StreamKey, Target},
};

use super::{events::Decoder, take_map};

#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
pub const SIZES: [(&str, u32); 4] =
    [("TARGETS", MAX_TARGETS as u32), ("STREAMS", 4096), ("SITES", 1024), ("ENDING", 16_384)];

/// It follows no targets, and each entry costs it two system calls in every poll.
pub const MONITOR_SIZES: [(&str, u32); 2] = [("STREAMS", 1024), ("SITES", 256)];
/// For a monitor, whose tables would otherwise fill up for good.
const IDLE_TALLY_LIFETIME: Duration = Duration::from_secs(10);

type Tallies<const KEY: usize> = HashMap<MapData, [u8; KEY], [u8; size_of::<traffic::Tally>()]>;

pub struct Traffic {
    targets: HashMap<MapData, [u8; size_of::<Target>()], u8>,
    ports: Array<MapData, PortSet>,
    shares: Array<MapData, u64>,
    streams: Tallies<{ size_of::<StreamKey>() }>,
    sites: Tallies<{ size_of::<Site>() }>,
    ordinary: HashMap<MapData, [u64; 2], u8>,
    followed: HashSet<Target>,
    /// Each tally's count as it was last reported, and when that was.
    reported: collections::HashMap<u32, (u64, Instant)>,
    is_monitor: bool,
}

impl Traffic {
    pub fn take(programs: &mut Ebpf, is_monitor: bool) -> Result<Self> {
        Ok(Self {
            is_monitor,
            targets: take_map(programs, "TARGETS")?,
            ports: take_map(programs, "PORTS")?,
            shares: take_map(programs, "SHARES")?,
            streams: take_map(programs, "STREAMS")?,
            sites: take_map(programs, "SITES")?,
            ordinary: take_map(programs, "ORDINARY")?,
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
        let mut tallies = Vec::new();
        for (key, id, added) in grown(&mut self.streams, &mut self.reported, self.is_monitor)? {
            self.skip_if_ordinary(&bytemuck::cast::<_, StreamKey>(key).site, decoder);
            tallies.push(Tally { id, added, unparsed: None, is_of_many: false });
        }
        for (key, id, added) in grown(&mut self.sites, &mut self.reported, self.is_monitor)? {
            let site: Site = bytemuck::cast(key);
            self.skip_if_ordinary(&site, decoder);
            let unparsed = (site.kind == 0).then(|| decoder.drop_info(site.reason, site.caller));
            tallies.push(Tally { id, added, unparsed, is_of_many: true });
        }
        Ok(tallies)
    }

    /// Once the map is full, further ones are counted and then passed over.
    fn skip_if_ordinary(&mut self, site: &Site, decoder: &mut Decoder) {
        if self.is_monitor && housekeeping::is_always_ordinary(&decoder.drop_info(site.reason, site.caller)) {
            let _ = self.ordinary.insert([site.caller, site.reason.into()], 1, 0);
        }
    }
}

/// The key and the id of each tally that has grown, and by how much.
fn grown<const KEY: usize>(
    map: &mut Tallies<KEY>,
    reported: &mut collections::HashMap<u32, (u64, Instant)>,
    forgets_idle: bool,
) -> Result<Vec<([u8; KEY], u32, u64)>> {
    let (mut grown, now) = (Vec::new(), Instant::now());
    for (key, tally) in map.iter().collect::<Result<Vec<_>, _>>()? {
        let traffic::Tally { id, count, .. } = bytemuck::cast(tally);
        let (known, since) = reported.entry(id).or_insert((0, now));
        if count > *known {
            grown.push((key, id, count - *known));
            (*known, *since) = (count, now);
        } else if forgets_idle && now - *since > IDLE_TALLY_LIFETIME {
            map.remove(&key)?;
            reported.remove(&id);
        }
    }
    Ok(grown)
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
