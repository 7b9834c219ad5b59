//! What to ask the API about the owners of the failing stages.

use itertools::Itertools as _;

use super::rechecks::has_failure;
use crate::{
    dataplane::infrastructure::Duty,
    diagnose::{
        Cause, Conclusion, Conclusions, Mechanism,
        application::{CallFault, http::is_controller, mesh},
        owners,
        resolve::LookupFault,
    },
    journey::Journey,
    model::{Cluster, Pod, Topic},
    path::Trace,
    policy::question::lasting_labels,
    recording::{Mode, Recording},
};

/// For one trace, or for one batch of a check or a watch.
const MAX_TOPICS: usize = 12;

#[derive(Debug)]
pub struct Question {
    pub topic: Topic,
    /// The path, the name or the addresses by which a log would mention our call.
    pub clues: Vec<String>,
    /// The name of a sound pod of the same workload.
    pub sibling: Option<String>,
    /// The call has shown the pod to be a DNS server or an Ingress controller, whatever its labels are.
    pub is_infrastructure: bool,
    /// Which of its settings are in question.
    pub duty: Option<Duty>,
}

/// Those that have not been asked yet: about the open parts, or with none, about the whole trace.
pub fn questions(recording: &Recording) -> Vec<Question> {
    let has_context = recording.setup.as_ref().is_some_and(|setup| setup.subject.cluster.context.is_some());
    let room = if has_context { MAX_TOPICS.saturating_sub(recording.statements.len()) } else { 0 };
    let of_whole = (room > 0 && recording.mode() == Mode::Trace).then(|| about(recording));
    let of_parts = recording.each_open_part().filter(has_failure).flat_map(|part| about(&part));
    let all = of_whole
        .into_iter()
        .flatten()
        .chain(of_parts)
        .filter(|each| recording.reading(&each.topic).is_none());
    all.unique_by(|question| question.topic.clone()).take(room).collect()
}

fn about(recording: &Recording) -> Vec<Question> {
    let Ok(trace) = Trace::of(recording) else { return Vec::new() };
    let conclusions = Conclusions::of(&trace);
    let topics =
        conclusions.iter().flat_map(|each| owners::of(each).into_iter().map(move |topic| (topic, each)));
    let topics = topics.collect_vec();
    let is_suspect = |pod: &Pod| topics.iter().any(|(topic, _)| *topic == Topic::pod(pod));
    let by_topic = topics.iter().map(|(topic, conclusion)| (topic, *conclusion)).into_group_map();
    let question = |topic: &Topic| {
        let conclusions = &by_topic[topic];
        Question {
            topic: topic.clone(),
            clues: conclusions.iter().flat_map(|each| clues(&trace, each)).unique().collect(),
            sibling: sibling(conclusions[0].case.cluster(), topic, is_suspect),
            is_infrastructure: conclusions.iter().any(|each| is_about_infrastructure(each)),
            duty: duty(topic, conclusions[0]),
        }
    };
    let unexplained = conclusions.packets.iter().flat_map(|part| {
        part.unexplained.iter().filter_map(|journey| {
            let topic = owners::of_unexplained(&part.part.case, journey)?;
            let sibling = sibling(part.part.case.cluster(), &topic, is_suspect);
            Some(Question {
                topic,
                clues: Vec::from_iter(source_of(journey)),
                sibling,
                is_infrastructure: false,
                duty: None,
            })
        })
    });
    topics.iter().map(|(topic, _)| topic).unique().map(question).chain(unexplained).collect()
}

/// The most telling kind alone: a proxy's other clients may share our address.
fn clues(trace: &Trace, conclusion: &Conclusion) -> Vec<String> {
    match &conclusion.mechanism {
        Mechanism::Lookup(_, LookupFault::Server(check, _) | LookupFault::Upstream(check, ..)) => {
            vec![check.question.name.clone()]
        }
        Mechanism::Call(steps, CallFault::Http(fetch, _)) if fetch.request.url.path.len() > 1 => {
            [vec![fetch.request.url.path.clone()], mesh::clues(steps, fetch)].concat()
        }
        Mechanism::Call(steps, CallFault::Http(fetch, _)) if fetch.journey.taken_at_source().is_some() => {
            mesh::clues(steps, fetch)
        }
        _ => {
            let journeys = conclusion.probes.iter().filter_map(|&id| trace.journey(id));
            journeys.filter_map(|(_, journey)| source_of(journey)).collect()
        }
    }
}

/// As its server has seen it.
fn source_of(journey: &Journey) -> Option<String> {
    journey.arrived().then(|| journey.last_of_request().packet.flow.source.ip().to_string())
}

fn duty(topic: &Topic, conclusion: &Conclusion) -> Option<Duty> {
    let cause = conclusion.blame.cause;
    Some(match cause {
        _ if matches!(topic, Topic::Pod { is_about_sidecar: true, .. } | Topic::NodeProxy(_)) => {
            Duty::Intercept
        }
        Cause::HttpError | Cause::Tls => Duty::ServeRequests,
        Cause::NoMasquerade => Duty::Masquerade,
        _ if cause.is_kube_proxys() => Duty::Translate,
        _ if cause.involves_an_agent() => Duty::Route,
        _ => return None,
    })
}

fn is_about_infrastructure(conclusion: &Conclusion) -> bool {
    match &conclusion.mechanism {
        Mechanism::Lookup(..) => true,
        Mechanism::Call(steps, CallFault::Http(fetch, _) | CallFault::Tls(fetch, _)) => {
            is_controller(steps, fetch)
        }
        _ => false,
    }
}

fn sibling(cluster: &Cluster, topic: &Topic, is_suspect: impl Fn(&Pod) -> bool) -> Option<String> {
    let Topic::Pod { namespace, name, .. } = topic else { return None };
    let labels = lasting_labels(cluster.pod_named(&format!("{namespace}/{name}"))?);
    let is_sibling = |pod: &&Pod| {
        pod.namespace == *namespace
            && pod.name != *name
            && !labels.is_empty()
            && lasting_labels(pod) == labels
    };
    let mut siblings = cluster.pods.iter().filter(is_sibling);
    siblings.find(|pod| pod.unready.is_none() && !is_suspect(pod)).map(|pod| pod.name.clone())
}
