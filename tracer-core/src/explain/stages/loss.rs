//! Places that lose some packets, and paths that are too slow.

use std::time::Duration;

use itertools::Itertools as _;

use super::of_packet;
use crate::{
    case::{
        Case,
        counters::{self, Growth},
    },
    diagnose::{
        Standing,
        loss::{FLOWS_OF_EACH_FATE, JUDGED_PERCENTILE, LossFault, Lossy},
    },
    explain::{Words, inconclusive, slowness},
    journey::{
        Journey,
        losses::{Direction, Place},
        measurement::{Repeat, Tally},
    },
    recording::Recording,
    words::{count, percent, quote, time},
};

/// `whole` is the recording of the whole trace, which has the last reading of the counters.
pub fn describe(case: &Case, whole: &Recording, fault: &LossFault, standing: Standing) -> Words {
    let is_damaged = |lossy: &Lossy| counters::grown(whole, lossy.example).iter().any(Growth::is_corruption);
    match fault {
        LossFault::OnLinks { links, example } => {
            on_links(links, links.iter().any(|(_, each)| is_damaged(each)))
                .evidence([example.describe_example(case)])
        }
        LossFault::At(lossy, _) if standing == Standing::Unclear => Words::new(format!(
            "{} got no answer in time, {}, and nettrace could not see why.",
            lossy.rate(),
            at(case, lossy.place)
        ))
        .next(inconclusive::again(case, "-v")),
        LossFault::At(lossy, Some(divergence)) => of_packet(case, lossy.example, divergence).evidence([
            format!("this happens to {}, and the rest get through", lossy.rate()),
            lossy.describe_example(case),
        ]),
        LossFault::At(lossy, None) => lossy.describe(case).evidence([lossy.describe_example(case)]),
        LossFault::Chance { journey, place, repeats } => {
            let summary = by_chance(case, journey, *place, repeats);
            match standing {
                Standing::Harmless => Words::note("lost-probe", summary),
                _ => Words::new(summary).next(inconclusive::again(case, "--count 200")),
            }
        }
        LossFault::Slow { limit, paths } => slow(case, *limit, paths),
    }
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

fn on_links(links: &[(Direction, Lossy)], is_damaged: bool) -> Words {
    let ways = links.iter().map(|((from, to), each)| format!("from {from} to {to}, {}", each.rate()));
    let ((from, to), _) = links[0];
    let shared = [from, to]
        .into_iter()
        .filter(|node| links.iter().all(|(link, _)| [link.0, link.1].contains(node)))
        .collect_vec();
    let suspects = match shared[..] {
        [] => "what those links share, such as a switch or its uplink".to_owned(),
        [node] => format!("the card, cable and switch port of {node}, which all of those links share"),
        _ => format!("the cards, cables and switch ports of {from} and {to}"),
    };
    let seen = links.iter().map(|((from, to), each)| {
        format!("{from} sent {} packets to {to}, which saw {} of them", each.sent, each.sent - each.lost)
    });
    let mut words = Words::new(format!(
        "The network between the nodes loses packets: {}. The rest get through.",
        ways.format("; ")
    ))
    .evidence(seen);
    if links.iter().any(|(_, each)| each.is_by_flow) {
        return by_flow(words);
    }
    if is_damaged {
        words.what += " Some arrive damaged: the receiver counts more checksum errors than before.";
        return words
            .could_be(format!("A fault in {suspects}."), "The errors end once that part is replaced.");
    }
    words
        .could_be(
            format!("A fault in {suspects}."),
            "Errors or overruns grow in `ip -s link` and `ethtool -S DEVICE`.",
        )
        .could_be(
            "A full link, or a cloud's packet or bandwidth allowance.",
            "The loss rises and falls with the load.",
        )
}

fn by_flow(mut words: Words) -> Words {
    words.what += " The same source ports always fail, so this is no random loss.";
    words
        .evidence([format!(
            "sent again from the same ports, {FLOWS_OF_EACH_FATE} lost probes were all lost, and {FLOWS_OF_EACH_FATE} others all passed"
        )])
        .could_be(
            "One member of a bond, or one of several equal routes, is dead. A hash of the ports picks the member.",
            "The loss ends when that member is taken out.",
        )
        .could_be("A rule on the way goes by source port.", "The ports that fail form a range.")
}

impl Lossy<'_> {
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

    fn describe(&self, case: &Case) -> Words {
        let rate = self.rate();
        let to = self.example.destination();
        match self.place {
            Place::Beyond(node) if let Some((low, high)) = self.passing_ports => Words::new(format!(
                "Calls from {node} to {to} work only with a source port from about {low} to {high}, so {rate} get no answer."
            ))
            .could_be(
                "A stateless list on the way, such as a cloud's network ACL, lets replies back only to those ports.",
                "Read its inbound rules. They must cover every port that the node's masquerade draws, from 1024 up.",
            ),
            Place::Qdisc { node, netns, device } => {
                let kind = case
                    .recording
                    .qdisc(node, netns, device)
                    .map_or(String::new(), |qdisc| format!(" {}", qdisc.kind));
                let show = case.command_in(node, netns, &format!("tc -s qdisc show dev {}", quote(device)));
                let pod = case.inside_of(node, netns);
                Words::on(node, format!("the qdisc{kind} of {device}{pod} drops {rate}."))
                    .advice(format!("It is full, or set up to drop. `{show}` shows its rate, limit and drops. Raise them, or find what fills it."))
            }
            Place::Node(node, drop_info) => {
                Words::on(node, format!("the kernel drops {rate} ({drop_info}).")).could_be(
                    "A limit or a rule on that node.",
                    "`nettrace watch` shows what else it drops, and by which rule.",
                )
            }
            _ => {
                let node = self.example.end().node;
                let words = Words::new(format!(
                    "{rate} leave {node} for {} and get no answer. The rest get through.",
                    case.named(to)
                ));
                if self.is_by_flow {
                    return by_flow(words);
                }
                words
                    .could_be(
                        "A router on the way loses them.",
                        format!("`mtr {}` on {node} shows the loss begin there.", to.ip()),
                    )
                    .could_be("The server limits its rate.", "The same command shows no loss.")
            }
        }
    }
}

