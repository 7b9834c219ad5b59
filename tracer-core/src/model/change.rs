//! How the target differs in the API after a trace from what it was before.

use std::{collections::BTreeSet, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Pod, Service, ServicePort};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The Service's or the pod's full name.
    pub object: String,
    /// One that came or went. `None` for a change that bears on every probe.
    pub endpoint: Option<SocketAddr>,
}

impl Change {
    pub fn of_pod(before: &Pod, after: Option<&Pod>) -> Option<Self> {
        let is_same = after
            .is_some_and(|after| (&after.addresses, &after.unready) == (&before.addresses, &before.unready));
        (!is_same).then(|| Self { object: before.full_name(), endpoint: None })
    }

    pub fn of_service(before: &Service, after: Option<&Service>) -> Vec<Self> {
        let change = |endpoint: Option<SocketAddr>| Self { object: before.full_name(), endpoint };
        let handling = |service: &Service| {
            (service.identity().addresses, service.internal_policy, service.external_policy)
        };
        let serving =
            |port: &ServicePort| port.serving().map(|each| each.address).collect::<BTreeSet<SocketAddr>>();
        let of_port = |old: &ServicePort| {
            let mut ports = after.filter(|after| handling(after) == handling(before))?.ports.iter();
            let new = ports.find(|new| {
                (new.protocol, new.port, new.node_port) == (old.protocol, old.port, old.node_port)
            })?;
            let (old, new) = (serving(old), serving(new));
            (old.is_empty() == new.is_empty()).then(|| &old ^ &new)
        };
        let moved: Option<Vec<BTreeSet<SocketAddr>>> = before.ports.iter().map(of_port).collect();
        moved.map_or(vec![change(None)], |moved| moved.into_iter().flatten().map(Some).map(change).collect())
    }
}
