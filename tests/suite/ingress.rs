//! Calls through real Traefik. Their faults are in the catalogue.

use std::fs;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::{FRONT, Lab, SHOP, rights::minimal_role},
    scenarios::ingress::URL,
    system::eventually,
};
use serde_json::json;

use crate::{Test, support::as_user_with, test};

pub const TESTS: &[Test] = &[
    test("a_url_a_name_and_a_request_are_followed_to_the_backend", healthy).with_dns(),
    test("a_504_is_traced_to_the_rule_on_the_backends_node", gateway_timeout).with_dns(),
    test("what_cannot_be_followed_is_never_healthy", unfollowed).with_dns(),
    test("a_route_that_the_call_does_not_take_is_not_followed", claimed).with_dns(),
    test("an_httproute_is_followed", http_route).with_dns(),
];

const CONTROLLER: &str = "pod/kube-system/traefik-0";
const INGRESS: &str = "/apis/networking.k8s.io/v1/namespaces/wittlesouth/ingresses/front";

fn follows(lab: &Lab, arguments: &str) -> Result<Answer> {
    let answer = lab.trace(arguments)?.is("healthy")?;
    let to_backend = answer
        .probes
        .iter()
        .any(|probe| probe.from == CONTROLLER && probe.to == "10.5.124.202:8082" && probe.outcome == "ok");
    ensure!(to_backend, "{arguments}: {:#?}", answer.requests);
    Ok(answer)
}

fn healthy(lab: &mut Lab) -> Result<()> {
    lab.add_working_ingress()?;
    let served = lab.served("jira-0")?;
    for arguments in
        [URL, "addr front.example:80 --from here", "ingress front", "ingress ing/wittlesouth/front"]
    {
        ensure!(!follows(lab, arguments)?.tested.contains(&"http".to_owned()), "{arguments} sent a request");
    }
    ensure!(lab.served("jira-0")? == served, "a probe reached the application");

    let answer = follows(lab, &format!("request https://{FRONT}/cart --insecure --from pod/app-0"))?;
    ensure!(answer.tested == ["dns", "tcp", "full-size", "tls", "http"], "{:?}", answer.tested);
    let step = |kind| answer.step("https://front.example/cart", kind);
    ensure!(
        (step("http")?.status, step("http")?.version.as_deref()) == (Some(200), Some("HTTP/2")),
        "{:#?}",
        answer.requests
    );
    ensure!(
        ["dns", "connect", "tls", "http"]
            .into_iter()
            .all(|kind| step(kind).is_ok_and(|step| step.seconds > Some(0.0))),
        "{:#?}",
        answer.requests
    );
    contains(
        step("proxy")?.detail.as_deref().unwrap_or_default(),
        &["Ingress wittlesouth/front", "its own connections: 1 of 1 answered"],
    )?;
    ensure!(answer.step("10.5.124.202:8082", "http")?.status == Some(200), "{:#?}", answer.requests);

    contains(
        &lab.trace(&format!("request https://{FRONT}"))?.only("tls")?.fix,
        &["Ingress wittlesouth/front"],
    )?;
    follows(lab, &format!("request {} -H 'Host: {FRONT}' --expect 200", lab.balancer_address()))?;
    Run::of(&mut lab.nettrace_everywhere("ingress frnt")?)?.refused(&["Did you mean wittlesouth/front"])
}

fn gateway_timeout(lab: &mut Lab) -> Result<()> {
    lab.add_working_ingress()?;
    lab.node(2).sh("iptables-nft -I FORWARD -d 10.5.124.202 -m comment --comment quarantine -j DROP")?;
    let answer = lab.trace(&format!("request {URL} --from here"))?;
    let finding = answer.only("firewall")?;
    ensure!(
        finding.nodes == ["nuc3"] && answer.step(URL, "http")?.status == Some(504),
        "{}",
        answer.digest()
    );
    contains(&finding.text(), &["quarantine", "504"])?;
    contains(
        answer.step(URL, "proxy")?.detail.as_deref().unwrap_or_default(),
        &["its own connections: 0 of 1 answered"],
    )?;
    lab.keep_recording("ingress-504")?;

    // Only the controller's real request meets this rule.
    lab.node(2).sh("iptables-nft -D FORWARD 1")?;
    lab.node(2).sh("iptables-nft -I FORWARD -d 10.5.124.202 -m string --algo bm --string \
                     X-Forwarded-For -m comment --comment inspect -j DROP")?;
    let answer = lab.trace(&format!("request {URL} --from here --timeout 8"))?;
    contains(&answer.only("firewall")?.text(), &["On nuc3", "inspect"])
}