fn by_chance(case: &Case, journey: &Journey, place: Place, repeats: &Tally) -> String {
    let fate =
        if journey.outcome.is_success() { "got through when sent again" } else { "did not get through" };
    let repeats = match repeats.sent {
        0 => String::new(),
        sent => format!(" Of {} of it, {} were lost.", count(sent as usize, "repeat"), repeats.lost),
    };
    format!(
        "A probe from {} to {} was lost {}, and {fate}.{repeats}",
        journey.probe.source.short_label(),
        case.named(journey.destination()),
        at(case, place)
    )
}

fn slow(case: &Case, limit: Duration, paths: &[(Duration, Vec<&Repeat>)]) -> Words {
    let (worst, repeats) = &paths[0];
    let journey = &repeats[0].journey;
    let late =
        repeats.iter().filter(|each| each.round_trip() > Some(limit)).map(|each| &each.journey).collect_vec();
    let place = slowness::slowest(case, &late, Duration::ZERO)
        .map_or("No single hop accounts for half of that time.".to_owned(), |(_, sentence)| sentence);
    let times = paths
        .iter()
        .map(|(took, repeats)| (took, repeats[0].journey.path()))
        .unique_by(|&(_, (source, to, _))| (source, to));
    Words::new(format!(
        "Round trips from {} to {} take {} at the {JUDGED_PERCENTILE}th percentile, and the limit is {}. {place}",
        journey.probe.source.short_label(),
        case.named(journey.destination()),
        time(*worst),
        time(limit)
    ))
    .evidence(times.map(|(took, (source, to, _))| format!("from {} to {}: {}", source.short_label(), case.named(to), time(*took))))
    .could_be("A queue on a node is full, or set up to delay.", "`tc -s qdisc` there shows its rate and backlog.")
    .could_be("A link between the nodes is loaded.", "The counters of the switches' ports show it.")
}
