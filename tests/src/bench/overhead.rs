//! What a tracer on the client's node costs traffic between two pods on different nodes.
//!
//! One thread sends and receives, so all of the kernel's work for a packet is in that thread's time. A shared processor
//! only ever slows a batch down, so the fastest tenth counts. Its clock rate changes too, so that time is held against
//! copies through a Unix socket, which no tracer sees, made between the batches.

use std::{
    io::{ErrorKind, Read as _, Write as _},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::unix::net::UnixDatagram,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use socket2::SockRef;

use super::{
    Target, median, report,
    tracers::{Attached, FILTER},
};
use crate::{
    lab::{Lab, NODES},
    sandbox::with_large_lab,
    system::{Netns, guest},
    traffic::{self, BATCH, Sender, udp_socket},
    world::{Mode, World},
};

const PORT: u16 = 5201;
const BULK: [Work; 2] = [Traffic::tcp, Traffic::udp];
const TCP_BATCH_BYTES: usize = 256 << 10;
/// It counts the packets that [`FILTER`] picks, on nettrace's tracepoints.
const SCRIPT: &str = include_str!("same_hooks.bt");

#[derive(Clone, Copy, PartialEq)]
enum Tracer {
    Nothing,
    Trace,
    Tcpdump,
    TraceOfRules,
    TraceWithKprobes,
    WatchOfOther,
    WatchOfThis,
    Follow,
    Bpftrace,
}

impl Tracer {
    const IN_A_GUEST: &[Self] = &[Self::Nothing, Self::Trace, Self::Tcpdump, Self::TraceWithKprobes];
    const ELSEWHERE: &[Self] = &[
        Self::Nothing,
        Self::Trace,
        Self::Tcpdump,
        Self::TraceOfRules,
        Self::WatchOfOther,
        Self::WatchOfThis,
        Self::Follow,
        Self::Bpftrace,
    ];

    const fn name(self) -> &'static str {
        match self {
            Self::Nothing => "nothing, as a control",
            Self::Trace => "a trace",
            Self::Tcpdump => "tcpdump -i any",
            Self::TraceOfRules => "a trace that traces rules",
            Self::TraceWithKprobes => "a trace with kprobes",
            Self::WatchOfOther => "a watch of another Service",
            Self::WatchOfThis => "a watch of these datagrams",
            Self::Follow => "follow, for another port",
            Self::Bpftrace => "bpftrace",
        }
    }

    /// For TCP and for UDP.
    fn targets(self) -> [Target; 2] {
        match self {
            Self::Nothing => [Target::Between(99.0, 101.0), Target::Between(99.0, 101.0)],
            Self::WatchOfThis => [Target::None, Target::AtLeast(90.0)],

            _ => [Target::None, Target::None],
        }
    }

    fn attach(self, lab: &Lab) -> Result<Option<Attached>> {
        let nettrace =
            |arguments: &str, sign: &str| Attached::start(lab.nettrace(&lab.node(0), arguments)?, "", sign);
        Ok(Some(match self {
            Self::Nothing => return Ok(None),
            Self::Trace => Attached::agent(lab, "auto", false),
            Self::TraceOfRules => Attached::agent(lab, "auto", true),
            Self::Tcpdump => Attached::tcpdump(lab),
            Self::TraceWithKprobes => Attached::agent(lab, "always", true),
            Self::WatchOfOther => nettrace("watch svc jira", "Watching"),
            Self::WatchOfThis => nettrace(&format!("watch pod shell-2:{PORT}/udp"), "Watching"),
            Self::Follow => nettrace(&format!("follow '{FILTER}'"), "Following"),
            Self::Bpftrace => {
                let mut command = lab.node(0).command("bpftrace");
                command.args(["-e", SCRIPT]);
                Attached::start(command, "", "ready")
            }
        }?))
    }
}

pub type Work = fn(&mut Traffic) -> Result<()>;

pub struct Traffic {
    to: SocketAddr,
    /// For short connections. They are opened from the thread's own namespace.
    listener: TcpListener,
    client: Netns,
    datagrams: (Sender, UdpSocket),
    stream: (TcpStream, TcpStream),
    reference: (UnixDatagram, UnixDatagram),
    buffer: Vec<u8>,
}

impl Traffic {
    pub fn between_pods(lab: &Lab) -> Result<Self> {
        let (client, server) = (lab.shell_pod(0).netns, lab.shell_pod(2));
        let to = SocketAddr::from((server.address, PORT));
        let stream = traffic::connection(&client, to, &server.netns, PORT)?;
        stream.0.set_nodelay(true)?;
        [&stream.0, &stream.1].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        let datagrams = (Sender::new(&client, 0)?, udp_socket(&server.netns, PORT)?);
        let listener = server.netns.run(|| Ok(TcpListener::bind((server.address, PORT + 1))?))?;
        Ok(Self {
            to,
            listener,
            client,
            datagrams,
            stream,
            reference: UnixDatagram::pair()?,
            buffer: vec![0; TCP_BATCH_BYTES],
        })
    }

