//! The API server dials a pod, and its packets never get to that pod's node.

use itertools::Itertools as _;

use super::{Cause, CauseRule, Conclusion, Hypothesis, Note, Of};
use crate::{
    diagnose::{dns_step::ConclusionKind, inconclusive, later_steps::LaterSteps},
    journey::real_connections::{self, RealConnection},
    model::{Dial, DialEnd},
    recording::Recording,
    words::list,
};

pub const RULE: CauseRule = CauseRule::of_steps(Of(Cause::LostBetweenNodes), |steps| {
    let recording = steps.whole.recording;
    let failed = steps
        .record()
        .dials
        .iter()
        .filter(|dial| !has_connected(recording, dial) && !steps.has_seen_drop(dial.to));
    failed.map(|dial| Conclusion { probes: Vec::new(), kind: describe(steps, dial) }).collect()
});

/// Those from the API servers' addresses. Where a tunnel or NAT hides these, all but the kubelet's.
fn connections<'a>(recording: &'a Recording, dial: &Dial) -> Vec<RealConnection<'a>> {
    let own = recording.steps.control_plane.iter().flat_map(|plane| &plane.addresses).collect_vec();
    let all = real_connections::all(recording).into_iter().filter(|each| each.is_to(dial.to));
    let (direct, others): (Vec<RealConnection>, Vec<RealConnection>) =
        all.partition(|each| each.is_from(|client| own.contains(&&client)));
    let node = recording.owner(dial.to.ip()).map(|owner| &owner.host.netns);
    if direct.is_empty() {
        others
            .into_iter()
            .filter(|each| !each.is_from(|client| node.is_some_and(|node| node.has(client))))
            .collect()
    } else {
        direct
    }
}

/// An error that follows a handshake is about TLS or HTTP, which a call to no path need not get right.
pub fn has_connected(recording: &Recording, dial: &Dial) -> bool {
    match dial.end {
        DialEnd::Answered => true,
        DialEnd::Failed(_) | DialEnd::Rejected(_) => {
            connections(recording, dial).iter().map(|each| each.is_answered).all_equal_value() == Ok(true)
        }
        DialEnd::TimedOut | DialEnd::NotMade(_) => false,
    }
}

fn describe(steps: &LaterSteps, dial: &Dial) -> ConclusionKind {
    let (case, recording, to) = (steps.whole, steps.whole.recording, dial.to);
    let unclear = |summary: String| ConclusionKind::Unclear(Note::new(inconclusive::CODE, summary));
    let said = match &dial.end {
        DialEnd::NotMade(why) | DialEnd::Rejected(why) => {
            return unclear(format!(
                "The API server's own path to {} was not tested: {why}.",
                case.named(to)
            ));
        }
        DialEnd::Failed(error) => format!("the API server dialled {to}, and says: {error}"),
        DialEnd::TimedOut | DialEnd::Answered => format!("the API server dialled {to}, and got no answer"),
    };
    let node = case.node_of(to.ip());
    let (seen, is_watched) =
        (connections(recording, dial), node.is_some_and(|node| recording.saw_everything(node)));
    let has_arrived =
        seen.iter().flat_map(|each| &each.sightings).any(|(host, _)| Some(host.as_str()) == node);
    let Some(node) = node.filter(|_| is_watched && !has_arrived) else {
        let why = if !is_watched {
            "That pod's node was not watching."
        } else if seen.iter().any(|each| each.is_answered) {
            "The pod answered a SYN, so the way back may be at fault, or the server hangs."
        } else {
            "A SYN got to the pod's node, and no drop was seen."
        };
        return unclear(format!("The API server gets no answer from {}. {why}", case.named(to)));
    };
    let senders = steps.record().control_plane.iter().flat_map(|plane| &plane.addresses);
    let what = format!(
        "The API server's packets to {} never reach {node}. Something between the control plane and the \
         nodes discards them, such as the cloud's firewall.",
        case.named(to)
    );
    Hypothesis::elsewhere(Cause::LostBetweenNodes, what)
        .key(("API server", to.port()))
        .involving([node])
        .inferred()
        .evidence([said, format!("{node} was traced, and saw no SYN for {to}")])
        .advice(format!(
            "Allow TCP port {} from the control plane ({}) to the nodes and their pods, in the cloud's \
             firewall or security group. If the control plane has no route to the pods, as when it is \
             outside the overlay network, give the pod hostNetwork.",
            to.port(),
            list(senders)
        ))
        .into()
}
