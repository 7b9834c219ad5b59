//! The Service has nowhere to send a connection.

use itertools::Itertools as _;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    journey::{Journey, rules},
    model::{Pod, Service, ServicePort, TrafficPolicy},
    words::{count, list, quote},
};

pub fn in_the_api(case: &Case) -> Vec<Hypothesis> {
    let Some(service) = case.service().filter(|service| !service.from_rules) else { return Vec::new() };
    service
        .ports
        .iter()
        .filter_map(|port| hypothesis(case, service, port))
        .map(Hypothesis::inferred)
        .collect()
}

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (service, port) = case.port(journey)?;
    // Without the API, the traced nodes' having no endpoint says nothing of the others.
    if service.from_rules && service.internal_policy == TrafficPolicy::Local {
        return None;
    }
    let rule = rules::rule_behind(case.recording, journey.end());
    let refusal = rule.map(|rule| format!("kube-proxy refuses connections to it: {rule}"));
    let hypothesis = hypothesis(case, service, port).or_else(|| of_one_family(service, port, journey));
    hypothesis?.observed_if(refusal.is_some()).evidence(refusal).found()
}

/// kube-proxy keeps IPv4 and IPv6 apart.
fn of_one_family(service: &Service, port: &ServicePort, journey: &Journey) -> Option<Hypothesis> {
    let ipv6 = journey.probe.to.is_ipv6();
    let (lacking, other) = if ipv6 { ("IPv6", "IPv4") } else { ("IPv4", "IPv6") };
    (journey.probe.aim.is_frontend() && port.serving().all(|each| each.address.is_ipv6() != ipv6)).then(
        || {
            Hypothesis::elsewhere(
                Cause::NoEndpoints,
                format!(
                    "Service {} has an {lacking} address, and only {other} endpoints.",
                    service.full_name()
                ),
            )
            .advice(format!("Give its pods {lacking} addresses, or make the Service single-stack."))
        },
    )
}

fn hypothesis(case: &Case, service: &Service, port: &ServicePort) -> Option<Hypothesis> {
    if port.serving().next().is_some() {
        return None;
    }
    let name = service.full_name();
    let fault = |why: String| {
        Hypothesis::elsewhere(Cause::NoEndpoints, format!("Service {name} has no endpoints: {why}"))
    };
    let nearby = case.cluster().pods.iter().filter(|pod| pod.namespace == service.namespace).collect_vec();
    let selected = nearby.iter().copied().filter(|pod| differences(service, pod).is_empty()).collect_vec();
    let selector = service.selector.iter().map(|(key, value)| format!("{key}={value}")).join(",");
    let get_pods = case.kubectl(&service.namespace, "get pods --show-labels");

    Some(if service.from_rules {
        fault("kube-proxy knows of none.".to_owned())
            .advice("Either its selector matches no pod, or no pod is ready. That takes the API to tell: `kubectl describe service` shows it.")
    } else if service.selector.is_empty() {
        fault("it has no selector, and no EndpointSlice lists a ready address for it.".to_owned()).advice(format!(
            "Give it a selector, or create an EndpointSlice with the label kubernetes.io/service-name={} and a port of the same name and protocol as the Service's.",
            service.name
        ))
    } else if selected.is_empty() && !port.endpoints.is_empty() {
        let unready =
            list(port.endpoints.iter().map(|each| each.pod.clone().unwrap_or(each.address.to_string())));
        fault(format!("none of {unready} is ready.")).advice(format!("Find out why with `{get_pods}`."))
    } else if selected.is_empty() && case.cluster().gaps.iter().any(|gap| gap.contains("pods")) {
        fault(format!("its selector is {selector}, and its pods could not be read."))
            .advice(format!("Compare the selector with `{get_pods}`."))
    } else if selected.is_empty() {
        mismatch(
            case,
            service,
            &nearby,
            fault(format!("its selector {selector} matches no pod in namespace {}.", service.namespace)),
        )
    } else if selected.iter().all(|pod| pod.unready.is_some()) {
        let describe =
            case.kubectl(&service.namespace, &format!("describe pod {}", quote(&selected[0].name)));
        fault(format!("its selector matches {}, and none is ready.", count(selected.len(), "pod")))
            .evidence(selected.iter().take(5).map(|pod| format!("pod {} is not ready: {}", pod.name, pod.unready.as_deref().unwrap_or_default())))
            .advice(format!("Mend what keeps the pods from being ready; the network is not at fault. `{describe}` shows the events and the failing probe."))
    } else {
        unlisted(case, service, port, selected[0], &fault)
    })
}

