//! What the repeats say: where packets are lost, and which paths are too slow.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use itertools::Itertools as _;

use super::{
    Case, Cause, Note, causes,
    hypothesis::{Explanation, Hypothesis},
    inconclusive, slowness,
};
use crate::{
    journey::{
        Journey,
        losses::{Direction, Place},
        measurement::{Measurement, Repeat, Tally, by_backend, by_link, total},
        timing::NOTICEABLE,
    },
    model::ProbeId,
    plan::repeats::MAX_REPEATS,
    words::{count, list, percent, quote, time},
};

/// Fewer repeats than this are too few to put a lost probe down to chance.
const ENOUGH: u32 = 100;
/// `--max-rtt` holds for this share of a path's probes, so that one pause of the scheduler is no fault.
const JUDGED_PERCENTILE: usize = 90;

/// Of the notes that are worded here.
pub const CODES: [&str; 3] = ["lost-probe", "not-measured", "slow-hop"];

#[derive(Default)]
pub struct Conclusions {
    pub hypotheses: Vec<Hypothesis>,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
    /// The failed probes that these account for.
    pub settled: HashSet<ProbeId>,
}

/// A place that loses more than the limit.
struct Lossy<'m, 'a> {
    place: Place<'a>,
    lost: u32,
    sent: u32,
    example: &'m Journey<'a>,
}

pub fn conclude<'a>(case: &Case<'a>, measurement: &Measurement<'a>) -> Conclusions {
    let (mut conclusions, lossy) = (Conclusions::default(), lossy(case, measurement));
    let links = lossy
        .iter()
        .filter_map(|each| if let Place::Link(link) = each.place { Some((link, each)) } else { None });
    let on_links = on_links(&links.collect_vec());
    let originals = case.journeys.iter().filter(|journey| journey.can_be_repeated());
    let originals =
        originals.filter_map(|journey| Some((journey, journey.first_loss()?.place))).collect_vec();
    for each in &lossy {
        let hypothesis =
            if matches!(each.place, Place::Link(_)) { on_links.clone() } else { each.describe(case) };
        let Some(hypothesis) = hypothesis.map(|found| found.evidence([each.describe_example(case)])) else {
            let summary = format!(
                "{} got no answer in time, {}, and nettrace could not see why.",
                each.rate(),
                at(case, each.place)
            );
            conclusions
                .doubts
                .push(Note::new(inconclusive::CODE, summary).next(inconclusive::again(case, "-v")));
            continue;
        };
        let explained = originals
            .iter()
            .filter(|(journey, place)| *place == each.place && place.is_on_the_way() && journey.has_failed());
        for (journey, _) in explained {
            conclusions.settled.insert(journey.probe.id);
            conclusions.hypotheses.push(hypothesis.clone().explaining(journey));
        }
        conclusions.hypotheses.push(hypothesis);
    }
    for &(journey, place) in
        originals.iter().filter(|(_, place)| lossy.iter().all(|each| each.place != *place))
    {
        conclusions.add_chance_loss(case, measurement, journey, place);
    }
    conclusions.notes = conclusions.notes.into_iter().unique_by(|note| note.summary.clone()).collect();
    conclusions.add_delay(case, measurement);
    conclusions.notes.extend(slowness::listen_queues(case, measurement));
    conclusions.notes.extend(left_out(case, measurement));
    conclusions
}

/// A place counts if it loses too much of what passes it, or the most of what a backend that is past the limit loses.
fn lossy<'m, 'a>(case: &Case<'a>, measurement: &'m Measurement<'a>) -> Vec<Lossy<'m, 'a>> {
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
        })
    };
    lost().map(|(loss, _)| loss.place).unique().filter_map(describe).collect()
}

fn at(case: &Case, place: Place) -> String {
    match place {
        Place::Link((from, to)) => format!("on the way from {from} to {to}"),
        Place::Qdisc { node, device, .. } => format!("in the qdisc of {device} on {node}"),
        Place::Node(node, drop_info) => format!("on {node} ({drop_info})"),
        Place::Server(address) => format!("at {}", case.named(address)),
        Place::Beyond(node) => format!("beyond {node}, where there is no agent"),
        Place::Unknown => "at a place that could not be seen".to_owned(),
    }
}

