//! What keeps an agent's pod from working. The API server is real, and each test plays the kubelet.
//! `cluster` has the pods that do work.

use std::fs;

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    system::{built, eventually, output},
};
use serde_json::{Value, json};

use crate::{Test, test, without_api};

pub const TESTS: &[Test] = &[
    test("a_refused_or_unready_node_is_named_and_the_rest_traced", refused),
    test("a_pod_that_does_not_run_is_explained", not_running),
    test("a_broken_path_to_the_kubelet_is_named", kubelet_path),
    test("the_manifest_applies_and_its_roles_are_enough", manifest),
    test("the_manifest_leaves_a_foreign_namespace_as_it_is", foreign_namespace),
    test("a_terminal_is_offered_a_launch", offer),
];

const OURS: &str = "?labelSelector=app.kubernetes.io/name=nettrace";
const PODS: &str = "/api/v1/namespaces/kube-system/pods";

fn listed(lab: &Lab, path: &str) -> Result<Vec<Value>> {
    Ok(lab.master.request("GET", &format!("{path}{OURS}"), None)?["items"]
        .as_array()
        .cloned()
        .unwrap_or_default())
}

/// It gets the pod's path.
type Kubelet<'a> = &'a (dyn Fn(&str) -> Result<Value> + Sync);

/// Launches on nuc2 from nuc1, and returns why nuc2 is blind.
fn launch(lab: &Lab, arguments: &str, kubelet: Option<Kubelet>) -> Result<String> {
    let mut command =
        lab.nettrace(&lab.node(0), &format!("svc jira --launch --nodes nuc1,nuc2 {arguments}"))?;
    let answer = std::thread::scope(|scope| {
        let trace = scope.spawn(|| Answer::of(&mut command));
        if let Some(kubelet) = kubelet {
            let pod = eventually("the pod exists", || listed(lab, PODS)?.pop().context("there is none"))?;
            ensure!(
                pod["spec"]["nodeName"] == "nuc2" && pod["metadata"]["ownerReferences"][0]["kind"] == "Job",
                "{pod}"
            );
            kubelet(&format!("{PODS}/{}", pod["metadata"]["name"].as_str().unwrap_or_default()))?;
        }
        trace.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?.is("inconclusive")
    })?;
    ensure!(answer.probe("node/nuc1", "cluster-ip")?.outcome == "ok");
    let left = [listed(lab, "/api/v1/pods")?, listed(lab, "/apis/batch/v1/jobs")?].concat();
    ensure!(left.is_empty(), "left behind: {left:?}");
    Ok(answer.note("blind-spot")?.summary.clone())
}

fn set_status(lab: &Lab, object: &str, status: &Value) -> Result<Value> {
    lab.master.patch(&format!("{object}/status"), &json!({"status": status}))
}

fn taint(lab: &Lab, node: &str) -> Result<Value> {
    let taints = json!([{"key": "dedicated", "effect": "NoExecute"}]);
    lab.master.patch(&format!("/api/v1/nodes/{node}"), &json!({"spec": {"taints": taints}}))
}

fn refused(lab: &mut Lab) -> Result<()> {
    lab.ensure_namespace("strict");
    let labels = json!({"pod-security.kubernetes.io/enforce": "baseline"});
    lab.master.patch("/api/v1/namespaces/strict", &json!({"metadata": {"labels": labels}}))?;
    contains(
        &launch(lab, "--agent-namespace strict", None)?,
        &["Pod Security (baseline:latest)", "namespace strict"],
    )?;

    let ready = |status: &str| {
        let conditions = json!([{"type": "Ready", "status": status, "message": "container runtime is down"}]);
        set_status(lab, "/api/v1/nodes/nuc2", &json!({"conditions": conditions}))
    };
    ready("Unknown")?;
    contains(&launch(lab, "", None)?, &["NotReady", "kubelet has stopped reporting"])?;
    ready("False")?;
    contains(
        &launch(lab, "--setup-timeout 4s", None)?,
        &["not been started", "NotReady: container runtime is down"],
    )?;

    let plan = Run::of(&mut lab.nettrace(&lab.netns("client"), "svc jira --launch --dry-run")?)?;
    contains(&plan.stdout, &["nuc3", "100.64.148.66:8082"])?;
    ensure!(listed(lab, PODS)?.is_empty(), "a dry run made pods");
    Run::of(without_api(&mut lab.nettrace(&lab.node(0), "svc jira --launch")?))?
        .refused(&["--launch needs the API", "--via"])
}

