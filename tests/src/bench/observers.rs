//! What `watch`, `app` and `monitor` cost the healthy traffic that they observe, measured as in [`super::overhead`].

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools as _;

use super::{
    Target, median,
    memory::mebibytes,
    overhead::{Traffic, Work, turn_offloads_on},
    report,
    tracers::Attached,
};
use crate::{
    field::with_helpers,
    lab::Lab,
    monitors::Monitors,
    sandbox::with_large_lab,
    world::{Mode, World},
};

const KINDS: [Work; 3] = [Traffic::tcp, Traffic::udp, Traffic::short_connections];
const BATCHES: usize = 300;
/// A watch follows packets for its first ten seconds.
const UNTIL_REST: Duration = Duration::from_secs(11);
/// From then on, it follows them for this share of the time.
const LOOKING: f64 = 0.025;

/// For each kind of traffic, the time that it takes, in times of what it takes with no tracer.
type Slowdown = [f64; 3];

struct Round {
    tcpdump: Slowdown,
    app: Slowdown,
    monitor: Slowdown,
    following: Slowdown,
    resting: Slowdown,
}

fn app(lab: &Lab) -> Result<Attached> {
    let attached = Attached::start(lab.nettrace(&lab.node(0), "app pod/shell-0 --duration 1h")?, "", "")?;
    // It prints nothing until it ends.
    sleep(Duration::from_secs(1));
    Ok(attached)
}

fn round(lab: &Lab, traffic: &mut Traffic) -> Result<Round> {
    let mut cost = || traffic.costs(KINDS, BATCHES).map(|all| all.map(|[relative, _]| relative));
    let before = cost()?;
    let tcpdump = Attached::tcpdump(lab).and_then(|_attached| cost())?;
    let app = app(lab).and_then(|_attached| cost())?;
    let mut monitors = Monitors::of(lab);
    let monitor = monitors.start(lab, 0, "").and_then(|()| cost())?;
    drop(monitors);
    let between = cost()?;
    let watch = Attached::start(lab.nettrace(&lab.node(0), "watch pod shell-0")?, "", "Watching")?;
    let start = Instant::now();
    // This one finds the rate to sample at.
    cost()?;
    let following = cost()?;
    sleep(UNTIL_REST.saturating_sub(start.elapsed()));
    let resting = cost()?;
    drop(watch);
    let after = cost()?;
    let against = |traced: Slowdown, one: Slowdown, other: Slowdown| {
        [0, 1, 2].map(|kind| traced[kind] / f64::midpoint(one[kind], other[kind]))
    };
    Ok(Round {
        tcpdump: against(tcpdump, before, between),
        app: against(app, before, between),
        monitor: against(monitor, before, between),
        following: against(following, between, after),
        resting: against(resting, between, after),
    })
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        turn_offloads_on(lab)?;
        let mut traffic = Traffic::between_pods(lab)?;
        traffic.costs(KINDS, BATCHES)?;
        let rounds: Vec<Round> = (0..rounds).map(|_| round(lab, &mut traffic)).try_collect()?;
        report_costs(&rounds);
        memory(lab)
    })
}

fn report_costs(rounds: &[Round]) {
    type Pick = fn(&Round, usize) -> f64;
    // With the most that each may cost, in times of tcpdump's cost.
    let observers: [(&str, Pick, Option<f64>); 5] = [
        ("monitor", |round, kind| round.monitor[kind], Some(0.25)),
        ("app", |round, kind| round.app[kind], Some(0.5)),
        (
            "a long watch",
            |round, kind| LOOKING * round.following[kind] + (1.0 - LOOKING) * round.resting[kind],
            Some(0.5),
        ),
        ("  at rest", |round, kind| round.resting[kind], None),
        ("  following packets", |round, kind| round.following[kind], None),
    ];
    for (kind, traffic) in ["bulk TCP", "64-byte UDP"].into_iter().enumerate() {
        let tcpdump = median(&rounds.iter().map(|round| round.tcpdump[kind] - 1.0).collect_vec());
        println!("tcpdump -i any adds {:.1}% to the time of {traffic}", 100.0 * tcpdump);
        for (name, pick, most) in observers {
            let ratios = rounds.iter().map(|round| (pick(round, kind) - 1.0) / tcpdump).collect_vec();
            let target = most.map_or(Target::None, Target::AtMost);
            report(&format!("Cost against tcpdump's, {traffic}, {name}"), &ratios, " times", &target);
        }
    }
    for (name, pick, most) in observers {
        let shares = rounds.iter().map(|round| 100.0 / pick(round, 2)).collect_vec();
        let target = most.map_or(Target::None, |_| Target::AtLeast(97.0));
        report(&format!("Rate of short connections, {name}"), &shares, "%", &target);
    }
}

/// Of one process that is both the collector and the agent, as the pod's open connections grow.
fn memory(lab: &Lab) -> Result<()> {
    let observer = app(lab)?;
    let hold = |name: usize, count: usize| {
        let start = format!(r#"start hold-{name} pod-shell-0 "${{WORKLOAD[@]}}" hold_both_ends {count}"#);
        with_helpers(
            lab,
            &format!(
                r#"{start}; until grep -q . "$DIR/own-hold-{name}.log"; do sleep 0.1; done; grep holding "$DIR/own-hold-{name}.log""#
            ),
        )
    };
    let measure = |count: &str| {
        // Long enough for a sweep, however slow the last one was.
        sleep(Duration::from_secs(30));
        let measure = format!("Memory of app with {count} open connections");
        mebibytes(&observer.pid().to_string())
            .map(|memory| report(&measure, &[memory], " MiB", &Target::None))
    };
    let measured = hold(0, 1000).and_then(|_| measure("1,000")).and_then(|()| {
        // One process may have only so many files.
        (1..=11).try_for_each(|name| hold(name, 9000).map(drop))?;
        measure("100,000")
    });
    with_helpers(lab, "stop_all").and(measured)
}
