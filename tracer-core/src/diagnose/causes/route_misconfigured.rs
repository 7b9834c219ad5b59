//! An Ingress or an HTTPRoute names a Service or a port that does not exist, or no controller takes it.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Conclusion, Hypothesis, Of};
use crate::{
    model::{BackendState, IngressKind, IngressRule, RoutedBackend},
    words::list,
};

pub const RULE: CauseRule = CauseRule::of_steps(Of(Cause::RouteMisconfigured), |steps| {
    let Some(routing) = &steps.record().routing else { return Vec::new() };
    let missing = routing.backends.iter().filter_map(|each| of_backend(steps.whole, each)).collect_vec();
    // A controller refuses a route for a missing backend too, which says less.
    let is_served = routing.rules.iter().any(|rule| rule.refusal.is_none());
    let refused = routing
        .rules
        .iter()
        .filter(|_| missing.is_empty() && !is_served)
        .filter_map(of_refusal)
        .collect_vec();
    missing
        .into_iter()
        .chain(refused)
        .map(|each| Conclusion { probes: Vec::new(), kind: each.inferred().into() })
        .collect()
});

/// Below this, a Service is not taken for the one that was meant.
const LIKENESS_OF_A_TYPO: f64 = 0.7;

fn of_backend(case: &Case, RoutedBackend { object, backend, state }: &RoutedBackend) -> Option<Hypothesis> {
    let (service, is_ingress) =
        (format!("{}/{}", backend.namespace, backend.service), object.kind == IngressKind::Ingress);
    let patch = |field: &str, value: serde_json::Value| {
        case.replacement(
            &object.namespace,
            object.kind.resource(),
            &object.name,
            &format!("{}/{field}", backend.pointer),
            value,
        )
        .repair()
    };
    let hypothesis = |what: String| {
        Hypothesis::elsewhere(Cause::RouteMisconfigured, what).key((object, &service, &backend.port))
    };
    Some(match state {
        BackendState::NoService(others) => {
            let near = others.iter().filter(|name| {
                strsim::normalized_damerau_levenshtein(name, &backend.service) >= LIKENESS_OF_A_TYPO
            });
            let meant = near.exactly_one().ok();
            hypothesis(format!("{object} sends these requests to Service {service}, which does not exist."))
                .evidence([format!("Services in namespace {}: {}", backend.namespace, list(others))])
                .advice(match meant {
                    Some(meant) => {
                        format!("Create that Service, or if you meant {meant}, point the route at it:")
                    }
                    None => {
                        format!(
                            "Create that Service, or point the route at one in namespace {}.",
                            backend.namespace
                        )
                    }
                })
                .run(case, meant.map(|meant| patch("name", meant.as_str().into())))
        }
        BackendState::NoPort(ports) => {
            let by_target =
                ports.iter().filter(|(_, target)| target.as_ref() == Some(&backend.port)).exactly_one().ok();
            let meant = by_target.or_else(|| ports.iter().exactly_one().ok()).map(|(port, _)| *port);
            let hint = if by_target.is_some() {
                format!(" {} is its pods' port.", backend.port)
            } else {
                String::new()
            };
            let value =
                |port: u16| if is_ingress { serde_json::json!({"number": port}) } else { port.into() };
            hypothesis(format!(
                "{object} sends these requests to port {} of Service {service}, which has no such \
                 port.{hint}",
                backend.port
            ))
            .evidence([format!(
                "TCP ports of Service {service}: {}",
                list(ports.iter().map(|(port, _)| port))
            )])
            .advice(format!("Name one of the Service's own ports{}", if meant.is_some() { ":" } else { "." }))
            .run(case, meant.map(|port| patch("port", value(port))))
        }
        BackendState::Found | BackendState::Untested(_) => return None,
    })
}

fn of_refusal(rule: &IngressRule) -> Option<Hypothesis> {
    let (object, why) = (&rule.object, rule.refusal.as_ref()?);
    let advice = match object.kind {
        IngressKind::Ingress => "Set its ingressClassName to a class that `kubectl get ingressclass` lists.",
        IngressKind::HttpRoute => {
            "Check its parentRefs, and that a listener of that Gateway admits its namespace and host. A \
             backend in another namespace needs a ReferenceGrant there."
        }
    };
    let hypothesis =
        Hypothesis::elsewhere(Cause::RouteMisconfigured, format!("No controller serves {object}."));
    Some(hypothesis.key(object).evidence([why.clone()]).advice(advice))
}
