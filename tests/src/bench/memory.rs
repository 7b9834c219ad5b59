//! An agent's memory under a flood that it watches, half of which is dropped.

use std::{
    fs,
    net::SocketAddr,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};

use super::{Target, field, installed, report};
use crate::{
    lab::Lab,
    sandbox::with_large_lab,
    system::{built, eventually, output},
    traffic::{Sender, during, udp_socket},
    watch::Watch,
    world::{Mode, World},
};

/// Resident memory, and what the kernel charges for its maps and programs. The ring is in both.
pub fn mebibytes(pid: &str) -> Result<f64> {
    with_kernels(pid, "VmRSS:")
}

/// `resident` is a field of its status.
fn with_kernels(pid: &str, resident: &str) -> Result<f64> {
    let resident =
        field(&fs::read_to_string(format!("/proc/{pid}/status"))?, resident).context("it has exited")?;
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten();
    let in_kernel: f64 =
        descriptors.filter_map(|entry| field(&fs::read_to_string(entry.path()).ok()?, "memlock:")).sum();
    Ok((resident + in_kernel / 1024.0) / 1024.0)
}

/// Of the agent on the server's node, through a trace that lasts long enough to be looked at.
fn in_a_trace(lab: &Lab, resident: &str) -> Result<f64> {
    let mut trace = installed(lab, &built("nettrace")?, "svc jira --nodes nuc3 --count 50");
    let (mut collector, mut highest) = (trace.stdout(Stdio::null()).spawn()?, 0.0_f64);
    let agent = eventually("the agent runs", || {
        output(Command::new("pgrep").args(["-P", &collector.id().to_string()]))
    })?;
    while collector.try_wait()?.is_none() {
        highest = highest.max(with_kernels(agent.trim(), resident).unwrap_or(0.0));
        std::thread::sleep(Duration::from_millis(10));
    }
    ensure!(highest > 0.0, "the agent was never seen");
    Ok(highest)
}

pub fn run(duration: Duration) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        report(
            "Agent memory in a trace, at its highest",
            &[in_a_trace(lab, "VmRSS:")?],
            " MiB",
            &Target::AtMost(12.0),
        );

        report(
            "  without the pages of its program file",
            &[in_a_trace(lab, "RssAnon:")?],
            " MiB",
            &Target::None,
        );

        let server = lab.shell_pod(2);
        lab.node(0).sh("iptables-nft -t raw -I PREROUTING -p udp --dport 10000:65535 -j DROP")?;
        let arguments =
            format!("watch pod shell-2 --nodes nuc1 --agent-path '{}'", built("nettrace")?.display());
        let watch = Watch::start(&mut lab.nettrace_everywhere(&arguments)?)?;
        let collector = watch.process.id().to_string();
        let agent = output(Command::new("pgrep").args(["-P", &collector]))?;
        let (mut sender, sink) =
            (Sender::new(&lab.shell_pod(0).netns, 65_535)?, udp_socket(&server.netns, 5201)?);
        let flood = || {
            sender.exchange((server.address, 5201).into(), &sink);
            (0..32)
                .for_each(|_| sender.send(SocketAddr::from((server.address, fastrand::u16(10_000..65_000)))));
        };
        let samples = during(flood, || {
            let (start, mut samples) = (Instant::now(), Vec::new());
            while start.elapsed() < duration {
                std::thread::sleep(duration / 30);
                samples.push((mebibytes(agent.trim())?, mebibytes(&collector)?));
            }
            Ok(samples)
        })?;
        let answer = watch.stop()?;
        let counted = answer.findings.iter().map(|finding| finding.packets).sum::<u64>()
            + answer.traffic["undiagnosed"].as_u64().unwrap_or(0);
        ensure!(counted == sender.sent / 2, "it counted {counted} of {} drops", sender.sent / 2);
        println!(
            "Flood: {} datagrams in {} s, and all {counted} drops counted",
            sender.sent,
            duration.as_secs()
        );

        let (agents, collectors): (Vec<f64>, Vec<f64>) = samples.into_iter().unzip();
        let third = agents.len().div_ceil(3);
        report("Agent memory in a watch, first third", &agents[..third], " MiB", &Target::AtMost(32.0));
        report(
            "Agent memory in a watch, last third",
            &agents[agents.len() - third..],
            " MiB",
            &Target::AtMost(32.0),
        );
        report("Collector memory in a watch", &collectors, " MiB", &Target::None);
        Ok(())
    })
}
