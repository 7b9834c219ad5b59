//! What the owners of a failing stage say, and the counters that grew on its way, as evidence.

use itertools::Itertools as _;

use crate::{
    case::{Case, counters},
    diagnose::owners,
    journey::Journey,
    model::{Difference, Log, LogChoice, Remark, Rollout, Setting, SettingSource, Statement, Topic, Writer},
    path::Trace,
    words::list,
};

const MAX_COUNTERS: usize = 3;

#[derive(Clone, Default)]
pub struct Quotes {
    pub of_objects: Vec<String>,
    /// Each has one line of a log.
    pub of_logs: Vec<String>,
    /// The pod that has logged errors which a sound one does not.
    pub complainer: Option<String>,
}

pub fn of_owners(case: &Case, topics: &[Topic]) -> Quotes {
    let mut quotes = Quotes::default();
    for (topic, reading) in topics.iter().filter_map(|topic| Some((topic, case.recording.reading(topic)?))) {
        quotes
            .of_objects
            .extend(reading.failure.iter().map(|why| format!("not read: {}: {why}", in_words(topic))));
        reading.statements.iter().for_each(|statement| quotes.add(topic, statement));
    }
    quotes
}

/// The counters and the log lines for a failure that has no cause, as sentences that each follow a space.
pub fn of_unexplained(trace: &Trace, case: &Case, journey: &Journey) -> String {
    let logged = of_owners(case, &Vec::from_iter(owners::of_unexplained(case, journey))).of_logs;
    let clauses = of_counters(&trace.whole.case, journey).into_iter().chain(logged);
    clauses.map(|clause| format!(" And {}.", clause.trim_end_matches('.'))).join("")
}

/// `whole` is the case of the whole trace.
pub fn of_counters(whole: &Case, journey: &Journey) -> Option<String> {
    let grown = counters::grown(whole.recording, journey).into_iter().take(MAX_COUNTERS).map(|growth| {
        format!(
            "{} by {} on {}{}",
            growth.counter,
            growth.by,
            growth.node,
            whole.inside_of(growth.node, growth.netns)
        )
    });
    let grown = grown.collect_vec();
    (!grown.is_empty())
        .then(|| format!("on the way, these counters of errors grew during the trace: {}", list(grown)))
}

fn in_words(topic: &Topic) -> String {
    match topic {
        Topic::Pod { namespace, name, .. } => format!("the status of pod {namespace}/{name}"),
        Topic::Field(object, _) => format!("who changed {object}"),
        Topic::Annotations(object) => format!("the annotations of {object}"),
        Topic::Status(object) => format!("the status of {object}"),
        Topic::Workloads { namespace, .. } => format!("the workloads in namespace {namespace}"),
        Topic::Speakers => "the speakers' pods".to_owned(),
        Topic::NodeProxy(node) => format!("the mesh's proxy on {node}"),
        Topic::ControllerManager => "whether kube-controller-manager runs".to_owned(),
    }
}

impl Quotes {
    fn add(&mut self, topic: &Topic, object: &Statement) {
        let lines = &mut self.of_objects;
        lines.extend(object.conditions.iter().map(|condition| said(&object.to_string(), condition)));
        for container in &object.containers {
            let name = format!("container {} of {object} waits", container.name);
            lines.extend(container.waiting.iter().map(|waiting| said(&name, waiting)));
        }
        lines.extend(object.events.iter().map(|event| said(&format!("an Event of {object}"), event)));
        lines.extend(object.settings.iter().map(|setting| configured(object, setting)));
        let field = match topic {
            Topic::Field(_, key) if key.is_empty() => "spec".to_owned(),
            Topic::Field(_, key) => format!("spec.{key}"),
            _ => "spec.replicas".to_owned(),
        };
        let writer = object.writer.iter().filter(|own| own.manager.is_some() || object.replicas.is_some());
        lines.extend(writer.map(|writer| written(&format!("{field} of {object}"), writer)));
        if !object.edits.is_empty() {
            lines.push(format!("since {object} was last applied, {}", changes(&object.edits)));
        }
        lines.extend(object.rollout.iter().map(rolled_out));
        if let Some((sibling, differences)) = object.sibling.as_ref().filter(|(_, all)| !all.is_empty()) {
            lines.push(format!("from pod {sibling}, which is ready, to {object}, {}", changes(differences)));
        }
        lines.extend(object.unread.iter().map(|what| format!("not read: {what}")));
        match &object.log {
            Some(log) if log.lines.is_empty() => {
                lines.push(format!("{object} has logged no error of its own lately"));
            }
            Some(log) => {
                self.of_logs.extend(logged(object, log));
                self.complainer = (log.choice != LogChoice::OurCall).then(|| object.name.clone());
            }
            None => {}
        }
    }
}

fn said(who: &str, Remark { reason, message, time }: &Remark) -> String {
    let when = time.as_ref().map_or(String::new(), |time| format!(" ({time})"));
    format!("{who}{when}: {}", [reason, message].into_iter().filter(|text| !text.is_empty()).join(": "))
}

fn configured(object: &Statement, Setting { source, line, is_unusual }: &Setting) -> String {
    let has = match source {
        SettingSource::Arguments => format!("{object} has the argument `{line}`"),
        SettingSource::Variables => format!("{object} has the variable `{line}`"),
        SettingSource::Annotations => format!("{object} has the annotation `{line}`"),
        SettingSource::ConfigMap(name, Some(Writer { manager: Some(manager), time: Some(time), .. })) => {
            format!("ConfigMap {name} has `{line}`, and was last written by {manager} at {time}")
        }
        SettingSource::ConfigMap(name, _) => format!("ConfigMap {name} has `{line}`"),
    };
    let sibling = object.sibling.as_ref().filter(|_| *is_unusual);
    has + &sibling.map_or(String::new(), |(name, _)| format!(", unlike pod {name}"))
}

fn written(field: &str, Writer { manager, time, status_time }: &Writer) -> String {
    let when = match (time, status_time) {
        (Some(time), _) => format!(", whose last change to that object was at {time}"),
        (None, Some(time)) => format!(", and its controller last acted on it at {time}"),
        (None, None) => String::new(),
    };
    match manager {
        Some(manager) => format!("{field} was set by {manager}{when}"),
        None => format!(
            "{field} was set in a way that records no writer, as by `kubectl scale` or an autoscaler{when}"
        ),
    }
}

fn rolled_out(Rollout { deployment, revision, time, differences }: &Rollout) -> String {
    let changed = if differences.is_empty() { String::new() } else { format!(": {}", changes(differences)) };
    format!("Deployment {deployment} rolled out revision {revision} at {time}{changed}")
}

fn changes(differences: &[Difference]) -> String {
    let change = |Difference { path, values }: &Difference| match values {
        Some((other, own)) => format!("{path} went from {other} to {own}"),
        None => format!("{path} changed"),
    };
    differences.iter().map(change).join("; ")
}

fn logged(pod: &Statement, log: &Log) -> impl Iterator<Item = String> {
    let when = match log.choice {
        LogChoice::ErrorsOfOurCall | LogChoice::OurCall => " for this call".to_owned(),
        LogChoice::BeforeCrash => " before it last ended".to_owned(),
        LogChoice::Errors => pod
            .sibling
            .as_ref()
            .filter(|_| log.is_compared)
            .map_or(String::new(), |(name, _)| format!(", unlike pod {name}")),
    };
    let container =
        if pod.containers.len() > 1 { format!("container {} of ", log.container) } else { String::new() };
    log.lines.iter().map(move |line| format!("{container}{pod} logged{when}: {line}"))
}
