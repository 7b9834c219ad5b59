//! Counts every drop of real traffic, in bounded memory.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    helpers::{bpf_get_smp_processor_id, bpf_ktime_get_ns},
    macros::map,
    maps::HashMap,
};
use tracer_ebpf::{
    event::counter,
    headers::Tuple,
    traffic::{Kind, Site, StreamKey, Tally},
};

use crate::{
    emit::{HookContext, Location},
    maps::{count, counted},
};

const STREAM_SAMPLE_NS: u64 = 1_000_000_000;
/// Shorter, since many streams share a site.
const SITE_SAMPLE_NS: u64 = 100_000_000;

/// The agent sets the size.
#[map]
static STREAMS: HashMap<StreamKey, Tally> = HashMap::with_max_entries(1, 0);

/// Takes over once `STREAMS` is full. The agent sets the size.
#[map]
static SITES: HashMap<Site, Tally> = HashMap::with_max_entries(1, 0);

/// By caller and reason, the frees that a monitor has found to be ordinary. Each connection's end has one.
#[map]
static ORDINARY: HashMap<[u64; 2], u8> = HashMap::with_max_entries(64, 0);

#[inline(always)]
pub fn is_ordinary(hook_context: &HookContext) -> bool {
    ORDINARY.get_ptr([hook_context.caller, hook_context.detail.into()]).is_some()
}

#[inline(always)]
const fn site(hook_context: &HookContext, place: &Location, kind: u16, reply: u16) -> Site {
    Site {
        caller: hook_context.caller,
        netns: place.netns,
        ifindex: place.ifindex,
        reason: hook_context.detail,
        kind,
        reply,
    }
}

/// An id that no tally has: this CPU's number, under how many tallies it has made. Linux 5.10 cannot share one
/// counter among CPUs, since its atomic addition returns nothing.
#[inline(always)]
fn next_id() -> Option<u32> {
    const CPU_BITS: u32 = 14;
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    let made = u32::try_from(counted(counter::TALLIES)?).ok()?;
    Some(((made + 1) << CPU_BITS) | cpu)
}

/// Returns the tally's id, and whether this drop is due to be reported.
#[inline(always)]
fn add<K>(map: &HashMap<K, Tally>, key: &K, interval_ns: u64) -> Option<(u32, bool)> {
    const ONLY_IF_NEW: u64 = 1;
    let tally = map.get_ptr_mut(key).or_else(|| {
        let tally = Tally { count: 0, next_sample_ns: 0, id: next_id()?, padding: 0 };
        if map.insert(key, tally, ONLY_IF_NEW).is_ok() {
            count(counter::TALLIES);
        }
        map.get_ptr_mut(key)
    })?;
    // SAFETY: the map is preallocated, so a removed entry stays a tally. A race on the time costs one sample too many.
    unsafe {
        atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(&raw mut (*tally).count, 1);
        let now = bpf_ktime_get_ns();
        let is_due = now >= (*tally).next_sample_ns;
        if is_due {
            (*tally).next_sample_ns = now + interval_ns;
        }
        Some(((*tally).id, is_due))
    }
}

#[inline(always)]
fn add_to_site(site: &Site) -> Option<(u32, bool)> {
    let added = add(&SITES, site, SITE_SAMPLE_NS);
    if added.is_none() {
        count(counter::UNTALLIED);
    }
    added
}

#[inline(always)]
pub fn count_drop(
    hook_context: &HookContext,
    place: &Location,
    request: &Tuple,
    kind: Kind,
    reply: bool,
) -> Option<(u32, bool)> {
    let stream = StreamKey {
        site: site(hook_context, place, kind as u16, reply.into()),
        client: request.source,
        server: request.destination,
        port: request.destination_port,
        padding: [0; 6],
    };
    add(&STREAMS, &stream, STREAM_SAMPLE_NS).or_else(|| add_to_site(&stream.site))
}

/// For IP packets that are neither TCP nor UDP.
#[inline(always)]
pub fn count_other(hook_context: &HookContext, place: &Location) {
    add_to_site(&site(hook_context, place, 0, 0));
}
