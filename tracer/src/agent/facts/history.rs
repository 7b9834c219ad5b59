//! What a monitor has kept on this node, whether or not it still runs.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use nettrace_core::{
    history::reading,
    model::{HistoryRequest, NodeHistory, Wanted},
};

use crate::{agent::node_files, store};

const USUAL_DIRECTORY: &str = "/var/lib/nettrace";
/// A live trace looks back no further.
const ONSET_REACH_MS: u64 = 24 * 3_600_000;

fn path_on_node(named: Option<&str>) -> String {
    let own = || std::env::var("NETTRACE_DIR").ok().filter(|path| path.starts_with('/'));
    named.map(str::to_owned).or_else(own).unwrap_or_else(|| USUAL_DIRECTORY.to_owned())
}

/// Where this process finds it, also from a pod.
pub fn directory(named: Option<&str>) -> PathBuf {
    node_files::path(&path_on_node(named))
}

pub fn read(request: &HistoryRequest) -> Result<NodeHistory> {
    let named = request.directory.as_deref();
    anyhow::ensure!(store::has_files(&directory(named)), "no monitor has written to {}", path_on_node(named));
    store::read(&directory(named), request)
}

pub fn failing_for(servers: &[SocketAddr]) -> Result<Option<Duration>> {
    let now_ms = store::unix_ms();
    let since_ms = now_ms.saturating_sub(ONSET_REACH_MS);
    let request =
        HistoryRequest { directory: None, now_ms, since_ms, until_ms: now_ms, wanted: Wanted::Counts };
    Ok(reading::failing_for(&read(&request)?, servers, now_ms))
}
