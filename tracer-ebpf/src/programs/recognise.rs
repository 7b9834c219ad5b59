//! Decides whether a packet belongs to one of our probes, and reports it if so.

use tracer_ebpf::{
    config::{PROBES, TARGETS},
    event::{Hook, counter},
    headers::{Bytes, Located, Mark, locate},
    prefilter::{self, Window},
};

use crate::{
    emit::{HookContext, Identity, PacketBuffer, Sighting, emit},
    maps::{TUPLES, count, setting},
    watch,
};

/// True for most of what [`report`] would leave out, and never for the rest.
#[inline(always)]
pub fn is_dismissed(window: &impl Window) -> bool {
    match setting!(CONFIG.subject) {
        PROBES => prefilter::is_no_probe(window, setting!(CONFIG.follow_tuples) != 0),
        TARGETS => prefilter::dismisses(window, |_, transport| {
            !watch::has_a_targets_port(
                u16::from_be(window.pair(transport)),
                u16::from_be(window.pair(transport + 2)),
            )
        }),
        // All that counts then is the drop, which has a program of its own.
        _ => true,
    }
}

/// The same for a closer look, which is worth a parse of its own only where loads are cheap.
#[inline(always)]
pub fn may_be_wanted(bytes: &impl Bytes) -> bool {
    if setting!(CONFIG.subject) != PROBES {
        return watch::candidate(bytes).is_some();
    }
    locate(bytes, &setting!(CONFIG.tag)).is_some_and(|located| {
        located.mark != Mark::Bare
            || (setting!(CONFIG.follow_tuples) != 0
                && located.inner.tuple(bytes).is_some_and(|tuple| TUPLES.get_ptr(tuple).is_some()))
    })
}

#[inline(always)]
pub fn report(packet: &impl PacketBuffer, hook_context: &HookContext) -> Option<()> {
    // Only these two kinds of hook are attached for real traffic.
    if matches!(hook_context.hook, Hook::Tracepoint | Hook::Tc) && setting!(CONFIG.subject) != PROBES {
        return watch::report(packet, hook_context);
    }
    let mut located = locate(packet, &setting!(CONFIG.tag))?;
    // Before it can claim a tuple.
    if located.mark == Mark::Label {
        located = located.within(packet.length()?);
    }
    let identity = identify(packet, &located)?;
    let length = packet.length().filter(|&length| length >= located.needs)?;
    let place = &packet.place()?;
    emit(packet, &Sighting { hook_context, place, identity, tally: 0, length });
    log_sighting(identity.probe, hook_context.point as u8, place.netns, place.ifindex);
    Some(())
}

/// A function of its own keeps the log's buffers out of the caller's 512 bytes of stack.
#[inline(never)]
fn log_sighting(probe: u32, point: u8, netns: u32, ifindex: u32) {
    aya_log_ebpf::debug!((), "probe {:x} at point {} in netns {} on device {}", probe, point, netns, ifindex);
}

#[inline(always)]
fn identify(packet: &impl PacketBuffer, located: &Located) -> Option<Identity> {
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
                count(counter::LOST);
            }
            Some(request)
        }
    }
}
