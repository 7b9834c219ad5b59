//! Picks the real packets to report: a sample of the targets' traffic, and of each kind of drop.

use aya_ebpf::{
    bindings::BPF_RB_AVAIL_DATA,
    macros::map,
    maps::{Array, HashMap, LruHashMap},
};
use tracer_ebpf::{
    config::{self, ALL_DROPS, DNS_ERRORS},
    dns,
    event::{Point, counter},
    headers::{Bytes, Layer, Tuple, UDP, locate_any},
    traffic::{CLASSES, Kind, PortSet, Target, Traits},
};

use crate::{
    emit::{HookContext, Identity, PacketBuffer, Sighting, emit},
    maps::{EVENTS, count, selects, setting},
    tallies,
};

/// The agent sets the size.
#[map]
static TARGETS: HashMap<Target, u8> = HashMap::with_max_entries(1, 0);

/// The targets' ports, which spare other traffic a hash look-up.
#[map]
static PORTS: Array<PortSet> = Array::with_max_entries(1, 0);

/// For each class, the share of packets to sample.
#[map]
#[expect(clippy::cast_possible_truncation, reason = "two")]
pub static SHARES: Array<u64> = Array::with_max_entries(CLASSES as u32, 0);

/// Connections that have begun to end, with the fingerprint of the packet that began it. The agent sets the size.
#[map]
static ENDING: LruHashMap<Tuple, u32> = LruHashMap::with_max_entries(1, 0);

#[inline(always)]
fn read(bytes: &impl Bytes) -> Option<(Layer, Traits)> {
    let located = locate_any(bytes).filter(|located| located.icmp.is_none())?;
    Some((located.inner, Traits::of(bytes, &located.inner)?))
}

#[inline(always)]
pub fn has_a_targets_port(source: u16, destination: u16) -> bool {
    let is_set = |ports: &PortSet, port: u16| {
        // Old verifiers lose a number's bounds when its bytes are swapped, and the compiler would not repeat them.
        ports[core::hint::black_box(usize::from(port >> 3)) % size_of::<PortSet>()] >> (port & 7) & 1 != 0
    };
    PORTS.get(0).is_some_and(|ports| is_set(ports, destination) || is_set(ports, source))
}

#[inline(always)]
fn is_sampled(traits: &Traits) -> bool {
    SHARES.get(traits.kind.class()).is_some_and(|&share| traits.is_sampled(share))
}

#[inline(always)]
fn is_dns_error(bytes: &impl Bytes, layer: &Layer, traits: &Traits) -> bool {
    const FLAGS: usize = 10;
    layer.protocol == UDP
        && bytes.read(layer.payload + FLAGS).is_some_and(|flags| dns::is_error(traits.source_port, flags))
}

/// A packet that is worth the look-ups, unless it is being dropped: then all are.
#[inline(always)]
pub fn candidate(bytes: &impl Bytes) -> Option<(Layer, Traits)> {
    let (layer, traits) = read(bytes).filter(|(layer, traits)| {
        (selects(config::TARGETS) && has_a_targets_port(traits.source_port, traits.destination_port))
            || (selects(DNS_ERRORS) && is_dns_error(bytes, layer, traits))
    })?;
    let is_end = matches!(traits.kind, Kind::Opening | Kind::Closing | Kind::Reset);
    (is_end || (is_sampled(&traits) && has_room(&traits))).then_some((layer, traits))
}

/// Counts the sample as skipped if not.
#[inline(always)]
fn has_room(traits: &Traits) -> bool {
    let has_room = EVENTS.query(BPF_RB_AVAIL_DATA.into()) <= setting!(CONFIG.room_for_samples).into();
    if !has_room {
        count(counter::SKIPPED + traits.kind.class());
    }
    has_room
}

#[inline(always)]
fn is_target(address: [u8; 16], port: [u8; 2], protocol: u8) -> bool {
    TARGETS.get_ptr(Target { address, port, protocol, padding: 0 }).is_some()
}

/// Whether it comes from the server. `None` if neither end is a target.
#[inline(always)]
fn is_reply(tuple: &Tuple, protocol: u8, traits: &Traits) -> Option<bool> {
    if is_target(tuple.destination, tuple.destination_port, protocol) {
        Some(false)
    } else if is_target(tuple.source, tuple.source_port, protocol) {
        Some(true)
    } else {
        let is_wanted = selects(ALL_DROPS | DNS_ERRORS)
            || is_target(tuple.destination, [0; 2], 0)
            || is_target(tuple.source, [0; 2], 0);
        is_wanted.then_some(traits.is_from_server)
    }
}

/// A reset that follows a FIN or another reset breaks nothing, and healthy servers send many.
#[inline(always)]
fn is_reportable(request: &Tuple, traits: &Traits) -> bool {
    const ONLY_IF_NEW: u64 = 1;
    match traits.kind {
        Kind::Opening => {
            let _ = ENDING.remove(request);
            true
        }
        Kind::Closing | Kind::Reset => {
            let _ = ENDING.insert(request, traits.fingerprint(), ONLY_IF_NEW);
            // SAFETY: the value is compared at once.
            traits.kind == Kind::Reset && unsafe { ENDING.get(request) } == Some(&traits.fingerprint())
        }
        kind => kind != Kind::Refusal,
    }
}

#[inline(always)]
pub fn report(packet: &impl PacketBuffer, hook_context: &HookContext) -> Option<()> {
    let is_drop = hook_context.point == Point::Drop;
    if is_drop && (!packet.is_ip() || tallies::is_ordinary(hook_context)) {
        return None;
    }
    let Some((layer, traits)) = (if is_drop { read(packet) } else { candidate(packet) }) else {
        if is_drop && selects(ALL_DROPS) {
            tallies::count_other(hook_context, &packet.place()?);
        }
        return None;
    };
    let mut request = layer.tuple(packet)?;
    let reply = is_reply(&request, layer.protocol, &traits)?;
    if reply {
        request = request.reversed();
    }
    if !(is_drop || is_reportable(&request, &traits) && is_sampled(&traits)) {
        return None;
    }
    let place = &packet.place()?;
    let (tally, is_due) = if is_drop {
        tallies::count_drop(hook_context, place, &request, traits.kind, reply)?
    } else {
        (0, false)
    };
    if !(is_due || is_sampled(&traits) && has_room(&traits)) {
        return None;
    }
    // A datagram's first bytes can be out of a tracepoint's reach. Its drop is still worth telling.
    let length = packet.length().filter(|&length| is_drop || length >= traits.needs)?;
    let identity = Identity { probe: traits.fingerprint(), reply: reply.into() };
    emit(packet, &Sighting { hook_context, place, identity, tally, selectors: config::TARGETS, length });
    Some(())
}
