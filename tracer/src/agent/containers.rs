//! Docker's and Podman's running containers, as their own commands list them.

use std::{os::unix::fs::MetadataExt as _, path::Path};

use anyhow::{Context as _, Result, bail};
use itertools::Itertools as _;
use nettrace_core::{model::NetnsId, names};

use super::node_files;

/// The context `default` is this machine's daemon, whichever the user has chosen.
const RUNTIMES: [&[&str]; 2] = [&["docker", "--context=default"], &["podman"]];
/// A daemon that hangs must not hold up the trace.
const SECONDS: &str = "3";

struct Container {
    name: String,
    id: String,
    pid: u32,
}

fn of_runtime(runtime: &[&str]) -> Result<Vec<Container>> {
    let run = |arguments: &[&str]| node_files::run("timeout", &[&[SECONDS], runtime, arguments].concat());
    let ids = run(&["ps", "--quiet"])?;
    if ids.trim().is_empty() {
        return Ok(Vec::new());
    }
    let inspect = ["container", "inspect", "--format", "{{.Name}} {{.Id}} {{.State.Pid}}"];
    let lines = run(&inspect.into_iter().chain(ids.split_whitespace()).collect_vec())?;
    let containers = lines.lines().filter_map(|line| {
        let (name, id, pid) = line.split_whitespace().collect_tuple()?;
        Some(Container {
            name: name.trim_start_matches('/').to_owned(),
            id: id.to_owned(),
            pid: pid.parse().ok()?,
        })
    });
    Ok(containers.collect())
}

/// By its name, or by the start of its id.
pub fn pid_of(name: &str) -> Result<u32> {
    let (lists, errors): (Vec<Vec<Container>>, Vec<anyhow::Error>) =
        RUNTIMES.into_iter().map(of_runtime).partition_result();
    if lists.is_empty() {
        let errors = errors.iter().map(|error| format!("{error:#}").replace("timeout failed: ", ""));
        bail!("neither docker nor podman lists its containers: {}", errors.format("; "));
    }
    let all = lists.iter().flatten().collect_vec();
    let by_id = || all.iter().filter(|each| each.id.starts_with(name)).exactly_one().ok();
    let found = all.iter().find(|each| each.name == name).or_else(by_id);
    found.map(|container| container.pid).with_context(|| {
        format!(
            "no running container has that name or id{}",
            names::suggestion(name, all.iter().map(|each| each.name.as_str()))
        )
    })
}

pub fn namespaces() -> Vec<(String, NetnsId)> {
    let all = RUNTIMES.into_iter().flat_map(of_runtime).flatten();
    let placed = all.filter_map(|Container { name, pid, .. }| {
        let file = std::fs::metadata(Path::new("/proc").join(pid.to_string()).join("ns/net")).ok()?;
        Some((name, NetnsId(file.ino().try_into().ok()?)))
    });
    placed.collect()
}
