//! Decides which selectors pick a packet, and reports it if any does.

use tracer_ebpf::{
    config::{ALL_DROPS, DNS_ERRORS, NEW_FLOWS, PROBES, QUESTIONS, TARGETS},
    dns::{self, Message},
    event::{Hook, Point, counter},
    headers::{Bytes, Layer, Located, Mark, TCP, locate, locate_any},
    prefilter::{self, Window},
};

use crate::{
    emit::{HookContext, Identity, PacketBuffer, Sighting, emit},
    maps::{TUPLES, count, selects, setting},
    watch,
};

/// True for most of what [`report`] would leave out, and never for the rest. Drops under
/// [`ALL_DROPS`] do not come here.
#[inline(always)]
pub fn is_dismissed(window: &impl Window) -> bool {
    let any_datagram = setting!(CONFIG.follow_tuples) != 0 || selects(QUESTIONS | NEW_FLOWS);
    let port = |offset: usize| u16::from_be(window.pair(offset));
    (!selects(PROBES | QUESTIONS | NEW_FLOWS) || prefilter::is_no_probe(window, any_datagram))
        && (!selects(TARGETS | DNS_ERRORS)
            || prefilter::dismisses(window, |is_tcp, transport| {
                let is_target =
                    selects(TARGETS) && watch::has_a_targets_port(port(transport), port(transport + 2));
                let is_dns_error = selects(DNS_ERRORS)
                    && !is_tcp
                    && dns::is_error(port(transport), window.pair(transport + 10).to_ne_bytes());
                !(is_target || is_dns_error)
            }))
}

/// The same for a closer look, which is worth a parse of its own only where loads are cheap.
#[inline(always)]
pub fn may_be_wanted(bytes: &impl Bytes) -> bool {
    selects(QUESTIONS | NEW_FLOWS)
        || (selects(PROBES) && may_be_probe(bytes))
        || (selects(TARGETS | DNS_ERRORS) && watch::candidate(bytes).is_some())
}

#[inline(always)]
fn may_be_probe(bytes: &impl Bytes) -> bool {
    let Some(located) = locate(bytes, &setting!(CONFIG.tag)) else { return false };
    located.mark != Mark::Bare
        || (setting!(CONFIG.follow_tuples) != 0
            && located.inner.tuple(bytes).is_some_and(|tuple| TUPLES.get_ptr(tuple).is_some()))
}

/// The first selector that picks a packet has it.
#[inline(always)]
pub fn report(packet: &impl PacketBuffer, hook_context: &HookContext) -> Option<()> {
    let is_done = (selects(PROBES) && report_probe(packet, hook_context).is_some())
        || (selects(QUESTIONS | NEW_FLOWS) && report_dns(packet, hook_context).is_some());
    // Real traffic is followed by these two kinds of hook alone.
    if !is_done
        && matches!(hook_context.hook, Hook::Tracepoint | Hook::Tc)
        && selects(TARGETS | ALL_DROPS | DNS_ERRORS)
    {
        return watch::report(packet, hook_context);
    }
    is_done.then_some(())
}

#[inline(always)]
fn report_probe(packet: &impl PacketBuffer, hook_context: &HookContext) -> Option<()> {
    let mut located = locate(packet, &setting!(CONFIG.tag))?;
    // Before it can claim a tuple.
    if located.mark == Mark::Label {
        located = located.within(packet.length()?);
    }
    let identity = identify(packet, &located)?;
    let length = packet.length().filter(|&length| length >= located.needs)?;
    let place = &packet.place()?;
    emit(packet, &Sighting { hook_context, place, identity, tally: 0, selectors: PROBES, length });
    if !crate::PROBES_ONLY {
        log_sighting(identity.probe, hook_context.point as u8, place.netns, place.ifindex);
    }
    Some(())
}

/// A server may keep a query's id when it passes it on, so one packet can be picked by both selectors.
#[inline(always)]
fn report_dns(packet: &impl PacketBuffer, hook_context: &HookContext) -> Option<()> {
    let Located { inner, tunnel, icmp, .. } = locate_any(packet)?;
    let (probe, is_response) = if inner.protocol == TCP {
        opens_dns_connection(packet, &inner)?.then_some((None, false))?
    } else {
        let message = Message::at(packet, &inner)?;
        let is_asked = setting!(CONFIG.names[0]).begins(&message)
            || setting!(CONFIG.names[1]).begins(&message)
            || setting!(CONFIG.names[2]).begins(&message)
            || setting!(CONFIG.names[3]).begins(&message)
            || setting!(CONFIG.names[4]).begins(&message)
            || setting!(CONFIG.names[5]).begins(&message);
        const { assert!(dns::MAX_NAMES == 6) };
        is_asked.then_some((setting!(CONFIG.tag).probe_of_dns_id(message.id), message.is_response))?
    };
    let length = packet.length().filter(|&length| length >= inner.payload + Message::SHORTEST)?;
    let place = &packet.place()?;
    let is_new_flow = matches!(hook_context.point, Point::Transmit | Point::Drop)
        && !is_response
        && tunnel.is_none()
        && icmp.is_none()
        && packet.starts_followed_flow(place.netns);
    let selectors = if probe.is_some() { QUESTIONS } else { 0 } | if is_new_flow { NEW_FLOWS } else { 0 };
    let identity = Identity { probe: probe.unwrap_or(0), reply: is_response.into() };
    selects(selectors)
        .then(|| emit(packet, &Sighting { hook_context, place, identity, tally: 0, selectors, length }))
}

#[inline(always)]
fn opens_dns_connection(bytes: &impl Bytes, layer: &Layer) -> Option<bool> {
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let [_, _, high, low, .., flags]: [u8; 14] = bytes.read(layer.payload)?;
    Some(flags & (SYN | ACK) == SYN && matches!(u16::from_be_bytes([high, low]), dns::PORT | dns::TLS_PORT))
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
