//! Weighs what real sockets show against what the packets of the same calls do.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::Result;
use itertools::Itertools as _;

use super::{Digest, MAX_UNCLEAR, PartResult};
use crate::{
    case::dependencies,
    diagnose::{
        Cause, Certainty, Mechanism, Standing, WayPart,
        connections::{self, ConnectionFault},
    },
    explain::{Account, Note, inconclusive, stages},
    model::{Goal, Period, TransferLimit, total},
    path::Trace,
    recording::Recording,
    watch::observations,
    words::{count, list},
};

/// Adds the sockets' faults to the parts' accounts, and takes out those that they outweigh. Returns the notes on the
/// failures that nothing explains.
pub fn add(
    recording: &Recording,
    parts: &mut BTreeMap<u32, PartResult>,
    accounts: &mut Vec<Account>,
) -> Result<Vec<Note>> {
    let trace = Trace::of(recording)?;
    let mut unexplained = Vec::from_iter(unroutable(recording));
    let mut outweighed = Vec::new();
    for conclusion in connections::conclude(&trace) {
        let Mechanism::Connections(fault) = &conclusion.mechanism else { continue };
        let related = parts.iter().filter(|(_, part)| is_about(part, fault)).collect_vec();
        let is_related = |account: &Account| related.iter().any(|&(&index, _)| account.part == Some(index));
        // Then the address was never a pod's.
        let is_elsewhere =
            accounts.iter().any(|account| is_related(account) && account.cause == Cause::CidrOverlap);
        let outweighs_packets = fault.outweighs_packets() && !is_elsewhere;
        if outweighs_packets {
            accounts.retain(|account| !(is_related(account) && is_symptom(account)));
            outweighed.extend(related.iter().map(|&(&index, _)| index));
        }
        for account in accounts.iter_mut().filter(|account| is_related(account)) {
            account.period = Period::spanning(account.period.into_iter().chain(fault.period()));
        }
        let has_cause = accounts.iter().any(is_related);
        // A real packet whose fate is unclear has a note of its own, which says more.
        let is_unclear =
            related.iter().any(|(_, part)| part.recording.title.is_none() && !part.doubts.is_empty());
        if !outweighs_packets && (has_cause || is_unclear) {
            continue;
        }
        let words = stages::describe(&trace, &conclusion);
        if let Standing::Fault(certainty) = conclusion.blame.standing {
            accounts.extend(Account::all_of(&trace, &conclusion, certainty, words));
            continue;
        }
        unexplained.push(words.into_note());
        let traces = related
            .iter()
            .filter_map(|(_, part)| Some((part.recording.title.as_ref()?, part.doubts.first()?)));
        unexplained.extend(
            traces.map(|(title, doubt)| Note {
                summary: format!("{title}: {}", doubt.summary),
                ..doubt.clone()
            }),
        );
    }
    for diagnosis in parts
        .iter_mut()
        .filter(|(index, _)| outweighed.contains(*index))
        .flat_map(|(_, part)| &mut part.diagnosis)
    {
        diagnosis.unexplained.clear();
        diagnosis.intended.clear();
    }
    unexplained.truncate(MAX_UNCLEAR);
    Ok(unexplained)
}

/// `connect()` fails for want of a route before its socket has any state to report.
fn unroutable(recording: &Recording) -> Option<Note> {
    let times = total(recording.real_connections().map(|(_, sums)| sums.unroutable));
    let summary = format!(
        "{} of the clients found no route, and failed with ENETUNREACH. The kernel does not say to where: \
         give `nettrace why` the error from the client's log.",
        count(times, "call")
    );
    (times > 0).then(|| Note::new(inconclusive::CODE, summary))
}

/// Whether it is the trace of that dependency, or a real packet for one of its addresses.
fn is_about(part: &PartResult, fault: &ConnectionFault) -> bool {
    if let (Some(title), ConnectionFault::Calls(dependency, _)) = (&part.recording.title, fault) {
        return *title == dependency.to;
    }
    let journeys = part.diagnosis.iter().flat_map(|diagnosis| &diagnosis.case().journeys);
    let mut own: Vec<SocketAddr> = journeys.flat_map(observations::servers).collect();
    // Where a packet dies before or after its translation, it shows only one of its two addresses.
    if let Some(service) = part.service() {
        let nodes =
            part.setup.subject.cluster.nodes.iter().flat_map(|node| node.addresses.clone()).collect_vec();
        own.extend(service.ports.iter().flat_map(|port| service.frontends(port, &nodes)));
        own.extend(service.endpoints().map(|endpoint| endpoint.address));
    }
    fault.servers().iter().any(|server| own.contains(server))
}

fn is_symptom(account: &Account) -> bool {
    account.certainty == Certainty::Located
        || matches!(
            account.cause,
            Cause::ListenQueueFull | Cause::SilentBackend | Cause::NeighbourUnreachable
        )
}

impl Digest<'_> {
    /// What the observers could not see, and what held transfers back.
    pub(super) fn connection_notes(&self) -> Vec<Note> {
        let sums = self.whole.recording.real_connections();
        let polled = sums.clone().filter_map(|(host, sums)| Some((sums.polled_because.as_ref()?, host)));
        let mut notes = Vec::new();
        for (why, hosts) in polled.into_group_map().into_iter().sorted() {
            let summary = format!(
                "On {}, sockets are only polled, because {why}. Connections that end within a second go unseen there, \
                 and so do refusals, resets and clients that give up.",
                list(hosts)
            );
            notes.push(Note::not_tested(WayPart::Client, summary));
        }
        let uncounted = total(sums.map(|(_, sums)| sums.uncounted));
        if uncounted > 0 {
            let summary = format!(
                "{} came too fast, or had too many destinations, to be counted.",
                count(uncounted, "connection")
            );
            notes.push(Note::not_tested(WayPart::Client, summary));
        }
        let has_target =
            self.whole.setup.subject.goal != Goal::Everything || !self.whole.setup.sources.is_empty();
        let is_told = !has_target || self.findings.iter().any(|finding| finding.cause == Cause::Slow);
        let limited = dependencies::all(&self.whole).into_iter().filter(|_| !is_told).filter_map(|each| {
            Some(Note::new(
                "slow-transfer",
                format!("Transfers with {} are limited by {}.", each.to, each.limit()?.in_words()),
            ))
        });
        notes.extend(limited.take(MAX_UNCLEAR));
        notes
    }
}

impl TransferLimit {
    pub(crate) fn in_words(self) -> String {
        match self {
            Self::ClientWindow(bytes) => format!("the client's receive window of {bytes} bytes"),
            Self::ServerWindow => {
                "the server's receive window: it reads more slowly than the client sends".to_owned()
            }
            Self::SendBuffer => "the client's send buffer".to_owned(),
            Self::Network => "the network, which loses packets".to_owned(),
        }
    }
}
