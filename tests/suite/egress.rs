//! Calls out of the cluster, and to load balancers. Their faults are in the catalogue.

use std::fs;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Run, contains},
    client::Client,
    lab::{Lab, SHOP},
    system::{built, eventually},
};
use serde_json::json;

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("an_outside_address_is_called_by_pods_and_nodes_and_tested_one_way", outside_address).with_dns(),
    test("the_runtime_has_a_proxy_and_the_pod_does_not", only_through_a_proxy).with_dns(),
    test("a_proxy_is_read_as_curl_reads_it_and_never_ignored", odd_passwords).with_dns(),
    test("a_watch_finds_large_replies_that_are_lost_outside", watched_large_replies).with_dns(),
    test("a_balancer_with_only_a_name", named_balancer).with_dns(),
    test("silence_at_a_private_address_proves_nothing", private_address).with_dns(),
];

fn outside_address(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace(&format!("addr {}:80", lab.world.far()))?.is("healthy")?;
    for kind in ["node/", "pod/"] {
        let own = answer.probes.iter().filter(|probe| probe.from.starts_with(kind) && probe.size.is_none());
        ensure!(own.map(|probe| &probe.outcome).eq(["ok"; 3]), "{:#?}", answer.probes);
    }
    contains(&answer.note("one-way")?.summary, &["toward 198.51.100.80:80", "nettrace request"])
}

fn only_through_a_proxy(lab: &mut Lab) -> Result<()> {
    let (pod, far, directory) = (&lab.app_pods()[0], lab.world.far(), lab.master.directory.clone());
    let site = lab.add_netns("site")?;
    lab.plug(&site, "eth0", 31)?;
    site.sh("ip route add default via 10.10.0.1")?;
    fs::write(directory.join("tinyproxy.conf"), "Port 3128\nBasicAuth ann hunter2\nLogLevel Connect\n")?;
    lab.start(
        "tinyproxy",
        lab.command_on(&site, "tinyproxy").args(["-d", "-c"]).arg(directory.join("tinyproxy.conf")),
    )?;
    lab.serve_tls_at_far(SHOP, 1)?;
    lab.rule_in_gateway(&format!(
        "ip daddr {far} ip saddr != 10.10.0.31 reject with icmp type admin-prohibited"
    ))?;
    let (proxy, authority) = ("http://ann:hunter2@10.10.0.31:3128", lab.authority().display().to_string());
    eventually("the proxy works", || {
        Client::new(&pod.netns, (far, 443))
            .with_curl(&format!("--proxy {proxy} --cacert {authority} https://{SHOP}"))
            .check()
    })?;

    lab.node(0).sh(&format!("ln -sf {} {}/containerd", built("lab")?.display(), directory.display()))?;
    lab.start(
        "containerd",
        lab.node(0)
            .command(directory.join("containerd"))
            .arg("idle")
            .env("HTTPS_PROXY", proxy)
            .env("TOKEN", "hunter2"),
    )?;
    let record = directory.join("proxy.ntr");
    let trace = |lab: &Lab, command: &str| {
        let answer = lab.trace(&format!("{command} --from pod/app-0 --record {}", record.display()))?;
        ensure!(
            !format!("{answer:?}{}", fs::read_to_string(&record)?).contains("hunter2"),
            "the password shows"
        );
        Ok(answer)
    };
    let answer = trace(lab, &format!("https://{SHOP}"))?;
    contains(
        &answer.only("blocked-outside")?.text(),
        &["containerd on nuc1 has HTTPS_PROXY=10.10.0.31:3128", "Give the client HTTPS_PROXY"],
    )?;

    let with_variables = |lab: &mut Lab, variables: &str| lab.restart_with_variables(pod, variables);
    with_variables(lab, &format!("https_proxy={proxy} HTTP_PROXY={proxy} NO_PROXY=.prod"))?;
    let answer = trace(lab, &format!("request https://{SHOP} --cacert {authority}"))?.is("healthy")?;
    contains(&answer.note("http-proxy")?.summary, &["10.10.0.31:3128", "https_proxy"])?;
    ensure!(answer.step("https://shop.example/", "proxy")?.outcome == "ok", "{:#?}", answer.requests);
    trace(lab, &format!("request http://{SHOP}"))?.is("healthy")?;
    ensure!(
        trace(lab, "request http://db.prod:5432")?.is("healthy")?.note("http-proxy").is_err(),
        "NO_PROXY was ignored"
    );
    contains(
        &trace(lab, &format!("https://{SHOP}"))?.is("inconclusive")?.note("inconclusive")?.summary,
        &["path from the proxy to the server was not tested"],
    )?;

    with_variables(lab, "HTTPS_PROXY=10.10.0.31:3128")?;
    contains(
        &trace(lab, &format!("request https://{SHOP}"))?.only("http-error")?.text(),
        &["the client's proxy", "407"],
    )
}

