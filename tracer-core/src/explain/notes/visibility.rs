//! What limited the view.

use itertools::Itertools as _;

use crate::{
    case::Case,
    dataplane::DEFAULT_PROXY,
    explain::Note,
    model::{Attachment, Hook},
    words::{count, list},
};

pub fn visibility(case: &Case) -> Vec<Note> {
    let cut_short = (!case.recording.finished)
        .then(|| Note::new("cut-short", "The recording was cut short, and is read up to the cut."));
    limits_of_view(case).into_iter().chain(cut_short).collect()
}

/// What limits the agents' view of this case.
pub fn limits_of_view(case: &Case) -> Vec<Note> {
    let (recording, cluster) = (case.recording, case.cluster());
    let mut notes = Vec::new();
    if case.service().is_some_and(|service| service.from_rules) {
        let nodes = list(
            recording
                .known_hosts()
                .map(|(name, _)| name)
                .filter(|name| recording.proxy_rules(name).is_some()),
        );
        notes.push(Note::new(
            "no-api",
            format!(
                "The Service was read from {}'s rules on {nodes}, not from the API: {}.",
                DEFAULT_PROXY.name(),
                cluster.describe_gaps()
            ),
        ));
    } else if !cluster.gaps.is_empty() && !case.has_no_kubernetes() {
        notes.push(Note::new(
            "no-api",
            format!("Some names and checks are missing: {}.", cluster.describe_gaps()),
        ));
    }
    notes.extend(reduced(case));
    for (name, host) in recording.hosts.iter() {
        notes.extend(
            host.blind.as_ref().map(|why| Note::new("blind-spot", format!("{name} is a blind spot: {why}."))),
        );
        let mut essential = host.attachments.iter().filter(|each| each.hook == Hook::RuleTrace);
        let gap = essential.find_map(|each| {
            Some(format!(
                "On {name}, the {} for {} is missing: {}.",
                each.hook,
                each.target,
                each.failure.as_ref()?
            ))
        });
        notes.extend(gap.map(|gap| Note::new("hook-unavailable", gap)));
        if host.lost_events > 0 {
            notes.push(Note::new(
                "lost-events",
                format!(
                    "{name} lost {}, so steps on that node may be missing. Run it again with a larger \
                     --buffer.",
                    count(usize::try_from(host.lost_events).unwrap_or(usize::MAX), "event")
                ),
            ));
        }
    }
    notes
}

fn reduced(case: &Case) -> Vec<Note> {
    let hosts = case.recording.hosts.iter();
    let reasons = hosts.filter_map(|(name, host)| Some((Attachment::why_reduced(&host.attachments)?, name)));
    let note = |(why, names): (&String, Vec<&String>)| {
        Note::new(
            "hook-unavailable",
            format!(
                "The trace on {} is reduced to devices, firewall rules and the node's state: {why}.",
                list(names)
            ),
        )
    };
    reasons.into_group_map().into_iter().sorted().map(note).collect()
}
