//! Finding the target, the cluster and the node that we are on.

use std::{fs, os::unix::fs::PermissionsExt as _};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    system::built,
};
use serde_json::json;

use crate::{Test, as_nobody, test, without_api};

pub const TESTS: &[Test] = &[
    test("two_matches_are_listed_and_a_typo_gets_the_nearest", names),
    test("a_workstation_is_no_node", a_workstation_is_no_node),
    test("without_root_it_says_what_to_type", without_root),
    test("under_sudo_the_users_kubeconfig_is_used_as_the_user", under_sudo),
    test("a_pod_is_traced_with_its_host_port_and_kubelet", pod),
    test("a_dry_run_sends_nothing", dry_run),
];

pub const IN_EACH_MODE: &[Test] = &[test("without_api_or_permission_the_rules_are_read", from_rules)];

fn names(lab: &mut Lab) -> Result<()> {
    let run = |lab: &Lab, arguments| Run::of(&mut lab.nettrace_everywhere(arguments)?);
    run(lab, "svc jria")?.refused(&["no Service named jria", "Did you mean wittlesouth/jira?"])?;
    run(lab, "svc jira:80")?.refused(&["has no port 80", "8082"])?;
    run(lab, "pod jira")?.refused(&["Did you mean wittlesouth/jira-0?"])?;
    run(lab, "node nuc4")?.refused(&["no node named nuc4"])?;
    run(lab, "svc jira --context lba")?.refused(&["Did you mean lab?"])?;

    lab.ensure_namespace("staging");
    lab.master.create(
        "/api/v1/namespaces/staging/services",
        &json!({"metadata": {"name": "jira"}, "spec": {"ports": [{"port": 80}]}}),
    )?;
    run(lab, "svc jira")?.refused(&["staging/jira and wittlesouth/jira"])?;
    lab.trace("-n wittlesouth svc jira:8082")?.is("healthy")?;
    lab.trace("svc staging/jira")?.only("no-endpoints").map(drop)
}

fn from_rules(lab: &mut Lab) -> Result<()> {
    let on_node = |arguments| anyhow::Ok(lab.nettrace(&lab.node(0), arguments)?);
    let dead = lab.master.write_kubeconfig("dead", lab.world.node_address(1), "admin")?;
    let forbidden = lab.master.write_kubeconfig("forbidden", lab.api_address, "nobody")?;
    for (kubeconfig, why) in [
        (dead, "cannot be reached"),
        (forbidden, "may not list nodes, services"),
        ("/nonexistent".into(), "no kubeconfig"),
    ] {
        let answer = Answer::of(on_node("svc jira")?.env("KUBECONFIG", kubeconfig))?.is("healthy")?;
        contains(&answer.note("no-api")?.summary, &["read from kube-proxy's rules", why])?;
        let targets: Vec<&str> = answer
            .probes
            .iter()
            .filter(|probe| probe.size.is_none())
            .map(|probe| probe.to.as_str())
            .collect();
        ensure!(targets == ["100.64.148.66:8082", "10.10.0.11:32760", "10.5.124.202:8082"], "{targets:?}");
    }
    Run::of(without_api(&mut on_node("svc jria")?))?
        .refused(&["Did you mean wittlesouth/jira?", "no kubeconfig"])?;

    lab.set_ready(&lab.backend(), false)?;
    lab.await_no_endpoints()?;
    Answer::of(without_api(&mut lab.nettrace(&lab.node(0), "svc jira")?))?.only("no-endpoints").map(drop)
}

fn a_workstation_is_no_node(lab: &mut Lab) -> Result<()> {
    let read = Answer::of(&mut lab.nettrace(&lab.netns("client"), "svc jira")?)?.is("inconclusive")?;
    let reason = read.note("inconclusive")?;
    contains(
        &format!("{} {:?}", reason.summary, reason.next),
        &["not a node of context lab", "json --launch"],
    )?;
    Run::of(&mut lab.nettrace(&lab.netns("client"), "watch")?)?
        .refused(&["not a node of context lab", "watch --via 'ssh {node} sudo'"])?;
    let answer = Answer::of(&mut lab.nettrace(&lab.node(1), "svc jira")?)?.is("healthy")?;
    ensure!(answer.hops().all(|hop| hop["node"] == "nuc2"), "another node was traced");
    contains(&answer.note("not-tested")?.summary, &["nuc1 and nuc3"])
}

