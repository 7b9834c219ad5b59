//! Loads the kernel programs and turns their events into sightings.
//!
//! Every hook is optional. One that will not attach is reported with its reason and costs detail.

mod btf;
mod devices;
mod endings;
mod events;
mod follow;
mod hooks;
mod kprobes;
mod symbols;
mod traffic;
mod trial;
mod type_table;
mod without_btf;

use std::os::fd::{AsFd as _, BorrowedFd};

use anyhow::{Context as _, Result, anyhow};
use aya::{
    Ebpf, VerifierLogLevel,
    maps::{HashMap, Map, MapData, MapError, PerCpuArray, RingBuf},
    programs::links::FdLink,
};
use aya_log::EbpfLogger;
use bytemuck::Zeroable as _;
use nettrace_core::{
    model::{Attachment, Followed, Hook, Host, Link, NetnsId, Poll, ProbeId, Rates, Scope, Sighting},
    protocol::{Arming, Kprobes, Report},
};

use tracer_ebpf::{
    config::{self, Config, Layout},
    dns::NamePrefix,
    event::counter,
    frame::{FILTER_REACH, HEADERS_REACH},
};

pub use self::endings::{Ended, Endings};
use self::{
    btf::KernelTypes,
    devices::Devices,
    events::{Decoded, Decoder},
    follow::History,
    traffic::Traffic,
};
use super::Outbox;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("NETTRACE_BPF_OBJECTS"), "/nettrace.bpf.o"));
static PROBES_ONLY: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("NETTRACE_BPF_OBJECTS"), "/probes-only.bpf.o"));

/// A probe leaves at most six on a node: both directions, before, between and after two NATs.
const MAX_TUPLES: u32 = 16_384;
/// For the pods that start during a watch.
const SPARE_NAMESPACES: u32 = 1024;
const ROOM_FOR_SAMPLES: u32 = 512 << 10;
/// In a trace, some hundred connections' worth. A busy proxy is followed no further.
const MAX_REAL_SIGHTINGS: usize = 4000;
/// Keeps an answer well inside a frame.
const MAX_POLLED: usize = 8192;
/// Of one poll with a filter. The default buffer holds fewer.
const MAX_KEPT: usize = 16_384;

pub struct Tracer {
    programs: Ebpf,
    types: Result<KernelTypes>,
    devices: Devices,
    /// Those of the tracepoints that run for every packet.
    packet_links: Vec<FdLink>,
    events: RingBuf<MapData>,
    counters: PerCpuArray<MapData, u64>,
    /// As of the last poll.
    polled: [u64; counter::SLOTS as usize],
    traffic: Traffic,
    /// Only with a filter.
    history: Option<History>,
    undecodable: u64,
    /// How many more sightings of real packets a trace reports.
    real_left: usize,
    log: Option<EbpfLogger<LogForwarder>>,
    decoder: Decoder,
}

impl Tracer {
    pub fn attach(
        host: &Host,
        arming: &Arming,
        outbox: &Outbox,
        report: &mut Vec<Attachment>,
    ) -> Result<Self> {
        let types = hooks::require_no_lockdown().and_then(|()| KernelTypes::read(arming.btf.as_deref()));
        let types = types.and_then(|types| trial::passed(types, host, arming));
        let mut devices = Devices::default();
        let mut programs = load(host, arming, types.as_ref().map_or(Layout::zeroed(), |types| types.layout))?;
        let log =
            arming.debug.then(|| EbpfLogger::init_with_logger(&mut programs, LogForwarder(outbox.clone())));

        let drop_reasons = types.as_ref().map(|types| types.drop_reasons.clone()).unwrap_or_default();
        let decoder = Decoder::new(&mut programs, arming, &host.netns, drop_reasons)?;
        let packet_links = hooks::attach(&mut programs, types.as_ref(), &decoder.symbols, arming, report);
        let is_reduced = Attachment::why_reduced(report).is_some();
        let edges = devices::edges(&host.netns, is_reduced);
        report.extend(match &arming.filter {
            Some(filter) => {
                devices.attach_filter(&mut programs, (!is_reduced && !filter.is_deep).then_some(edges))
            }
            // On the way out the tracepoint can read every header, and only a datagram's mark may still be in pages.
            None if is_reduced
                || arming.watch.is_some()
                || arming.kprobes == Kprobes::Always && arming.udp =>
            {
                devices.attach(&mut programs, edges, is_reduced || arming.udp)
            }
            None => edges.map(|link| devices.attach_socket(&mut programs, link, arming.udp)).collect(),
        });
        if !arming.functions.is_empty() {
            let types = types.as_ref().map_err(|error| anyhow!("{error:#}"));
            match types.and_then(|types| {
                follow::attach_functions(&mut programs, types, &decoder.symbols, &arming.functions)
            }) {
                Ok(attachments) => report.extend(attachments),
                failure => report.push(Attachment::new(Hook::Kprobe, Attachment::FUNCTIONS, &failure)),
            }
        }
        Ok(Self {
            events: take_map(&mut programs, "EVENTS")?,
            counters: take_map(&mut programs, "COUNTERS")?,
            polled: Default::default(),
            traffic: Traffic::take(&mut programs, arming.is_monitor)?,
            history: arming.filter.is_some().then(|| History::take(&mut programs)).transpose()?,
            undecodable: 0,
            real_left: 0,
            log: log.transpose()?,
            decoder,
            programs,
            types,
            devices,
            packet_links,
        })
    }

