//! What a monitor takes of a node with 100 pods and 1,000 connections a second, and how fast a week of it is read.

use std::{
    fs::{self, File},
    io::{Read as _, Write as _},
    net::{TcpListener, TcpStream},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use itertools::Itertools as _;
use nix::{
    sched::{CloneFlags, setns},
    sys::signal::Signal,
};
use serde_json::Value;

use super::{Target, memory::mebibytes, report};
use crate::{
    answer::Run,
    client::Client,
    lab::{Lab, Pod},
    monitors::Monitors,
    sandbox::with_large_lab,
    traffic::during,
    world::{Mode, World},
};

const PODS: u8 = 100;
const SERVERS_OF_A_POD: usize = 5;
/// So long a journal lasts.
const INTERVAL: Duration = Duration::from_secs(290);
const WEEK: Duration = Duration::from_hours(7 * 24);

/// Each pod calls the next few, so the node has both ends of every connection.
struct Load {
    pods: Vec<(File, TcpListener)>,
    made: usize,
    start: Instant,
}

impl Load {
    fn new(pods: &[Pod]) -> Result<Self> {
        let serving = |pod: &Pod| {
            Ok((
                File::open(pod.netns.path())?,
                pod.netns.run(|| Ok(TcpListener::bind((pod.address, 5201))?))?,
            ))
        };
        Ok(Self { pods: pods.iter().map(serving).collect::<Result<_>>()?, made: 0, start: Instant::now() })
    }

    fn connect_once(&mut self) -> Result<()> {
        self.made += 1;
        let client = fastrand::usize(..self.pods.len());
        let (_, server) = &self.pods[(client + fastrand::usize(1..=SERVERS_OF_A_POD)) % self.pods.len()];
        setns(&self.pods[client].0, CloneFlags::CLONE_NEWNET)?;
        let mut stream = TcpStream::connect(server.local_addr()?)?;
        let (mut accepted, _) = server.accept()?;
        stream.write_all(b"?").and_then(|()| accepted.read_exact(&mut [0]))?;
        accepted.write_all(b"!").and_then(|()| stream.read_exact(&mut [0]))?;
        Ok(())
    }

    fn keep_up(&mut self) {
        sleep(Duration::from_millis(5));
        while (self.made as u128) < self.start.elapsed().as_millis() {
            self.connect_once().expect("the lab's pods reach each other");
        }
    }
}

fn with_busy_node(work: impl FnOnce(&mut Lab, &mut Monitors, &str) -> Result<()>) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        let add = |host: u8| lab.add_pod(&format!("busy-{host}"), 0, host, "busy");
        let pods: Vec<Pod> = (20..20 + PODS).map(add).try_collect()?;
        let mut monitors = Monitors::of(lab);
        monitors.start(lab, 0, "")?;
        let (pid, mut load) = (monitors.pid(0).context("it has ended")?.to_string(), Load::new(&pods)?);
        during(|| load.keep_up(), || work(lab, &mut monitors, &pid))
    })
}

/// Its own, and that of the tools that it has run.
fn processor_seconds(pid: &str) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
    Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

pub fn busy_node(rounds: u16) -> Result<()> {
    with_busy_node(|lab, monitors, pid| {
        let sample = |_| {
            let (start, before) = (Instant::now(), processor_seconds(pid)?);
            sleep(INTERVAL / 5);
            Ok((100.0 * (processor_seconds(pid)? - before) / start.elapsed().as_secs_f64(), mebibytes(pid)?))
        };
        let (shares, memory): (Vec<f64>, Vec<f64>) = (0..5).map(sample).collect::<Result<_>>()?;
        report("A monitor on a busy node, share of a core", &shares, "%", &Target::AtMost(0.5));
        report("  its memory", &memory, " MiB", &Target::AtMost(24.0));
        // Its successor moves the journal into the segments.
        for _ in 0..2 {
            monitors.stop(0, Signal::SIGTERM).and_then(|()| monitors.start(lab, 0, ""))?;
        }
        monitors.stop(0, Signal::SIGTERM)?;
        for kind in ["events", "traffic"] {
            let size = repeat_for_a_week(&monitors.directory(lab, 0), kind)?;
            report(&format!("A week of its {kind}"), &[size], " MiB", &Target::AtMost(62.0));
        }
        let time = |arguments: &str| {
            let start = Instant::now();
            let run = Run::of(&mut monitors.command(lab, &format!("{arguments} --since 7d --nodes nuc1"))?)?;
            ensure!(run.status != Some(2), "{}", run.stderr);
            Ok(start.elapsed().as_secs_f64())
        };
        let times: Vec<f64> = (0..rounds).map(|_| time("history")).try_collect()?;
        report("history over that week", &times, " s", &Target::AtMost(2.0));
        Ok(())
    })
}

