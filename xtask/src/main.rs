//! Builds, tests and demonstrates nettrace, and installs what that takes.

mod bench;
mod cluster;
mod debian;
mod dist;
mod ebpf;
mod fuzz;
mod image;
mod install;
mod kubernetes;
mod lab;
mod lint;
mod toolchain;
mod vagrant;
mod vm;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use clap::Parser;
use xshell::{Shell, cmd};

/// A lab mostly waits for timers, so two processors keep up with this many.
const LABS_AT_ONCE: &str = "5";

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start the lab, break it, trace it and clean up. It takes a fault's name, such as firewall, dns or ingress
    #[command(disable_help_flag = true)]
    Demo(Passed),
    /// Lint, then run every test that needs no VM. A filter runs only the tests that it matches
    Test {
        filter: Option<String>,
        /// Run the lab's skipped tests that the filter matches, such as a known failure
        #[arg(long, requires = "filter")]
        skipped: bool,
    },
    /// Check formatting and run clippy and shellcheck, on the kernel programs too
    Lint,
    /// A lab that stays: up, break NAME, shell NODE, down
    #[command(disable_help_flag = true)]
    Lab(Passed),
    /// Score the diagnosis on random faults: --seed N, --runs N, --unlisted. `chaos vm` runs in the 6.1 guest
    #[command(disable_help_flag = true)]
    Chaos(Passed),
    /// Measure speed, overhead and memory with the release binary. `bench vm` runs only the parts in the 6.1 guest
    #[command(disable_help_flag = true)]
    Bench(Passed),
    /// Fuzz the parsers: frames, packets, recordings, `rule_text` and targets
    Fuzz {
        /// The default is all
        targets: Vec<String>,
        /// For each
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Rebuild the committed kernel programs
    Ebpf,
    /// Run scenarios under QEMU, on other kernels and processors
    Vm {
        /// 5.10, 6.1, 6.12, arm64, armv7, no-btf or lockdown, or several with commas; `matrix` for all;
        /// `slice` for a few tests on two. Or `cluster`: two VMs with real kubelets, set up as by Vagrant
        #[arg(default_value = "6.1")]
        machine: String,
        /// Only the tests that one of these matches
        filters: Vec<String>,
    },
    /// Build the Vagrant lab's box from Debian's packages, for both of its providers
    Box,
    /// Build the release into dist/: static binaries, an OCI image, completions, man pages, checksums
    Dist {
        /// Only for this architecture
        #[arg(long, value_parser = ["x86_64", "aarch64", "armv7"])]
        only: Option<String>,
    },
    /// Check that the collector compiles for macOS
    Macos,
    /// Install from this repository with stable Rust alone, and run the five basic faults on that binary
    Install,
}

/// For the lab's own command line.
#[derive(clap::Args)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

fn main() -> Result<()> {
    // Not the path at compile time: checkouts that share a target directory share this program.
    let package = std::env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
    // `cargo run` sets these for us. Passed on, they would make build scripts that watch them run again.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_MANIFEST_", "CARGO_PKG_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            // SAFETY: no other thread runs yet.
            unsafe { std::env::remove_var(name) };
        }
    }
    let sh = &Shell::new()?;
    sh.change_dir(Path::new(&package).join(".."));
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    match Task::parse() {
        Task::Demo(passed) => lab::command(sh, Some("demo"), &passed.arguments),
        Task::Chaos(passed) => match &passed.arguments[..] {
            [first, flags @ ..] if first == "vm" => vm::chaos(sh, flags),
            arguments => lab::command(sh, Some("chaos"), arguments),
        },
        Task::Bench(passed) => bench::run(sh, &passed.arguments),
        Task::Lab(passed) => lab::command(sh, None, &passed.arguments),
        Task::Test { filter, skipped } => test(sh, filter.as_deref(), skipped),
        Task::Fuzz { targets, seconds } => fuzz::run(sh, &targets, seconds),
        Task::Lint => lint::run(sh),
        Task::Ebpf => ebpf::commit(sh),
        Task::Dist { only } => dist::build(sh, only.as_deref()).map(drop),
        Task::Macos => dist::check_macos(sh),
        Task::Vm { machine, filters } if machine == "cluster" => {
            cluster::run(sh, filters.first().map(String::as_str))
        }
        Task::Vm { machine, filters } => {
            let _binary = (machine == "slice").then(|| lab::use_release_binary(sh)).transpose()?;
            vm::run(sh, &machine, &filters)
        }
        Task::Box => vagrant::build_box(sh),
        Task::Install => install::check(sh),
    }
}

fn test(sh: &Shell, filter: Option<&str>, runs_skipped: bool) -> Result<()> {
    ebpf::require_current(sh)?;
    if filter.is_none() {
        lint::run(sh)?;
    }
    let suite = prepare_suite(sh)?;
    let skipped = runs_skipped.then_some("--ignored");
    cmd!(sh, "cargo test --locked --workspace --lib --test recorded -- {skipped...} {filter...}").run()?;
    // The release build takes minutes, which only the whole suite wins back.
    let _binary = filter.is_none().then(|| lab::use_release_binary(sh)).transpose()?;
    lab::as_root(sh, &suite)?.args(["--test-threads", LABS_AT_ONCE]).args(skipped).args(filter).run()?;
    if filter.is_none() {
        // The committed programs have passed. These are what today's compiler makes of their source.
        let fresh = ebpf::build(sh)?;
        let binary = ebpf::nettrace_with(sh, &fresh)?;
        let _binary = sh.push_env("NETTRACE_BIN", binary);
        lab::as_root(sh, &suite)?.args(["--test-threads", LABS_AT_ONCE, "kernel::"]).run()?;
    }
    Ok(())
}

fn prepare_suite(sh: &Shell) -> Result<PathBuf> {
    let readers = [
        ("tshark", "tshark"),
        ("tcpdump", "tcpdump"),
        ("chromium", "chromium"),
        ("/usr/lib/python3/dist-packages/junitparser", "python3-junitparser"),
        ("/usr/lib/python3/dist-packages/prometheus_client", "python3-prometheus-client"),
    ];
    debian::provide(sh, &readers)?;
    lab::unpack_packages(sh)?;
    Ok(lab::prepare(sh)?.suite)
}

/// Where downloaded and built tools are kept between checkouts.
fn cache(sh: &Shell) -> Result<PathBuf> {
    let home =
        sh.var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(sh.create_dir(home.context("there is no home directory")?.join("nettrace"))?)
}

fn target_directory(sh: &Shell) -> PathBuf {
    sh.current_dir().join(sh.var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

fn has_program(sh: &Shell, name: &str) -> bool {
    std::env::split_paths(&sh.var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(name).is_file())
}

fn add_to_path(sh: &Shell, directory: &Path) -> Result<()> {
    sh.set_var("PATH", format!("{}:{}", directory.display(), sh.var("PATH")?));
    Ok(())
}

/// The words that go before a command that needs root.
fn sudo(sh: &Shell) -> Result<Option<&'static str>> {
    Ok((cmd!(sh, "id -u").read()? != "0").then_some("sudo"))
}