fn unfollowed(lab: &mut Lab) -> Result<()> {
    let controller = lab.add_traefik(false)?;
    lab.add_ingress("/shop", "jira", 8082)?;
    let unclear = |answer: Answer, words: &[&str]| {
        contains(&answer.is("inconclusive")?.note("inconclusive")?.summary, words)
    };
    unclear(lab.trace(&format!("{URL}cart"))?, &["no Ingress or HTTPRoute matches"])?;

    let others =
        (0..3).filter(|&node| node != controller.node).map(|node| lab.name(node)).collect::<Vec<String>>();
    unclear(lab.trace(&format!("ingress front --nodes {}", others.join(",")))?, &["controller", "no agent"])?;
    unclear(
        Answer::of(&mut as_user_with(lab, &minimal_role(), &format!("{URL}shop"))?)?,
        &["may not list ingresses"],
    )
}

fn claimed(lab: &mut Lab) -> Result<()> {
    lab.add_working_ingress()?;
    let pod = lab.backend();
    lab.serve(&pod.name, &pod.netns, "--http 0.0.0.0:8082 --answer guarded")?;
    let secrets = "?key=hunter2 -H 'Authorization: hunter2' --expect 200 --from pod/app-0";
    follows(lab, &format!("request {URL}{secrets}"))?;
    let log = fs::read_to_string(lab.log("jira-0"))?;
    let is_direct = |line: &&str| line.starts_with("GET") && !line.contains("X-Forwarded-For");
    let direct: Vec<&str> = log.lines().filter(is_direct).collect();
    ensure!(direct.len() == 1 && !direct[0].contains("hunter2"), "{log}");

    let paths = lab.master.request("GET", INGRESS, None)?["spec"]["rules"][0]["http"].clone();
    lab.master.patch(INGRESS, &json!({"spec": {"rules": [{"host": SHOP, "http": paths}]}}))?;
    lab.serve_tls_at_far(SHOP, 1)?;
    let answer = lab.trace(&format!("request https://{SHOP}/{secrets} --insecure"))?.is("healthy")?;
    contains(&answer.note("not-tested")?.summary, &["Ingress wittlesouth/front", "was not followed"])?;
    ensure!(fs::read_to_string(lab.log("jira-0"))? == log, "the Ingress's backend was called");
    contains(&fs::read_to_string(lab.log("far-tls"))?, &["GET /?key=hunter2", "authorization: hunter2"])
}

fn http_route(lab: &mut Lab) -> Result<()> {
    lab.add_traefik(true)?;
    lab.add_http_route("jira", 8082)?;
    eventually("the route answers", || lab.front_client().check())?;
    follows(lab, "httproute/front")?;
    let answer = follows(lab, &format!("request {URL} --expect 200"))?;
    contains(
        answer.step(URL, "proxy")?.detail.as_deref().unwrap_or_default(),
        &["HTTPRoute wittlesouth/front -> jira:8082"],
    )?;

    let path = "/apis/gateway.networking.k8s.io/v1/namespaces/wittlesouth/httproutes/front";
    let usual = lab.master.request("GET", path, None)?["spec"]["rules"][0].clone();
    let mut canary = usual.clone();
    canary["matches"][0]["headers"] = json!([{"type": "Exact", "name": "X-Canary", "value": "yes"}]);
    canary["backendRefs"][0]["name"] = json!("gone");
    lab.master.patch(path, &json!({"spec": {"rules": [usual, canary]}}))?;
    let as_canary = format!(
        "curl -s -o /dev/null -w '%{{http_code}}' -H 'X-Canary: yes' -H 'Host: {FRONT}' http://{}/",
        lab.balancer_address()
    );
    eventually("the canary fails", || contains(&lab.netns("client").sh(&as_canary)?, &["500"]))?;
    follows(lab, &format!("request {URL} -H 'X-Canary: no'"))?;
    let answer = lab.trace(&format!("request {URL} -H 'X-Canary: yes'"))?;
    contains(&answer.only("route-misconfigured")?.summary, &["gone"])
}
