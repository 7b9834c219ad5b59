//! Loads the kernel programs and turns their events into sightings.
//!
//! Every hook is optional. One that will not attach is reported with its reason and costs detail.

mod btf;
mod events;
mod hooks;
mod symbols;
pub mod tc;
mod trial;

use std::os::fd::{AsFd as _, BorrowedFd};

use anyhow::{Context as _, Result};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{HashMap, MapData, PerCpuArray, RingBuf},
};
use aya_log::EbpfLogger;
use bytemuck::Zeroable as _;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_ebpf::config::{Config, Layout};

use self::{btf::KernelTypes, events::Decoder, tc::Filters};
use super::Outbox;
use crate::{
    model::{Attachment, Hook, Host, Link},
    protocol::{Arming, Report},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("NETTRACE_BPF_OBJECT"));

/// A probe leaves at most six on a node: both directions, before, between and after two NATs.
const MAX_TUPLES: u32 = 16_384;

/// Fields drop in this order: filters detach before the qdiscs that hold them go.
pub struct Tracer {
    programs: Ebpf,
    filters: Filters,
    events: RingBuf<MapData>,
    lost_in_kernel: PerCpuArray<MapData, u64>,
    undecodable: u64,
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
        // Declared first, so that an early return drops it last.
        let mut filters = Filters::new()?;
        let mut programs = load(host, arming, types.as_ref().map_or(Layout::zeroed(), |types| types.layout))?;
        let log =
            arming.debug.then(|| EbpfLogger::init_with_logger(&mut programs, LogForwarder(outbox.clone())));

        hooks::attach(&mut programs, types.as_ref(), arming.udp, report);
        let is_reduced = report.iter().any(|each| each.hook == Hook::Tracepoint && each.failure.is_some());
        report.extend(filters.attach(&mut programs, tc::edges(&host.home, is_reduced)));

        Ok(Self {
            events: programs.take_map("EVENTS").context("no such map")?.try_into()?,
            lost_in_kernel: programs.take_map("LOST").context("no such map")?.try_into()?,
            undecodable: 0,
            log: log.transpose()?,
            decoder: Decoder::new(
                arming.tag(),
                &host.home,
                types.map(|types| types.drop_reasons).unwrap_or_default(),
            ),
            programs,
            filters,
        })
    }

    /// Adds the TC programs to more devices.
    pub fn watch<'a>(&mut self, links: impl Iterator<Item = &'a Link>) -> Vec<Attachment> {
        self.filters.attach(&mut self.programs, links)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.events.as_fd()).chain(self.log.as_ref().map(EbpfLogger::as_fd))
    }

    pub fn drain(&mut self, outbox: &Outbox) {
        while let Some(event) = self.events.next() {
            match self.decoder.sighting(&event) {
                Some(sighting) => outbox.send(Report::Seen(Box::new(sighting))),
                None => self.undecodable += 1,
            }
        }
        self.log.iter_mut().for_each(EbpfLogger::flush);
    }

    pub fn lost(&self) -> Result<u64> {
        Ok(self.lost_in_kernel.get(&0, 0)?.iter().sum::<u64>() + self.undecodable)
    }
}

fn load(host: &Host, arming: &Arming, layout: Layout) -> Result<Ebpf> {
    let follow_tuples = arming.udp || arming.outside_clients;
    let config =
        Config { tag: arming.tag(), home_netns: host.home.id.0, follow_tuples: follow_tuples.into() };
    let log_level = if arming.debug { u8::MAX } else { 0 };
    // Before Linux 5.11 maps count against this limit. Later kernels work without, so a refusal is no error.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let mut loader = EbpfLoader::new();
    loader
        // The object has no relocations against the kernel's types.
        .btf(None)
        .verifier_log_level(if arming.debug { VerifierLogLevel::default() } else { VerifierLogLevel::STATS })
        .override_global("CONFIG", bytemuck::bytes_of(&config), true)
        .override_global("LAYOUT", bytemuck::bytes_of(&layout), true)
        .override_global(aya_log::LEVEL, &log_level, true)
        .map_max_entries("EVENTS", arming.buffer_kib.saturating_mul(1024))
        .map_max_entries("NAMESPACES", u32::try_from(host.namespaces().count())?)
        .map_max_entries("TUPLES", if follow_tuples { MAX_TUPLES } else { 1 });
    let mut programs = loader
        .load(OBJECT)
        .context("the kernel refuses nettrace's BPF maps, which need Linux 5.8 or later")?;
    let mut namespaces =
        HashMap::<_, u32, u8>::try_from(programs.map_mut("NAMESPACES").context("no such map")?)?;
    host.namespaces().try_for_each(|netns| namespaces.insert(netns.id.0, 1, 0))?;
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
