//! A Service without endpoints, or with one that is out of date.

use itertools::Itertools as _;

use crate::{
    case::{Case, status},
    dataplane::{DEFAULT_PROXY, NodeView},
    diagnose::{
        destination::endpoints::{NoEndpoints, Reason, StaleEndpoint, differences},
        owners,
    },
    explain::Words,
    journey::Journey,
    model::{Labels, Pod, Service, ServicePort, Topic},
    words::{count, list, quote},
};

/// Below this, a pod is not taken for the one that a selector was meant for.
const LIKENESS_OF_A_TYPO: f64 = 0.6;

/// `journey` is the one that was refused, if any.
pub fn empty(case: &Case, empty: &NoEndpoints, journey: Option<&Journey>) -> Words {
    let refusal = journey.map(NodeView::at_end_of).and_then(|node| {
        Some(format!("{} refuses connections to it: {}", node.service_proxy(), node.rule.as_ref()?))
    });
    empty.describe(case).evidence(refusal)
}

impl NoEndpoints<'_> {
    fn describe(&self, case: &Case) -> Words {
        let (service, port, name) = (self.service, self.port, self.service.full_name());
        let fault = |why: String| Words::new(format!("Service {name} has no endpoints: {why}"));
        let selector = service.selector.iter().map(|(key, value)| format!("{key}={value}")).join(",");
        let get_pods = case.kubectl(&service.namespace, "get pods --show-labels");
        match &self.reason {
            &Reason::OnlyOtherFamily { lacks_ipv6 } => {
                let (lacking, other) = if lacks_ipv6 { ("IPv6", "IPv4") } else { ("IPv4", "IPv6") };
                let what = format!("Service {name} has an {lacking} address, and only {other} endpoints.");
                Words::new(what)
                    .advice(format!("Give its pods {lacking} addresses, or make the Service single-stack."))
            }
            Reason::NoneInRules => fault(format!("{} knows of none.", DEFAULT_PROXY.name())).advice(
                "Either its selector matches no pod, or no pod is ready. Only the API can tell which, so \
                 run it again with a kubeconfig.",
            ),
            Reason::NoSelector if !service.stray_slice_ports.is_empty() => {
                fault(format!("no port of its EndpointSlices has the name and protocol of its port {port}."))
                    .evidence([format!("they have {}", list(&service.stray_slice_ports))])
                    .advice("Give the slice's port the name and protocol of the Service's.")
            }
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
            Reason::WorkloadWithoutPods(workload) if workload.replicas == Some(0) => {
                let object = format!("{}/{}", workload.kind.to_lowercase(), quote(&workload.name));
                let scale = case.kubectl(&service.namespace, &format!("scale {object} --replicas=1"));
                fault(format!("{workload}, whose pods it selects, is scaled to zero."))
                    .advice(format!("If that is not meant, scale it up, as with `{scale}`."))
            }
            Reason::WorkloadWithoutPods(workload) => {
                fault(format!("{workload}, whose pods it selects, has none."))
                    .advice("Mend what keeps it from creating them.")
            }
            Reason::PodsUnready(selected) => {
                let (state, advice) = why_none_is_ready(case, selected);
                let others = selected.iter().take(5).filter(|_| selected.len() > 1);
                fault(format!(
                    "its selector matches {}, and none is ready. {state}",
                    count(selected.len(), "pod")
                ))
                .evidence(others.filter_map(|pod| {
                    Some(format!("pod {} is not ready: {}", pod.name, pod.unready.as_ref()?))
                }))
                .advice(advice)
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
                fault(why).advice(format!(
                    "kube-controller-manager writes the slices. {}",
                    controller_manager(case)
                ))
            }
        }
    }
}

/// A sentence, and the advice that goes with it.
fn why_none_is_ready(case: &Case, pods: &[&Pod]) -> (String, String) {
    let on_unready_node = pods
        .iter()
        .copied()
        .find(|pod| pod.node.as_ref().is_some_and(|node| status::of_node(case, node).is_some()));
    let worst = on_unready_node.or(owners::worst_of(pods).filter(|pod| !pod.is_terminating()));
    let terminating =
        || ("They are terminating.".to_owned(), "Have their workload make new ones.".to_owned());
    worst.and_then(|pod| status::of_pod(case, pod)).unwrap_or_else(terminating)
}

/// What to do about it, as far as its Lease tells.
fn controller_manager(case: &Case) -> &'static str {
    match case.recording.statement(&Topic::ControllerManager) {
        Some(lease) if lease.conditions.is_empty() => {
            "It runs, since it renews its Lease. Restart it if this lasts."
        }
        Some(_) => "It has stopped renewing its Lease, so get it running again.",
        None => "Its Lease could not be read. It must run, and reach the API server.",
    }
}

fn correct_selector(case: &Case, service: &Service, nearest: Option<&Pod>, fault: Words) -> Words {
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

fn correct_target_port(case: &Case, service: &Service, port: &ServicePort, pod: &Pod, fault: Words) -> Words {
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

pub fn stale(case: &Case, stale: &StaleEndpoint) -> Words {
    let &StaleEndpoint { service, slice, listed, address, holder } = stale;
    let name = service.full_name();
    let label = quote(&format!("kubernetes.io/service-name={}", service.name));
    let which = slice.map_or_else(|| format!("-l {label}"), |slice| format!("{} -o yaml", quote(slice)));
    let slices = case.kubectl(&service.namespace, &format!("get endpointslices {which}"));
    let Some(holder) = holder.map(Pod::full_name) else {
        return Words::new(format!(
            "An EndpointSlice of Service {name} lists pod {listed} at {address}. That pod is gone, and its share of the \
             connections is lost."
        ))
        .evidence([format!("the API has no pod {listed}, and nothing on the traced nodes has {address}")])
        .advice(format!(
            "`{slices}` shows that slice. Delete it if no controller keeps it any more, as after a selector was \
             added. Otherwise kube-controller-manager should have updated it. {}",
            controller_manager(case)
        ));
    };
    let writer = if service.selector.is_empty() {
        "The Service has no selector, so correct whatever writes its EndpointSlices.".to_owned()
    } else {
        format!(
            "Delete that pod if it has failed. kube-controller-manager should have updated the slice. {}",
            controller_manager(case)
        )
    };
    Words::new(format!(
        "Service {name} lists pod {listed} at {address}, and that address now belongs to pod {holder}, which gets its \
         share of the connections."
    ))
    .evidence([format!("the API has {address} for pod {holder}, and not for pod {listed}")])
    .advice(format!("Remove that endpoint, which `{slices}` shows. {writer}"))
}

pub fn unused_port(port: &ServicePort) -> Words {
    let summary = format!(
        "No node answers on port {port} of this Service, though they do on another port. The Service only lists the \
         nodes, so this is probably intended."
    );
    Words::note("unused-port", summary)
}
