//! Runs the test suite under QEMU, on kernels and processors that this machine's are not.

mod boot;
mod userland;

use std::{collections::VecDeque, sync::Mutex, thread};

use anyhow::{Context as _, Result, ensure};
use xshell::Shell;

use self::boot::{Guest, Job};
use crate::toolchain::Architecture;

#[derive(Clone, Copy)]
struct Machine {
    name: &'static str,
    architecture: Architecture,
    /// Debian's release, and its package.
    kernel: (&'static str, &'static str),
    /// For the kernel's command line.
    flags: &'static str,
    /// Patterns for the names of the tests that run on it.
    tests: &'static str,
}

/// Each takes about 3 GiB with its control plane.
const MOST_AT_ONCE: usize = 3;

macro_rules! on_any_kernel {
    () => {
        "founding::*::iptables-nft founding::a::iptables-legacy founding::a::nftables founding::*::ipvs \
         catalogue:: vm:: watch::connection-reset watch::conntrack-clash watch::healthy docker:: \
         edge::tls-wrong-name edge::mesh-"
    };
}
const EVERYTHING: &str = concat!(on_any_kernel!(), " since_5_18::");
const FOUNDING: &str = "founding::*::iptables-nft vm::doctor";

const BOOKWORM: Machine = Machine {
    name: "6.1",
    architecture: Architecture::X86_64,
    kernel: ("bookworm", "linux-image-amd64"),
    flags: "",
    tests: EVERYTHING,
};
const OLDEST: Machine =
    Machine { name: "5.10", kernel: ("bullseye", "linux-image-amd64"), tests: on_any_kernel!(), ..BOOKWORM };
const NEWEST: Machine = Machine { name: "6.12", kernel: ("trixie", "linux-image-amd64"), ..BOOKWORM };

/// CI waits for the slower of the two, so they share the data paths out.
const SLICE: [Machine; 2] = [
    Machine {
        tests: "founding::b::ipvs vm::wireguard-allowed-ips vm::doctor vm::a_watch vm::every_program",
        ..OLDEST
    },
    Machine {
        tests: "vm::ovn::stale_balancer founding::a::iptables-nft vm::doctor watch::connection-reset",
        ..NEWEST
    },
];

const MATRIX: [Machine; 7] = [
    OLDEST,
    BOOKWORM,
    NEWEST,
    Machine {
        name: "arm64",
        architecture: Architecture::AARCH64,
        kernel: ("bookworm", "linux-image-arm64"),
        flags: "",
        tests: FOUNDING,
    },
    Machine {
        name: "armv7",
        architecture: Architecture::ARMV7,
        kernel: ("bookworm", "linux-image-armmp"),
        flags: "",
        tests: FOUNDING,
    },
    Machine { name: "no-btf", flags: "hidden=/sys/kernel/btf", tests: FOUNDING, ..BOOKWORM },
    Machine { name: "lockdown", flags: "lockdown=confidentiality", tests: FOUNDING, ..BOOKWORM },
];

fn named(name: &str) -> Result<Machine> {
    let names = MATRIX.map(|machine| machine.name).join(", ");
    let found = MATRIX.into_iter().find(|machine| machine.name == name);
    found.with_context(|| {
        format!("there is no guest {name}. The choices are {names}, matrix, slice and cluster")
    })
}

pub fn bench(sh: &Shell, flags: &[String]) -> Result<()> {
    let flags = flags.join(" ");
    // A guest borrows one control plane, and each part needs a fresh one.
    let [attach, trace, overhead] = ["attach", "trace", "overhead"].map(|part| format!("{part} {flags}"));
    for (job, processors) in [(Job::Bench(&attach), 2), (Job::Bench(&trace), 2), (Job::Counted(&overhead), 1)]
    {
        ensure!(boot::prepare(sh, &BOOKWORM, &job, processors)?.passes()?, "the benchmark failed");
    }
    Ok(())
}

pub fn chaos(sh: &Shell, flags: &[String]) -> Result<()> {
    ensure!(
        boot::prepare(sh, &BOOKWORM, &Job::Chaos(&flags.join(" ")), 2)?.passes()?,
        "a diagnosis was wrong"
    );
    Ok(())
}

pub fn run(sh: &Shell, choice: &str, filters: &[String]) -> Result<()> {
    ensure!(
        Architecture::X86_64.is_native(),
        "the guests borrow this machine's programs, which must be for x86_64"
    );
    let machines: Vec<Machine> = match choice {
        "matrix" => MATRIX.into(),
        "slice" => SLICE.into(),
        names => names.split(',').map(named).collect::<Result<_>>()?,
    };

    // A guest seldom keeps two processors busy, so several guests get one each.
    let cores = thread::available_parallelism()?.get();
    let at_once = cores.min(machines.len()).min(MOST_AT_ONCE);
    let prepare = |machine: &Machine| {
        let tests = if filters.is_empty() { machine.tests.to_owned() } else { filters.join(" ") };
        boot::prepare(sh, machine, &Job::Tests(&tests), (cores / at_once).min(2))
    };
    let waiting = Mutex::new(machines.iter().map(prepare).collect::<Result<VecDeque<Guest>>>()?);
    let next = || waiting.lock().expect("no holder panics").pop_front();
    let work = || -> Result<Vec<&str>> {
        let mut failed = Vec::new();
        while let Some(mut guest) = next() {
            if !guest.passes()? {
                failed.push(guest.name);
            }
        }
        Ok(failed)
    };
    let failed = thread::scope(|scope| {
        let workers: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().expect("no worker panics")).collect::<Result<Vec<_>>>()
    })?
    .concat();
    ensure!(failed.is_empty(), "tests failed on {}", failed.join(", "));
    Ok(())
}
