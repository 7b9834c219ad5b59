//! A reset in the server's name ended a connection that neither side had begun to close.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    journey::{HopKind, Journey},
    model::{Leg, LinkRole},
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let first = journey.leg(Leg::Reply).next()?;
    let (flow, node) = (first.packet.flow, first.node);
    let (server, client) = (case.named(flow.source), case.named(flow.destination));
    let owner = case.recording.owner(flow.source.ip());
    let came_in = first.kind == HopKind::Receive
        && journey.link(first).is_some_and(|link| link.role == LinkRole::Uplink);
    let hypothesis = match owner {
        Some(owner) if owner.name == node && owner.netns.id == first.netns => {
            Hypothesis::on(node, Cause::ConnectionReset, format!("the server on {server} resets open connections."))
                .key(flow.source.port().to_string())
                .evidence([format!("the reset for {client} came from the server's own socket, or for want of one")])
                .advice("The network is not at fault. The server exits, is killed, or closes connections before it has read all that was sent. Read its log, and look for restarts and for a time-out or size limit that is too low.")
        }
        Some(owner) if came_in && owner.name != node && case.recording.saw_everything(owner.name) => Hypothesis::elsewhere(
            Cause::ConnectionReset,
            format!("Something between {} and {node} resets open connections in the name of {server}.", owner.name),
        )
        .key("between")
        .involving([owner.name, node])
        .evidence([format!("the reset for {client} reached {node}, and never left {}", owner.name)])
        .advice("Look for a firewall or load balancer between them that ends idle or long connections, and raise its time-out or send keep-alives."),
        None if case.node_of(flow.source.ip()).is_none() && came_in => Hypothesis::elsewhere(
            Cause::ConnectionReset,
            format!("Open connections to {server} are reset from outside the cluster, by that server or by something on the way."),
        )
        .involving([node])
        .evidence([format!("the reset for {client} came in on {node}")])
        .advice("Read that server's log. If it closed nothing, look for a NAT gateway or firewall that forgets idle connections, and send keep-alives."),
        _ => return None,
    };
    hypothesis.found()
}
