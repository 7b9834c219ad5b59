//! The API server as a source. Its faults are in the catalogue.

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::{Lab, WEBHOOK, WEBHOOK_PORT, rights::minimal_role},
    scenarios::webhook,
};
use serde_json::json;

use crate::{Test, support::as_user_with, test};

pub const TESTS: &[Test] = &[
    test("it_dials_where_no_agent_runs", dialled),
    test("an_agent_beside_it_probes_in_its_place", with_an_agent),
    test("a_check_finds_a_webhook_that_it_does_not_trust", untrusted),
    test("an_extension_apis_service_is_called_too", api_service),
    test("an_minimal_role_is_told_what_was_not_checked", earlier),
];

fn dialled(lab: &mut Lab) -> Result<()> {
    lab.add_webhook()?;
    lab.serve_kubelets()?;
    for (arguments, to) in [
        ("svc jira", "10.5.124.202:9443"),
        ("svc jira:web --from apiserver", "10.5.124.202:8082"),
        ("pod jira-0 --from apiserver", "10.5.124.202:8082"),
        ("node nuc2 --from apiserver", "10.10.0.12:10250"),
    ] {
        let answer = lab.trace(arguments)?.is("healthy")?;
        let dials = answer.requests.iter().filter(|request| request.from == "apiserver");
        ensure!(
            dials.map(|each| (each.to.as_str(), each.steps[0].outcome.as_str())).eq([(to, "ok")]),
            "{arguments}: {:#?}",
            answer.requests
        );
    }
    Run::of(&mut lab.nettrace_everywhere("addr 10.10.0.200:80 --from apiserver")?)?.refused(&["dial only"])
}

fn with_an_agent(lab: &mut Lab) -> Result<()> {
    lab.add_webhook()?;
    // The `kubernetes` Service says where the API server runs.
    lab.set_endpoints("default", "kubernetes", "https", &[(lab.world.node_address(0), 6443).into()])?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    let own = answer.probes.iter().filter(|probe| probe.from == "apiserver" && probe.size.is_none());
    ensure!(
        // The last is for the certificate.
        own.map(|probe| &probe.to).eq(["100.64.148.66:443", "10.5.124.202:9443", "10.5.124.202:9443"]),
        "{:#?}",
        answer.requests
    );
    webhook::shut_out(lab)?;
    contains(&lab.trace("svc jira")?.only("network-policy")?.text(), &[WEBHOOK, "from apiserver"])
}

fn untrusted(lab: &mut Lab) -> Result<()> {
    lab.add_webhook()?;
    ensure!(
        lab.trace("check")?.is("healthy")?.tested.contains(&"tls".to_owned()),
        "no certificate was checked"
    );
    let pod = lab.backend();
    let certificate = lab.issue("other.example", 1)?;
    lab.serve(
        &format!("webhook-{}", pod.name),
        &pod.netns,
        &format!("--tls 0.0.0.0:{WEBHOOK_PORT} --certificate {certificate}"),
    )?;
    contains(&lab.trace("check")?.only("tls")?.text(), &["other.example", "jira.wittlesouth.svc"])
}

fn api_service(lab: &mut Lab) -> Result<()> {
    let service = json!({"namespace": "wittlesouth", "name": "jira", "port": 8082});
    let spec = json!({"group": "metrics.lab.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "insecureSkipTLSVerify": true, "service": service});
    lab.add_object(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        &json!({"metadata": {"name": "v1.metrics.lab.example"}, "spec": spec}),
    )?;
    // The control plane has no route to the pods.
    contains(
        &lab.trace("svc jira")?.only("lost-between-nodes")?.text(),
        &["APIService v1.metrics.lab.example", "network is unreachable", "hostNetwork"],
    )
}

fn earlier(lab: &mut Lab) -> Result<()> {
    let mut command = as_user_with(lab, &minimal_role(), "svc jira")?;
    contains(
        &Answer::of(&mut command)?.is("healthy")?.note("not-checked")?.summary,
        &["may not list validatingwebhookconfigurations"],
    )?;
    let mut command = lab.nettrace_everywhere("svc jira --from apiserver")?;
    let answer = Answer::of(command.env("KUBECONFIG", lab.master.directory.join("limited.kubeconfig")))?
        .is("inconclusive")?;
    contains(&answer.note("inconclusive")?.summary, &["may not get pods/proxy"])
}
