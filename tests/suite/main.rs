//! Every test that needs the lab. Each gets a fresh one, and runs the built binary in it.
//!
//! `LAB_SEED` draws other worlds for the catalogue, and a failure shows the world that it had.

mod acceptance;
mod agent_pods;
mod agents;
mod api_trouble;
mod bystanders;
mod check;
mod churn;
mod cilium;
mod cluster;
mod cnis;
mod connections;
mod control_plane;
mod data_paths;
mod debug_pod;
mod dns;
mod docker;
mod egress;
mod endings;
mod evidence;
mod filters;
mod follow;
mod founding;
mod history;
mod ingress;
mod kernel;
mod kprobes;
mod kube_proxy;
mod kubeconfigs;
mod limits;
mod loss;
mod manual;
mod meshes;
mod monitor;
mod output;
mod ovn;
mod policy;
mod probes;
mod reduced;
mod request;
mod rights;
mod services;
mod shipping;
mod spelling;
mod support;
mod targets;
mod vm;
mod waits;
mod watch;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, ensure};
use itertools::{Itertools as _, iproduct};
use libtest_mimic::{Arguments, Trial};
use nettrace_lab::{
    field::{Script, shared},
    lab::{CniAgent, Lab},
    machines::Machines,
    sandbox,
    scenario::Scenario,
    scenarios,
    world::{Mode, World},
};

use self::support::{as_nobody, joined, programs, without_api};

/// Tests whose names begin so take longest. They start first, so that no thread is left with one at the end.
const SLOWEST: [&str; 5] = ["check::two_thousand", "soak::", "agents::", "endings::", "loss::"];

/// A test in the README's world.
struct Test {
    name: &'static str,
    shape: fn(&mut World),
    run: fn(&mut Lab) -> Result<()>,
}

const fn test(name: &'static str, run: fn(&mut Lab) -> Result<()>) -> Test {
    Test { name, shape: |_| {}, run }
}

impl Test {
    const fn shaped(self, shape: fn(&mut World)) -> Self {
        Self { shape, ..self }
    }

    const fn with_dns(self) -> Self {
        self.shaped(|world| world.dns = true)
    }

    fn trial(&self, name: String, mode: Mode) -> Trial {
        let mut world = World::jira(mode);
        (self.shape)(&mut world);
        in_lab(name, world, self.run)
    }
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || {
        // The summary can be a long time away.
        let tell_now = |error: &String| println!("{error}");
        Ok(test().map_err(|error| format!("{error:#}")).inspect_err(tell_now)?)
    })
}

fn in_lab(name: String, world: World, test: impl FnOnce(&mut Lab) -> Result<()> + Send + 'static) -> Trial {
    let about = format!("in {world:?}\n");
    let failed = format!("failed-{}", name.replace("::", "-"));
    let test = move |lab: &mut Lab| test(lab).or_else(|error| lab.keep_recording(&failed).and(Err(error)));
    trial(name, move || sandbox::with_lab(world, test).context(about))
}

/// A world of its own for each name and base.
fn world_of(name: &str, base: u32) -> World {
    World::draw(name.bytes().fold(base.into(), |seed, byte| (seed * 31 + u64::from(byte)) % (1 << 40)))
}

