//! The real packets that were dropped while a trace followed a proxy's or the API server's connections.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{classifier, failure_counts::Meaning, observations};
use crate::{
    journey::Journey,
    model::{Point, Sighting, Symptom},
    recording::{Observation, Recording},
};

const MAX_DROPS: usize = 4;

/// One for each place and server, of the packets whose client `is_wanted`.
pub fn of(recording: &Recording, is_wanted: impl Fn(SocketAddr) -> bool) -> Vec<Observation> {
    let traffic = &recording.steps.traffic;
    let drops = traffic.iter().filter(|(host, each)| {
        matches!(each.point, Point::Drop(_))
            && matches!(classifier::meaning(recording, host, each), Meaning::Failure(_))
    });
    let observation = |(host, drop): &(String, Sighting)| {
        let alike =
            traffic.iter().filter(|(_, each)| (each.probe, each.packet.leg) == (drop.probe, drop.packet.leg));
        let sightings = alike.cloned().collect_vec();
        sightings.iter().any(|(_, each)| is_wanted(observations::ends(each.packet).0)).then_some(())?;
        let observation = observations::of(Symptom::Dropped, sightings)?;
        // A later try of the same packet may have got through.
        let ends_there =
            Journey::seen(recording, &observation).drop().is_some_and(|(hop, _)| hop.node == host);
        ends_there.then_some(observation)
    };
    let place = |(host, drop): &&(String, Sighting)| {
        let (client, server) = observations::ends(drop.packet);
        (host.clone(), drop.netns, client.ip(), server)
    };
    drops.unique_by(place).filter_map(observation).take(MAX_DROPS).collect()
}

/// The addresses of the pods that answer for others: the controller's, and those of clients that have a proxy.
pub fn proxies(recording: &Recording) -> Vec<IpAddr> {
    let steps = &recording.steps;
    let cluster = recording.setup.as_ref().map(|setup| &setup.subject.cluster);
    let clusters = cluster
        .into_iter()
        .chain(recording.sealed.iter().filter_map(|part| Some(&part.setup.as_ref()?.subject.cluster)));
    let is_controller = |name: String| {
        steps.routing.iter().flat_map(|routing| &routing.controller).any(|(own, _)| *own == name)
    };
    let controller = clusters.flat_map(|cluster| &cluster.pods).filter(|pod| is_controller(pod.full_name()));
    let meshed = steps.as_proxy.keys().filter_map(|(host, netns)| recording.host(host)?.netns(*netns));
    let meshed = meshed.flat_map(|netns| netns.addresses().map(|own| own.addr()));
    controller.flat_map(|pod| pod.addresses.iter().copied()).chain(meshed).unique().collect()
}
