//! Loss and round trips, from the repeats of a trace's probes.

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use itertools::Itertools as _;

use super::{
    Journey, Outcome,
    losses::{Direction, Loss},
    timing::Lapse,
};
use crate::{
    model::{ProbeId, Protocol, Source, SourceKind, Style},
    recording::Recording,
};

pub struct Repeat<'a> {
    pub journey: Journey<'a>,
    pub original: ProbeId,
    pub(crate) loss: Option<Loss<'a>>,
}

#[derive(Default)]
pub struct Measurement<'a> {
    /// Without the paths on which nothing got through: those are blocked, and have a cause of their own.
    pub repeats: Vec<Repeat<'a>>,
    /// Those that were sent from an earlier repeat's port. They were chosen by their fate, and so count in no tally.
    pub(crate) from_same_ports: Vec<Repeat<'a>>,
    /// The backends that each node chose for a Service's address, in order, and on blocked paths too.
    pub(crate) choices: BTreeMap<Frontend<'a>, Vec<SocketAddr>>,
}

/// A Service's address on the node that translates it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend<'a> {
    pub node: &'a str,
    pub protocol: Protocol,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub sent: u32,
    pub lost: u32,
    times: Vec<Duration>,
}

impl Tally {
    fn add(&mut self, is_lost: bool, time: Option<Duration>) {
        self.sent += 1;
        self.lost += u32::from(is_lost);
        self.times.extend(time);
    }

    pub fn loss(&self) -> f64 {
        f64::from(self.lost) / f64::from(self.sent.max(1))
    }

    /// By nearest rank.
    pub fn percentile(&self, percent: usize) -> Option<Duration> {
        self.times.iter().sorted().nth((self.times.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }
}

impl<'a> Measurement<'a> {
    /// `originals` are the recording's other journeys.
    pub fn of(recording: &'a Recording, originals: &[Journey<'a>]) -> Self {
        let repeat = |record| {
            let journey = Journey::of(recording, record);
            let original = *recording.repeats.originals.get(&journey.probe.id)?;
            let is_tested = journey.socket_end().is_some() && journey.outcome != Outcome::NotSent;
            // A repeat asks another question, which that server may leave open.
            let is_excused =
                journey.outcome == Outcome::Unanswered && recording.dns.questions.contains_key(&original);
            let loss = journey.first_loss().filter(|_| !is_excused);
            is_tested.then_some(Repeat { journey, original, loss })
        };
        let records = recording.probes.values().filter(|record| recording.repeats.is_repeat(record.probe.id));
        let (from_same_ports, mut repeats): (Vec<Repeat>, Vec<Repeat>) = records
            .filter_map(|record| repeat(record))
            .partition(|each| each.journey.probe.source_port.is_some());
        let choices = choices(&repeats);
        let passed = repeats.iter().filter(|each| each.loss.is_none()).map(|each| &each.journey);
        let first = originals.iter().filter(|each| each.outcome.is_success() && !each.is_padded());
        let open: HashSet<_> = passed.chain(first).flat_map(Journey::paths).collect();
        repeats.retain(|each| open.contains(&each.journey.path()));
        Self { repeats, from_same_ports, choices }
    }
}

fn choices<'a>(repeats: &[Repeat<'a>]) -> BTreeMap<Frontend<'a>, Vec<SocketAddr>> {
    let mut choices: BTreeMap<Frontend, Vec<SocketAddr>> = BTreeMap::new();
    for Repeat { journey, .. } in repeats {
        let Some(hop) = journey.dnat() else { continue };
        let frontend =
            Frontend { node: hop.node, protocol: journey.probe.protocol, address: journey.probe.to };
        choices.entry(frontend).or_default().push(hop.packet.flow.destination);
    }
    choices
}

/// Probes that share this take the same way: their client, where they end up, and what they call.
pub(crate) type Path<'a> = (&'a Source, SocketAddr, (SocketAddr, Protocol));

impl<'a> Journey<'a> {
    pub(crate) fn path(&self) -> Path<'a> {
        (&self.probe.source, self.destination(), (self.probe.to, self.probe.protocol))
    }

    /// Its own, and that of a probe like it that was lost before a backend was chosen.
    pub(crate) fn paths(&self) -> [Path<'a>; 2] {
        let (source, destination, call) = self.path();
        [(source, destination, call), (source, call.0, call)]
    }

    /// An outside client has too few serial numbers, and a real request is not ours to send again.
    pub(crate) fn can_be_repeated(&self) -> bool {
        matches!(self.probe.style, Style::Syn | Style::Connect | Style::DnsQuery | Style::Datagram)
            && !self.probe.aim.is_auxiliary()
            && self.probe.source.kind != SourceKind::Here
    }
}

impl<'a> Repeat<'a> {
    pub fn round_trip(&self) -> Option<Duration> {
        self.journey.round_trip().filter(|_| self.loss.is_none())
    }

    pub(crate) fn links(&self) -> Vec<Direction<'a>> {
        self.journey.links(self.loss)
    }

    /// Clocks differ, so both directions of a link get the time there and back.
    fn time_between(&self, (one, other): Direction) -> Option<Duration> {
        let mut steps = self.journey.steps().filter(|_| self.loss.is_none());
        steps.find_map(|step| match step.lapse {
            Lapse::ThereAndBack(time)
                if [(one, other), (other, one)].contains(&(step.from.node, step.to.node)) =>
            {
                Some(time)
            }
            _ => None,
        })
    }
}

pub fn by_link<'r, 'a: 'r>(
    repeats: impl IntoIterator<Item = &'r Repeat<'a>>,
) -> BTreeMap<Direction<'a>, Tally> {
    let mut links: BTreeMap<Direction, Tally> = BTreeMap::new();
    for repeat in repeats {
        for link in repeat.links() {
            let is_lost = repeat.loss.is_some_and(|loss| loss.link == Some(link));
            links.entry(link).or_default().add(is_lost, repeat.time_between(link));
        }
    }
    links
}

pub fn by_backend<'r, 'a: 'r>(
    repeats: impl IntoIterator<Item = &'r Repeat<'a>>,
) -> BTreeMap<SocketAddr, Tally> {
    let mut backends: BTreeMap<SocketAddr, Tally> = BTreeMap::new();
    let has_backend = |each: &&Repeat| {
        each.loss.is_none()
            || !each.journey.probe.aim.is_frontend()
            || each.journey.destination() != each.journey.probe.to
    };
    for repeat in repeats.into_iter().filter(has_backend) {
        backends
            .entry(repeat.journey.destination())
            .or_default()
            .add(repeat.loss.is_some(), repeat.round_trip());
    }
    backends
}

pub fn total<'r, 'a: 'r>(repeats: impl IntoIterator<Item = &'r Repeat<'a>>) -> Tally {
    let mut tally = Tally::default();
    for repeat in repeats {
        tally.add(repeat.loss.is_some(), repeat.round_trip());
    }
    tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank_and_leave_out_lost_probes() {
        let mut tally = Tally::default();
        assert_eq!(tally.percentile(50), None);
        (1..=10).rev().for_each(|millis| tally.add(false, Some(Duration::from_millis(millis))));
        tally.add(true, None);
        assert_eq!([50, 90, 99].map(|percent| tally.percentile(percent).unwrap().as_millis()), [5, 9, 10]);
        assert_eq!((tally.sent, tally.lost), (11, 1));
    }
}
