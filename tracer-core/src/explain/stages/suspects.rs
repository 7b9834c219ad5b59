//! Settings and rules that may have decided a step.

use crate::{
    case::Case,
    diagnose::suspects::{Suspect, SuspectKind},
    explain::{Candidate, Words},
    words::count,
};

/// They come before the candidates that hold for any such failure.
pub fn as_candidates(case: &Case, suspects: &[Suspect], mut words: Words) -> Words {
    let candidates = suspects.iter().map(|suspect| {
        let cause = format!(
            "On {}, {}{}",
            suspect.node,
            in_words(suspect),
            case.inside_of(suspect.node, suspect.netns)
        );
        match suspect.kind {
            SuspectKind::Setting { usual, is_default, .. } => Candidate {
                cause: format!(
                    "{cause}, where {} {usual}.",
                    if is_default { "the default is" } else { "its siblings have" }
                ),
                check: format!("The failure goes away with {usual}."),
            },
            SuspectKind::PortFlag { .. } | SuspectKind::StaticPort(_) => Candidate {
                cause: format!("{cause}."),
                check: "The failure goes away without it.".to_owned(),
            },
            SuspectKind::Queue { .. } => Candidate {
                cause: format!("{cause}."),
                check: "Those numbers grow with each try, in `tc -s qdisc`.".to_owned(),
            },
            SuspectKind::Rule { .. } => {
                Candidate { cause: format!("{cause}."), check: "It matches these packets.".to_owned() }
            }
        }
    });
    words.candidates.splice(..0, candidates);
    words
}

pub fn drops_all_arp(case: &Case, suspect: &Suspect) -> Words {
    let place = case.inside_of(suspect.node, suspect.netns);
    Words::on(suspect.node, format!("a firewall rule{place} drops all ARP, so no neighbour is found."))
        .evidence([in_words(suspect)])
        .advice("Remove that rule, or accept ARP ahead of it, in whatever loads that table.")
}

pub fn in_words(suspect: &Suspect) -> String {
    match suspect.kind {
        SuspectKind::Setting { path, value, .. } => {
            format!("{} is {value}", path.replace('/', "."))
        }
        SuspectKind::PortFlag { port, flag } => format!("the bridge port {port} has `{flag}`"),
        SuspectKind::StaticPort(entry) => {
            format!(
                "a static entry of the bridge sends the pod's MAC, {}, to another port, {}",
                entry.mac, entry.port
            )
        }
        SuspectKind::Queue { device, qdisc } => format!(
            "the qdisc {} of {device} has dropped {} and holds {}",
            qdisc.kind,
            count(qdisc.drops as usize, "packet"),
            qdisc.waiting
        ),
        SuspectKind::Rule { table, chain, text } => {
            format!(
                "the firewall has `{}` in chain {chain} of table {} {}",
                text.unwrap_or("policy drop"),
                table.family,
                table.name
            )
        }
    }
}
