//! Where a packet first left its expected path.

use super::{
    Blame, Cause, Standing,
    destination::{self, DestinationFault},
    device::{self, DeviceFault},
    filter::{self, FilterFault},
    neighbour::{self, NeighbourFault},
    route::{self, RouteFault},
    socket::{self, SocketFault},
    suspects,
    translate::{self, TranslationFault},
    tunnel::{self, TunnelFault},
    wire::{self, WireFault},
};
use crate::{
    case::Case,
    journey::{Journey, Origin},
    model::{Query, Symptom},
    path::{self, Decision, Stage},
    ruleset::Rewrite,
};

pub enum Divergence<'a> {
    Destination(DestinationFault<'a>),
    Translation(TranslationFault<'a>),
    Filter(FilterFault<'a>),
    Socket(SocketFault<'a>),
    Device(DeviceFault<'a>),
    Route(RouteFault<'a>),
    Tunnel(TunnelFault<'a>),
    Neighbour(NeighbourFault<'a>),
    Wire(WireFault<'a>),
    /// Another probe shows what this one could not.
    Witnessed {
        witness: &'a Journey<'a>,
        likeness: Likeness<'a>,
        divergence: Box<Self>,
    },
    /// The place is known and the cause is not. A later stage would only name a symptom.
    Undecided,
}

/// Why a witness's fate holds for another packet.
#[derive(Clone, Copy)]
pub enum Likeness<'a> {
    /// Both were stopped in the same place.
    SamePlace,
    /// It was dropped on a device that the other's ARP has to cross.
    OnTheWayOfArp,
    /// It took the way of WireGuard's own datagrams.
    WireguardPort,
    /// It took the way of the BGP session by which a node learns its peer's routes.
    BgpPort { node: &'a str, peer: &'a str },
}

/// `None` if each decision was as expected.
pub fn first_divergence<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    match journey.origin() {
        // These were not seen to die, so each shows one stage alone.
        Origin::Seen(Symptom::Strayed) => translate::check_rules(case, journey).map(Divergence::Translation),
        Origin::Seen(Symptom::Reset) => socket::check_reset(case, journey),
        Origin::Seen(Symptom::Ignored) => Some(Divergence::Socket(SocketFault::Silent)),
        Origin::Seen(Symptom::LostIfLarge) => wire::check_large_replies(journey).map(Divergence::Wire),
        Origin::Sent | Origin::Seen(_) => path::decisions(journey)
            .into_iter()
            .find_map(|decision| check(case, journey, decision))
            .or_else(|| {
                device::other_drop(case, journey)
                    .or_else(|| device::vanished(case, journey))
                    .map(Divergence::Device)
            }),
    }
}

/// What the stages must have read to name whatever rewrote this packet, with the host to ask.
pub fn queries_for_rewrites<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
    let passed_by = translate::missing::passed_by(case, journey);
    let places = [
        (Rewrite::Ttl, device::forwarding::low_ttl(journey)),
        (Rewrite::Device, device::forwarding::unrouted_exit(journey)),
        (Rewrite::Address, translate::diverted::unexpected_rewrite(case, journey)),
        (Rewrite::Mark, translate::unmasqueraded(case, journey)),
        (
            Rewrite::Tracking,
            passed_by.or_else(|| journey.reply_called_invalid()).or_else(|| journey.reply_left_translated()),
        ),
    ];
    let of_fields = places
        .into_iter()
        .filter_map(|(field, hop)| Some((hop?.node, suspects::rewriting_queries(case, hop?, field))));
    let of_nat = passed_by.map(|hop| (hop.node, suspects::first_nat_chain_queries(case, journey, hop)));
    of_fields
        .chain(of_nat)
        .flat_map(|(node, queries)| queries.into_iter().map(move |query| (node, query)))
        .collect()
}

fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, decision: Decision<'a>) -> Option<Divergence<'a>> {
    let Decision { stage, hop } = decision;
    match stage {
        Stage::Destination => destination::check(case, journey).map(Divergence::Destination),
        Stage::Address => device::check_uplinks(case, journey).map(Divergence::Device),
        Stage::Translate => translate::check(case, journey),
        Stage::Filter => filter::check(case, journey),
        Stage::Socket => socket::check(case, journey).map(Divergence::Socket),
        Stage::Device => device::check(case, journey),
        Stage::Route => route::check(case, journey, hop),
        Stage::Forward => route::check_refusal(case, journey).map(Divergence::Route),
        Stage::Tunnel => tunnel::check(case, journey, hop),
        Stage::Neighbour => neighbour::check(case, journey, hop),
        Stage::Wire => wire::check(case, journey).map(Divergence::Wire),
    }
}

impl<'a> Divergence<'a> {
    /// The witness's own first divergence, if that is a fault.
    pub fn of_witness(case: &'a Case<'a>, witness: &'a Journey<'a>, likeness: Likeness<'a>) -> Option<Self> {
        let divergence = first_divergence(case, witness)?;
        let is_usable = matches!(likeness, Likeness::SamePlace) || divergence.blame(case, witness).is_fault();
        is_usable.then(|| divergence.witnessed_by(witness, likeness))
    }

    pub fn witnessed_by(self, witness: &'a Journey<'a>, likeness: Likeness<'a>) -> Self {
        Self::Witnessed { witness, likeness, divergence: Box::new(self) }
    }

    pub fn is_decided(&self) -> bool {
        match self {
            Self::Undecided => false,
            Self::Witnessed { divergence, .. } => divergence.is_decided(),
            _ => true,
        }
    }

    pub fn blame(&self, case: &'a Case<'a>, journey: &'a Journey<'a>) -> Blame<'a> {
        match self {
            Self::Destination(fault) => fault.blame(case, Some(journey)),
            Self::Translation(fault) => fault.blame(journey),
            Self::Filter(fault) => fault.blame(case, journey),
            Self::Socket(fault) => fault.blame(journey),
            Self::Device(fault) => fault.blame(case, journey),
            Self::Route(fault) => fault.blame(case, journey),
            Self::Tunnel(fault) => fault.blame(case, journey),
            Self::Neighbour(fault) => fault.blame(journey),
            Self::Wire(fault) => fault.blame(case, journey),
            Self::Witnessed { witness, likeness: Likeness::SamePlace, divergence } => {
                divergence.blame(case, witness)
            }
            Self::Witnessed { witness, divergence, .. } => divergence.blame(case, witness).inferred(),
            Self::Undecided => Blame::elsewhere(Cause::KernelDrop).standing(Standing::Unclear),
        }
    }
}
