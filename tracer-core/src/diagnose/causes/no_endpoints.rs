//! The Service has nowhere to send a connection.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::status,
    dataplane::{DEFAULT_PROXY, NodeView},
    journey::{Journey, needs::Need},
    model::{Labels, Pod, Service, ServicePort, TrafficPolicy},
    words::{count, list, quote},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::NoEndpoints), Endings::ANY, |case, journey| {
    let hypothesis = detect(case, journey)?.describe(case);
    let node = NodeView::at_end_of(journey);
    let refusal =
        node.rule.as_ref().map(|rule| format!("{} refuses connections to it: {rule}", node.service_proxy()));
    Some(hypothesis.observed_if(refusal.is_some()).evidence(refusal).into())
})
.needs(&[Need::DroppingRule]);

pub const IN_THE_API: CauseRule = CauseRule::of_the_whole(Of(Cause::NoEndpoints), |case| {
    let Some(service) = case.service().filter(|service| !service.from_rules) else { return Vec::new() };
    let empty = service.ports.iter().filter_map(|port| of_port(case, service, port));
    empty.map(|found| found.describe(case).inferred()).collect()
});

/// Below this, a pod is not taken for the one that a selector was meant for.
const LIKENESS_OF_A_TYPO: f64 = 0.6;

struct NoEndpoints<'a> {
    service: &'a Service,
    port: &'a ServicePort,
    reason: Reason<'a>,
}

enum Reason<'a> {
    /// IPv4 and IPv6 are kept apart.
    OnlyOtherFamily {
        lacks_ipv6: bool,
    },
    NoneInRules,
    NoSelector,
    EndpointsUnready,
    PodsUnread,
    NoPodSelected {
        nearest: Option<&'a Pod>,
    },
    PodsUnready(Vec<&'a Pod>),
    /// A ready pod is selected, and has no port of the targetPort's name.
    UnknownPortName(&'a Pod, &'a str),
    /// A ready pod is selected, and still no slice lists it.
    Unlisted(&'a Pod),
}

fn detect<'a>(case: &Case<'a>, journey: &Journey) -> Option<NoEndpoints<'a>> {
    let (service, port) = case.port(journey)?;
    // Without the API, the traced nodes' having no endpoint says nothing of the others.
    if service.from_rules && service.internal_policy == TrafficPolicy::Local {
        return None;
    }
    let ipv6 = journey.probe.to.is_ipv6();
    let lacks_family =
        journey.probe.aim.is_frontend() && port.serving().all(|each| each.address.is_ipv6() != ipv6);
    let reason = Reason::OnlyOtherFamily { lacks_ipv6: ipv6 };
    of_port(case, service, port).or(lacks_family.then_some(NoEndpoints { service, port, reason }))
}

fn of_port<'a>(case: &Case<'a>, service: &'a Service, port: &'a ServicePort) -> Option<NoEndpoints<'a>> {
    if port.serving().next().is_some() {
        return None;
    }
    let nearby = || case.cluster().pods.iter().filter(|pod| pod.namespace == service.namespace);
    let selected = nearby().filter(|pod| differences(service, pod).is_empty()).collect_vec();
    let reason = match selected[..] {
        _ if service.from_rules => Reason::NoneInRules,
        _ if service.selector.is_empty() => Reason::NoSelector,
        [] if !port.endpoints.is_empty() => Reason::EndpointsUnready,
        [] if case.cluster().lacks("pods") => Reason::PodsUnread,
        [] => Reason::NoPodSelected {
            nearest: nearby().max_by(|one, other| service.likeness(one).total_cmp(&service.likeness(other))),
        },
        _ if selected.iter().all(|pod| pod.unready.is_some()) => Reason::PodsUnready(selected),
        [pod, ..] => {
            let is_declared =
                |name: &str| pod.ports.iter().any(|own| own.name == name && own.protocol == port.protocol);
            let name = port
                .target
                .as_deref()
                .filter(|target| target.parse::<u16>().is_err() && !is_declared(target));
            name.map_or(Reason::Unlisted(pod), |name| Reason::UnknownPortName(pod, name))
        }
    };
    Some(NoEndpoints { service, port, reason })
}

