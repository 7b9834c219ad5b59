//! `manifest`: the DaemonSet and RBAC for standing agents.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    dataplane::{infrastructure::CONFIG_MAPS, object_kinds},
    words::printable,
};
use serde_json::{Value, json};

use super::output;
use crate::{
    collector::spec,
    flags::{Flags, Format},
};

const GROUP: &str = "nettrace-operators";
const RBAC: &str = "rbac.authorization.k8s.io";
const ACCOUNT: &str = "nettrace-agents";

pub fn run(is_monitor: bool, metrics: Option<SocketAddr>, flags: &Flags) -> Result<ExitCode> {
    let namespace = flags.agent_namespace.as_ref().or(flags.namespace.as_ref());
    let namespace = namespace.map_or(spec::STANDING_NAMESPACE, String::as_str);
    let lacks_image = is_monitor && flags.image == spec::STOCK_IMAGE;
    let image = if lacks_image { spec::RELEASE_IMAGE } else { &flags.image };
    let objects =
        objects(namespace, &if is_monitor { spec::monitor(image, metrics) } else { spec::standing(image) });
    let work = if is_monitor {
        "Each keeps its node's history in /var/lib/nettrace"
    } else {
        "They attach nothing until a trace starts"
    };
    let text = match flags.output {
        Format::Json | Format::Jsonl => {
            format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": objects}))
        }
        _ => format!(
            "# Standing agents for nettrace. {work}.\n# Whoever may exec \
             into these pods is root on every node: that is the group {GROUP}.\n{}",
            serde_saphyr::to_string_multiple(&objects)?
        ),
    };
    output::print(&text)?;
    if lacks_image {
        log::warn!(
            "the monitors run {image}, which the nodes must have imported from the release's nettrace-image.tar. For a copy in your registry, add --image"
        );
    }
    if namespace != spec::STANDING_NAMESPACE {
        log::warn!(
            "the manifest leaves namespace {0} as it is, so the agents start only if it already admits \
             privileged pods. The group {GROUP} may exec into every pod there, and traces need \
             --agent-namespace {0}. Without that flag, the agents get a namespace of their own",
            printable(namespace)
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn objects(namespace: &str, pod: &Value) -> Vec<Value> {
    let labels = spec::labels("standing-agent");
    let (everywhere, within) =
        (json!({"name": "nettrace"}), json!({"name": "nettrace", "namespace": namespace}));
    let operators = json!({"apiGroup": RBAC, "kind": "Group", "name": GROUP});
    let listing =
        |group: &str, kinds: &[&str]| json!({"apiGroups": [group], "resources": kinds, "verbs": ["list"]});
    let listing_some = |group: &str, kind: &str, names: &[&str]| {
        let mut rule = listing(group, &[kind]);
        rule["resourceNames"] = json!(names);
        rule
    };
    let reading = [
        listing("", &["services", "pods", "nodes", "namespaces", "events"]),
        listing("apps", &["deployments", "statefulsets", "daemonsets", "replicasets"]),
        listing("batch", &["jobs"]),
        listing("discovery.k8s.io", &["endpointslices"]),
        listing("networking.k8s.io", &["networkpolicies", "ingresses", "ingressclasses"]),
        listing("gateway.networking.k8s.io", &["httproutes", "gateways"]),
        listing(
            "admissionregistration.k8s.io",
            &["validatingwebhookconfigurations", "mutatingwebhookconfigurations"],
        ),
        listing("apiregistration.k8s.io", &["apiservices"]),
        listing_some("coordination.k8s.io", "leases", &["kube-controller-manager"]),
        listing_some("", "configmaps", &CONFIG_MAPS),
        // The first two have the API server dial a webhook.
        json!({"apiGroups": [""], "resources": ["pods/proxy", "services/proxy", "pods/log"], "verbs": ["get"]}),
    ];
    let reading: Value = reading.into_iter().chain(cni_rules()).collect();
    // A WebSocket opens with GET, and newer API servers ask for `create` as well.
    let exec = json!([{"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]}]);
    let (own, mut pod) = (own_namespace(namespace), pod.clone());
    if own.is_some() {
        pod["serviceAccountName"] = ACCOUNT.into();
    }
    let agents = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": within,
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    });
    own.into_iter()
        .flat_map(|own| [own].into_iter().chain(account(namespace)))
        .chain([agents])
        .chain(bound_role("ClusterRole", &everywhere, &reading, &operators))
        .chain(bound_role("Role", &within, &exec, &operators))
        .collect()
}

/// The agents' own. Its token is not mounted, and its one right is to use the `privileged` SCC.
/// In another's namespace, whoever may create pods there would have that right too.
fn account(namespace: &str) -> [Value; 3] {
    let metadata = json!({"name": ACCOUNT, "namespace": namespace});
    let rules = json!([{
        "apiGroups": ["security.openshift.io"], "resources": ["securitycontextconstraints"],
        "resourceNames": ["privileged"], "verbs": ["use"],
    }]);
    let subject = json!({"kind": "ServiceAccount", "name": ACCOUNT, "namespace": namespace});
    let [role, binding] = bound_role("Role", &metadata, &rules, &subject);
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "automountServiceAccountToken": false});
    [account, role, binding]
}

/// A role of that kind, and its binding of the same name.
fn bound_role(kind: &str, metadata: &Value, rules: &Value, subject: &Value) -> [Value; 2] {
    [
        json!({"apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": metadata, "rules": rules}),
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": metadata["name"]},
            "subjects": [subject],
        }),
    ]
}

/// `None` for anybody else's: applying it would change what that namespace admits, and `kubectl delete -f` would
/// delete it with all that is in it.
fn own_namespace(namespace: &str) -> Option<Value> {
    (namespace == spec::STANDING_NAMESPACE).then(|| {
        json!({
            "apiVersion": "v1", "kind": "Namespace",
            "metadata": {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}},
        })
    })
}

/// For the kinds that CNIs add. It may read no ConfigMap but those named.
fn cni_rules() -> impl Iterator<Item = Value> {
    let by_group =
        object_kinds().into_iter().into_group_map_by(|kind| (kind.group, kind.only.map(|(name, _)| name)));
    by_group.into_iter().sorted_by_key(|(key, _)| *key).map(|((group, name), kinds)| {
        let plurals = kinds.iter().map(|kind| kind.plural).collect_vec();
        let mut rule = json!({"apiGroups": [group], "resources": plurals, "verbs": ["list"]});
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        rule
    })
}
