//! The lab's commands. `cargo xtask` installs what they need and runs them as root.

mod bad_dns;
mod delay;
mod serve;
mod standing;
mod web;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use clap::Parser;
use nettrace_lab::{
    bench::{Bench, replay},
    chaos,
    field::Script,
    lab::{CniAgent, Master},
    sandbox, scenarios, unlisted,
    world::{Mode, World},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask lab")]
enum Command {
    /// Start a healthy lab that stays until `down`
    Up {
        #[arg(long, default_value = "iptables-nft")]
        mode: Mode,
        /// Draw names, addresses, wiring and mode from this seed
        #[arg(long)]
        seed: Option<u64>,
        /// Run this real agent on each node, from the binary that its variable names
        #[arg(long, conflicts_with = "seed")]
        cni: Option<CniAgent>,
    },
    /// Build the lab anew with one fault in it. An unknown name lists them; `healthy` has none
    Break { name: String },
    /// Open a shell on a node, or on `client`, or run a command there
    Shell {
        node: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Remove the lab
    Down,
    /// Start a lab, break it, trace it and remove it
    Demo {
        /// firewall, dns, ingress, or the name of any scenario. An unknown name lists those
        #[arg(default_value = "firewall")]
        fault: String,
        #[arg(long, default_value = "iptables-nft")]
        mode: Mode,
    },
    /// Score the diagnosis on random faults
    Chaos {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 200)]
        runs: u64,
        #[arg(long, default_value_t = 3)]
        jobs: usize,
        /// Change a node, a pod or all nodes at random, and compare with plain clients
        #[arg(long)]
        unlisted: bool,
    },
    /// Break a lab as a script says, and print the answer
    Field {
        scripts: Vec<PathBuf>,
        /// Only prove that the fault fails the client and that the script's own fix mends it
        #[arg(long)]
        unasked: bool,
    },
    /// Make these scripts' recordings anew. The default is all
    Record { scripts: Vec<PathBuf> },
    /// Measure speed, overhead and memory
    Bench(Bench),
    #[command(hide = true)]
    Replay {
        script: PathBuf,
        address: String,
        /// The agent's own command line
        rest: Vec<String>,
    },
    #[command(hide = true)]
    Serve(Box<serve::Server>),
    /// Run an emulator beside a control plane, which its guest can borrow
    #[command(hide = true)]
    Lend { emulator: Vec<String> },
    #[command(hide = true)]
    Noise { targets: Vec<SocketAddr> },
    #[command(hide = true)]
    Delay { one: String, other: String, milliseconds: u64 },
    /// Wait, and show these words to whoever reads the command line
    #[command(hide = true)]
    Idle {
        #[arg(allow_hyphen_values = true)]
        words: Vec<String>,
    },
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Up { mode, seed, cni } => {
            let mut world = seed.map_or(World::jira(mode), World::draw).with_dns();
            world.bridged &= cni != Some(CniAgent::Felix);
            standing::up(world, cni)?;
        }
        Command::Break { name } => standing::break_it(&name)?,
        Command::Shell { node, command } => standing::shell(&node, &command)?,
        Command::Down => standing::down()?,
        Command::Delay { one, other, milliseconds } => {
            delay::join([&one, &other], Duration::from_millis(milliseconds))?;
        }
        Command::Demo { fault, mode } => demo(&fault, mode)?,
        Command::Chaos { seed, runs, jobs, unlisted } => {
            sandbox::enter()?;
            let (tally, is_met) = if unlisted {
                unlisted::run(seed, runs, jobs).map(|tally| (tally.to_string(), tally.meets_the_target()))?
            } else {
                chaos::run(seed, runs, jobs).map(|tally| (tally.to_string(), tally.meets_the_target()))?
            };
            println!("\n{tally}");
            return Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Field { scripts, unasked } => {
            for_each_script(&scripts, if unasked { Script::rehearse } else { Script::show })?;
        }
        Command::Record { scripts } => for_each_script(&scripts, Script::record)?,
        Command::Lend { emulator } => {
            sandbox::enter()?;
            let master = Master::start("lent")?;
            let status = master.netns.command("env").args(emulator).status();
            master.stop();
            ensure!(status?.success(), "the emulator failed");
        }
        Command::Bench(bench) => sandbox::enter().and_then(|()| bench.run())?,
        Command::Replay { script, address, .. } => replay::agent(&script, &address)?,
        Command::Serve(server) => server.run()?,
        Command::Noise { targets } => serve::noise(&targets)?,
        Command::Idle { .. } => nix::unistd::pause(),
    }
    Ok(ExitCode::SUCCESS)
}

fn demo(name: &str, mode: Mode) -> Result<()> {
    let scenario = scenarios::named(match name.to_lowercase().as_str() {
        "firewall" => "a",
        "dns" => "dns-upstream-firewall",
        "ingress" => "ingress-504",
        _ => name,
    })?;
    sandbox::enter()?;
    println!(
        "Starting etcd, the API server, CoreDNS and three nodes with kube-proxy ({}), all in network \
         namespaces.",
        mode.name()
    );
    sandbox::with_lab(scenario.in_world(World::jira(mode).with_dns()), |lab| {
        println!("The cluster works. Now it gets the fault {name}.");
        let fault = (scenario.break_it)(lab)?;
        println!("A plain client calls {} and gets: {}.", fault.client.target(), fault.prove()?);
        let arguments = fault.arguments(lab);
        println!("\n$ nettrace {arguments} --via '{}'", lab.via());
        let terminal =
            ["TERM", "NO_COLOR"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let status = lab.nettrace_everywhere(&arguments)?.envs(terminal).status()?;
        ensure!(status.code() == Some(1), "nettrace should have found the fault, and ended with {status}");
        Ok(())
    })?;
    println!("\nThe lab is gone again. `cargo xtask lab up` starts one that stays.");
    Ok(())
}

/// No paths stand for all scripts that can run here.
fn for_each_script(paths: &[PathBuf], work: fn(&Script) -> Result<()>) -> Result<()> {
    sandbox::enter()?;
    let scripts: Vec<Script> = if paths.is_empty() {
        Script::all()?
            .into_iter()
            .filter(|script| script.unset_variable().is_none() && script.shared_setup.is_none())
            .collect()
    } else {
        paths.iter().map(|path| Script::read(path)).collect::<Result<_>>()?
    };
    let mut failed = 0;
    for script in scripts {
        println!("=== {}", script.test_name());
        if let Err(error) = work(&script) {
            println!("FAILED: {error:#}");
            failed += 1;
        }
    }
    ensure!(failed == 0, "{failed} failed");
    Ok(())
}
