//! Runs labs in process, mount and network namespaces of their own. However the run ends, the
//! kernel then removes all that it made, and while it lasts it cannot reach this machine's network,
//! nor read its resolver's settings.

use std::{os::unix::process::CommandExt as _, process::Command, sync::Mutex};

use anyhow::{Result, bail, ensure};

use crate::{
    lab::{Lab, Master},
    world::World,
};

const INSIDE: &str = "NETTRACE_LAB_SANDBOX";

/// A script for a new mount namespace. It puts `resolv.conf` and `etc-hosts` of the directory `$1` in place, and
/// runs its other arguments. systemd makes the first a link into `/run`, whose target a sandbox lacks.
pub const MOUNT_RESOLVER: &str = r#"target=$(readlink -m /etc/resolv.conf)
    case $target in /run/*) [ -e "$target" ] || install -D /dev/null "$target";; esac
    mount --bind "$1/resolv.conf" /etc/resolv.conf; mount --bind "$1/etc-hosts" /etc/hosts; shift; exec "$@""#;

/// Starts this program again inside the sandbox, unless it is there already.
pub fn enter() -> Result<()> {
    if std::env::var_os(INSIDE).is_some() {
        return Ok(());
    }
    ensure!(nix::unistd::geteuid().is_root(), "the lab needs root: `cargo xtask` runs it through sudo");
    // The shell stays as the first process, to reap orphans and to end on Ctrl-C.
    let script = format!(
        r#"trap 'exit 130' INT TERM; mount -t tmpfs lab /run; mkdir /run/netns /run/etc
        echo nameserver 127.0.0.1 >/run/etc/resolv.conf; echo 127.0.0.1 localhost >/run/etc/etc-hosts
        sh -ec '{MOUNT_RESOLVER}' sh /run/etc "$@""#
    );
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--mount",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-ec",
        &script,
        "sandbox",
    ]);
    let error =
        unshare.arg(std::env::current_exe()?).args(std::env::args_os().skip(1)).env(INSIDE, "1").exec();
    bail!("cannot run unshare: {error}")
}

/// Control planes that are not in use. One takes seconds to start, and a lab on top of it does not.
static IDLE: Mutex<Vec<Master>> = Mutex::new(Vec::new());

/// Runs `work` in a fresh lab. Call [`enter`] first.
pub fn with_lab<T>(world: World, work: impl FnOnce(&mut Lab) -> Result<T>) -> Result<T> {
    let idle = IDLE.lock().expect("no holder panics").pop();
    let master = idle.map_or_else(start_master, Ok)?;
    let mut lab = Lab::new(master, world);
    let result = lab.build().and_then(|()| work(&mut lab));
    let master = lab.demolish()?;
    IDLE.lock().expect("no holder panics").push(master);
    result
}

/// The same with a control plane of its own, for a lab with so many objects that deleting them would be slow.
pub fn with_large_lab(world: World, work: impl FnOnce(&mut Lab) -> Result<()>) -> Result<()> {
    let mut lab = Lab::new(start_master()?, world);
    let result = lab.build().and_then(|()| work(&mut lab));
    lab.remove();
    result
}

fn start_master() -> Result<Master> {
    Master::start(&format!("lab{:04x}", fastrand::u16(..)))
}
