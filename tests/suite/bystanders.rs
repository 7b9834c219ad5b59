//! Other traffic loses nothing while traces start and stop, and other traces are not disturbed.

use std::{
    hash::{DefaultHasher, Hasher as _},
    io::{Read as _, Write as _},
    net::{Shutdown, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, contains},
    lab::{Lab, NODES},
    meddling::Stage,
    system::{Netns, patience},
    traffic,
    watch::Watch,
    world::Mode,
};
use nix::sys::signal::{Signal, killpg};
use serde_json::json;

use crate::{Test, joined, test};

pub const TESTS: &[Test] = &[
    test("a_transfer_and_a_stream_lose_nothing_over_a_few_traces", |lab| nothing_is_lost(lab, 8)),
    test("traces_at_once_each_name_the_rule", at_once),
    test("traces_at_once_each_name_a_legacy_rule", at_once).shaped(|world| world.mode = Mode::IptablesLegacy),
    test("a_watch_finds_no_fault_in_the_probes_of_a_trace", watched_probes),
];

pub const SOAK: &[Test] =
    &[test("a_transfer_and_a_stream_lose_nothing_over_200_traces", |lab| nothing_is_lost(lab, 200))];

const PORT: u16 = 7100;
const PAUSE_SECONDS: f64 = 0.001;

/// Both go from a pod through a Service and the overlay, which the traces probe too.
pub fn nothing_is_lost(lab: &mut Lab, traces: usize) -> Result<()> {
    let ports = ["TCP", "UDP"]
        .map(|protocol| json!({"name": protocol.to_lowercase(), "port": PORT, "protocol": protocol}));
    let service = lab.add_service("bulk", &json!({"selector": {"app": "jira"}, "ports": ports}))?;
    lab.await_rules(&NODES, |rules| rules.matches(&format!(":{PORT}")).count() > 1)?;
    let to = (nettrace_lab::lab::cluster_ip_of(&service)?, PORT).into();
    let (client, server) = (lab.shell_pod(0).netns, lab.backend().netns);
    start_counting(&client, "output").and_then(|()| start_counting(&server, "input"))?;
    let (sender, receiver) = traffic::connection(&client, to, &server, PORT)?;
    let (source, sink) = (traffic::udp_socket(&client, 0)?, traffic::udp_socket(&server, PORT)?);
    source.connect(to)?;

    let is_over = &AtomicBool::new(false);
    let (sent, received, datagrams) = thread::scope(|scope| {
        let sending = scope.spawn(|| send(&sender, is_over));
        let receiving = scope.spawn(|| receive(&receiver));
        let streaming = scope.spawn(|| stream(&source, &sink, is_over));
        let traced = (0..traces).try_for_each(|number| start_and_stop(lab, number));
        is_over.store(true, Ordering::Relaxed);
        traced.and_then(|()| Ok((joined(sending)?, joined(receiving)?, joined(streaming)?)))
    })?;
    ensure!(sent == received && sent.0 > 0 && datagrams > 0, "sent {sent:?}, and {received:?} came");
    // TCP would hide a loss by sending again.
    let (left, came) = (counted_bytes(&client)?, counted_bytes(&server)?);
    ensure!(
        left == came && came >= sent.0 as u64,
        "{left} bytes left the client, and {came} reached the server"
    );
    println!("{traces} traces: {} MiB and {datagrams} datagrams, none lost", sent.0 >> 20);
    Ok(())
}

fn start_and_stop(lab: &Lab, number: usize) -> Result<()> {
    match number % 4 {
        0 if number.is_multiple_of(8) => lab.trace("svc jira -v --kprobes never")?.is("healthy").map(drop),
        0 => lab.trace("svc jira")?.is("healthy").map(drop),
        1 => lab.watch("svc bulk")?.stop()?.blames_nothing(),
        2 => lab.trace("addr 10.5.124.202:7101/udp")?.only("not-listening").map(drop),
        _ => {
            // With -v there is a tracing table to take away.
            let held = lab.hold("svc jira -v --kprobes never", Stage::Flushing)?;
            killpg(held.id(), Signal::SIGKILL)?;
            held.finish().map(drop)
        }
    }
}