fn drawn(name: &str) -> World {
    world_of(name, std::env::var("LAB_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(0))
}

/// Whether the name holds each part of the pattern between its stars.
fn is_like(name: &str, pattern: &str) -> bool {
    pattern.split('*').all(|part| name.contains(part))
}

fn founding_cases(modes: &[Mode]) -> Vec<Trial> {
    let cases = iproduct!(scenarios::FOUNDING, modes).map(|(scenario, &mode)| {
        let name = format!("founding::{}::{}", scenario.name, mode.name());
        in_lab(name, scenario.in_world(World::jira(mode)), |lab| scenario.run(lab).map(drop))
    });
    cases.collect()
}

fn drawn_scenarios(group: &str, scenarios: &[&'static Scenario]) -> Vec<Trial> {
    let trial = |&scenario: &&'static Scenario| {
        in_lab(format!("{group}::{}", scenario.name), scenario.in_world(drawn(scenario.name)), |lab| {
            scenario.run(lab).map(drop)
        })
    };
    scenarios.iter().map(trial).collect()
}

fn grouped(group: &str, tests: &[Test]) -> Vec<Trial> {
    tests.iter().map(|test| test.trial(format!("{group}::{}", test.name), Mode::IptablesNft)).collect()
}

fn on_any_kernel() -> Vec<Trial> {
    let mut trials = founding_cases(&Mode::ALL);
    for (group, tests) in [
        ("founding", founding::TESTS),
        ("targets", targets::IN_EACH_MODE),
        ("services", services::IN_EACH_MODE),
        ("watch", watch::IN_EACH_MODE),
        ("check", check::IN_EACH_MODE),
        ("history", history::IN_EACH_MODE),
    ] {
        trials.extend(
            iproduct!(tests, Mode::ALL)
                .map(|(test, mode)| test.trial(format!("{group}::{}::{}", test.name, mode.name()), mode)),
        );
    }
    trials.extend(drawn_scenarios("catalogue", scenarios::CATALOGUE));
    trials.extend(drawn_scenarios("catalogue", scenarios::DNS));
    trials.extend(drawn_scenarios("edge", scenarios::EDGE));
    trials.extend(drawn_scenarios("data_planes", scenarios::DATA_PLANES));
    for (scenario, mode) in iproduct!(scenarios::FOUNDING, Mode::ALL) {
        let name = format!("reduced::{}::{}", scenario.name, mode.name());
        trials
            .push(in_lab(name, scenario.in_world(World::jira(mode)), |lab| reduced::founding(lab, scenario)));
    }
    let groups = [
        ("reduced", reduced::TESTS),
        ("kernel", kernel::TESTS),
        ("data_paths", data_paths::TESTS),
        ("data_planes", cnis::TESTS),
        ("cilium", cilium::TESTS),
        ("targets", targets::TESTS),
        ("rights", rights::TESTS),
        ("dns", dns::TESTS),
        ("egress", egress::TESTS),
        ("ingress", ingress::TESTS),
        ("request", request::TESTS),
        ("meshes", meshes::TESTS),
        ("control_plane", control_plane::TESTS),
        ("containers", docker::TESTS),
        ("probes", probes::TESTS),
        ("agents", agents::TESTS),
        ("api_trouble", api_trouble::TESTS),
        ("bystanders", bystanders::TESTS),
        ("churn", churn::TESTS),
        ("endings", endings::TESTS),
        ("kube_proxy", kube_proxy::TESTS),
        ("kubeconfigs", kubeconfigs::TESTS),
        ("limits", limits::TESTS),
        ("loss", loss::TESTS),
        ("waits", waits::TESTS),
        ("follow", follow::TESTS),
        ("filters", filters::TESTS),
        ("acceptance", acceptance::TESTS),
        ("manual", manual::TESTS),
        ("spelling", spelling::TESTS),
        ("agent_pods", agent_pods::TESTS),
        ("debug_pod", debug_pod::TESTS),
        ("shipping", shipping::TESTS),
        ("output", output::TESTS),
        ("services", services::TESTS),
        ("watch", watch::TESTS),
        ("connections", connections::TESTS),
        ("history", history::TESTS),
        ("monitor", monitor::TESTS),
        ("policy", policy::TESTS),
        ("check", check::TESTS),
        ("evidence", evidence::TESTS),
        ("soak", bystanders::SOAK),
        ("soak", loss::SOAK),
    ];
    trials.extend(groups.into_iter().flat_map(|(group, tests)| grouped(group, tests)));
    trials
        .push(trial("check::two_thousand_services_take_under_200_mib".to_owned(), check::large::stays_small));
    trials.extend(variants());
    trials
}

/// It is counted as skipped, with this reason, unless `--ignored` asks for it.
fn skipped(trial: Trial, reason: impl Into<String>) -> Trial {
    trial.with_kind(reason).with_ignored_flag(true)
}

fn of_script(script: Script) -> Trial {
    let failure = script.known_failure.as_ref().map(|why| format!("known failure: {why}"));
    let why = failure.or_else(|| Some(format!("needs {}", script.unset_variable()?)));
    let trial = trial(format!("field::{}", script.test_name()), move || script.check());
    match why {
        Some(why) => skipped(trial, why),
        None => trial,
    }
}

/// Each scenario of the catalogue without BTF and under a watch, in one lab, and some under monitors.
fn variants() -> Vec<Trial> {
    let mut trials = Vec::new();
    for scenario in scenarios::CATALOGUE {
        // These outcomes depend on the mode and the wiring, so `LAB_SEED` does not move them.
        let mut world = scenario.in_world(world_of(scenario.name, 0));
        // With two, the outcome would depend on which one kube-proxy draws.
        world.backends.truncate(1);
        if let Some(&(name, expected)) = history::OF_FAULTS.iter().find(|(name, _)| *name == scenario.name) {
            trials.push(in_lab(format!("history::of::{name}"), world.clone(), move |lab| {
                let fault = (scenario.break_it)(lab)?;
                history::of_fault(lab, &fault, expected)
            }));
        }
        trials.push(in_lab(format!("variants::{}", scenario.name), world, move |lab| {
            let fault = (scenario.break_it)(lab)?;
            reduced::variant(lab, scenario, &fault)?;
            watch::variant(lab, scenario, &fault)
        }));
    }
    trials
}

/// Each needs the binary of a CNI's agent.
fn with_agents() -> Vec<Trial> {
    type Work = Box<dyn FnOnce(&mut Lab) -> Result<()> + Send>;
    const LASTING: Duration = Duration::from_secs(30);
    let mut trials = Vec::new();
    for &(agent, scenarios) in scenarios::WITH_AGENTS {
        let unset = agent.variables().iter().find(|name| std::env::var_os(name).is_none());
        let modes = if agent == CniAgent::Felix {
            &[Mode::IptablesNft, Mode::Nftables][..]
        } else {
            &[Mode::IptablesNft]
        };
        for &mode in modes {
            let mut add = |name: String, shape: &Scenario, test: Work| {
                let world = shape.in_world(World { mode, ..drawn(&name) });
                let trial = in_lab(format!("agents_of_cnis::{name}"), world, test);
                trials.push(match unset {
                    Some(variable) => skipped(trial, format!("needs {variable}")),
                    None => trial,
                });
            };
            add(
                format!("{agent:?}-healthy-{}", mode.name()).to_lowercase(),
                scenarios[0],
                Box::new(move |lab| cnis::healthy(lab, agent)),
            );
            for &scenario in scenarios {
                add(
                    format!("{}-{}", scenario.name, mode.name()),
                    scenario,
                    Box::new(|lab| scenario.run_and_wait(lab, LASTING).map(drop)),
                );
            }
        }
    }
    trials
}

fn in_a_vm() -> impl Iterator<Item = Trial> {
    let any_kernel = trial("vm::every_program_loads_and_sees".to_owned(), vm::every_program_loads_and_sees);
    let groups = [
        vec![any_kernel],
        grouped("vm", vm::TESTS),
        grouped("vm::kprobes", kprobes::IN_A_VM),
        grouped("vm::follow", follow::IN_A_VM),
        grouped("vm::history", history::IN_A_VM),
        grouped("docker", docker::IN_A_VM),
        grouped("vm::cnis", cnis::IN_A_VM),
        grouped("since_5_18", cnis::ON_A_NEWER_KERNEL),
        grouped("vm::ovn", ovn::IN_A_VM),
        founding_cases(&[Mode::Ipvs]),
        grouped("vm::data_paths", data_paths::IN_A_VM),
        drawn_scenarios("vm", scenarios::IN_A_VM),
    ];
    groups.into_iter().flatten().map(|trial| skipped(trial, "needs a VM: cargo xtask vm"))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    if !arguments.list {
        sandbox::enter()?;
    }
    let mut trials = on_any_kernel();
    let (sharing, others): (Vec<Script>, Vec<Script>) =
        Script::all()?.into_iter().partition(|script| script.shared_setup.is_some());
    trials.extend(others.into_iter().map(of_script));
    let by_setup =
        sharing.into_iter().into_group_map_by(|script| script.shared_setup.clone().unwrap_or_default());
    trials.extend(by_setup.into_iter().sorted_by_key(|(setup, _)| setup.clone()).map(|(setup, scripts)| {
        let reason = format!("needs a VM and {}", scripts[0].needs.join(" and "));
        skipped(trial(format!("shared_lab::{setup}"), move || shared::check(&setup, &scripts)), reason)
    }));
    trials.sort_by_key(|trial| {
        SLOWEST.iter().position(|start| trial.name().starts_with(start)).unwrap_or(SLOWEST.len())
    });
    trials.extend(in_a_vm().chain(with_agents()));
    trials.extend(cluster::TESTS.iter().map(|&(name, test)| {
        let trial = trial(format!("cluster::{name}"), move || test(Machines::shared()?));
        skipped(trial, "needs VMs: cargo xtask vm cluster")
    }));
    if let Ok(patterns) = std::env::var("LAB_ONLY") {
        trials.retain(|trial| patterns.split(' ').any(|pattern| is_like(trial.name(), pattern)));
        ensure!(!trials.is_empty(), "no test is like {patterns}");
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    if std::env::var_os("LAB_KEEP").is_some() {
        println!(
            "The machines stay until Ctrl-C. `nsenter --all --target PID` enters, with the PID of a QEMU."
        );
        nix::unistd::pause();
    }
    Ok(conclusion.exit_code())
}
