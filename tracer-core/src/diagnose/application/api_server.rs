//! The API server's own call to a pod, which carries no mark of ours.

use itertools::Itertools as _;

use crate::{
    journey::real_connections::{self, RealConnection},
    model::{Dial, DialEnd},
    path::LaterSteps,
    recording::Recording,
};

#[derive(Clone, Copy)]
pub enum Unreached<'a> {
    /// The API server did not dial, for this reason.
    NotTested(&'a str),
    NodeNotWatching,
    /// The pod answered a SYN.
    Answered,
    /// A SYN got to the pod's node, and no drop was seen.
    Arrived,
    /// This node was watching, and saw no SYN.
    NeverArrives(&'a str),
}

pub fn check<'a>(steps: &LaterSteps<'a>, dial: &'a Dial) -> Option<Unreached<'a>> {
    let recording = steps.whole.recording;
    if has_connected(recording, dial) || steps.has_seen_drop(dial.to) {
        return None;
    }
    if let DialEnd::NotMade(why) | DialEnd::Rejected(why) = &dial.end {
        return Some(Unreached::NotTested(why));
    }
    let Some(node) = steps.whole.node_of(dial.to.ip()).filter(|node| recording.saw_everything(node)) else {
        return Some(Unreached::NodeNotWatching);
    };
    let seen = connections(recording, dial);
    Some(if !seen.iter().flat_map(|each| &each.sightings).any(|(host, _)| host == node) {
        Unreached::NeverArrives(node)
    } else if seen.iter().any(|each| each.is_answered) {
        Unreached::Answered
    } else {
        Unreached::Arrived
    })
}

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