fn on_links(links: &[(Direction, &Lossy)]) -> Option<Hypothesis> {
    let &((from, to), _) = links.first()?;
    let ways = links.iter().map(|((from, to), each)| format!("from {from} to {to}, {}", each.rate()));
    let what =
        format!("The network between the nodes loses packets: {}. The rest get through.", ways.format("; "));
    let shared = [from, to]
        .into_iter()
        .filter(|node| links.iter().all(|(link, _)| [link.0, link.1].contains(node)))
        .collect_vec();
    let suspects = match shared[..] {
        [] => "what those links share, such as a switch or its uplink".to_owned(),
        [node] => format!("the card, cable and switch port of {node}, which all of those links share"),
        _ => format!("the cards, cables and switch ports of {from} and {to}"),
    };
    let advice = format!(
        "Look at {suspects}: `ip -s link` and `ethtool -S DEVICE` count errors and overruns. In a cloud, \
         look at the instances' packet and bandwidth allowances."
    );
    let seen = links.iter().map(|((from, to), each)| {
        format!("{from} sent {} packets to {to}, which saw {} of them", each.sent, each.sent - each.lost)
    });
    Some(
        Hypothesis::elsewhere(Cause::PacketLoss, what)
            .key("links")
            .involving(links.iter().flat_map(|(link, _)| [link.0, link.1]))
            .evidence(seen)
            .advice(advice),
    )
}

impl<'a> Lossy<'_, 'a> {
    fn rate(&self) -> String {
        format!(
            "{} of {} probes ({})",
            self.lost,
            self.sent,
            percent(f64::from(self.lost) / f64::from(self.sent))
        )
    }

    fn describe_example(&self, case: &Case) -> String {
        let (source, to, _) = self.example.path();
        format!(
            "a repeat from {} to {} was lost {}",
            source.short_label(),
            case.named(to),
            at(case, self.place)
        )
    }

    fn describe(&self, case: &Case<'a>) -> Option<Hypothesis> {
        let rate = self.rate();
        let known = || {
            let hypothesis = causes::explain(case, self.example).and_then(Explanation::fault)?;
            Some(hypothesis.evidence([format!("this happens to {rate}, and the rest get through")]))
        };
        match self.place {
            Place::Qdisc { node, netns, device } => {
                let kind = case
                    .recording
                    .qdisc(node, netns, device)
                    .map_or(String::new(), |qdisc| format!(" {}", qdisc.kind));
                let show = case.command_in(node, netns, &format!("tc -s qdisc show dev {}", quote(device)));
                let pod = case.pod_at(node, netns).map_or(String::new(), |pod| format!(" in {pod}"));
                let hypothesis = Hypothesis::on(
                    node,
                    Cause::PacketLoss,
                    format!("the qdisc{kind} of {device}{pod} drops {rate}."),
                );
                Some(hypothesis.key(device).advice(format!(
                    "It is full, or set up to drop. `{show}` shows its rate, limit and drops. Raise them, \
                     or find what fills it."
                )))
            }
            Place::Node(node, drop_info) => known().or_else(|| {
                let hypothesis = Hypothesis::on(
                    node,
                    Cause::PacketLoss,
                    format!("the kernel drops {rate} ({drop_info})."),
                );
                Some(
                    hypothesis
                        .key(drop_info)
                        .advice("`nettrace watch` shows what else that node drops, and by which rule."),
                )
            }),
            Place::Server(_) => known(),
            Place::Beyond(node) if case.recording.saw_everything(node) => {
                let to = self.example.destination();
                let what = format!(
                    "{rate} leave {node} for {} and get no answer. The rest get through.",
                    case.named(to)
                );
                Some(Hypothesis::elsewhere(Cause::PacketLoss, what).key(to).involving([node]).advice(
                    format!(
                        "They are lost beyond the traced hosts, on the way or at the server, which may \
                         limit its rate. `mtr {}` on {node} shows the routers.",
                        to.ip()
                    ),
                ))
            }
            Place::Link(_) | Place::Beyond(_) | Place::Unknown => None,
        }
    }
}