/// Returns the length and the checksum.
fn send(mut stream: &TcpStream, is_over: &AtomicBool) -> Result<(usize, u64)> {
    let (mut random, mut sum, mut length) = (fastrand::Rng::with_seed(1), DefaultHasher::new(), 0);
    let mut chunk = vec![0; 16 << 10];
    while !is_over.load(Ordering::Relaxed) {
        random.fill(&mut chunk);
        stream.write_all(&chunk)?;
        sum.write(&chunk);
        length += chunk.len();
        thread::sleep(patience(PAUSE_SECONDS));
    }
    stream.shutdown(Shutdown::Write)?;
    Ok((length, sum.finish()))
}

fn receive(mut stream: &TcpStream) -> Result<(usize, u64)> {
    let (mut chunk, mut sum, mut length) = (vec![0; 64 << 10], DefaultHasher::new(), 0);
    loop {
        match stream.read(&mut chunk)? {
            0 => return Ok((length, sum.finish())),
            count => {
                sum.write(&chunk[..count]);
                length += count;
            }
        }
    }
}

/// Each datagram must arrive before the next is sent, so none can be lost to a full socket.
fn stream(source: &UdpSocket, sink: &UdpSocket, is_over: &AtomicBool) -> Result<u64> {
    sink.set_read_timeout(Some(patience(5.0)))?;
    let (mut number, mut arrived): (u64, [u8; 8]) = (0, [0; 8]);
    while !is_over.load(Ordering::Relaxed) {
        source.send(&number.to_le_bytes())?;
        sink.recv(&mut arrived).with_context(|| format!("datagram {number} was lost"))?;
        ensure!(arrived == number.to_le_bytes(), "datagram {number} was changed or repeated");
        number += 1;
        thread::sleep(patience(PAUSE_SECONDS));
    }
    Ok(number)
}

/// Counts the transfer's segments where they leave or reach a pod, those that are sent again too.
fn start_counting(pod: &Netns, hook: &str) -> Result<()> {
    let rule = format!("tcp dport {PORT} tcp flags & syn == 0 counter");
    pod.sh(&format!(
        "nft 'table ip count {{ chain segments {{ type filter hook {hook} priority 0; {rule}; }}; }}'"
    ))
    .map(drop)
}

/// Without the headers, so that it does not matter where segments are split or merged.
fn counted_bytes(pod: &Netns) -> Result<u64> {
    const HEADERS: u64 = 52;
    let listed = pod.sh("nft list table ip count")?;
    let after =
        |word: &str| listed.split_whitespace().skip_while(|each| *each != word).nth(1).context("no counter");
    Ok(after("bytes")?.parse::<u64>()? - HEADERS * after("packets")?.parse::<u64>()?)
}

fn at_once(lab: &mut Lab) -> Result<()> {
    let lab = &*lab;
    lab.node(2).sh(&format!("{} -I FORWARD -p tcp --dport 8082 -j DROP", lab.world.iptables()))?;
    let before = lab.footprint()?;
    let trace = |arguments: &str| Answer::of(&mut lab.nettrace_everywhere(arguments)?);
    thread::scope(|scope| {
        let broken = ["svc jira", "svc jira", "addr 10.5.124.202:8082"]
            .map(|arguments| scope.spawn(move || trace(arguments)));
        trace("svc kubernetes")?.is("healthy")?;
        broken.into_iter().try_for_each(|each| {
            contains(&joined(each)?.only("firewall")?.text(), &["On nuc3", "--dport 8082 -j DROP"])
        })
    })?;
    lab.await_footprint(&before)
}

fn watched_probes(lab: &mut Lab) -> Result<()> {
    let watches = [lab.watch("")?, Watch::start(&mut lab.nettrace_everywhere("watch svc jira")?)?];
    for _ in 0..3 {
        Answer::of(&mut lab.nettrace_everywhere("svc jira")?)?.is("healthy")?;
    }
    watches
        .into_iter()
        .try_for_each(|watch| watch.next("counts").and_then(|_| watch.stop()?.blames_nothing()))
}