fn without_root(lab: &mut Lab) -> Result<()> {
    let words = ["needs root", "CAP_SYS_ADMIN", "sudo --preserve-env=KUBECONFIG /", "nettrace svc jira"];
    let read = Answer::of(&mut as_nobody(lab, &lab.node(0), "svc jira")?)?.is("inconclusive")?;
    let reason = read.note("inconclusive")?;
    contains(&format!("{} {:?}", reason.summary, reason.next), &words)?;
    Run::of(without_api(&mut as_nobody(lab, &lab.node(0), "svc jira")?))?.refused(&words)?;
    let doctor = Run::of(&mut as_nobody(lab, &lab.node(0), "doctor")?)?;
    ensure!(doctor.status == Some(2), "{:?}", doctor.status);
    contains(&doctor.stdout, &["missing", "needs root", "sudo"])?;
    Run::of(as_nobody(lab, &lab.node(0), "svc jira --nodes nuc1 --via")?.arg("env X={node}"))?
        .refused(&["nuc1: tracing needs root"])
}

/// The user exists only in a private `/etc/passwd`, and signs in with a plugin that notes who ran it.
fn under_sudo(lab: &mut Lab) -> Result<()> {
    let home = lab.master.directory.join("alice");
    fs::create_dir_all(home.join(".kube"))?;
    fs::set_permissions(&home, fs::Permissions::from_mode(0o777))?;
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(lab.kubeconfig())?)?;
    let api_version = "client.authentication.k8s.io/v1";
    let credential =
        json!({"apiVersion": api_version, "kind": "ExecCredential", "status": config["users"][0]["user"]});
    let script = format!("id -u > \"$HOME/ran-as\"; echo '{credential}'");
    config["users"][0]["user"] = json!({"exec": {"apiVersion": api_version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"}});
    fs::write(home.join(".kube/config"), config.to_string())?;
    fs::write(
        home.join("passwd"),
        format!("{}alice:*:4242:65534::{}:/bin/sh\n", fs::read_to_string("/etc/passwd")?, home.display()),
    )?;

    let mut command = lab.node(0).command("unshare");
    command
        .args(["--mount", "sh", "-ec", "mount --bind \"$0\" /etc/passwd; exec \"$@\""])
        .arg(home.join("passwd"))
        .arg(built("nettrace")?);
    let answer = Answer::of(command.args(["svc", "jira"]).env("SUDO_USER", "alice").env("HOME", "/root"))?
        .is("healthy")?;
    ensure!(answer.note("no-api").is_err(), "{}", answer.digest());
    contains(&fs::read_to_string(home.join("ran-as"))?, &["4242"])
}

fn pod(lab: &mut Lab) -> Result<()> {
    lab.serve_kubelets()?;
    let pod =
        lab.add_pod_with("proxy", (1, 30), "proxy", &json!([{"containerPort": 8082, "hostPort": 9082}]))?;
    lab.serve_normally(&pod)?;
    contains(&lab.trace("pod proxy")?.only("not-listening")?.text(), &["10.10.0.12:9082", "portmap"])?;

    lab.map_host_port(&pod, 9082)?;
    let answer = lab.trace("pod proxy")?.is("healthy")?;
    for (aim, to) in
        [("endpoint", "10.5.123.30:8082"), ("host-port", "10.10.0.12:9082"), ("kubelet", "10.10.0.12:10250")]
    {
        ensure!(answer.probe("node/nuc1", aim)?.to == to, "{aim}");
    }
    Ok(())
}

fn dry_run(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    pod.netns
        .sh("nft 'table ip count { chain in { type filter hook input priority 0; tcp flags syn counter; \
             }; }'")?;
    let run = Run::of(&mut lab.nettrace_everywhere("svc jira --dry-run")?)?;
    ensure!(run.status == Some(0), "{}", run.stderr);
    contains(&run.stdout, &["-> 100.64.148.66:8082", "-> 10.10.0.13:32760", "Nothing was attached or sent"])?;
    contains(&pod.netns.sh("nft list table ip count")?, &["packets 0 "])
}
