//! What the repeats say: where packets are lost, and which paths are too slow.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use itertools::Itertools as _;

use super::{Blame, Cause, Conclusion, Divergence, Mechanism, Standing, first_divergence};
use crate::{
    case::Case,
    journey::{
        Journey,
        losses::{Direction, Place},
        measurement::{Measurement, Repeat, Tally, by_backend, by_link, total},
    },
};

/// Fewer repeats than this are too few to put a lost probe down to chance.
const ENOUGH: u32 = 100;

/// `--max-rtt` holds for this share of a path's probes, so that one pause of the scheduler is no fault.
pub const JUDGED_PERCENTILE: usize = 90;

/// Random loss gives this many lost flows and as many others the same fates again once in 65,536 times, at most.
pub const FLOWS_OF_EACH_FATE: usize = 8;

pub enum LossFault<'a> {
    /// These links between nodes lose more than the limit. They are one fault, of which `example` is one.
    OnLinks { links: Vec<(Direction<'a>, Lossy<'a>)>, example: Lossy<'a> },
    /// Any other place that does, with the divergence of its example if that has one.
    At(Lossy<'a>, Option<Box<Divergence<'a>>>),
    /// A probe was lost or sent twice, though its repeats stayed within the limit.
    Chance { journey: &'a Journey<'a>, place: Place<'a>, repeats: Tally },
    /// The paths whose round trips are past this limit, the slowest first.
    Slow { limit: Duration, paths: Vec<(Duration, Vec<&'a Repeat<'a>>)> },
}

#[derive(Clone, Copy)]
pub struct Lossy<'a> {
    pub place: Place<'a>,
    pub lost: u32,
    pub sent: u32,
    pub example: &'a Journey<'a>,
    /// It loses the same flows each time, and no others.
    pub is_by_flow: bool,
    /// The lowest and the highest source port that passed, if only ports outside those were lost.
    pub passing_ports: Option<(u16, u16)>,
}

pub fn conclude<'a>(case: &'a Case<'a>, measurement: &'a Measurement<'a>) -> Vec<Conclusion<'a>> {
    let lossy = lossy(case, measurement);
    let originals = case.journeys.iter().filter(|journey| journey.can_be_repeated());
    let originals =
        originals.filter_map(|journey| Some((journey, journey.first_loss()?.place))).collect_vec();

    let mut conclusions = Vec::new();
    for &each in &lossy {
        let mut conclusion = Conclusion::new(case, Mechanism::Loss(at_place(case, each, &lossy)), Vec::new());
        if conclusion.blame.is_fault() && each.place.is_on_the_way() {
            let lost_there =
                originals.iter().filter(|(journey, place)| *place == each.place && journey.has_failed());
            conclusion.probes = lost_there.map(|(journey, _)| journey.probe.id).collect();
        }
        conclusions.push(conclusion);
    }
    let elsewhere = originals.iter().filter(|(_, place)| lossy.iter().all(|each| each.place != *place));
    conclusions
        .extend(elsewhere.filter_map(|&(journey, place)| by_chance(case, measurement, journey, place)));
    conclusions.extend(slow(case, measurement));
    conclusions
}

/// A place counts if it loses too much of what passes it, or the most of what a backend that is past the limit loses.
fn lossy<'a>(case: &'a Case<'a>, measurement: &'a Measurement<'a>) -> Vec<Lossy<'a>> {
    let (all, limit) = (&measurement.repeats, case.recording.repeats.limits.max_loss);
    let lost = || all.iter().filter_map(|each| Some((each.loss?, each)));
    let links = by_link(all);
    let backends = by_backend(all).into_iter().filter(|(_, tally)| tally.loss() > limit);
    let worst = backends.filter_map(|(backend, _)| {
        let places = lost()
            .filter(|(_, each)| each.journey.destination() == backend)
            .map(|(loss, _)| loss.place)
            .collect_vec();
        let counts = places.iter().counts();
        places.iter().min_by_key(|place| Reverse(counts[place])).copied()
    });
    let worst = worst.collect_vec();
    let describe = |place: Place<'a>| {
        let here = lost().filter(|(loss, _)| loss.place == place).collect_vec();
        let paths: HashSet<_> = here.iter().map(|(_, each)| each.journey.path()).collect();
        let sent = match place {
            Place::Link(link) => links.get(&link)?.sent,
            _ => {
                total(all.iter().filter(|each| each.journey.paths().iter().any(|path| paths.contains(path))))
                    .sent
            }
        };
        let lost = u32::try_from(here.len()).ok()?;
        (f64::from(lost) / f64::from(sent) > limit || worst.contains(&place)).then_some(Lossy {
            place,
            lost,
            sent,
            example: here
                .iter()
                .map(|(_, repeat)| &repeat.journey)
                .min_by_key(|each| each.lacks_rule_trace())?,
            is_by_flow: is_by_flow(measurement, place),
            passing_ports: passing_ports(measurement, place),
        })
    };
    lost().map(|(loss, _)| loss.place).unique().filter_map(describe).collect()
}

