//! Sends one sighting to the agent.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use tracer_ebpf::{
    event::{Check, Event, HEADER_BYTES, Hook, PAYLOAD_BYTES, Point, ProgramNotes, counter},
    headers::Bytes,
};

use crate::maps::{EVENTS, count, setting};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Identity {
    pub probe: u32,
    pub reply: u32,
}

/// What a hook knows besides the packet.
pub struct HookContext {
    pub point: Point,
    pub hook: Hook,
    pub detail: u32,
    pub caller: u64,
    pub check: Check,
    pub check_detail: u64,
}

impl HookContext {
    #[inline(always)]
    pub const fn new(point: Point, hook: Hook) -> Self {
        Self { point, hook, detail: 0, caller: 0, check: Check::Unknown, check_detail: 0 }
    }
}

/// Where a packet is.
pub struct Location {
    pub netns: u32,
    pub ifindex: u32,
    pub device: [u8; 16],
}

/// A packet as one kind of program gets to see it. Unrelated traffic pays only for [`Bytes`].
pub trait PacketBuffer: Bytes {
    /// Other things than packets are freed through the same tracepoint.
    fn is_ip(&self) -> bool;
    fn length(&self) -> Option<usize>;
    /// `None` outside this node's namespaces.
    fn place(&self) -> Option<Location>;
    /// Its mark, and the index of the device that it came in by.
    fn mark_and_ingress(&self) -> (u32, u32);
    fn copy_program_notes(&self, _notes: &mut ProgramNotes) {}
    /// Whether it still belongs to a socket in that namespace, and the namespace's new flows are wanted.
    fn starts_followed_flow(&self, netns: u32) -> bool;
    fn copy_to(&self, headers: &mut [u8]) -> Option<()>;
}

#[repr(C)]
struct Record<const BYTES: usize> {
    event: Event,
    bytes: [u8; BYTES],
}

/// What goes into an event besides the packet.
pub struct Sighting<'a> {
    pub hook_context: &'a HookContext,
    pub place: &'a Location,
    pub identity: Identity,
    pub tally: u32,
    pub selectors: u32,
    pub length: usize,
}

#[inline(always)]
pub fn emit(packet: &impl PacketBuffer, sighting: &Sighting) {
    emit_from(packet, sighting, |bytes, length| packet.copy_to(&mut bytes[..length]));
}

/// `copy` fills a record's bytes, up to that length at least.
#[inline(always)]
pub fn emit_from(
    packet: &impl PacketBuffer,
    sighting: &Sighting,
    copy: impl Fn(&mut [u8], usize) -> Option<()>,
) {
    let sent = if crate::PROBES_ONLY || setting!(CONFIG.payload) == 0 {
        submit::<HEADER_BYTES>(packet, sighting, copy)
    } else {
        submit::<PAYLOAD_BYTES>(packet, sighting, copy)
    };
    if sent.is_none() {
        count(counter::LOST);
    }
}

#[inline(always)]
fn submit<const BYTES: usize>(
    packet: &impl PacketBuffer,
    sighting: &Sighting,
    copy: impl Fn(&mut [u8], usize) -> Option<()>,
) -> Option<()> {
    let &Sighting { hook_context, place, identity, tally, selectors, length } = sighting;
    let mut entry = EVENTS.reserve::<Record<BYTES>>(0)?;
    // SAFETY: ring memory holds no uninitialised bytes, and the enums are written before any read.
    let Record { event, bytes } = unsafe { &mut *entry.as_mut_ptr() };
    // SAFETY: the helper has no preconditions.
    event.at_ns = unsafe { bpf_ktime_get_ns() };
    event.caller = hook_context.caller;
    event.check = hook_context.check;
    event.check_detail = hook_context.check_detail;
    event.probe = identity.probe;
    event.tally = tally;
    event.selectors = selectors;
    (event.mark, event.ingress_ifindex) = packet.mark_and_ingress();
    if hook_context.point == Point::Drop {
        packet.copy_program_notes(&mut event.program_notes);
    }
    event.netns = place.netns;
    event.ifindex = place.ifindex;
    event.detail = hook_context.detail;
    event.point = hook_context.point;
    event.hook = hook_context.hook;
    event.reply = u8::from(identity.reply != 0);
    event.device = place.device;
    // Opaque to the optimiser, so that the bounds stay in a form that old verifiers follow.
    let length = core::hint::black_box(length.wrapping_sub(1)).min(BYTES - 1) + 1;
    #[expect(clippy::cast_possible_truncation, reason = "at most BYTES")]
    let header_len = length as u32;
    event.header_len = header_len;
    let copied = copy(bytes, length);
    if copied.is_some() {
        entry.submit(0);
    } else {
        entry.discard(0);
    }
    copied
}
