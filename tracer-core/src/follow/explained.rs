//! A followed packet, with what the diagnosis of one like it has found.

use super::{Fate, FollowedPacket};
use crate::{
    case::Case,
    explain::{Diagnosis, Finding, Note},
    journey::{
        Journey,
        rules::{self, NamedRule},
    },
    model::Protocol,
};

pub struct Explained<'a> {
    pub packet: &'a FollowedPacket,
    pub journey: Journey<'a>,
    pub finding: Option<&'a Finding>,
    /// Why there is none: the drop is by design, or no rule knows it.
    pub note: Option<&'a Note>,
    is_by_design: bool,
    /// The packet that was diagnosed. Its rule is this one's too.
    pub example: Option<(&'a Case<'a>, &'a Journey<'a>)>,
}

impl<'a> Explained<'a> {
    pub fn of(case: &Case<'a>, packet: &'a FollowedPacket, part: Option<&'a Diagnosis<'a>>) -> Self {
        let finding = part.and_then(|part| part.findings.first());
        let note = |part: &'a Diagnosis| {
            if part.by_design.is_empty() { part.doubts.first() } else { part.notes.first() }
        };
        Self {
            packet,
            journey: packet.journey(case.recording),
            finding,
            note: part.filter(|_| finding.is_none()).and_then(note),
            is_by_design: part.is_some_and(|part| !part.by_design.is_empty()),
            example: part.and_then(|part| Some((part.case(), part.case().journeys.first()?))),
        }
    }

    pub fn rule(&self) -> Option<NamedRule<'a>> {
        self.example.and_then(|(case, example)| rules::rule_behind(case.recording, example.drop()?.0))
    }

    /// Whether it did not get through, and neither a fault nor a policy is known to be why.
    pub fn is_unexplained(&self) -> bool {
        self.finding.is_none() && !self.is_by_design && self.packet.fate.is_failure()
    }

    /// What became of it, in words.
    pub fn outcome(&self, case: &Case) -> String {
        let (packet, journey) = (self.packet, &self.journey);
        let end = packet.end(journey);
        let (place, to) = (format!("{}{}", end.node, case.inside(end)), end.packet.outer().destination.ip());
        let next = case.recording.owner(to).map(|owner| owner.name).filter(|_| journey.is_departure(end));
        let cause = self.finding.map_or(String::new(), |finding| format!(" [{}]", finding.cause.code()));
        match (packet.fate, &packet.busy_node, next) {
            (Fate::Arrived, ..) => format!("arrived on {place}"),
            (Fate::Merged, ..) => format!("joined to the packet before it on {place}"),
            (Fate::Dropped, ..) => format!("dropped on {place}{cause}"),
            (Fate::Lost, _, next) => {
                format!("left {place}, and never got to {}{cause}", next.unwrap_or("the next node"))
            }
            (Fate::Left, ..) if end.packet.flow.protocol == Protocol::Arp => {
                format!("no traced node or pod has {to}")
            }
            (Fate::Left, ..) => format!("left {place} for {to}{}, which is not traced", case.whose(to)),
            (Fate::Unknown, Some(busy), _) => {
                format!(
                    "last seen on {place}. {busy} was too busy to keep the packets that do not match the \
                     filter: add {to} to the filter"
                )
            }
            (Fate::Unknown, None, Some(next)) if packet.frame.is_part => {
                format!("left {place}. {next} lost it, or joined it to the packet before it")
            }
            (Fate::Unknown, ..) => format!("last seen on {place}"),
        }
    }
}