impl Conclusions {
    /// A probe that was lost or sent twice is shown, though its repeats stayed within the limit.
    fn add_chance_loss<'a>(
        &mut self,
        case: &Case<'a>,
        measurement: &Measurement<'a>,
        journey: &Journey<'a>,
        place: Place<'a>,
    ) {
        let is_alike = |each: &&Repeat<'a>| each.journey.paths().contains(&journey.path());
        let Tally { sent, lost, .. } = total(measurement.repeats.iter().filter(is_alike));
        let has_passed = journey.outcome.is_success();
        if !(has_passed || (place.is_on_the_way() && sent > lost)) {
            return;
        }
        let fate = if has_passed { "got through when sent again" } else { "did not get through" };
        let repeats = if sent == 0 {
            String::new()
        } else {
            format!(" Of {} of it, {lost} were lost.", count(sent as usize, "repeat"))
        };
        let summary = format!(
            "A probe from {} to {} was lost {}, and {fate}.{repeats}",
            journey.probe.source.short_label(),
            case.named(journey.destination()),
            at(case, place)
        );
        self.settled.insert(journey.probe.id);
        if has_passed || sent >= case.recording.repeats.limits.count.unwrap_or(ENOUGH).min(ENOUGH) {
            self.notes.push(Note::new("lost-probe", summary));
        } else {
            self.doubts
                .push(Note::new(inconclusive::CODE, summary).next(inconclusive::again(case, "--count 200")));
        }
    }

    fn add_delay<'a>(&mut self, case: &Case<'a>, measurement: &Measurement<'a>) {
        let slowest = |repeats: &[&Repeat<'a>], at_least: Duration| {
            let journeys = repeats.iter().map(|each| &each.journey).collect_vec();
            slowness::slowest(case, &journeys, at_least).map(|(_, sentence)| sentence)
        };
        let limit = case.recording.repeats.limits.max_rtt;
        let paths = measurement.repeats.iter().into_group_map_by(|each| each.journey.path());
        let slow = paths.into_values().filter_map(|alike| {
            let time = total(alike.iter().copied()).percentile(JUDGED_PERCENTILE)?;
            (time > limit?).then_some((time, alike))
        });
        let slow = slow.sorted_by_key(|(time, alike)| (Reverse(*time), alike[0].original)).collect_vec();
        let (Some((worst, alike)), Some(limit)) = (slow.first(), limit) else {
            let note = slowest(&measurement.repeats.iter().collect_vec(), NOTICEABLE);
            return self.notes.extend(note.map(|summary| Note::new("slow-hop", summary)));
        };
        let journey = &alike[0].journey;
        let late = alike.iter().copied().filter(|each| each.round_trip() > Some(limit)).collect_vec();
        let place = slowest(&late, Duration::ZERO)
            .unwrap_or_else(|| "No single hop accounts for half of that time.".to_owned());
        let what = format!(
            "Round trips from {} to {} take {} at the {JUDGED_PERCENTILE}th percentile, and the limit is \
             {}. {place}",
            journey.probe.source.short_label(),
            case.named(journey.destination()),
            time(*worst),
            time(limit)
        );
        let paths = slow
            .iter()
            .unique_by(|(_, alike)| (&alike[0].journey.probe.source, alike[0].journey.destination()))
            .map(|(took, alike)| {
                let (source, to, _) = alike[0].journey.path();
                format!("from {} to {}: {}", source.short_label(), case.named(to), time(*took))
            });
        let hypothesis = Hypothesis::elsewhere(Cause::Slow, what)
            .involving(journey.hops.iter().map(|hop| hop.node))
            .evidence(paths)
            .advice(
                "If the slow hop is a queue, run `tc -s qdisc` on its node to see its rate and backlog. Then \
                 raise the rate, or find what fills it. If it is between nodes, look at the load on the \
                 switches' ports.",
            );
        let original = case.journey(alike[0].original);
        self.hypotheses.push(original.into_iter().fold(hypothesis, Hypothesis::explaining));
    }
}

/// Paths that work, and got fewer repeats than `--count` asks for.
fn left_out(case: &Case, measurement: &Measurement) -> Option<Note> {
    let wanted = case.recording.repeats.limits.count? as usize;
    let key =
        |journey: &Journey| (journey.probe.source.short_label(), journey.probe.to, journey.probe.protocol);
    let sent = measurement.repeats.iter().counts_by(|each| key(&each.journey));
    let working = case
        .journeys
        .iter()
        .filter(|each| each.outcome.is_success() && !each.is_padded() && !each.probe.aim.is_auxiliary());
    let short = working.map(key).filter(|path| sent.get(path).is_none_or(|&sent| sent < wanted));
    let short = short.map(|(from, to, _)| format!("{from} -> {to}")).collect_vec();
    let summary = format!(
        "Fewer than {wanted} repeats were measured of {}. A run sends at most {MAX_REPEATS}, within \
         --timeout, and none from `here`. --from narrows it.",
        list(&short)
    );
    (!short.is_empty()).then(|| Note::new("not-measured", summary))
}