    /// The sockets and the programs each wait for the kernel, side by side.
    pub fn detach(self) {
        let Self { programs, devices, packet_links, .. } = self;
        std::thread::scope(|scope| {
            scope.spawn(|| drop(devices));
            drop(packet_links);
            drop(programs);
        });
    }

    /// For a watch: takes off the hooks that run for every packet, or puts them back. The programs stay loaded.
    pub fn follow_packets(&mut self, host: &Host, is_wanted: bool) -> Result<()> {
        (self.devices, self.packet_links) = Default::default();
        if is_wanted {
            self.packet_links = hooks::attach_again(&mut self.programs)?;
            self.devices.attach(&mut self.programs, devices::edges(&host.netns, false), false);
        }
        Ok(())
    }

    pub fn attach_kprobes(&mut self) -> Vec<Attachment> {
        kprobes::attach_all(&mut self.programs, self.types.as_ref())
    }

    /// Adds the TC programs to more devices.
    pub fn watch<'a>(&mut self, links: impl Iterator<Item = &'a Link>) -> Vec<Attachment> {
        self.devices.attach(&mut self.programs, links, true)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.events.as_fd()).chain(self.log.as_ref().map(EbpfLogger::as_fd))
    }

    fn next(&mut self) -> Option<Decoded> {
        loop {
            match self.decoder.decode(&self.events.next()?) {
                None => self.undecodable += 1,
                decoded => return decoded,
            }
        }
    }

    pub fn drain(&mut self, outbox: &Outbox) {
        while let Some(Decoded { sighting, new_flow }) = self.next() {
            let sighting = sighting.filter(|each| each.sample.is_none() || self.has_room_for_real());
            let reports =
                sighting.map(Box::new).map(Report::Seen).into_iter().chain(new_flow.map(Report::NewFlow));
            reports.for_each(|report| outbox.send(report));
        }
        self.log.iter_mut().for_each(EbpfLogger::flush);
    }

    fn has_room_for_real(&mut self) -> bool {
        if self.real_left == 1 {
            // If this fails, the sightings are still left out.
            let _ = self.traffic.follow(&[]);
        }
        self.real_left.checked_sub(1).map(|left| self.real_left = left).is_some()
    }

    fn counted(&self, slot: u32) -> Result<u64> {
        Ok(self.counters.get(&slot, 0)?.iter().sum())
    }

    pub fn lost(&self) -> Result<u64> {
        Ok(self.counted(counter::LOST)? + self.undecodable)
    }

    pub fn follow(&mut self, targets: &[Followed]) -> Result<()> {
        self.traffic.follow(targets)
    }

    /// For a trace: every new connection and every kind of drop, and no other packet.
    pub fn follow_connections(&mut self, targets: &[Followed]) -> Result<()> {
        const NEVER: u8 = 32;
        self.real_left = MAX_REAL_SIGHTINGS;
        self.traffic.sample_at([NEVER, 0]).and_then(|()| self.traffic.follow(targets))
    }

    pub fn follow_new_flows(&mut self, namespaces: &[NetnsId]) -> Result<()> {
        const ONLY_IF_THERE: u64 = 2;
        let mut admitted = admitted(&mut self.programs)?;
        Ok(namespaces.iter().try_for_each(|netns| admitted.insert(netns.0, 1, ONLY_IF_THERE))?)
    }

    pub fn recall(&mut self, fingerprints: Vec<ProbeId>) {
        if let Some(history) = &mut self.history {
            history.wanted = fingerprints.into_iter().collect();
        }
    }

    /// With how many it has left out.
    fn polled_sightings(&mut self) -> Result<(Vec<Sighting>, u64)> {
        let Some(history) = &mut self.history else {
            return Ok((
                std::iter::from_fn(|| self.next())
                    .filter_map(|each| each.sighting)
                    .take(MAX_POLLED)
                    .collect(),
                0,
            ));
        };
        // The kernel refills the buffer while it is read.
        let new = std::iter::from_fn(|| self.events.next().map(|bytes| Box::from(&*bytes))).take(MAX_KEPT);
        let events = history.exchange(new)?;
        let sightings =
            events.iter().take(MAX_POLLED).filter_map(|bytes| self.decoder.decode(bytes)?.sighting);
        Ok((sightings.collect(), events.len().saturating_sub(MAX_POLLED) as u64))
    }

    pub fn admit(&mut self, host: &Host) -> Result<()> {
        self.decoder.learn_devices(&host.netns);
        admit(&mut self.programs, &namespaces(host))
    }

    /// The tallies are read first, so that each one's first sample is in the same answer at the latest.
    pub fn poll(&mut self, rates: Rates) -> Result<Poll> {
        let tallies = self.traffic.tallies(&mut self.decoder)?;
        let (sightings, left_out) = self.polled_sightings()?;
        self.traffic.sample_at(rates)?;
        let mut added = |slot: u32| -> Result<u64> {
            let now = if slot == counter::LOST { self.lost() } else { self.counted(slot) }?;
            Ok(now - std::mem::replace(&mut self.polled[slot as usize], now))
        };
        Ok(Poll {
            sightings,
            tallies,
            skipped: [added(counter::SKIPPED)? + left_out, added(counter::SKIPPED + 1)?],
            lost: added(counter::LOST)?,
            forgotten: added(counter::FORGOTTEN)?,
            untallied: added(counter::UNTALLIED)?,
            ..Poll::default()
        })
    }
}

