//! Whether the API server is among a trace's sources, and where it runs.

use itertools::Itertools as _;
use nettrace_core::{
    model::{ApiCaller, ControlPlane, Service, Source},
    names::Name,
    recording::Recording,
};

use crate::cluster::Api;

/// Those that call one of the Service's traced ports.
pub fn callers_of(all: Vec<(Name, ApiCaller)>, service: Option<&Service>) -> Vec<ApiCaller> {
    let calls = |(name, caller): &(Name, ApiCaller)| {
        service.is_some_and(|service| {
            *name == Name::of(service) && service.ports.iter().any(|port| port.port == caller.port)
        })
    };
    all.into_iter().filter(calls).map(|(_, caller)| caller).collect()
}

pub async fn find(api: &Api, callers: Vec<ApiCaller>) -> ControlPlane {
    let own = api
        .service_if_any(&Name { namespace: Some("default".to_owned()), name: "kubernetes".to_owned() })
        .await;
    let addresses =
        own.iter().flatten().flat_map(Service::endpoints).map(|each| each.address.ip()).unique().collect();
    ControlPlane { callers, addresses }
}

/// The API servers that run where an agent does.
pub fn sources(recording: &Recording, control_plane: &ControlPlane) -> Vec<Source> {
    let owners = control_plane.addresses.iter().filter_map(|&address| recording.owner(address));
    let live = owners.filter(|owner| recording.is_live(owner.name));
    live.map(|owner| Source::api_server(owner.name.to_owned(), owner.netns.id)).unique().collect()
}