fn is_by_flow(measurement: &Measurement, place: Place) -> bool {
    let fate = |repeat: &Repeat| repeat.loss.map(|loss| loss.place == place);
    let same_fates = measurement.from_same_ports.iter().filter_map(|again| {
        let is_same_flow = |first: &&Repeat| {
            first.original == again.original && first.journey.record.from == again.journey.record.from
        };
        Some(fate(again)).filter(|&own| measurement.repeats.iter().find(is_same_flow).map(fate) == Some(own))
    });
    let counts = same_fates.counts();
    [Some(true), None].iter().all(|fate| counts.get(fate) == Some(&FLOWS_OF_EACH_FATE))
}

fn passing_ports(measurement: &Measurement, place: Place) -> Option<(u16, u16)> {
    let lost = measurement
        .repeats
        .iter()
        .filter(|each| each.loss.is_some_and(|loss| loss.place == place))
        .collect_vec();
    let passed = measurement.repeats.iter().filter(|each| {
        each.loss.is_none() && lost.iter().any(|lost| lost.journey.path() == each.journey.path())
    });
    let ports = passed.map(|each| each.journey.last_source_port()).collect_vec();
    let (&low, &high) = ports.iter().minmax().into_option()?;
    let are_apart = lost.iter().all(|each| !(low..=high).contains(&each.journey.last_source_port()));
    (are_apart && lost.len().min(ports.len()) >= 2 * FLOWS_OF_EACH_FATE).then_some((low, high))
}

fn at_place<'a>(case: &'a Case<'a>, own: Lossy<'a>, all: &[Lossy<'a>]) -> LossFault<'a> {
    match own.place {
        Place::Link(_) => {
            let links = all.iter().filter_map(|&each| {
                if let Place::Link(link) = each.place { Some((link, each)) } else { None }
            });
            LossFault::OnLinks { links: links.collect(), example: own }
        }
        Place::Node(..) | Place::Server(_) => {
            let divergence =
                first_divergence(case, own.example).filter(|each| each.blame(case, own.example).is_fault());
            LossFault::At(own, divergence.map(Box::new))
        }
        Place::Qdisc { .. } | Place::Beyond(_) | Place::Unknown => LossFault::At(own, None),
    }
}

fn by_chance<'a>(
    case: &'a Case<'a>,
    measurement: &Measurement,
    journey: &'a Journey<'a>,
    place: Place<'a>,
) -> Option<Conclusion<'a>> {
    let repeats =
        total(measurement.repeats.iter().filter(|each| each.journey.paths().contains(&journey.path())));
    let is_chance = journey.outcome.is_success() || (place.is_on_the_way() && repeats.sent > repeats.lost);
    is_chance.then(|| {
        Conclusion::new(
            case,
            Mechanism::Loss(LossFault::Chance { journey, place, repeats }),
            vec![journey.probe.id],
        )
    })
}

fn slow<'a>(case: &'a Case<'a>, measurement: &'a Measurement<'a>) -> Option<Conclusion<'a>> {
    let limit = case.recording.repeats.limits.max_rtt?;
    let by_path = measurement.repeats.iter().into_group_map_by(|each| each.journey.path());
    let paths = by_path
        .into_values()
        .filter_map(|repeats| Some((total(repeats.iter().copied()).percentile(JUDGED_PERCENTILE)?, repeats)))
        .filter(|&(time, _)| time > limit)
        .sorted_by_key(|(time, repeats)| (Reverse(*time), repeats[0].original))
        .collect_vec();
    let (_, slowest) = paths.first()?;
    let original = case.journey(slowest[0].original).filter(|journey| !journey.has_failed());
    let probes = Vec::from_iter(original.map(|journey| journey.probe.id));
    Some(Conclusion::new(case, Mechanism::Loss(LossFault::Slow { limit, paths }), probes))
}

impl<'a> LossFault<'a> {
    pub fn blame(&self, case: &'a Case<'a>) -> Blame<'a> {
        let loss = Blame::elsewhere(Cause::PacketLoss);
        match self {
            Self::OnLinks { links, .. } => {
                loss.key("links").involving(links.iter().flat_map(|&((from, to), _)| [from, to])).located()
            }
            Self::At(lossy, Some(divergence)) => divergence.blame(case, lossy.example),
            Self::At(lossy, None) => match lossy.place {
                Place::Qdisc { node, device, .. } => Blame::on(node, Cause::PacketLoss).key(device),
                Place::Node(node, drop_info) => Blame::on(node, Cause::PacketLoss).key(drop_info).located(),
                Place::Beyond(node) if case.recording.saw_everything(node) => {
                    let cause =
                        if lossy.passing_ports.is_some() { Cause::BlockedOutside } else { Cause::PacketLoss };
                    Blame::elsewhere(cause).key(lossy.example.destination()).involving([node]).located()
                }
                _ => loss.standing(Standing::Unclear),
            },
            Self::Chance { journey, repeats, .. } => {
                let enough = case.recording.repeats.limits.count.unwrap_or(ENOUGH).min(ENOUGH);
                let is_harmless = journey.outcome.is_success() || repeats.sent >= enough;
                loss.standing(if is_harmless { Standing::Harmless } else { Standing::Unclear })
            }
            Self::Slow { paths, .. } => {
                let (_, slowest) = &paths[0];
                Blame::elsewhere(Cause::Slow)
                    .involving(slowest[0].journey.hops.iter().map(|hop| hop.node))
                    .located()
            }
        }
    }
}