/// The selector's labels that the pod lacks, each with the pod's own value.
fn differences<'a>(service: &'a Service, pod: &'a Pod) -> Vec<(&'a String, &'a String, Option<&'a String>)> {
    let labels = service.selector.iter().map(|(key, wanted)| (key, wanted, pod.labels.get(key)));
    labels.filter(|(_, wanted, own)| Some(*wanted) != *own).collect()
}

fn mismatch(case: &Case, service: &Service, pods: &[&Pod], fault: Hypothesis) -> Hypothesis {
    let likeness = |pod: &Pod| {
        let of_label = |(key, wanted): (&String, &String)| match pod.labels.get(key) {
            Some(own) if own.contains(wanted) || wanted.contains(own) => {
                strsim::normalized_damerau_levenshtein(own, wanted).max(0.75)
            }
            Some(own) => strsim::normalized_damerau_levenshtein(own, wanted),
            None => 0.75 * f64::from(pod.labels.values().any(|own| own == wanted)),
        };
        service
            .selector
            .iter()
            .map(of_label)
            .fold(1.0, f64::min)
            .max(0.7 * f64::from(pod.name.starts_with(&service.name)))
    };
    let Some(pod) = pods.iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other))) else {
        return fault.advice("That namespace has no pods at all. Start the workload, or create the Service in the workload's namespace.");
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
    if likeness(pod) < 0.6 {
        return fault.advice(
            "No pod there looks like the one that is meant. Start the workload, or correct the selector.",
        );
    }
    let renamed = |wanted: &String| pod.labels.iter().find(|(_, own)| *own == wanted);
    let corrected: crate::model::Labels = (service.selector.iter())
        .filter_map(|(key, wanted)| pod.labels.get_key_value(key).or_else(|| renamed(wanted)))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let patch = (!corrected.is_empty())
        .then(|| case.patch(&service.namespace, "service", &service.name, "/spec/selector", corrected));
    fault
        .advice(format!("If {} is the pod that is meant, make the selector agree with its labels.", pod.name))
        .run(patch)
}

/// A ready pod is selected, and still no slice lists it for this port.
fn unlisted(
    case: &Case,
    service: &Service,
    port: &ServicePort,
    pod: &Pod,
    fault: &dyn Fn(String) -> Hypothesis,
) -> Hypothesis {
    let is_declared =
        |name: &String| pod.ports.iter().any(|own| own.name == *name && own.protocol == port.protocol);
    let Some(name) =
        port.target.as_ref().filter(|target| target.parse::<u16>().is_err() && !is_declared(target))
    else {
        return fault(format!(
            "pod {} is ready and matches its selector, but no EndpointSlice lists it.",
            pod.name
        ))
        .advice(
            "kube-controller-manager writes the slices. Check that it runs and can reach the API server.",
        );
    };
    let declared = pod.ports.iter().filter(|own| own.protocol == port.protocol).collect_vec();
    let patch = declared.iter().exactly_one().ok().map(|own| {
        let target =
            if own.name.is_empty() { serde_json::json!(own.port) } else { serde_json::json!(own.name) };
        case.patch(
            &service.namespace,
            "service",
            &service.name,
            &format!("/spec/ports/{}/targetPort", port.index),
            target,
        )
    });
    fault(format!("port {port} has the targetPort {name}, and its pods have no port of that name."))
        .evidence([format!(
            "pod {} declares {}",
            pod.name,
            list(declared.iter().map(|own| format!("{} {}", own.name, own.port).trim().to_owned()))
        )])
        .advice("Make the targetPort name a port that the pods declare.")
        .run(patch)
}
