//! Decides whether a packet belongs to one of our probes, and reports it if so.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use tracer_ebpf::{
    event::{Event, HEADER_BYTES, Hook, Point},
    headers::{Bytes, Located, Mark, locate},
};

use crate::maps::{TUPLES, count_lost, reserve_event, setting};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Identity {
    pub probe: u32,
    pub reply: u32,
}

/// What a hook knows besides the packet.
pub struct Occasion {
    pub point: Point,
    pub hook: Hook,
    pub detail: u32,
    pub caller: u64,
}

impl Occasion {
    #[inline(always)]
    pub const fn new(point: Point, hook: Hook) -> Self {
        Self { point, hook, detail: 0, caller: 0 }
    }
}

/// Where a packet is.
pub struct Place {
    pub netns: u32,
    pub ifindex: u32,
    pub device: [u8; 16],
}

/// A packet as one kind of program gets to see it. Unrelated traffic pays only for [`Bytes`].
pub trait Packet: Bytes {
    fn length(&self) -> Option<usize>;
    /// `None` outside this node's namespaces.
    fn place(&self) -> Option<Place>;
    fn copy_to(&self, headers: &mut [u8]) -> Option<()>;
}

#[inline(always)]
pub fn report(packet: &impl Packet, occasion: &Occasion) -> Option<()> {
    let located = locate(packet, &setting!(CONFIG.tag))?;
    let identity = identify(packet, &located)?;
    let length = packet.length().filter(|&length| length >= located.needs)?;
    let place = packet.place()?;

    let mut entry = reserve_event()?;
    // SAFETY: ring memory holds no uninitialised bytes, and the enums are written before any read.
    let event: &mut Event = unsafe { &mut *entry.as_mut_ptr() };
    // SAFETY: the helper has no preconditions.
    event.at_ns = unsafe { bpf_ktime_get_ns() };
    event.caller = occasion.caller;
    event.probe = identity.probe;
    event.netns = place.netns;
    event.ifindex = place.ifindex;
    event.detail = occasion.detail;
    event.point = occasion.point;
    event.hook = occasion.hook;
    event.reply = u8::from(identity.reply != 0);
    event.device = place.device;
    // Opaque to the optimiser, so that the bounds stay in a form that old verifiers follow.
    let length = core::hint::black_box(length.wrapping_sub(1)).min(HEADER_BYTES - 1) + 1;
    #[expect(clippy::cast_possible_truncation, reason = "at most HEADER_BYTES")]
    let header_len = length as u32;
    event.header_len = header_len;
    if packet.copy_to(&mut event.headers[..length]).is_some() {
        entry.submit(0);
    } else {
        entry.discard(0);
        count_lost();
    }
    log_sighting(identity.probe, occasion.point as u8, place.netns, place.ifindex);
    Some(())
}

/// A function of its own keeps the log's buffers out of the caller's 512 bytes of stack.
#[inline(never)]
fn log_sighting(probe: u32, point: u8, netns: u32, ifindex: u32) {
    aya_log_ebpf::debug!((), "probe {:x} at point {} in netns {} on device {}", probe, point, netns, ifindex);
}

#[inline(always)]
fn identify(packet: &impl Packet, located: &Located) -> Option<Identity> {
    let request = Identity { probe: located.probe, reply: 0 };
    let reply = Identity { probe: located.probe, reply: 1 };
    match located.mark {
        Mark::TcpRequest => return Some(request),
        Mark::TcpReply => return Some(reply),
        Mark::Label | Mark::Bare if setting!(CONFIG.follow_tuples) == 0 => return None,
        Mark::Label | Mark::Bare => {}
    }
    // Such a reply may hold anything, so it is known by the reverse of a tuple that the request had.
    let tuple = located.inner.tuple(packet)?;
    // SAFETY: the value is copied at once, and entries are never removed.
    let known = unsafe { TUPLES.get(tuple) }.copied();
    match known {
        Some(known) if located.mark == Mark::Bare || known.probe == located.probe => Some(known),
        _ if located.mark == Mark::Bare => None,
        _ => {
            // In this order, a pod that reaches itself from its own port number is still a request.
            if TUPLES.insert(tuple.reversed(), reply, 0).is_err() || TUPLES.insert(tuple, request, 0).is_err()
            {
                count_lost();
            }
            Some(request)
        }
    }
}