/// The selector's labels that the pod lacks, each with the pod's own value.
fn differences<'a>(service: &'a Service, pod: &'a Pod) -> Vec<(&'a String, &'a String, Option<&'a String>)> {
    let labels = service.selector.iter().map(|(key, wanted)| (key, wanted, pod.labels.get(key)));
    labels.filter(|(_, wanted, own)| Some(*wanted) != *own).collect()
}

impl NoEndpoints<'_> {
    fn describe(&self, case: &Case) -> Hypothesis {
        let (service, port, name) = (self.service, self.port, self.service.full_name());
        let fault = |why: String| {
            Hypothesis::elsewhere(Cause::NoEndpoints, format!("Service {name} has no endpoints: {why}"))
        };
        let selector = service.selector.iter().map(|(key, value)| format!("{key}={value}")).join(",");
        let get_pods = case.kubectl(&service.namespace, "get pods --show-labels");
        let hypothesis = match &self.reason {
            &Reason::OnlyOtherFamily { lacks_ipv6 } => {
                let (lacking, other) = if lacks_ipv6 { ("IPv6", "IPv4") } else { ("IPv4", "IPv6") };
                let what = format!("Service {name} has an {lacking} address, and only {other} endpoints.");
                Hypothesis::elsewhere(Cause::NoEndpoints, what)
                    .advice(format!("Give its pods {lacking} addresses, or make the Service single-stack."))
            }
            Reason::NoneInRules => fault(format!("{} knows of none.", DEFAULT_PROXY.name())).advice(
                "Either its selector matches no pod, or no pod is ready. Only the API can tell which: \
                 `kubectl describe service` shows it.",
            ),
            Reason::NoSelector => {
                fault("it has no selector, and no EndpointSlice lists a ready address for it.".to_owned())
                    .advice(format!(
                        "Give it a selector, or create an EndpointSlice with the label \
                         kubernetes.io/service-name={} and a port of the same name and protocol as the \
                         Service's.",
                        service.name
                    ))
            }
            Reason::EndpointsUnready => {
                let unready = list(
                    port.endpoints.iter().map(|each| each.pod.clone().unwrap_or(each.address.to_string())),
                );
                fault(format!("none of {unready} is ready."))
                    .advice(format!("Find out why with `{get_pods}`."))
            }
            Reason::PodsUnread => {
                fault(format!("its selector is {selector}, and its pods could not be read."))
                    .advice(format!("Compare the selector with `{get_pods}`."))
            }
            Reason::NoPodSelected { nearest } => {
                let why =
                    format!("its selector {selector} matches no pod in namespace {}.", service.namespace);
                correct_selector(case, service, *nearest, fault(why))
            }
            Reason::PodsUnready(selected) if let Some((state, advice)) = known_reason(case, selected) => {
                fault(format!(
                    "its selector matches {}, and none is ready. {state}",
                    count(selected.len(), "pod")
                ))
                .advice(advice)
            }
            Reason::PodsUnready(selected) => {
                let describe =
                    case.kubectl(&service.namespace, &format!("describe pod {}", quote(&selected[0].name)));
                fault(format!("its selector matches {}, and none is ready.", count(selected.len(), "pod")))
                    .evidence(selected.iter().take(5).map(|pod| {
                        format!(
                            "pod {} is not ready: {}",
                            pod.name,
                            pod.unready.as_deref().unwrap_or_default()
                        )
                    }))
                    .advice(format!(
                        "Fix what keeps the pods from being ready; the network is not at fault. \
                         `{describe}` shows the events and the failing probe."
                    ))
            }
            Reason::UnknownPortName(pod, target) => {
                let why = format!(
                    "port {port} has the targetPort {target}, and its pods have no port of that name."
                );
                correct_target_port(case, service, port, pod, fault(why))
            }
            Reason::Unlisted(pod) => {
                let why = format!(
                    "pod {} is ready and matches its selector, but no EndpointSlice lists it.",
                    pod.name
                );
                fault(why).advice(
                    "kube-controller-manager writes the slices. Check that it runs and can reach the API \
                     server.",
                )
            }
        };
        // Most reasons hold for all of a Service's ports alike.
        let detail = match self.reason {
            Reason::OnlyOtherFamily { lacks_ipv6 } => Some(usize::from(lacks_ipv6)),
            Reason::UnknownPortName(..) => Some(port.index),
            _ => None,
        };
        hypothesis.key((&name, std::mem::discriminant(&self.reason), detail))
    }
}

