//! Faults that no failed handshake shows: those in the API, and those that let a SYN through and stop the client.

use super::{
    Conclusion, Divergence, Mechanism, destination, device, filter, socket,
    translate::{self, TranslationFault},
    wire,
};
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
    in_state.chain(despite_handshake).chain(by_size(case)).collect()
}

/// Where any of the lost packets shows a device or a rule at fault, the limit is that one's.
fn by_size<'a>(case: &'a Case<'a>) -> Option<Conclusion<'a>> {
    let (narrowest, hole) = wire::black_hole(case)?;
    let lost = [narrowest].into_iter().chain(hole.lost.iter().copied());
    let on_a_node = lost.clone().find_map(|journey| {
        let untranslated = translate::missing::check(case, journey).map(TranslationFault::Untranslated);
        let at_device = || device::check_size(case, journey, hole.passes).map(Divergence::Device);
        Some((journey, untranslated.map(Divergence::Translation).or_else(at_device)?))
    });
    let mut probes: Vec<_> = lost.map(|journey| journey.probe.id).collect();
    let (example, divergence) =
        on_a_node.unwrap_or((narrowest, Divergence::Wire(wire::WireFault::BlackHole(hole))));
    probes[0] = example.probe.id;
    Some(Conclusion::new(case, Mechanism::Packet(example, divergence), probes))
}

fn despite_handshake<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    translate::check_answered(case, journey)
        .map(Divergence::Translation)
        .or_else(|| {
            let fault = filter::check_later_packets(case, journey)?;
            // The packet may have met that rule only because another machine has its next hop's address.
            let shared = destination::pods::shared_on_the_way(case, journey);
            Some(shared.map_or(Divergence::Filter(fault), Divergence::Destination))
        })
        .or_else(|| socket::check_behind_proxy(journey).map(Divergence::Socket))
}
