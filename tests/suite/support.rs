//! What several groups of tests need.

use std::{path::PathBuf, process::Command, thread::ScopedJoinHandle};

use anyhow::Result;
use nettrace_lab::{
    lab::Lab,
    system::{Netns, built, output},
};

/// The binary as an ordinary user, from a copy that such a user can reach.
pub fn as_nobody(lab: &Lab, from: &Netns, arguments: &str) -> Result<Command> {
    let copy = lab.master.directory.join("nettrace");
    if !copy.exists() {
        // Not from this process: another thread's child could inherit the open file, and keep it busy.
        output(Command::new("install").arg(built("nettrace")?).arg(&copy))?;
    }
    let mut command = from.command("setpriv");
    command
        .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
        .arg(copy)
        .args(arguments.split_whitespace());
    command.env("KUBECONFIG", lab.kubeconfig());
    Ok(command)
}

/// With this role of the cluster's and no other permission. It lasts as long as the lab.
pub fn as_user_with(lab: &mut Lab, rules: &serde_json::Value, arguments: &str) -> Result<Command> {
    let kubeconfig = lab.kubeconfig_with(rules)?;
    let mut command = lab.nettrace_everywhere(arguments)?;
    command.env("KUBECONFIG", kubeconfig);
    Ok(command)
}

pub fn without_api(command: &mut Command) -> &mut Command {
    command.env("KUBECONFIG", "/nonexistent")
}

/// A directory for `PATH`, with shell scripts of these names.
pub fn programs(lab: &Lab, directory: &str, scripts: &[(&str, &str)]) -> Result<PathBuf> {
    let directory = lab.master.directory.join(directory);
    for (name, script) in scripts {
        let mut install = lab.netns("client").command("sh");
        output(
            install
                .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" | install -D /dev/stdin "$2""#, "sh", script])
                .arg(directory.join(name)),
        )?;
    }
    Ok(directory)
}

pub fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
