//! Settings and rules that set the place of a failure apart from its siblings.

use crate::{
    case::Case,
    diagnose::suspects::{Suspect, SuspectKind},
    explain::{Candidate, Words},
    journey::Journey,
    words::quote,
};

/// They come before the candidates that hold for any such failure.
pub fn as_candidates(case: &Case, suspects: &[Suspect], mut words: Words) -> Words {
    let candidates = suspects.iter().map(|suspect| {
        let place =
            case.pod_at(suspect.node, suspect.netns).map_or(String::new(), |pod| format!(" in {pod}"));
        let node = suspect.node;
        match suspect.kind {
            SuspectKind::Setting { path, value, usual } => Candidate {
                cause: format!(
                    "On {node}, {} is {value}{place}, where its siblings have {usual}.",
                    path.replace('/', ".")
                ),
                check: format!("The failure goes away with {usual}."),
            },
            SuspectKind::Rule { table, .. } => Candidate {
                cause: format!("On {node}, {}{place}.", rule(suspect)),
                check: format!(
                    "`{}` shows what it applies to.",
                    case.command_in(
                        node,
                        suspect.netns,
                        &format!("nft list table {} {}", table.family, quote(&table.name))
                    )
                ),
            },
        }
    });
    words.candidates.splice(..0, candidates);
    words
}

pub fn drops_all_arp(case: &Case, journey: &Journey, suspect: &Suspect) -> Words {
    let place = case.pod_at(suspect.node, suspect.netns).map_or(String::new(), |pod| format!(" in {pod}"));
    Words::on(suspect.node, format!("a firewall rule{place} drops all ARP, so no neighbour is found."))
        .evidence([rule(suspect), case.describe_end(journey)])
        .advice("Remove that rule, or accept ARP ahead of it, in whatever loads that table.")
}

fn rule(suspect: &Suspect) -> String {
    match suspect.kind {
        SuspectKind::Rule { table, chain, text } => {
            format!(
                "nftables has `{}` in chain {chain} of table {} {}",
                text.unwrap_or("policy drop"),
                table.family,
                table.name
            )
        }
        SuspectKind::Setting { path, value, .. } => format!("{path} is {value}"),
    }
}