/// `far` stands for the proxy, and logs the credentials that it gets.
fn odd_passwords(lab: &mut Lab) -> Result<()> {
    let (pod, far) = (&lab.app_pods()[0], lab.world.far());
    lab.serve("proxy", &lab.netns("far"), "--http 0.0.0.0:3128")?;
    let request = format!("request http://{SHOP} --from pod/app-0 --nodes nuc1 --debug");
    let proxy = format!("http://zqmark:a^{{ä%2F%z@{far}");
    pod.netns.sh(&format!("http_proxy='{proxy}:3128' curl --fail --silent http://{SHOP}"))?;
    lab.restart_with_variables(pod, &format!("http_proxy={proxy}:3128"))?;
    lab.trace(&request)?.is("healthy")?.note("http-proxy")?;
    let log = fs::read_to_string(lab.log("proxy"))?;
    let logins: Vec<&str> =
        log.lines().filter_map(|line| line.split_once("Basic ")?.1.split(';').next()).collect();
    ensure!(logins.len() == 2 && logins[0] == logins[1], "{log}");

    lab.restart_with_variables(pod, &format!("http_proxy={proxy}:3129"))?;
    contains(&lab.trace(&request)?.is("inconclusive")?.digest(), &["refused", "proxy 198.51.100.80:3129"])?;

    for password in ["a#b", "a/b", "a?b", "12/b"] {
        lab.restart_with_variables(pod, &format!("http_proxy=http://zqmark:{password}@{far}:3128"))?;
        let run = Run::of(&mut lab.nettrace_everywhere(&request)?)?;
        run.refused(&["its http_proxy cannot be used", "%2F"])?;
        ensure!(!run.stderr.contains("zqmark"), "{}", run.stderr);
    }
    ensure!(!fs::read_to_string(lab.log("upstream"))?.contains("zqmark"), "the user was looked up");
    Ok(())
}

fn watched_large_replies(lab: &mut Lab) -> Result<()> {
    let far = lab.world.far();
    let client = Client::new(&lab.app_pods()[0].netns, (far, 80)).once();
    let watch = lab.watch(&format!("addr {far}:80"))?;
    client.check()?;
    lab.rule_in_gateway(&format!("ip saddr {far} meta length > 1300 drop"))?;
    for _ in 0..3 {
        ensure!(client.check().is_err(), "the page comes");
    }
    watch.next("finding")?;
    contains(&watch.stop()?.only("mtu")?.text(), &["198.51.100.80:80", "nettrace request"])
}

/// `far` stands for the cloud's balancer, which answers by itself.
fn named_balancer(lab: &mut Lab) -> Result<()> {
    lab.patch_service(
        &json!({"type": "LoadBalancer", "ports": [{"port": 80, "targetPort": 8082, "nodePort": 32760}]}),
    )?;
    lab.set_balancer(&lab.service_path(), &json!({"hostname": SHOP}))?;
    lab.world.port = 80;
    lab.await_service()?;
    let answer = lab.trace("svc jira --from here")?.is("healthy")?;
    ensure!(answer.probe("here", "address")?.to == "198.51.100.80:80", "{:#?}", answer.probes);
    answer.probe("node/nuc1", "node-port")?;

    lab.node(2).sh("iptables-nft -I FORWARD -p tcp --dport 8082 -j DROP")?;
    for arguments in ["svc jira --from here", "http://shop.example --from here"] {
        ensure!(lab.trace(arguments)?.only("firewall")?.nodes == ["nuc3"], "{arguments}");
    }
    Ok(())
}

fn private_address(lab: &mut Lab) -> Result<()> {
    let (far, api) = (lab.netns("far"), lab.api_address);
    lab.master.netns.sh("ip route replace default via 10.10.0.1")?;
    lab.rule_in_gateway(&format!("ip saddr {} ip daddr != {api} drop", lab.world.far()))?;
    let mut command = lab.nettrace(&far, "svc jira --from here")?;
    let run = Run::of(command.args(["--via", &lab.via(), "-o", "json"]))?;
    let answer = nettrace_lab::answer::Answer::from_run(&run)?.is("inconclusive")?;
    contains(&answer.note("inconclusive")?.summary, &["private address", "proves nothing"])
}
