//! The findings that rest on what monitors have kept, and on no packet.

use super::{Candidate, Finding, Identity, Note};
use crate::{
    diagnose::{Basis, Cause, Certainty, Key},
    model::Fact,
    recording::Recording,
    words::{count, length, list},
};

impl Finding {
    fn inferred(cause: Cause, certainty: Certainty, summary: String, evidence: Vec<String>) -> Self {
        Self {
            cause,
            certainty,
            node: None,
            nodes: Vec::new(),
            identity: Identity(Key::of(&summary)),
            summary,
            evidence,
            candidates: Vec::new(),
            advice: String::new(),
            commands: Vec::new(),
            basis: Basis::Inferred,
            probes: Vec::new(),
            parts: Vec::new(),
            period: None,
        }
    }

    /// For handshakes that timed out between two nodes, neither of which dropped a packet.
    pub(crate) fn lost_between(client_node: &str, server_node: &str, calls: &str) -> Self {
        let candidate =
            |cause: &str, check: &str| Candidate { cause: cause.to_owned(), check: check.to_owned() };
        let summary = format!(
            "Calls from {client_node} to {server_node} got no answer, and neither node dropped a packet."
        );
        let evidence = vec![
            format!("{calls} timed out in the handshake"),
            "both nodes were counting their drops then".to_owned(),
            format!("conntrack on {server_node} had no handshake of theirs that waited for a reply"),
        ];
        Self {
            nodes: vec![client_node.to_owned(), server_node.to_owned()],
            candidates: vec![
                candidate(
                    "The network between the two lost the packets, or a firewall there blocked them.",
                    "Its own logs show them.",
                ),
                candidate(
                    "A route, a tunnel's entry or a BPF program sent the requests or the replies elsewhere.",
                    "A trace shows that while it lasts.",
                ),
            ],
            ..Self::inferred(Cause::LostBetweenNodes, Certainty::Located, summary, evidence)
        }
    }

    /// `field` is `ingress` or `egress`.
    pub(crate) fn would_cut(field: &str, policies: &[String], calls: Vec<String>) -> Self {
        let summary = format!(
            "No {field} rule of {} would admit {} that works now.",
            list(policies),
            count(calls.len(), "call")
        );
        Self {
            advice: format!("Add an {field} rule for each call that is meant to go on."),
            ..Self::inferred(Cause::NetworkPolicy, Certainty::Proven, summary, calls)
        }
    }
}

/// Since when calls have been failing, if a monitor has seen that from before the trace's own probes.
pub fn onset(recording: &Recording) -> Option<Note> {
    let answers = recording.hosts.iter().flat_map(|(node, record)| {
        record.facts.values().filter_map(move |fact| {
            if let Some(Fact::FailingFor(time)) = fact { Some(((*time)?, node)) } else { None }
        })
    });
    let own_seconds = recording.run.as_ref()?.seconds;
    let (time, node) = answers.max().filter(|(time, _)| time.as_secs_f64() > own_seconds + 1.0)?;
    let summary = format!(
        "Calls to these addresses have been failing for at least {}, as the monitor on {node} has recorded.",
        length(time)
    );
    let reach = recording.setup.as_ref()?.reach().unwrap_or_default();
    Some(
        Note::new("since", summary)
            .next(format!("nettrace history --since {}m{reach}", time.as_secs() / 60 + 1)),
    )
}
