//! Reads what the API knows of the CNI, once something has failed.

use anyhow::Result;
use nettrace_core::{
    plan,
    recording::{Entry, Recording},
};

use super::Fleet;
use crate::cluster::Api;

/// The objects come first, since they decide which nodes' agents are in question.
pub async fn read(fleet: &mut Fleet, api: &Api) -> Result<()> {
    let wanted = of_open_cases(&fleet.recording, plan::cni::objects);
    if wanted.has_policy_drop || !wanted.kinds.is_empty() {
        let service = fleet.recording.setup.as_ref().and_then(|setup| setup.subject.service.clone());
        let cni = api.cni_objects(&wanted, service.as_ref()).await;
        fleet.record(Entry::Cni(Box::new(cni)))?;
    }
    let nodes = of_open_cases(&fleet.recording, plan::cni::nodes);
    if nodes.is_empty() { Ok(()) } else { fleet.record(Entry::Cni(Box::new(api.system_pods(nodes).await))) }
}

fn of_open_cases<T>(recording: &Recording, read: fn(&[&Recording]) -> T) -> T {
    let parts = recording.open_parts();
    read(&if parts.is_empty() { vec![recording] } else { parts.iter().collect() })
}
