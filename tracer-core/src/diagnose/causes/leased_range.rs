//! A node has leased a new pod range from the CNI, and its bridge and pods still have the old one.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    case::routing,
    journey::{Journey, needs::Need},
    model::LinkRole,
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::LeasedRange, Endings::ANY, |case, journey| {
    Some(explain(case, journey)?.into())
})
.needs(&[Need::Networks]);

fn explain(case: &Case, journey: &Journey) -> Option<Hypothesis> {
    let hop = *routing::routed_at(journey).last()?;
    let to = hop.packet.flow.destination.ip();
    let owner = case.recording.owner(to).filter(|owner| owner.is_pod() && owner.name != hop.node)?;
    let bridge = routing::device_to_pod(owner.host, to).filter(|link| link.role == LinkRole::Bridge)?;
    let used = bridge.addresses.iter().find(|own| own.contains(&to))?.trunc();
    let tunnels = owner.host.netns.links_as(LinkRole::Tunnel).flat_map(|link| &link.addresses);
    let routes = &case.network(hop)?.routes;
    // The range that the others route to it is named after its tunnel's address.
    let leased = tunnels
        .filter(|own| own.addr().is_ipv6() == to.is_ipv6() && !used.contains(&own.addr()))
        .find_map(|own| {
            routes.iter().find(|route| {
                route.gateway == Some(own.addr())
                    && route.prefix.contains(&own.addr())
                    && !route.prefix.contains(&to)
            })
        })?;
    if routes.iter().any(|route| route.prefix == used) {
        return None;
    }
    let (node, name) = (owner.name, &bridge.name);
    let what = format!(
        "the pods have addresses in {used}, and the CNI has given the node {}. No other node has a route to \
         them.",
        leased.prefix
    );
    Some(
        Hypothesis::on(node, Cause::CidrMismatch, what)
            .key(used)
            .evidence([
                format!("{name} on {node} is in {used}, and {} has the route `{leased}`", hop.node),
                case.describe_end(journey),
            ])
            .inferred()
            .advice(format!(
                "Drain {node}, delete {name} and restart its container runtime, so that its pods get \
                 addresses in the new range. A route to the old one would break once another node leases it."
            )),
    )
}
