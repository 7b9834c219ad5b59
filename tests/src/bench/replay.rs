//! The collector at sizes that no lab here can have. Each node's agent is a small process that says
//! again what a real one said, under that node's address.

use std::{
    fs,
    io::{BufWriter, Write as _},
    net::Ipv4Addr,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Target, field, report};
use crate::{
    lab::Lab,
    sandbox::with_large_lab,
    system::{built, output},
    world::{Mode, World},
};

/// What one real agent said.
#[derive(Serialize, Deserialize)]
struct Script {
    address: String,
    greeting: Value,
    hello: Value,
    attached: Value,
    facts: Vec<Value>,
    /// Its own reports on one of its probes of the ClusterIP.
    probe: Vec<Value>,
    called: String,
}

impl Script {
    fn record(lab: &Lab) -> Result<Self> {
        let file = lab.master.directory.join("real.ntr");
        lab.trace(&format!("svc jira --record {}", file.display()))?.is("healthy")?;
        let entries =
            fs::read_to_string(file)?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let own = |kind: &'static str| {
            entries
                .iter()
                .filter(move |entry| entry[kind]["host"] == "nuc1")
                .map(move |entry| &entry[kind][kind])
        };
        let first = |name: &str| {
            own("report")
                .find(|report| report.get(name).is_some())
                .cloned()
                .with_context(|| format!("no {name}"))
        };
        let mut probes = own("request").filter_map(|request| request["probe"].as_array()).flatten();
        let id = &probes.find(|probe| probe["aim"] == "cluster-ip").context("no probe")?["id"];
        let is_about_it =
            |report: &&Value| ["sent", "seen", "closed"].iter().any(|kind| report[kind]["probe"] == *id);
        let greeting = output(lab.node(0).command(built("nettrace")?).arg("agent"))?;
        Ok(Self {
            address: lab.world.node_address(0).to_string(),
            greeting: serde_json::from_str(greeting.lines().next().unwrap_or_default())?,
            hello: first("hello")?,
            attached: first("attached")?,
            facts: own("report").filter_map(|report| report["facts"].as_array()).flatten().cloned().collect(),
            probe: own("report").filter(is_about_it).cloned().collect(),
            called: lab.cluster_ip().to_string(),
        })
    }

    fn answers(&self, request: &Value) -> Vec<String> {
        let each = |name: &str| request[name].as_array().into_iter().flatten();
        let about = |probe: &Value, report: &Value| {
            let mut report = report.clone();
            report
                .as_object_mut()
                .into_iter()
                .flatten()
                .for_each(|(_, fields)| fields["probe"] = probe["id"].clone());
            report.to_string().replace(&self.called, probe["to"].as_str().unwrap_or_default())
        };
        let fact = |query: &Value| {
            self.facts
                .iter()
                .find(|fact| fact[0] == *query)
                .cloned()
                .unwrap_or(json!([query, {"unknown": "not recorded"}]))
        };
        match request {
            _ if request == "flush" => vec![json!({"flushed": {"lost": 0}}).to_string()],
            _ if request.get("arm").is_some() => vec![self.attached.to_string()],
            _ if request.get("ask").is_some() => {
                vec![json!({"facts": each("ask").map(fact).collect::<Vec<_>>()}).to_string()]
            }
            _ => itertools::iproduct!(each("probe"), &self.probe)
                .map(|(probe, report)| about(probe, report))
                .collect(),
        }
    }
}

/// Stands in for `nettrace agent` on the node with this address.
pub fn agent(script: &Path, address: &str) -> Result<()> {
    let text = fs::read_to_string(script)?;
    let original = serde_json::from_str::<Script>(&text)?.address;
    let script: Script = serde_json::from_str(&text.replace(&original, address))?;
    // The collector then closes its end, and stays within the limit on open files.
    nix::unistd::dup2_stderr(fs::File::create("/dev/null")?)?;
    let mut output = BufWriter::new(std::io::stdout().lock());
    writeln!(output, "{}\n{}", script.greeting, script.hello).and_then(|()| output.flush())?;
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        if request == "leave" {
            break;
        }
        script
            .answers(&request)
            .iter()
            .try_for_each(|answer| writeln!(output, "{answer}"))
            .and_then(|()| output.flush())?;
    }
    Ok(())
}

/// Seconds from start to exit, the collector's own seconds of processor time, and its peak MiB.
fn measure(lab: &Lab, script: &Path) -> Result<([f64; 3], usize)> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let via = format!("{} replay {} {{ip}}", built("lab")?.display(), script.display());
    let answer = lab.master.directory.join("replayed.txt");
    let mut command = lab.nettrace(
        &lab.netns("client"),
        "svc jira --all-nodes --agent-path nettrace --timeout 10m --setup-timeout 10m",
    )?;
    let (start, mut used) = (Instant::now(), [0.0; 2]);
    let mut collector =
        command.args(["--via", &via]).stdout(Stdio::from(fs::File::create(&answer)?)).spawn()?;
    while collector.try_wait()?.is_none() {
        let read =
            |name: &str| fs::read_to_string(format!("/proc/{}/{name}", collector.id())).unwrap_or_default();
        let ticks: f64 =
            read("stat").split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
        used = [
            f64::max(used[0], ticks / TICKS_PER_SECOND),
            field(&read("status"), "VmHWM:").map_or(used[1], |peak| peak / 1024.0),
        ];
        std::thread::sleep(Duration::from_millis(10));
    }
    let answer = fs::read_to_string(answer)?;
    ensure!(
        answer.contains("Healthy") && !answer.contains("blind spot"),
        "{}",
        answer.chars().take(4000).collect::<String>()
    );
    let probes = answer.split_once("answers: ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    Ok(([start.elapsed().as_secs_f64(), used[0], used[1]], probes.context("no count of probes")?))
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        let script = lab.master.directory.join("agent.json");
        fs::write(&script, serde_json::to_string(&Script::record(lab)?)?)?;
        for (from, to) in [(3, 500), (500, 5000)] {
            for number in from..to {
                let address = Ipv4Addr::from_bits(Ipv4Addr::new(172, 20, 0, 0).to_bits() + number);
                let status = json!({"addresses": [{"type": "InternalIP", "address": address}], "conditions": [{"type": "Ready", "status": "True"}]});
                lab.master.create(
                    "/api/v1/nodes",
                    &json!({"metadata": {"name": format!("replayed-{number}")}, "status": status}),
                )?;
            }
            let runs = (0..rounds.min(3)).map(|_| measure(lab, &script)).collect::<Result<Vec<_>>>()?;
            println!("{to} replayed nodes: {} probes", runs[0].1);
            for (index, (measure, unit)) in [
                ("start to exit", " s"),
                ("collector's processor time", " s"),
                ("collector's peak memory", " MiB"),
            ]
            .into_iter()
            .enumerate()
            {
                let values: Vec<f64> = runs.iter().map(|(values, _)| values[index]).collect();
                report(&format!("{to} replayed nodes, {measure}"), &values, unit, &Target::None);
            }
        }
        Ok(())
    })
}
