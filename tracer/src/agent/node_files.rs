//! The node's files and programs, which in a pod are not this process's own.

use std::{
    ffi::CString,
    fs,
    io::ErrorKind,
    os::unix::{fs::MetadataExt as _, process::CommandExt as _},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context as _, Result, bail, ensure};
use itertools::Itertools as _;
use nix::{
    sys::{prctl::set_pdeathsig, signal::Signal},
    unistd::{chdir, chroot},
};

/// After `PATH`: some users' lacks the usual ones, and k3s brings its own iptables.
const EXTRA_PATH: &str = "/usr/sbin:/sbin:/usr/bin:/bin:/var/lib/rancher/k3s/data/current/bin/aux";

/// Unlike a debug pod's `/host`, the first process's root has every mount, and every host-PID pod has it.
static ROOT: LazyLock<&Path> = LazyLock::new(|| {
    let first = Path::new("/proc/1/root");
    if is_foreign(first) { first } else { Path::new("/") }
});

/// For nodes that have no firewall tools of their own, such as Talos.
static PROXY_ROOT: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let here = fs::read_link("/proc/self/ns/net").ok();
    let is_proxy = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "kube-proxy\n")
            && fs::read_link(process.join("ns/net")).ok() == here
            && may_run_as_root(process)
    };
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    processes.filter(is_proxy).map(|process| process.join("root")).find(|root| is_foreign(root))
});

fn is_foreign(root: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(root).is_some_and(|found| Some(found) != identity(Path::new("/")))
}

/// Any pod can call itself kube-proxy. Only one that is as privileged as we are lends its programs.
fn may_run_as_root(process: &Path) -> bool {
    fs::read_link(process.join("ns/user")).ok() == fs::read_link("/proc/self/ns/user").ok()
        && super::privileges::missing_from(process).is_ok_and(|missing| missing.is_empty())
}

/// Where this process finds one of the node's absolute paths.
pub fn path(on_node: &str) -> PathBuf {
    ROOT.join(on_node.trim_start_matches('/'))
}

/// Runs the node's own program, in the calling thread's network namespace, and returns its output.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let path = std::env::var("PATH").into_iter().chain([EXTRA_PATH.to_owned()]).join(":");
    let roots = std::iter::once(*ROOT).chain(std::iter::once_with(|| PROXY_ROOT.as_deref()).flatten());
    for root in roots {
        let mut command = Command::new(program);
        command.args(arguments).env("PATH", &path).stdin(Stdio::null());
        let foreign = (root != Path::new("/"))
            .then(|| CString::new(root.as_os_str().as_encoded_bytes()))
            .transpose()?;
        let prepare = move || {
            // One that hangs must not outlive the agent.
            set_pdeathsig(Signal::SIGKILL)?;
            Ok(foreign.as_deref().map_or(Ok(()), |root| chroot(root).and_then(|()| chdir(c"/")))?)
        };
        // SAFETY: the closure makes three system calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        let output = match command.output() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            output => output.with_context(|| format!("cannot run {program}"))?,
        };
        ensure!(
            output.status.success(),
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    bail!("the node has no {program}")
}