/// Puts copies of the first interval, one after another up to its own time, in place of the files. Returns their MiB.
fn repeat_for_a_week(directory: &Path, kind: &str) -> Result<f64> {
    const INTERVALS_IN_A_FILE: usize = 24;
    let paths = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let own =
        paths.filter(|path| path.to_string_lossy().contains(&format!("/{kind}-"))).sorted().collect_vec();
    let text = std::io::read_to_string(MultiGzDecoder::new(File::open(own.first().context("no segment")?)?))?;
    own.iter().try_for_each(fs::remove_file)?;
    let (header, interval) = text.lines().next_tuple().context("no interval")?;
    let mut interval: Value = serde_json::from_str(interval)?;
    let epoch_ms = interval["boot"]["epoch_ms"].as_u64().context("no time")?;
    let (step_ms, week_ms) = (INTERVAL.as_secs() * 1000, WEEK.as_secs() * 1000);
    let mut bytes = 0;
    for ids in &(0..week_ms / step_ms).map(|index| index * step_ms).chunks(INTERVALS_IN_A_FILE) {
        let ids = ids.collect_vec();
        let mut file = File::create(directory.join(format!("{kind}-{:013}.jsonl.gz", ids[0] + week_ms)))?;
        let intervals = ids.iter().map(|id| {
            // Each is of a boot of its own, which is all that places it in time.
            interval["boot"] = serde_json::json!({"id": id.to_string(), "epoch_ms": epoch_ms - week_ms + id});
            interval["id"] = (id + week_ms).into();
            interval.to_string()
        });
        for line in [header.to_owned()].into_iter().chain(intervals) {
            let mut member = GzEncoder::new(&mut file, Compression::default());
            writeln!(member, "{line}").and_then(|()| member.try_finish())?;
        }
        bytes += u32::try_from(file.metadata()?.len())?;
    }
    Ok(f64::from(bytes) / f64::from(1 << 20))
}

/// Pods, Services and rules come and go, and each rule makes calls fail.
pub fn churn(duration: Duration) -> Result<()> {
    with_busy_node(|lab, _, pid| {
        let (start, mut samples) = (Instant::now(), Vec::new());
        for (round, host) in (0..).zip((130..190).cycle()).take_while(|_| start.elapsed() < duration) {
            let pod = lab.add_pod(&format!("brief-{round}"), 0, host, "brief")?;
            lab.add_service_for(&format!("brief-{round}"), lab.endpoint(&pod), 0)?;
            let rule = format!("FORWARD -s {} -m comment --comment round-{round} -j DROP", pod.address);
            lab.node(0).sh(&format!("iptables-nft -I {rule}; sleep 2"))?;
            ensure!(
                Client::new(&pod.netns, lab.cluster_ip()).once().check().is_err(),
                "the rule drops nothing"
            );
            lab.node(0).sh(&format!("sleep 2; iptables-nft -D {rule}"))?;
            lab.master.request(
                "DELETE",
                &format!("/api/v1/namespaces/{}/services/brief-{round}", pod.namespace),
                None,
            )?;
            lab.remove_pod(&pod)?;
            sleep(Duration::from_secs(2));
            let descriptors = u32::try_from(fs::read_dir(format!("/proc/{pid}/fd"))?.count())?;
            samples.push((mebibytes(pid)?, f64::from(descriptors)));
        }
        println!(
            "{} pods, Services and rules came and went in {} min",
            samples.len(),
            duration.as_secs() / 60
        );
        for (third, samples) in
            ["first", "second", "last"].iter().zip(samples.chunks(samples.len().div_ceil(3)))
        {
            let (memory, descriptors): (Vec<f64>, Vec<f64>) = samples.iter().copied().unzip();
            report(
                &format!("A monitor under churn, {third} third, memory"),
                &memory,
                " MiB",
                &Target::AtMost(24.0),
            );
            report("  its descriptors", &descriptors, "", &Target::None);
        }
        Ok(())
    })
}
