//! A second round, with kprobes, for the probes that died inside a node for no proven reason.

use std::{collections::BTreeSet, time::Duration};

use itertools::Itertools as _;

use super::{Round, UNSENT, open_cases, rounds::send};
use crate::{
    case::Case,
    diagnose,
    journey::{Ending, Journey, Origin},
    model::{Aim, Hook, Probe, Style},
    recording::{Recording, Role},
};

const MAX_PROBES: usize = 64;

#[derive(Default)]
pub struct SecondRound {
    /// Where they died.
    pub nodes: BTreeSet<String>,
    /// How long the slowest of them took the first time.
    pub time: Duration,
    probes: Vec<(String, Probe)>,
}

/// The one function that every node is asked to probe, if it is asked at all.
const FIRST_FUNCTION: &str = "nf_hook_slow";

impl SecondRound {
    pub fn of(recording: &Recording) -> Self {
        let parts = recording.open_parts();
        let cases = open_cases(recording, &parts).into_iter();
        let cases = cases.filter(|case| !matches!(case.role(), Some(Role::Http | Role::Seen)));
        let mut round = Self::default();
        for case in cases.filter_map(|case| Case::of(case).ok()) {
            let failed = (case.journeys.iter())
                .filter(|journey| may_gain(journey) && diagnose::is_unobserved(&case, journey))
                // A probe of the Service may draw another backend the second time.
                .sorted_by_key(|journey| journey.probe.aim.is_frontend())
                .unique_by(|journey| (journey.manner(), journey.end().packet.flow.source.ip()));
            failed.take(MAX_PROBES - round.probes.len()).for_each(|journey| round.add(journey));
        }
        round
    }

    fn add(&mut self, journey: &Journey) {
        let (record, node) = (journey.record, journey.end().node.to_owned());
        let closed_ns = record.closed.as_ref().map_or(0, |&(_, at_ns)| at_ns);
        self.time = self.time.max(Duration::from_nanos(closed_ns.saturating_sub(record.sent_ns)));
        self.nodes.insert(node.clone());
        let again =
            Probe { id: UNSENT, replaces: None, confirms: Some(journey.probe.id), ..journey.probe.clone() };
        self.probes.push((node, again));
    }

    /// Those for the nodes that have attached their kprobes by now.
    pub fn probes(self, recording: &Recording) -> Round {
        let (Some(setup), parts) = (&recording.setup, recording.open_parts()) else { return Vec::new() };
        let is_attached = |node: &String| recording.hosts[node].attached(Hook::Kprobe, FIRST_FUNCTION);
        // What has been sent is taken off the plan, and some of these have had a second try already.
        let with_earlier = |probe: Probe| {
            let earlier = recording
                .probes_sent()
                .filter(|sent| sent.is_confirmation() && sent.confirms == probe.confirms)
                .count();
            std::iter::repeat_n(probe, earlier + 1)
        };
        let probes = self.probes.into_iter().filter(|(node, _)| is_attached(node));
        send(
            recording,
            &open_cases(recording, &parts),
            setup,
            probes.flat_map(|(_, probe)| with_earlier(probe)),
        )
    }
}

fn may_gain(journey: &Journey) -> bool {
    let (probe, node) = (journey.probe, journey.end().node);
    let was_asked = |node: &str| {
        let attachments = journey.recording.hosts.get(node).into_iter().flat_map(|host| &host.attachments);
        attachments.map(|each| each.target.as_str()).contains(&FIRST_FUNCTION)
    };
    journey.has_failed()
        && journey.origin() == Origin::Sent
        && !probe.is_confirmation()
        && probe.aim != Aim::Tunnel
        && probe.style != Style::Http
        && matches!(journey.ending(), Ending::Netfilter | Ending::Kernel | Ending::Unknown)
        && journey.recording.is_live(node)
        && !was_asked(node)
}