/// One that says more than a failing readiness probe does.
fn known_reason(case: &Case, pods: &[&Pod]) -> Option<(String, String)> {
    let is_on_unready_node =
        |pod: &Pod| pod.node.as_ref().is_some_and(|node| status::of_node(case, node).is_some());
    if pods.iter().all(|pod| pod.unready.as_deref() == Some("terminating") && !is_on_unready_node(pod)) {
        return Some((
            "They are terminating.".to_owned(),
            "See why the workload has made no new pod: it may be scaled to zero, or over a quota.".to_owned(),
        ));
    }
    status::of_pod(case, pods.iter().find(|pod| is_on_unready_node(pod) || pod.last_exit.is_some())?)
}

fn correct_selector(case: &Case, service: &Service, nearest: Option<&Pod>, fault: Hypothesis) -> Hypothesis {
    let Some(pod) = nearest else {
        return fault.advice(
            "That namespace has no pods at all. Start the workload, or create the Service in the workload's \
             namespace.",
        );
    };
    let differences = differences(service, pod);
    let evidence = differences.iter().map(|(key, wanted, own)| match own {
        Some(own) => {
            format!("the nearest pod, {}, has {key}={own} where the selector wants {key}={wanted}", pod.name)
        }
        None => format!(
            "the nearest pod, {}, has no label {key}, and the selector wants {key}={wanted}",
            pod.name
        ),
    });
    let fault = fault.evidence(evidence.collect_vec());
    // Pointing a Service at some unrelated pod would do harm.
    if service.likeness(pod) < LIKENESS_OF_A_TYPO {
        return fault.advice(
            "No pod there looks like the one that is meant. Start the workload, or correct the selector.",
        );
    }
    let renamed = |wanted: &String| pod.labels.iter().find(|(_, own)| *own == wanted);
    let corrected: Labels = (service.selector.iter())
        .filter_map(|(key, wanted)| pod.labels.get_key_value(key).or_else(|| renamed(wanted)))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let patch = (!corrected.is_empty()).then(|| {
        case.replacement(&service.namespace, "service", &service.name, "/spec/selector", corrected).repair()
    });
    fault
        .advice(format!("If {} is the pod that is meant, make the selector agree with its labels.", pod.name))
        .run(case, patch)
}

fn correct_target_port(
    case: &Case,
    service: &Service,
    port: &ServicePort,
    pod: &Pod,
    fault: Hypothesis,
) -> Hypothesis {
    let declared = pod.ports.iter().filter(|own| own.protocol == port.protocol).collect_vec();
    let patch = declared.iter().exactly_one().ok().map(|own| {
        let target =
            if own.name.is_empty() { serde_json::json!(own.port) } else { serde_json::json!(own.name) };
        case.replacement(
            &service.namespace,
            "service",
            &service.name,
            &format!("/spec/ports/{}/targetPort", port.index),
            target,
        )
        .repair()
    });
    fault
        .evidence([format!(
            "pod {} declares {}",
            pod.name,
            list(declared.iter().map(|own| format!("{} {}", own.name, own.port).trim().to_owned()))
        )])
        .advice("Make the targetPort name a port that the pods declare.")
        .run(case, patch)
}
