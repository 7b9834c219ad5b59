//! Gets the lab what it needs, and runs it as root.

use std::{
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, bail};
use xshell::{Cmd, PushEnv, Shell, cmd};

use crate::{add_to_path, debian, kubernetes, sudo, target_directory};

const TOOLS: [(&str, &str); 23] = [
    ("jq", "jq"),
    ("python3", "python3"),
    ("ping", "iputils-ping"),
    ("/etc/services", "netbase"),
    ("/usr/lib/cni/bridge", "containernetworking-plugins"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("iptables-nft", "iptables"),
    ("conntrack", "conntrack"),
    ("ethtool", "ethtool"),
    ("sysctl", "procps"),
    ("nsenter", "util-linux"),
    ("curl", "curl"),
    ("openssl", "openssl"),
    ("dnsmasq", "dnsmasq-base"),
    ("dig", "bind9-dnsutils"),
    ("musl-gcc", "musl-tools"),
    ("tcpdump", "tcpdump"),
    ("haproxy", "haproxy"),
    ("tinyproxy", "tinyproxy-bin"),
    ("sudo", "sudo"),
    ("ssh", "openssh-client"),
    // Unlike OpenSSH's package, this one starts no server on the machine.
    ("dropbear", "dropbear-bin"),
];

/// What sudo must let through.
const VARIABLES: [&str; 16] = [
    "NETTRACE_BASELINE",
    "PATH",
    "LAB_PACKAGES",
    "LAB_OLD_IPTABLES",
    "LAB_FLANNELD",
    "LAB_KUBE_ROUTER",
    "LAB_FELIX",
    "LAB_CALICO_CRDS",
    "NETTRACE_BIN",
    "LAB_SEED",
    "LAB_RECORDINGS",
    "LAB_MACHINE",
    "LAB_KEEP",
    "LAB_ACCEL",
    "LAB_SLOWNESS",
    "NO_COLOR",
];

/// Installed, these would start on this machine or take over its firewall.
const UNPACKED: [&str; 12] = [
    "base-passwd",
    "bird2",
    "coreutils",
    "dash",
    "dbus-daemon",
    "firewalld",
    "grep",
    "mawk",
    "netbase",
    "nginx",
    "sed",
    "ufw",
];

/// For the scenarios that run real firewalls and BGP, or an older iptables.
pub fn unpack_packages(sh: &Shell) -> Result<()> {
    let architecture = &cmd!(sh, "dpkg --print-architecture").read()?;
    sh.set_var("LAB_PACKAGES", debian::unpack_system(sh, &UNPACKED, "bookworm", architecture)?);
    let old = |package: &str| debian::unpack(sh, package, "bullseye", architecture);
    sh.set_var("LAB_OLD_IPTABLES", std::env::join_paths([old("iptables")?, old("libxtables12")?])?);
    Ok(())
}

pub struct Built {
    pub lab: PathBuf,
    pub nettrace: PathBuf,
    pub suite: PathBuf,
}

fn provide_tools(sh: &Shell) -> Result<()> {
    debian::provide(sh, &TOOLS)?;
    add_to_path(sh, &kubernetes::provide(sh)?)
}

pub fn prepare(sh: &Shell) -> Result<Built> {
    provide_tools(sh)?;
    build(cmd!(sh, "cargo build --locked --workspace"), &target_directory(sh).join("debug"))
}

/// The lab's own, without the tests, which would lengthen a first build.
pub fn program(sh: &Shell) -> Result<PathBuf> {
    provide_tools(sh)?;
    cmd!(sh, "cargo build --locked --workspace --bins").run()?;
    Ok(target_directory(sh).join("debug/lab"))
}

/// Has the tests run the release build, unless `NETTRACE_BIN` names another, until the result is dropped.
pub fn use_release_binary(sh: &Shell) -> Result<PushEnv<'_>> {
    if let Some(named) = sh.var_os("NETTRACE_BIN") {
        return Ok(sh.push_env("NETTRACE_BIN", named));
    }
    cmd!(sh, "cargo build --locked --release --package nettrace").run()?;
    Ok(sh.push_env("NETTRACE_BIN", target_directory(sh).join("release/nettrace")))
}

/// Completes and runs a `cargo build` whose results go to that directory.
pub fn build(cargo: Cmd, directory: &Path) -> Result<Built> {
    let messages =
        cargo.args(["--bins", "--test", "suite", "--message-format=json-render-diagnostics"]).read()?;
    let suite = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find(|message| message["target"]["name"] == "suite");
    let suite = suite
        .as_ref()
        .and_then(|suite| suite["executable"].as_str())
        .context("cargo built no test suite")?
        .into();
    Ok(Built { lab: directory.join("lab"), nettrace: directory.join("nettrace"), suite })
}

pub fn as_root<'a>(sh: &'a Shell, program: &Path) -> Result<Cmd<'a>> {
    let variables = VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", sh.var(name).ok()?)));
    let sudo = sudo(sh)?;
    Ok(cmd!(sh, "env {sudo...} env {variables...} {program}").quiet())
}

/// Becomes the lab's program, so that the terminal and the exit status are its own.
pub fn command(sh: &Shell, subcommand: Option<&str>, arguments: &[String]) -> Result<()> {
    // The three faults that the README names need none of those.
    let names_another =
        |word: &String| !word.starts_with('-') && !["firewall", "dns", "ingress"].contains(&word.as_str());
    if arguments
        .first()
        .is_some_and(|first| first == "break" || (subcommand == Some("demo") && names_another(first)))
    {
        unpack_packages(sh)?;
    }
    let lab = program(sh)?;
    bail!("cannot run the lab: {}", Command::from(as_root(sh, &lab)?.args(subcommand).args(arguments)).exec())
}
