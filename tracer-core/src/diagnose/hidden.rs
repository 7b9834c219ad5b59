//! Faults that no failed handshake shows: those in the API, and those that let a SYN through and stop the client.

use super::{Conclusion, Divergence, Mechanism, destination, filter, socket, translate, wire};
use crate::{case::Case, journey::Journey};

pub fn faults<'a>(case: &'a Case<'a>) -> Vec<Conclusion<'a>> {
    let in_state = destination::check_target(case).into_iter().map(|fault| {
        let probes = Vec::from_iter(fault.example().map(|journey| journey.probe.id));
        Conclusion::new(case, Mechanism::Destination(fault), probes)
    });
    let despite_handshake = case
        .journeys
        .iter()
        .filter_map(|journey| Some(Conclusion::of_packet(case, journey, despite_handshake(case, journey)?)));
    let by_size = wire::black_hole(case).map(|(narrowest, hole)| {
        let probes = [narrowest].iter().chain(&hole.lost).map(|journey| journey.probe.id).collect();
        Conclusion::new(
            case,
            Mechanism::Packet(narrowest, Divergence::Wire(wire::WireFault::BlackHole(hole))),
            probes,
        )
    });
    in_state.chain(despite_handshake).chain(by_size).collect()
}

fn despite_handshake<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    translate::check_answered(case, journey)
        .map(Divergence::Translation)
        .or_else(|| filter::check_later_packets(case, journey).map(Divergence::Filter))
        .or_else(|| socket::check_behind_proxy(journey).map(Divergence::Socket))
}
