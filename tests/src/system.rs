//! Namespaces, processes and waiting.

use std::{
    fs::File,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use nix::{
    sched::{CloneFlags, setns},
    sys::{
        signal::{Signal, kill},
        wait::{WaitStatus, waitpid},
    },
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

/// Stretches a time limit by `LAB_SLOWNESS`, which an emulated machine sets.
pub fn patience(seconds: f64) -> Duration {
    Duration::from_secs_f64(
        seconds * std::env::var("LAB_SLOWNESS").ok().and_then(|factor| factor.parse().ok()).unwrap_or(1.0),
    )
}

/// Tries until it succeeds, and after half a minute gives up with the last error.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            // The pause grows, so that the tries do not starve what they wait for.
            Err(_) if start.elapsed() < patience(30.0) => {
                std::thread::sleep((start.elapsed() / 3).clamp(patience(0.06), patience(0.3)));
            }
            result => return result.with_context(|| format!("gave up waiting until {what}")),
        }
    }
}

/// Standard output, or an error with all that the command said.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{:?} failed: {err}{out}", command.get_args().collect::<Vec<_>>());
    Ok(out.into_owned())
}

/// One of this workspace's programs, from the directory that the running one was built into.
pub fn built(name: &str) -> Result<PathBuf> {
    if let Some(path) = std::env::var_os("NETTRACE_BIN").filter(|_| name == "nettrace") {
        return Ok(path.into());
    }
    let running = std::env::current_exe()?;
    let found =
        running.ancestors().skip(1).take(2).map(|directory| directory.join(name)).find(|path| path.is_file());
    found.with_context(|| format!("{name} is not built: use `cargo xtask`"))
}

/// The name that `cargo xtask vm` gave the guest that this runs in.
pub fn guest() -> Result<String> {
    std::env::var("LAB_MACHINE")
        .context("this changes the whole machine, so it runs only under `cargo xtask vm`")
}

/// A sysctl of the whole machine, which gets its old value back when this is dropped.
pub struct MachineSetting {
    path: PathBuf,
    before: String,
}

impl MachineSetting {
    pub fn change(name: &str, value: impl std::fmt::Display) -> Result<Self> {
        guest()?;
        let path = Path::new("/proc/sys").join(name);
        let before = std::fs::read_to_string(&path)?;
        std::fs::write(&path, value.to_string())?;
        Ok(Self { path, before })
    }
}

impl Drop for MachineSetting {
    fn drop(&mut self) {
        let _ = std::fs::write(&self.path, &self.before);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Netns(pub String);

impl Netns {
    pub fn create(name: String) -> Result<Self> {
        output(Command::new("ip").args(["netns", "add", &name]))?;
        Ok(Self(name))
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/run/netns").join(&self.0)
    }

    /// With a bare environment: a proxy variable would send API traffic elsewhere.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        // Given a bare name and another PATH, the standard library would fork this large process.
        let mut command = Command::new("/usr/bin/nsenter");
        command.arg(format!("--net={}", self.path().display())).arg(program).env_clear();
        command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()));
        // As on a real node, all that writes its legacy tables shares one lock, and other nodes do not.
        command.env("XTABLES_LOCKFILE", format!("/run/xtables-{}.lock", self.0));
        // The lab's Go programs are short-lived, and would spend much of their time collecting garbage.
        command.env("GOGC", "400");
        command
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        output(self.command("sh").args(["-ec", script]))
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            setns(File::open(self.path())?, CloneFlags::CLONE_NEWNET)?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn delete(&self) {
        let _ = output(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

/// A process of the lab. It may outlive the command that started it, so it is known by its id and
/// its start time, which together are never another's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Daemon {
    pid: i32,
    started: Option<String>,
}

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::create(log)?;
        let pid = command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()?
            .id()
            .cast_signed();
        Ok(Self { pid, started: start_time(pid) })
    }

    pub const fn pid(&self) -> i32 {
        self.pid
    }

    pub fn signal(&self, signal: Signal) {
        if self.started.is_some() && start_time(self.pid) == self.started {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }

    pub fn stop(&self) {
        let _ = self.end(Signal::SIGKILL);
    }

    /// Its exit code, unless the signal itself has ended it.
    pub fn end(&self, signal: Signal) -> Result<Option<i32>> {
        self.signal(signal);
        let status = waitpid(Pid::from_raw(self.pid), None)?;
        Ok(if let WaitStatus::Exited(_, code) = status { Some(code) } else { None })
    }
}

fn start_time(pid: i32) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(19).map(str::to_owned)
}
