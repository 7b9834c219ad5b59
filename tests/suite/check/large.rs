//! The memory that `check` and `explain` take in a large cluster.

use std::{
    fmt::Write as _,
    fs::{self, File},
    process::Command,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::contains,
    lab::{API_PORT, Lab, NODES},
    sandbox::with_large_lab,
    system::output,
    world::{Mode, World},
};
use serde_json::{Value, json};

const SERVICES: usize = 2000;
/// Of those. Their selectors match no pod.
const WITHOUT_ENDPOINTS: usize = 20;
const PODS: usize = 2000;
const POLICIES: usize = 500;
const MOST_MIB: u64 = 200;
/// The probes' hops fill it. With the policies repeated for each Service it would pass the limit of 1 GiB.
const MOST_RECORDED_MIB: u64 = 400;

pub fn stays_small() -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesLegacy), |lab| {
        populate(lab)?;
        // So that every Service has dropped probes too, with their rules, hops and findings.
        let client = lab.shell_pod(0).address;
        lab.node(2).sh(&format!("iptables-legacy -I FORWARD -s {client} -j DROP"))?;

        let directory = lab.master.directory.display();
        let file = format!("{directory}/large.ntr");
        let check = format!("check --timeout 20m --setup-timeout 2m --record {file}");
        let live = within_limit(lab, &check, lab.nettrace_everywhere(&check)?)?;
        let words = live.split_whitespace().collect::<Vec<_>>().join(" ");
        contains(&words, &["2002 Services,", "-j DROP", "has no endpoints"])?;
        ensure!(!words.contains("ran out of time"), "{live}");
        let recorded = fs::metadata(&file)?.len() >> 20;
        println!("the recording: {recorded} MiB");
        ensure!(recorded < MOST_RECORDED_MIB, "the recording has {recorded} MiB");

        let explain = |flags: &str| {
            let arguments = format!("explain {file} {flags}");
            within_limit(lab, &arguments, lab.nettrace(&lab.netns("client"), &arguments)?)
        };
        ensure!(explain(&format!("--html {directory}/large.html"))? == live, "explain differs from {live}");
        contains(&explain("-o json -v")?, &["wittlesouth/app-1999"])?;
        contains(&explain(&format!("-o junit --pcap {directory}/large.pcapng"))?, &["wittlesouth/app-1999"])
    })
}

/// Runs nettrace on the broken cluster, and returns what it printed.
fn within_limit(lab: &Lab, arguments: &str, mut command: Command) -> Result<String> {
    let printed = lab.master.directory.join("printed");
    let mut child = command.stdout(File::create(&printed)?).spawn()?;
    let mut peak = 0;
    while child.try_wait()?.is_none() {
        peak = peak.max(peak_mib(child.id()).unwrap_or(0));
        std::thread::sleep(Duration::from_millis(10));
    }
    println!("{arguments}: {peak} MiB");
    ensure!(child.wait()?.code() == Some(1), "{arguments} found no fault");
    ensure!((1..MOST_MIB).contains(&peak), "{arguments} took {peak} MiB");
    Ok(fs::read_to_string(printed)?)
}

/// The highest resident memory that the process has had. `None` once it has exited.
fn peak_mib(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim_end_matches("kB");
    Some(kib.trim().parse::<u64>().ok()? >> 10)
}

/// The Services lead to the lab's real backend. The pods are only objects, and half of the policies select every pod.
fn populate(lab: &mut Lab) -> Result<()> {
    // They would rewrite their rules all the while.
    NODES.into_iter().try_for_each(|node| lab.stop_proxy(node))?;
    let (backend, namespace) = (lab.backend(), lab.world.namespace.clone());
    let mut objects = Vec::new();
    let mut add = |group: &str, kind: &str, object: Value| {
        objects.push((format!("{group}/namespaces/{namespace}/{kind}"), object));
    };
    for index in 0..SERVICES {
        let name = format!("app-{index}");
        let mut service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        if index < WITHOUT_ENDPOINTS {
            service["spec"]["selector"] = json!({"app": format!("wroker-{index}")});
        } else {
            let slice = json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                "addressType": "IPv4",
                "ports": [{"name": "", "port": lab.endpoint(&backend).port()}],
                "endpoints": [{"addresses": [backend.address], "nodeName": lab.name(backend.node)}],
            });
            add("apis/discovery.k8s.io/v1", "endpointslices", slice);
        }
        add("api/v1", "services", service);
    }
    for index in 0..PODS {
        let name = format!("worker-{index}");
        let spec = json!({"nodeName": lab.name(index % NODES.len()), "containers": [{"name": "app", "image": "app"}]});
        add("api/v1", "pods", json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec}));
    }
    for index in 0..POLICIES {
        let selector = if index % 2 == 0 { json!({}) } else { json!({"matchLabels": {"app": "absent"}}) };
        let from_team = json!({"from": [{"podSelector": {"matchLabels": {"team": format!("t{index}")}}}]});
        let spec = json!({"podSelector": selector, "ingress": [{}, from_team]});
        let policy = json!({"metadata": {"name": format!("policy-{index}")}, "spec": spec});
        add("apis/networking.k8s.io/v1", "networkpolicies", policy);
    }
    create_all(lab, &objects)?;
    NODES.into_iter().try_for_each(|node| lab.start_proxy(node))?;
    lab.await_rules(&NODES, |rules| rules.matches("-A KUBE-SERVICES").count() > SERVICES)
}

/// Over connections that stay open, which is many times faster than one for each.
fn create_all(lab: &Lab, objects: &[(String, Value)]) -> Result<()> {
    let token = lab.master.token_of("admin");
    let mut requests = String::new();
    for (path, object) in objects {
        writeln!(
            requests,
            "next\nurl = https://127.0.0.1:{API_PORT}/{path}\ninsecure\nfail\nnoproxy = *\noutput = /dev/null\n\
             oauth2-bearer = {token}\njson = {}",
            json!(object.to_string())
        )?;
    }
    let file = lab.master.directory.join("requests");
    fs::write(&file, requests.trim_start_matches("next"))?;
    let mut curl = lab.master.netns.command("curl");
    curl.args(["--no-progress-meter", "--fail-early", "--parallel", "--parallel-max", "16", "--config"])
        .arg(file);
    output(&mut curl).map(drop).context("cannot create the objects")
}
