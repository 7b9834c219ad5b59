//! What an agent's pod looks like, standing or launched.

use std::net::SocketAddr;

use serde_json::{Value, json};

/// Any image with `sh`, `head`, `tar` and `gzip` will do, since the collector sends the binary.
pub const STOCK_IMAGE: &str = "docker.io/library/busybox:1.37";
/// The name under which the release's image is imported.
pub const RELEASE_IMAGE: &str = concat!("localhost/nettrace:", env!("CARGO_PKG_VERSION"));
pub const STANDING_NAMESPACE: &str = "nettrace";
/// The one namespace that nearly every cluster lets privileged pods into.
pub const LAUNCH_NAMESPACE: &str = "kube-system";
pub const CONTAINER: &str = "agent";
pub const STANDING: &str = "app.kubernetes.io/name=nettrace,app.kubernetes.io/component=standing-agent";

const FINISHED: &str = "/dev/shm/finished";

pub fn labels(component: &str) -> Value {
    json!({"app.kubernetes.io/name": "nettrace", "app.kubernetes.io/component": component})
}

/// The pod itself only waits. Each agent is a process that a collector starts in it.
fn waiting(image: &str, script: &str) -> Value {
    json!({
        "hostNetwork": true,
        "hostPID": true,
        "dnsPolicy": "Default",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 2,
        "containers": [{
            "name": CONTAINER,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", script],
            "securityContext": {"privileged": true, "runAsUser": 0},
        }],
    })
}

pub fn standing(image: &str) -> Value {
    let mut spec = waiting(image, "exec sleep 2147483647");
    spec["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    spec["containers"][0]["resources"] = json!({"requests": {"cpu": "1m", "memory": "16Mi"}});
    spec
}

/// A standing agent's pod that runs a monitor. The agents of traces share its limits.
pub fn monitor(image: &str, metrics: Option<SocketAddr>) -> Value {
    let mut spec = standing(image);
    spec["terminationGracePeriodSeconds"] = json!(10);
    let container = &mut spec["containers"][0];
    let flags = metrics.map(|address| format!("--metrics={address}"));
    container["command"] = ["nettrace", "monitor"].map(str::to_owned).into_iter().chain(flags).collect();
    container["env"] =
        json!([{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    container["resources"] =
        json!({"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}});
    if let Some(address) = metrics {
        container["ports"] = json!([{"name": "metrics", "containerPort": address.port()}]);
    }
    spec
}

/// It asks for no resources, so that a full node admits it, and goes around the scheduler.
pub fn launched(image: &str, node: &str, lifetime_seconds: u64) -> Value {
    let mut spec = waiting(image, &format!("until [ -e {FINISHED} ]; do sleep 1; done"));
    spec["nodeName"] = json!(node);
    spec["restartPolicy"] = json!("Never");
    spec["activeDeadlineSeconds"] = json!(lifetime_seconds);
    spec
}

/// A launched pod ends with its one shell, however that ends.
pub fn shell_then_finish() -> String {
    format!("sh; : >{FINISHED}")
}
