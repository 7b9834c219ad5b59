//! What to do about kube-proxy: its settings, and how to restart it.

use super::AGENT;
use crate::{
    case::{Case, routing::sysctl},
    dataplane::{AgentState, NodeView, Problem, Remedy, ServiceRules},
    quoting::name_of,
    words::quote,
};

const NAMESPACE: &str = "kube-system";

pub fn of(case: &Case, node: &str, problem: &Problem) -> Option<Remedy> {
    Some(match *problem {
        Problem::StaleServiceRules => stale(case, node),
        Problem::LocalPodOverlooked => overlooks_local_pod(case, node),
        Problem::ReusedPorts => Remedy {
            commands: ["conn_reuse_mode", "expire_nodest_conn"]
                .map(|name| sysctl(&format!("net/ipv4/vs/{name}"), 1))
                .into(),
            ..Remedy::advice(
                "Make IPVS choose again for each new connection. Before Linux 5.9 that delays such a \
                 connection by a second, and kube-proxy sets the old value when it starts, so upgrade those \
                 kernels.",
            )
        },
        Problem::MissingServiceRules { found, is_proxy_running } => {
            let is_found = AgentState::of(&AGENT, &NodeView::of(case.recording, node)).is_found();
            let mut remedy =
                if is_proxy_running || is_found { not_written(case, node) } else { not_running(case) };
            remedy.evidence.splice(..0, found.map(|found| describe(node, found)));
            remedy
        }
        Problem::LeftToProxy(proxy) => Remedy {
            evidence: vec![format!(
                "the label service.kubernetes.io/service-proxy-name={proxy} tells kube-proxy to leave it \
                 alone"
            )],
            ..Remedy::advice(format!("Get the proxy {proxy} running there, or remove that label."))
        },
        Problem::UnregisteredNodePort => Remedy::advice(
            "Call the registered address, or add this one's range to kube-proxy's nodePortAddresses. In \
             nftables mode the default is the registered address alone.",
        ),
        Problem::WrongPodRange { configured, actual } => Remedy {
            detail: format!("kube-proxy's clusterCIDR is {configured}"),
            ..Remedy::advice(format!(
                "Set clusterCIDR to the range that the CNI hands out, which holds at least {actual}, with \
                 `{}`. Then restart kube-proxy on every node.",
                case.kubectl(NAMESPACE, "edit configmap kube-proxy")
            ))
        },
        Problem::ConntrackFull => Remedy::advice(
            "Raise the limit, and kube-proxy's conntrack.maxPerCore too, or its next start sets the old one.",
        ),
        _ => return None,
    })
}

fn describe(node: &str, found: ServiceRules) -> String {
    match found {
        ServiceRules::Unreached => format!(
            "{node} has a rule for it, which the packet never reached: a jump to kube-proxy's chains is \
             gone, or nodePortAddresses leaves this address out"
        ),
        ServiceRules::OnlyForOthers => format!("{node} has kube-proxy rules, but none for it"),
        ServiceRules::NoneAtAll => format!("{node} has no kube-proxy rules at all"),
    }
}

fn stale(case: &Case, node: &str) -> Remedy {
    const CANNOT_READ: [&str; 3] = ["Failed to watch", "failed to list", "watch ended with error"];
    const CANNOT_WRITE: [&str; 2] = ["-restore", "nftables sync failed"];
    let statement = AgentState::of(&AGENT, &NodeView::of(case.recording, node)).statement(case);
    let log = statement.and_then(|own| own.log.as_ref());
    let has_logged = |words: &[&str]| {
        log.iter().flat_map(|log| &log.lines).any(|line| words.iter().any(|word| line.contains(word)))
    };
    let why = if has_logged(&CANNOT_WRITE) {
        "It fails to write its rules, so remove what its error names."
    } else if has_logged(&CANNOT_READ) {
        "It cannot read the API server, so mend that call, or the server address in kube-proxy's kubeconfig."
    } else {
        "If it cannot reach the API server, correct the server address in kube-proxy's kubeconfig. If it fails to \
         write its rules, remove what its error names."
    };
    restart(case, node, &format!("kube-proxy there has stopped updating its rules. {why}"))
}

/// It knows its own pods by its node's name, which a restart does not correct.
fn overlooks_local_pod(case: &Case, node: &str) -> Remedy {
    let state = AgentState::of(&AGENT, &NodeView::of(case.recording, node));
    let lines = state.statement(case).into_iter().flat_map(|own| &own.settings).map(|setting| &setting.line);
    let values = lines
        .filter(|line| name_of(line) == "hostnameoverride")
        .filter_map(|line| line.split([':', '=']).nth(1));
    // A flag comes before the file, and overrides it. One with a variable is filled in by the kubelet.
    let name = values.map(|value| value.trim_matches([' ', '"'])).find(|value| !value.is_empty());
    match name.filter(|name| !name.contains('$')) {
        Some(name) if name.eq_ignore_ascii_case(node) => stale(case, node),
        Some(name) => Remedy {
            detail: format!("It takes its node for {name}."),
            evidence: state.evidence().into_iter().collect(),
            ..Remedy::advice(format!("Set kube-proxy's --hostname-override to {node} there, and restart it."))
        },
        None => Remedy {
            detail: format!("If a restart does not help, its --hostname-override is not {node}."),
            ..stale(case, node)
        },
    }
}

fn not_written(case: &Case, node: &str) -> Remedy {
    restart(case, node, "kube-proxy there has not written its rules, or something has flushed them.")
}

fn not_running(case: &Case) -> Remedy {
    let pods = case.kubectl(NAMESPACE, "get pods -o wide");
    Remedy::advice(format!(
        "Get kube-proxy running there, or whatever replaces it in this cluster. `{pods}` shows its state."
    ))
}

/// Distributions run it as a DaemonSet, as a static pod or inside another process, so no one command fits all.
fn restart(case: &Case, node: &str, why: &str) -> Remedy {
    let state = AgentState::of(&AGENT, &NodeView::of(case.recording, node));
    let remedy = if state.is_found() || state.is_absent() {
        state.restart(case)
    } else {
        let on_node = quote(&format!("spec.nodeName={node}"));
        let command =
            case.kubectl(NAMESPACE, &format!("delete pod -l k8s-app=kube-proxy --field-selector {on_node}"));
        Remedy::advice(format!("Restart it. Where kubeadm set it up, that is `{command}`."))
    };
    Remedy { advice: format!("{why} {}", remedy.advice), ..remedy }
}
