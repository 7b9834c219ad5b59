//! A monitor's counters, in Prometheus' text format.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Write as _,
};

use super::{
    evidence::{self, Diagnosed},
    parties::PodName,
};
use crate::{
    model::{EvidenceId, FlowCount, FlowEvent, Interval, Protocol},
    recording::Recording,
    words::{code, label},
};

/// The pods of any further workloads are counted as `other`.
const MAX_WORKLOADS: usize = 200;
const MAX_SERIES: usize = 2000;
/// More than there are cases.
const MAX_CAUSES: usize = 1024;

const CONNECTIONS: (&str, &str) = ("connections_total", "TCP connections that worked, by their client.");
const FAILED: (&str, &str) = ("failed_connections_total", "TCP connections that failed.");
const DROPPED: (&str, &str) = ("dropped_packets_total", "TCP and UDP packets that the node dropped.");
const CHANGES: (&str, &str) = ("changes_total", "Changes to the node's network.");
const UNCOUNTED: (&str, &str) =
    ("uncounted_total", "Connections and drops that came too fast to be counted.");
const UNWRITTEN: (&str, &str) = ("history_write_errors_total", "Writes to the history that failed.");

pub struct Metrics {
    /// By name and help, and then by labels.
    counters: BTreeMap<(&'static str, &'static str), BTreeMap<String, u64>>,
    workloads: HashSet<String>,
    /// `None` for what is harmless.
    causes: BTreeMap<EvidenceId, Option<String>>,
    /// With their pods' labels. Their recording is not finished.
    waiting: Vec<(FlowCount, String)>,
}

impl Default for Metrics {
    fn default() -> Self {
        let zero = BTreeMap::from([(String::new(), 0)]);
        let counters = BTreeMap::from([(UNCOUNTED, zero.clone()), (UNWRITTEN, zero)]);
        Self { counters, workloads: HashSet::new(), causes: BTreeMap::new(), waiting: Vec::new() }
    }
}

impl Metrics {
    /// Diagnoses it, and returns whether it shows a fault.
    pub fn add_recording(&mut self, number: u64, recording: &Recording) -> bool {
        let mut has_fault = false;
        for (id, diagnosed) in evidence::of_recording(number, recording) {
            has_fault |= matches!(diagnosed, Diagnosed::Fault(..));
            let cause = match diagnosed {
                Diagnosed::Fault(finding, _) => Some(finding.cause.code()),
                Diagnosed::Unclear(_) => Some("unknown".to_owned()),
                Diagnosed::Harmless => None,
            };
            self.causes.insert(id, cause);
        }
        while self.causes.len() > MAX_CAUSES {
            self.causes.pop_first();
        }
        has_fault
    }

    /// A failure whose recording is under way is counted with the next interval.
    pub fn add_interval(&mut self, interval: &Interval) {
        for (count, pod) in std::mem::take(&mut self.waiting) {
            self.add_count(&count, &pod);
        }
        for count in interval.traffic.iter().chain(&interval.failures) {
            let mut ends = count.ends.client.into_iter().chain(count.servers().map(|server| server.ip()));
            let pod = self.labels_of(ends.find_map(|end| PodName::of(interval.holders.get(&end)?)));
            if count.evidence.is_some_and(|id| !self.causes.contains_key(&id)) {
                self.waiting.push((count.clone(), pod));
            } else {
                self.add_count(count, &pod);
            }
        }
        for change in &interval.changes {
            self.add(CHANGES, label("area", &code(&change.what.area())), change.times);
        }
        self.add(UNCOUNTED, String::new(), interval.uncounted);
    }

    pub fn add_write_error(&mut self) {
        self.add(UNWRITTEN, String::new(), 1);
    }

    fn labels_of(&mut self, pod: Option<PodName>) -> String {
        let labels = |namespace: &str, workload: &str| {
            format!("{},{}", label("namespace", namespace), label("workload", workload))
        };
        let own = pod.map_or(labels("", ""), |pod| labels(pod.namespace, pod.workload()));
        if self.workloads.len() < MAX_WORKLOADS {
            self.workloads.insert(own.clone());
        }
        if self.workloads.contains(&own) { own } else { labels("other", "other") }
    }

    fn add_count(&mut self, count: &FlowCount, pod: &str) {
        let (counter, symptom) = match count.event {
            FlowEvent::Called if count.ends.protocol == Protocol::Tcp => {
                return self.add(CONNECTIONS, pod.to_owned(), count.times);
            }
            FlowEvent::Called | FlowEvent::Accepted | FlowEvent::Unreplied => return,
            FlowEvent::Failed(_) | FlowEvent::Unaccepted | FlowEvent::Unroutable => {
                (FAILED, count.event.word())
            }
            FlowEvent::Dropped => (DROPPED, "unknown".to_owned()),
        };
        if let Some(cause) =
            count.evidence.and_then(|id| self.causes.get(&id).cloned()).unwrap_or(Some(symptom))
        {
            self.add(counter, format!("{},{pod}", label("cause", &cause)), count.times);
        }
    }

    fn add(&mut self, counter: (&'static str, &'static str), labels: String, amount: u64) {
        let series = self.counters.entry(counter).or_default();
        let has_room = series.len() < MAX_SERIES || series.contains_key(&labels);
        *series.entry(if has_room { labels } else { label("cause", "other") }).or_default() += amount;
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        for ((name, help), series) in &self.counters {
            let _ = writeln!(text, "# HELP nettrace_{name} {help}\n# TYPE nettrace_{name} counter");
            for (labels, value) in series {
                let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
                let _ = writeln!(text, "nettrace_{name}{labels} {value}");
            }
        }
        text
    }
}
