//! Tells a packet's death from the freeing of something that is not the packet, or no longer needed.

use super::order::Visit;
use crate::{
    model::{Aim, DropInfo, LinkRole, Point, Sighting, SocketEnd, Style},
    recording::{ProbeRecord, Recording},
};

/// A frame that a bridge sent to all its ports, and that none of them took.
#[derive(Clone, Copy)]
pub struct Flood<'a> {
    pub host: &'a str,
    pub bridge: &'a str,
    /// One of the copies, which may be all that shows how the packet was translated.
    pub sighting: &'a Sighting,
}

/// Sniffers and raw sockets get clones, and a closing socket frees what it was given.
pub fn never_fatal(drop_info: &DropInfo) -> bool {
    const FUNCTIONS: [&str; 8] = [
        "packet_rcv",
        "tpacket_rcv",
        "raw_rcv",
        "rawv6_rcv",
        "skb_queue_purge",
        "inet_sock_destruct",
        "udp_destruct_sock",
        "udp_destruct_common",
    ];
    (drop_info.because(&["PACKET_SOCK_ERROR", "QUEUE_PURGE"]) && !drop_info.for_want_of_a_neighbour())
        || drop_info.function.as_deref().is_some_and(|name| FUNCTIONS.contains(&name))
}

/// Whether a drop ends the probe by itself, with no wait for a copy that may have gone on.
pub fn is_final(drop_info: &DropInfo) -> bool {
    drop_info.by_netfilter()
        || drop_info.for_want_of_a_neighbour()
        || (drop_info.reason.is_some() && !drop_info.as_meant_for_another_host())
}

/// A bridge or switch that does not know an address sends the frame to everyone. Forgets the
/// bystanders, which received it only to free it, and returns the flood if there was no one else.
pub fn discard_flooded<'a>(
    recording: &'a Recording,
    sightings: &mut Vec<(&'a str, &'a Sighting)>,
) -> Option<Flood<'a>> {
    let link =
        |host: &str, sighting: &Sighting| recording.link(host, sighting.netns, sighting.device.as_ref()?);
    let is_bystanders = |&(name, sighting): &(&str, &Sighting)| {
        let to = sighting.packet.outer().destination.ip();
        // A node stands for its pods. What comes out of a tunnel, or from a routed pod, was sent to it alone.
        let is_addressee = || {
            recording.owners(to).any(|owner| {
                owner.name == name && [owner.netns.id, owner.host.netns.id].contains(&sighting.netns)
            }) || link(name, sighting).is_some_and(|link| {
                link.role == LinkRole::Tunnel
                    || (link.peer.is_some() && link.bridge_port.is_none() && link.switch_port.is_none())
            })
        };
        matches!(&sighting.point, Point::Drop(drop_info) if drop_info.as_meant_for_another_host())
            && !is_addressee()
    };
    let strays: Vec<(&str, &Sighting)> = sightings.iter().copied().filter(is_bystanders).collect();
    let is_stray = |&mut (host, each): &mut (&str, &Sighting)| {
        let leads_to = link(host, each).and_then(|link| link.peer).filter(|_| each.point == Point::Transmit);
        strays.iter().any(|&(its_host, stray)| {
            let is_at = (each.netns, &each.device, each.packet) == (stray.netns, &stray.device, stray.packet)
                && each.point != Point::Transmit;
            its_host == host && (is_at || (leads_to == Some(stray.netns) && each.packet == stray.packet))
        })
    };
    let discarded: Vec<(&str, &Sighting)> = sightings.extract_if(.., is_stray).collect();
    let from_bridge = |&(host, sighting): &(&'a str, &'a Sighting)| {
        let port =
            link(host, sighting)?.bridge_port.as_ref().filter(|_| sighting.point == Point::Transmit)?;
        Some(Flood { host, bridge: &port.bridge, sighting })
    };
    discarded.iter().filter_map(from_bridge).find(|flood| {
        let is_later =
            |&(host, each): &(&str, &Sighting)| host == flood.host && each.at_ns > flood.sighting.at_ns;
        let mut kept = sightings.iter().filter_map(from_bridge);
        !sightings.iter().any(is_later) && !kept.any(|copy| copy.sighting.packet == flood.sighting.packet)
    })
}

/// Leaves at most one drop on each of the request and the reply, and none on an ICMP error.
pub fn discard_harmless_frees(record: &ProbeRecord, [request, reply, error]: &mut [Vec<Visit>; 3]) {
    let end = record.closed.as_ref().map(|(end, _)| end);
    let is_answered = matches!(end, Some(SocketEnd::Answered { .. }));
    // Any answer will do for a padded probe, and no socket waits for it.
    let is_padded = matches!(record.probe.style, Style::Padded(_));
    let is_for_closed_port = is_padded || record.probe.aim == Aim::Pair;
    let got_syn_ack = reply
        .iter()
        .flat_map(|visit| &visit.sightings)
        .any(|sighting| is_for_closed_port || !sighting.packet.reset);

    // Nor does one for a raw SYN, so its answer is freed where it arrives.
    let is_back = |visit: &Visit| {
        let source = &record.probe.source;
        visit.host == source.host
            && visit
                .sightings
                .iter()
                .any(|each| each.netns == source.netns && each.packet.flow.source == record.probe.to)
    };
    let reply_is_done = (record.probe.style == Style::RawSyn && reply.iter().any(is_back))
        || is_answered
        || end == Some(&SocketEnd::Refused)
        || is_padded;

    for (visits, got_through) in
        [(request, is_answered || got_syn_ack), (reply, reply_is_done), (error, true)]
    {
        let all = || visits.iter().flat_map(|visit| visit.sightings.iter().copied());
        // Whatever was freed before the packet's last step was a copy.
        let trailing = all().rev().map_while(|each| {
            if let Point::Drop(drop_info) = &each.point { Some((each, drop_info)) } else { None }
        });
        // The way back is tested against a closed port.
        let is_expected = |drop_info: &DropInfo| {
            never_fatal(drop_info) || (is_for_closed_port && drop_info.for_want_of_a_socket())
        };
        let fatal = trailing
            .filter(|(_, drop_info)| !got_through && !is_expected(drop_info))
            .last()
            .map(|(each, _)| each);
        for visit in visits.iter_mut() {
            visit.sightings.retain(|&each| {
                !matches!(each.point, Point::Drop(_)) || fatal.is_some_and(|fatal| std::ptr::eq(fatal, each))
            });
        }
    }
}
