//! What a tracer on the client's node costs traffic between two pods on different nodes.

use std::{
    io::{BufRead as _, BufReader, Read, Write as _},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::{Target, median, report};
use crate::{
    lab::{Lab, NODES},
    sandbox::with_large_lab,
    system::{guest, patience},
    traffic::{self, Sender, udp_socket},
    world::{Mode, World},
};

const PORT: u16 = 5201;
/// It counts the packets for TCP port 8082, as tcpdump's filter picks them, on nettrace's tracepoints.
const SCRIPT: &str = include_str!("same_hooks.bt");

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    Trace,
    WatchOfOther,
    Tcpdump,
    Bpftrace,
    WatchOfThis,
}

impl Rival {
    const fn name(self) -> &'static str {
        match self {
            Self::Trace => "a trace",
            Self::WatchOfOther => "a watch of another Service",
            Self::Tcpdump => "tcpdump -i any",
            Self::Bpftrace => "bpftrace",
            Self::WatchOfThis => "a watch of this traffic",
        }
    }

    /// For TCP and for UDP.
    fn targets(self) -> [Target; 2] {
        match self {
            Self::Trace if guest().is_ok() => [Target::AtLeast(80.0), Target::AtLeast(80.0)],
            Self::Trace | Self::WatchOfOther => [Target::AtLeast(98.0), Target::AtLeast(95.0)],
            Self::WatchOfThis => [Target::None, Target::AtLeast(85.0)],
            Self::Tcpdump | Self::Bpftrace => [Target::None, Target::None],
        }
    }

    /// Returns once it is attached.
    fn attach(self, lab: &Lab, to: SocketAddr) -> Result<Attached> {
        let node = lab.node(0);
        let program = |name: &str, arguments: &[&str]| {
            let mut command = node.command(name);
            command.args(arguments);
            command
        };
        match self {
            Self::Trace => Attached::agent(lab),
            Self::WatchOfOther => Attached::start(lab.nettrace(&node, "watch svc jira")?, "", "Watching"),
            Self::WatchOfThis => Attached::start(
                lab.nettrace(&node, &format!("watch pod shell-2:{}/udp", to.port()))?,
                "",
                "Watching",
            ),
            Self::Tcpdump => Attached::start(
                program("tcpdump", &["-i", "any", "-n", "-Z", "root", "-w", "/dev/null", "tcp port 8082"]),
                "",
                "listening on",
            ),
            Self::Bpftrace => Attached::start(program("bpftrace", &["-e", SCRIPT]), "", "ready"),
        }
    }
}

pub struct Attached {
    pub process: Child,
    _output: Box<dyn Read>,
}

impl Attached {
    /// An agent that is armed as for a trace of a TCP port, and stays so.
    pub fn agent(lab: &Lab) -> Result<Self> {
        let arm = json!({"arm": {"tag": 7, "udp": false, "outside_clients": false, "rule_trace": true, "debug": false, "buffer_kib": 4096, "lifetime_seconds": 3600}});
        let mut command = lab.node(0).command(crate::system::built("nettrace")?);
        command.arg("agent");
        Self::start(command, &format!("{arm}\n"), "attached")
    }

    fn start(mut command: Command, input: &str, sign: &str) -> Result<Self> {
        let (output, writer) = std::io::pipe()?;
        let mut process = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);
        process.stdin.as_mut().context("no input")?.write_all(input.as_bytes())?;
        let (mut output, mut said) = (BufReader::new(output), String::new());
        while !said.contains(sign) {
            ensure!(output.read_line(&mut said)? > 0, "the tracer ended, after saying: {said}");
        }
        Ok(Self { process, _output: Box::new(output) })
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGINT);
        let _ = self.process.wait();
    }
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        // As real cards have them. The lab turns them off so that oversize packets are lost.
        for node in NODES {
            lab.node(node).sh("ethtool -K eth0 tx on rx on sg on tso on gso on")?;
            lab.netns("lan")
                .sh(&format!("ethtool -K port{} tx on rx on sg on tso on gso on", World::node_host(node)))?;
        }
        // The sandbox has mounts of its own.
        lab.node(0)
            .sh("mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing")?;
        let (client, server) = (lab.shell_pod(0).netns, lab.shell_pod(2));
        let to = SocketAddr::from((server.address, PORT));
        let (mut sender, sink, time) = (
            Sender::new(&client, 0)?,
            udp_socket(&server.netns, PORT)?,
            patience(0.04).min(Duration::from_millis(300)),
        );
        // The best of a few short runs, since whatever else the machine does can only slow one down.
        let mut measure = |warm_up: Duration| -> Result<[f64; 2]> {
            sender.rate(to, &sink, warm_up);
            (0..4).try_fold([0.0_f64; 2], |[tcp, udp], _| {
                let connection = traffic::connection(&client, to, &server.netns, PORT)?;
                Ok([tcp.max(traffic::throughput(connection, time)?), udp.max(sender.rate(to, &sink, time))])
            })
        };

        let all = [Rival::Trace, Rival::WatchOfOther, Rival::Tcpdump, Rival::Bpftrace, Rival::WatchOfThis];
        let rivals = if guest().is_ok() { &all[..1] } else { &all };
        let (mut bare, mut shares, mut starts) =
            (vec![measure(time)?], vec![Vec::new(); rivals.len()], Vec::new());
        for (_, (index, rival)) in
            itertools::iproduct!(0..rounds * if guest().is_ok() { 1 } else { 3 }, rivals.iter().enumerate())
        {
            let start = Instant::now();
            let attached = rival.attach(lab, to)?;
            starts.extend((*rival == Rival::Trace).then(|| start.elapsed().as_secs_f64()));
            // A watch takes a poll or two to find the rate to sample at.
            let traced =
                measure(if *rival == Rival::WatchOfThis { Duration::from_millis(600) } else { time })?;
            drop(attached);
            let (before, after) = (bare[bare.len() - 1], measure(time)?);
            shares[index]
                .push([0, 1].map(|kind| 100.0 * traced[kind] / f64::midpoint(before[kind], after[kind])));
            bare.push(after);
        }

        let column = |rows: &[[f64; 2]], kind: usize| rows.iter().map(|row| row[kind]).collect::<Vec<f64>>();
        println!(
            "No tracer: TCP {:.2} Gbit/s, UDP {:.0} datagrams a second",
            median(&column(&bare, 0)) * 8e-9,
            median(&column(&bare, 1))
        );
        for (kind, traffic) in ["TCP throughput", "64-byte UDP rate"].into_iter().enumerate() {
            for (rival, shares) in
                rivals.iter().zip(&shares).filter(|(rival, _)| kind == 1 || **rival != Rival::WatchOfThis)
            {
                report(
                    &format!("{traffic} under {}", rival.name()),
                    &column(shares, kind),
                    "%",
                    &rival.targets()[kind],
                );
            }
        }
        report(
            "Time until attached",
            &starts,
            " s",
            &if guest().is_ok() { Target::AtMost(3.0) } else { Target::None },
        );
        Ok(())
    })
}
