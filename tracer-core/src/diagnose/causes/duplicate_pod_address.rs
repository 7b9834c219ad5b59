//! Two pods have one address, so each gets the other's packets.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    model::{Link, Netns},
    words::{list, quote},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::DuplicateAddress), Endings::ANY, |case, journey| {
    let ends = [journey.destination().ip(), journey.hops[0].packet.flow.source.ip()];
    ends.into_iter()
        .find_map(|address| {
            detect(case, address)
                .map(|holders| describe(case, address, &holders))
                .or_else(|| with_a_node(case, address))
        })
        .map(Into::into)
});

/// Both answer ARP there, so a probe that gets through has only been lucky.
pub const ON_ONE_BRIDGE: CauseRule = CauseRule::of_the_whole(Of(Cause::DuplicateAddress), |case| {
    let addresses = case.journeys.iter().map(|journey| journey.destination().ip()).unique();
    let found = addresses.filter_map(|address| Some((address, detect(case, address)?)));
    let share_a_bridge = |holders: &[Holder]| {
        !holders
            .iter()
            .filter_map(|(node, _, port)| Some((node, &port.bridge_port.as_ref()?.bridge)))
            .all_unique()
    };
    found
        .filter(|(_, holders)| share_a_bridge(holders))
        .map(|(address, holders)| describe(case, address, &holders))
        .collect()
});

/// A node, a pod's namespace, and its port.
type Holder<'a> = (&'a str, &'a Netns, &'a Link);

fn detect<'a>(case: &Case<'a>, address: IpAddr) -> Option<Vec<Holder<'a>>> {
    // Other containers, such as Docker's, have the same addresses on every node.
    case.cluster().pod_with(address)?;
    let holders = case.recording.known_hosts().flat_map(|(name, host)| {
        let pods = host.pods.iter().filter(move |pod| pod.has(address));
        pods.filter_map(move |pod| Some((name, pod, host.port_of(pod.id).filter(|port| port.carrier)?)))
    });
    Some(holders.collect_vec()).filter(|holders| holders.len() > 1)
}

fn describe(case: &Case, address: IpAddr, holders: &[Holder]) -> Hypothesis {
    let pods = case.cluster().pods.iter().filter(|pod| !pod.host_network && pod.addresses.contains(&address));
    let pods = pods.unique_by(|pod| pod.full_name()).collect_vec();
    let unlisted =
        (pods.len() < holders.len()).then(|| "a sandbox that the API does not list with it".to_owned());
    let names = list(pods.iter().map(|pod| format!("pod {}", pod.full_name())).chain(unlisted));
    let what = format!("{names} have the same address, {address}. Packets for one go to the other.");
    let hypothesis = match holders.iter().map(|(node, ..)| *node).all_equal_value() {
        Ok(node) => Hypothesis::on(node, Cause::DuplicateAddress, what),
        Err(_) => Hypothesis::elsewhere(Cause::DuplicateAddress, format!("On different nodes, {what}"))
            .involving(holders.iter().map(|(node, ..)| *node)),
    };
    let delete =
        pods.last().map(|pod| case.kubectl(&pod.namespace, &format!("delete pod {}", quote(&pod.name))));
    hypothesis
        .key(address)
        .evidence(
            holders.iter().map(|(node, pod, port)| {
                format!("on {node}, {} behind {} has {address}", pod.path, port.name)
            }),
        )
        .advice(format!(
            "Recreate one of them, for example with `{}`. The CNI has handed the address out twice, so \
             check that its record of addresses (for host-local, /var/lib/cni/networks) was not wiped, and \
             that no two nodes have one pod range.",
            delete.unwrap_or_default()
        ))
}

fn with_a_node(case: &Case, address: IpAddr) -> Option<Hypothesis> {
    let pod = case.cluster().pod_with(address)?;
    case.recording.host(pod.node.as_ref()?)?.pod_with(address)?;
    let (node, link) = case.recording.known_hosts().find_map(|(name, host)| {
        Some((name, host.netns.link_with(address).filter(|_| case.is_node(name))?))
    })?;
    let what = format!(
        "pod {} has the address {address}, which the node itself has on {}. The node keeps the packets that \
         are meant for the pod.",
        pod.full_name(),
        link.name
    );
    let delete = case.kubectl(&pod.namespace, &format!("delete pod {}", quote(&pod.name)));
    let hypothesis = Hypothesis::on(node, Cause::DuplicateAddress, what)
        .key(address)
        .evidence([format!("both the pod and {} have {address}", link.name)]);
    Some(hypothesis.advice(format!(
        "Recreate the pod, for example with `{delete}`, and take that address out of what the CNI hands out."
    )))
}