fn not_running(lab: &mut Lab) -> Result<()> {
    let state = json!({"waiting": {"reason": "ErrImagePull", "message": "no route to the registry"}});
    let container = json!({"name": "agent", "image": "mirror/tools:1", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    let unpulled = |pod: &str| set_status(lab, pod, &json!({"containerStatuses": [container]}));
    contains(
        &launch(lab, "--image mirror/tools:1", Some(&unpulled))?,
        &["cannot pull the image mirror/tools:1", "no route to the registry"],
    )?;

    let full = |pod: &str| set_status(lab, pod, &json!({"phase": "Failed", "reason": "OutOfpods"}));
    contains(&launch(lab, "", Some(&full))?, &["the node is at its pod limit"])?;
    taint(lab, "nuc2")?;
    contains(
        &launch(lab, "", Some(&|pod| lab.master.delete(&format!("{pod}?gracePeriodSeconds=0"))))?,
        &["evicted", "taint dedicated:NoExecute"],
    )
}

fn kubelet_path(lab: &mut Lab) -> Result<()> {
    let run = |pod: &str| set_status(lab, pod, &json!({"phase": "Running"}));
    let words = ["through its kubelet at 10.10.0.12:10250", "`nettrace node nuc2`"];
    let refusal = launch(lab, "", Some(&run))?;
    contains(&refusal, &words).and(contains(&refusal, &["connection refused"]))?;
    lab.rule_in_lan("tcp dport 10250 drop")?;
    let silence = launch(lab, "--setup-timeout 6s", Some(&run))?;
    contains(&silence, &words).and(contains(&silence, &["no answer"]))
}

/// Gives the manifest that these arguments print to `kubectl apply` or `kubectl delete`.
fn kubectl(lab: &Lab, verb: &str, arguments: &str) -> Result<String> {
    let (client, file) = (lab.netns("client"), lab.master.directory.join("manifest.yaml"));
    fs::write(&file, output(&mut lab.nettrace(&client, arguments)?)?)?;
    output(
        client
            .command("kubectl")
            .args([verb, "--wait=false", "-f"])
            .arg(&file)
            .env("KUBECONFIG", lab.kubeconfig())
            .env("HOME", &lab.master.directory),
    )
}

fn foreign_namespace(lab: &mut Lab) -> Result<()> {
    const GUARDED: &str = "/api/v1/namespaces/guarded";
    lab.ensure_namespace("guarded");
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let before = lab.master.patch(GUARDED, &json!({"metadata": {"labels": labels}}))?;
    for arguments in ["manifest -n guarded", "manifest --agent-namespace guarded -o json"] {
        for verb in ["apply", "delete"] {
            contains(&kubectl(lab, verb, arguments)?, &["daemonset.apps"])?;
            let after = lab.master.request("GET", GUARDED, None)?;
            ensure!(after == before, "{verb} of {arguments} left {after}");
        }
    }
    Ok(())
}

fn manifest(lab: &mut Lab) -> Result<()> {
    kubectl(lab, "apply", "manifest")?;

    // No DaemonSet controller runs here.
    let set = lab.master.request("GET", "/apis/apps/v1/namespaces/nettrace/daemonsets/nettrace", None)?;
    let template = &set["spec"]["template"];
    let pod = (template["metadata"]["labels"].clone(), template["spec"].clone());
    lab.create_pod("nettrace", "nettrace-abcde", 1, pod, &[lab.world.node_address(1).to_string()])?;
    taint(lab, "nuc3")?;

    let operator = lab.master.write_kubeconfig("operator", lab.api_address, "operator")?;
    let trace =
        |arguments: &str| Answer::of(lab.nettrace(&lab.node(0), arguments)?.env("KUBECONFIG", &operator));
    let answer = trace("svc jira")?.is("inconclusive")?;
    ensure!(answer.note("no-api").is_err(), "{}", answer.digest());
    contains(
        &answer.digest(),
        &[
            "nuc2 is a blind spot: the API server cannot exec through its kubelet",
            "nuc3 is a blind spot: it has no standing agent",
            "dedicated:NoExecute",
        ],
    )?;
    contains(
        &trace("svc jira --launch")?.digest(),
        &["nuc3 is a blind spot: context lab may not create pods"],
    )
}

fn offer(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let on_terminal = |typed: &str, prefix: &str| {
        let line = format!("{prefix} {} svc jira --setup-timeout 4s", built("nettrace")?.display());
        let script = format!("echo {typed} | script --quiet --return --command '{line}' /dev/null");
        Run::of(
            lab.node(0)
                .command("sh")
                .args(["-c", &script])
                .env("KUBECONFIG", lab.kubeconfig())
                .env("NO_COLOR", "1"),
        )
    };
    let declined = on_terminal("n", "")?;
    contains(&declined.stdout, &["trace again? [y/N]"])?;
    ensure!(declined.status == Some(3) && !declined.stdout.contains("blind"), "{}", declined.stdout);
    contains(&on_terminal("y", "")?.stdout, &["nuc3 is a blind spot"])?;

    let powerless = lab.master.write_kubeconfig("nobody", lab.api_address, "nobody")?;
    let unasked = on_terminal("y", &format!("env KUBECONFIG={}", powerless.display()))?;
    ensure!(unasked.status == Some(3) && !unasked.stdout.contains("[y/N]"), "{}", unasked.stdout);
    contains(&unasked.stdout, &["--via"])
}