    pub fn tcp(&mut self) -> Result<()> {
        let moved = |result: std::io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            result => result,
        };
        let (mut sent, mut received) = (0, 0);
        while received < TCP_BATCH_BYTES {
            sent += moved(self.stream.0.write(&self.buffer[sent..]))?;
            received += moved(self.stream.1.read(&mut self.buffer))?;
        }
        Ok(())
    }

    pub fn udp(&mut self) -> Result<()> {
        let (sender, sink) = &mut self.datagrams;
        ensure!(sender.exchange(self.to, sink) > 0, "no datagram arrives");
        Ok(())
    }

    fn unix(&mut self) -> Result<()> {
        for _ in 0..4 {
            self.reference.0.send(&self.buffer[..TCP_BATCH_BYTES / 4])?;
            self.reference.1.recv(&mut self.buffer)?;
        }
        Ok(())
    }

    /// The client resets each, which leaves no `TIME_WAIT` and makes a connection as cheap as it can be.
    pub fn short_connections(&mut self) -> Result<()> {
        for _ in 0..8 {
            let client = TcpStream::connect(self.listener.local_addr()?)?;
            let server = self.listener.accept()?;
            SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
            drop((client, server));
        }
        Ok(())
    }

    /// For each kind of work, the time of a batch: in times of the reference's, and in seconds.
    pub fn costs<const KINDS: usize>(
        &mut self,
        kinds: [Work; KINDS],
        batches: usize,
    ) -> Result<[[f64; 2]; KINDS]> {
        let client = self.client.clone();
        let mut cost = |work: Work| {
            let mut seconds = |work: Work| {
                let start = Instant::now();
                work(self).map(|()| start.elapsed().as_secs_f64())
            };
            let batch = |_| Ok((seconds(work)?, seconds(Self::unix)?));
            let times: (Vec<f64>, Vec<f64>) = (0..batches).map(batch).collect::<Result<_>>()?;
            let [time, reference] = <[Vec<f64>; 2]>::from(times).map(|mut all| {
                all.sort_by(f64::total_cmp);
                all[batches / 10]
            });
            anyhow::Ok([time / reference, time])
        };
        let on_one_processor = || {
            let mut first = CpuSet::new();
            first.set(0)?;
            sched_setaffinity(Pid::from_raw(0), &first)?;
            let mut costs = [[0.0; 2]; KINDS];
            for (own, work) in costs.iter_mut().zip(kinds) {
                *own = cost(work)?;
            }
            Ok(costs)
        };
        client.run(on_one_processor)
    }
}

/// As real cards have them. The lab turns them off so that oversize packets are lost.
pub fn turn_offloads_on(lab: &Lab) -> Result<()> {
    for node in NODES {
        lab.node(node).sh("ethtool -K eth0 tx on rx on sg on tso on gso on")?;
        lab.netns("lan")
            .sh(&format!("ethtool -K port{} tx on rx on sg on tso on gso on", World::node_host(node)))?;
    }
    Ok(())
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        turn_offloads_on(lab)?;
        // The sandbox has mounts of its own.
        lab.node(0)
            .sh("mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing")?;
        // A guest's clock counts instructions, so few batches will do.
        let (tracers, rounds, batches) = if guest().is_ok() {
            (Tracer::IN_A_GUEST, rounds.min(3), 30)
        } else {
            (Tracer::ELSEWHERE, 3 * rounds, 200)
        };
        let mut traffic = Traffic::between_pods(lab)?;
        traffic.costs(BULK, batches)?;
        let (mut bare, mut shares) = (vec![traffic.costs(BULK, batches)?], vec![Vec::new(); tracers.len()]);
        for (_, (index, tracer)) in (0..rounds).cartesian_product(tracers.iter().enumerate()) {
            let (attached, start) = (tracer.attach(lab)?, Instant::now());
            // These take a poll or two to find the rate to sample at.
            while *tracer == Tracer::WatchOfThis && start.elapsed() < Duration::from_millis(800) {
                traffic.udp()?;
            }
            let traced = traffic.costs(BULK, batches)?;
            drop(attached);
            let (before, after) = (bare[bare.len() - 1], traffic.costs(BULK, batches)?);
            shares[index].push(
                [0, 1].map(|kind| 100.0 * f64::midpoint(before[kind][0], after[kind][0]) / traced[kind][0]),
            );
            bare.push(after);
        }

        let micros = |kind: usize| 1e6 * median(&bare.iter().map(|each| each[kind][1]).collect_vec());
        println!(
            "No tracer: {:.0} us for 256 KiB of TCP, {:.1} us for a datagram",
            micros(0),
            micros(1) / f64::from(BATCH)
        );
        for (kind, traffic) in ["TCP throughput", "64-byte UDP rate"].into_iter().enumerate() {
            for (tracer, shares) in tracers.iter().zip(&shares) {
                let shares = shares.iter().map(|each| each[kind]).collect_vec();
                report(&format!("{traffic} under {}", tracer.name()), &shares, "%", &tracer.targets()[kind]);
            }
            let added = |wanted: Tracer| {
                let (_, own) = tracers.iter().zip(&shares).find(|(tracer, _)| **tracer == wanted)?;
                Some(100.0 / median(&own.iter().map(|each| each[kind]).collect_vec()) - 1.0)
            };
            for (tracer, most) in [(Tracer::Trace, 1.0), (Tracer::Follow, 1.5)] {
                if let Some((own, tcpdumps)) = added(tracer).zip(added(Tracer::Tcpdump)) {
                    let measure = format!("  time added by {}, against tcpdump", tracer.name());
                    report(&measure, &[own / tcpdumps], " times", &Target::AtMost(most));
                }
            }
        }
        Ok(())
    })
}
