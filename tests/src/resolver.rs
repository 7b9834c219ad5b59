//! Looks names up as an application does: with the C library's `getaddrinfo`, inside its pod.

use std::{fs, net::IpAddr, path::PathBuf, process::Command};

use anyhow::{Context as _, Result};

use crate::system::{output, patience};

#[derive(Clone)]
pub struct Resolver {
    /// The pod's directory in the lab.
    pub files: PathBuf,
}

impl Resolver {
    /// With musl if the pod's process has it, and else with glibc.
    pub fn resolve(&self, name: &str) -> Result<Vec<IpAddr>> {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--net", "--target", &fs::read_to_string(self.files.join("pid"))?]);
        let musl = self.files.join("resolve");
        if musl.exists() {
            command.arg(musl);
        } else {
            // With a second attempt, a good replica would hide a bad one.
            let options = format!("attempts:1 timeout:{}", patience(2.0).as_secs());
            command.args(["getent", "ahosts"]).env("RES_OPTIONS", options).env_remove("LOCALDOMAIN");
        }
        let found = output(command.arg(name)).with_context(|| format!("cannot resolve {name}"))?;
        let lines = found.lines().filter(|line| line.contains("STREAM"));
        lines.map(|line| Ok(line.split(' ').next().unwrap_or(line).parse()?)).collect()
    }
}