fn take_map<M: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<M> {
    Ok(programs.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
}

fn admitted(programs: &mut Ebpf) -> Result<HashMap<&mut MapData, u32, u8>> {
    Ok(programs.map_mut("NAMESPACES").context("no such map")?.try_into()?)
}

fn namespaces(host: &Host) -> Vec<NetnsId> {
    host.namespaces().map(|netns| netns.id).collect()
}

/// Makes the programs keep to these namespaces. The numbers of those that are gone get used again.
fn admit(programs: &mut Ebpf, namespaces: &[NetnsId]) -> Result<()> {
    let mut admitted = admitted(programs)?;
    let before: Vec<u32> = admitted.keys().collect::<Result<_, _>>()?;
    for gone in before.into_iter().filter(|&id| !namespaces.contains(&NetnsId(id))) {
        admitted.remove(&gone)?;
    }
    Ok(namespaces.iter().try_for_each(|netns| admitted.insert(netns.0, 0, 0))?)
}

fn load(host: &Host, arming: &Arming, layout: Layout) -> Result<Ebpf> {
    let follow_tuples = arming.udp || arming.outside_clients;
    let buffer_bytes = arming.buffer_kib.saturating_mul(1024);
    let config = Config {
        tag: arming.tag(),
        home_netns: host.netns.id.0,
        follow_tuples: follow_tuples.into(),
        subject: match arming.watch {
            None if arming.names.is_empty() => config::PROBES,
            None => config::PROBES | config::QUESTIONS | config::NEW_FLOWS,
            Some(Scope::Targets) => config::TARGETS,
            Some(Scope::AllDrops) => config::ALL_DROPS | config::DNS_ERRORS,
        } | if arming.follows { config::TARGETS } else { 0 },
        payload: arming.payload.into(),
        room_for_samples: match arming.filter {
            Some(_) => buffer_bytes / 8 * 7,
            None => (buffer_bytes / 2).min(ROOM_FOR_SAMPLES * if arming.payload { 4 } else { 1 }),
        },
        frame_bytes: if arming.payload || arming.filter.as_ref().is_some_and(|filter| filter.is_deep) {
            FILTER_REACH
        } else {
            HEADERS_REACH
        } as u64,
        padding: 0,
        names: std::array::from_fn(|index| {
            arming.names.get(index).map(|name| NamePrefix::of(name)).unwrap_or_default()
        }),
    };
    let spare = if arming.watch.is_some() { SPARE_NAMESPACES } else { 0 };
    // The verifier checks each further selector once for every branch of the log, which takes it many seconds.
    let log_level = if arming.debug && config.subject == config::PROBES { u8::MAX } else { 0 };
    let mut loader = without_btf::loader();
    loader
        // A refusal still gives its reason.
        .verifier_log_level(VerifierLogLevel::STATS)
        .override_global("CONFIG", bytemuck::bytes_of(&config), true)
        .override_global("LAYOUT", bytemuck::bytes_of(&layout), true)
        .override_global(aya_log::LEVEL, &log_level, arming.debug)
        .map_max_entries("EVENTS", buffer_bytes)
        .map_max_entries("NAMESPACES", u32::try_from(host.namespaces().count())? + spare)
        .map_max_entries("TUPLES", if follow_tuples { MAX_TUPLES } else { 1 });
    let sizes: &[(&str, u32)] = match &arming.filter {
        Some(_) => &follow::SIZES,
        None if arming.is_monitor => &traffic::MONITOR_SIZES,
        None if arming.watch.is_some() || arming.follows => &traffic::SIZES,
        None => &[],
    };
    for &(name, entries) in sizes {
        loader.map_max_entries(name, entries);
    }
    let with_filter = arming.filter.as_ref().map(|filter| follow::with_filter(OBJECT, filter)).transpose()?;
    let is_plain = config.subject == config::PROBES && !arming.payload && !arming.debug;
    let object = if is_plain { PROBES_ONLY } else { OBJECT };
    let mut programs = loader
        .load(with_filter.as_deref().map_or(object, bytemuck::cast_slice))
        .context("the kernel refuses nettrace's BPF maps, which need Linux 5.8 or later")?;
    admit(&mut programs, &namespaces(host))?;
    Ok(programs)
}

struct LogForwarder(Outbox);

impl log::Log for LogForwarder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.send(Report::Log(record.args().to_string()));
    }

    fn flush(&self) {}
}
