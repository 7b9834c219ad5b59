//! What an answer holds with few rights: no root, a role in one namespace, or no right to Events and logs.

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, contains},
    lab::{Lab, rights::minimal_role},
    system::eventually,
};
use serde_json::{Value, json};

use crate::{Test, as_nobody, support::as_user_with, test};

pub const TESTS: &[Test] = &[
    test("a_viewer_of_one_namespace_gets_an_answer_and_never_healthy", never_healthy).with_dns(),
    test("a_viewer_gets_the_selector_the_port_readiness_and_routes", faults_in_objects).with_dns(),
    test("a_viewer_gets_a_policy_that_denies_the_client_as_read", policies).with_dns(),
    test("without_agents_a_dead_cluster_dns_is_named", dead_dns).with_dns(),
    test("what_may_not_be_read_is_named", unread).with_dns(),
];

const RBAC: &str = "rbac.authorization.k8s.io";

/// Gives the user `nobody` the stock role `view` in the application's namespace. No controller fills that role in here,
/// so the binding names the one that it is filled from.
fn add_viewer(lab: &Lab) -> Result<()> {
    let binding = json!({
        "metadata": {"name": "viewer"},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "system:aggregate-to-view"},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "nobody"}],
    });
    lab.add_object(&format!("/apis/{RBAC}/v1/namespaces/wittlesouth/rolebindings"), &binding)?;
    eventually("the role holds", || as_viewer(lab, "svc jira")).map(drop)
}

/// On a workstation, and not as root.
fn as_viewer(lab: &Lab, arguments: &str) -> Result<Answer> {
    let kubeconfig = lab.master.write_kubeconfig("viewer", lab.api_address, "nobody")?;
    let mut command = as_nobody(lab, &lab.netns("client"), arguments)?;
    let answer = Answer::of(command.args(["-n", "wittlesouth"]).env("KUBECONFIG", kubeconfig))?;
    ensure!(answer.probes.is_empty(), "{arguments} sent a probe");
    Ok(answer)
}

fn add_ingress(lab: &Lab, service: &str) -> Result<()> {
    let backend = json!({"service": {"name": service, "port": {"number": 8082}}});
    let rule = json!({"host": "jira.example", "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    let ingress = json!({"metadata": {"name": service}, "spec": {"rules": [rule]}});
    lab.add_object("/apis/networking.k8s.io/v1/namespaces/wittlesouth/ingresses", &ingress).map(drop)
}

fn never_healthy(lab: &mut Lab) -> Result<()> {
    add_viewer(lab)?;
    add_ingress(lab, "jira")?;
    let commands = [
        "svc jira",
        "svc jira --from deploy/app",
        "pod jira-0",
        "addr 100.64.148.66:8082",
        "dns jira.wittlesouth",
        "ingress jira",
        "request http://jira.example/",
        "request http://jira.wittlesouth.svc.cluster.local:8082/",
        "check",
    ];
    for arguments in commands {
        let answer = as_viewer(lab, arguments)?.is("inconclusive")?;
        contains(&answer.note("inconclusive")?.summary, &["Only the API was read", "Root on a node"])?;
        let next = answer.note("inconclusive")?.next.clone().unwrap_or_default();
        ensure!(!next.contains("--launch"), "{arguments} suggests what this user may not do: {next}");
    }
    Ok(())
}

fn faults_in_objects(lab: &mut Lab) -> Result<()> {
    add_viewer(lab)?;
    add_ingress(lab, "jira")?;
    for arguments in ["addr 100.64.148.66:80", "http://jira.wittlesouth.svc.cluster.local:80/"] {
        contains(&as_viewer(lab, arguments)?.only("no-such-port")?.summary, &["It has 8082"])?;
    }

    lab.set_ready(&lab.backend(), false)?;
    lab.await_no_endpoints()?;
    for arguments in ["svc jira", "ingress jira", "request http://jira.example/", "addr jira:8082"] {
        contains(&as_viewer(lab, arguments)?.only("no-endpoints")?.summary, &["jira-0 is not ready"])?;
    }
    ensure!(as_viewer(lab, "check")?.headline() == "no-endpoints", "a check misses it");

    lab.patch_service(&json!({"selector": {"app": "jria"}}))?;
    eventually("the slices follow", || {
        contains(
            &as_viewer(lab, "svc jira")?.only("no-endpoints")?.text(),
            &["nearest pod, jira-0", "was set by"],
        )
    })?;

    lab.master.delete(&lab.service_path())?;
    as_viewer(lab, "ingress jira")?.only("route-misconfigured")?;
    contains(
        &as_viewer(lab, "svc jira")?.only("no-such-service")?.summary,
        &["Ingress wittlesouth/jira refers"],
    )
}

fn policies(lab: &mut Lab) -> Result<()> {
    add_viewer(lab)?;
    let admit = |peer: Value| {
        let _ = lab.master.delete(&format!("{}/jira", lab.policies_path()));
        let spec = json!({"podSelector": {"matchLabels": {"app": "jira"}}, "ingress": [{"from": [peer]}]});
        lab.add_object(&lab.policies_path(), &json!({"metadata": {"name": "jira"}, "spec": spec}))
    };
    admit(json!({"podSelector": {"matchLabels": {"app": "shell"}}}))?;
    for target in ["svc jira", "pod jira-0", "addr 100.64.148.66:8082"] {
        let answer = as_viewer(lab, &format!("{target} --from pod/app-0"))?;
        let finding = answer.only("network-policy")?;
        ensure!(finding.basis == "inferred" && finding.commands.len() == 1, "{}", answer.digest());
        contains(
            &finding.summary,
            &["admits nothing from pod app-0 to port 8082", "read from the API, and not observed"],
        )?;
    }
    as_viewer(lab, "svc jira --from pod/shell-0")?.is("inconclusive")?;

    let of_team = json!({"namespaceSelector": {"matchLabels": {"team": "tools"}}});
    admit(of_team)?;
    as_viewer(lab, "svc jira --from pod/app-0")?.only("network-policy")?;
    lab.master
        .patch("/api/v1/namespaces/wittlesouth", &json!({"metadata": {"labels": {"team": "tools"}}}))?;
    as_viewer(lab, "svc jira --from pod/app-0")?.is("inconclusive").map(drop)
}

fn make_dns_unready(lab: &Lab) -> Result<()> {
    let status = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    lab.replicas().iter().try_for_each(|pod| {
        lab.master
            .patch(&format!("/api/v1/namespaces/kube-system/pods/{}/status", pod.name), &status)
            .map(drop)
    })
}

fn dead_dns(lab: &mut Lab) -> Result<()> {
    make_dns_unready(lab)?;
    eventually("the slices follow", || {
        let answer = Answer::of(&mut as_nobody(lab, &lab.netns("client"), "dns jira.wittlesouth")?)?;
        contains(&answer.only("no-endpoints")?.summary, &["kube-system/kube-dns"])
    })
}

fn unread(lab: &mut Lab) -> Result<()> {
    make_dns_unready(lab)?;
    let text = |answer: Answer| anyhow::Ok(answer.only("no-endpoints")?.text());
    let silent = eventually("the slices follow", || text(lab.trace("svc kube-dns --logs none")?))?;
    contains(&silent, &["not read: the log of pod kube-system/coredns-", "--logs is none"])?;
    let limited = text(Answer::of(&mut as_user_with(lab, &minimal_role(), "svc kube-dns")?)?)?;
    contains(&limited, &["context lab may not list events", "context lab may not get pods/log"])
}
