//! Small packets pass and large ones vanish, with no ICMP error to tell the sender.

use super::{Case, Cause, CauseRule, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::{new_rules, routing},
    journey::{
        HopKind, Journey,
        sizes::{self, Limit},
    },
    model::{Leg, LinkRole},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::of_the_whole(Of(Cause::Mtu), |case| {
    detect(case).map_or(Vec::new(), |found| found.describe(case))
});

struct BlackHole<'j, 'a> {
    /// The largest size that the narrowest path carries.
    passes: u32,
    /// The full-size probe of that path.
    narrowest: &'j Journey<'a>,
    /// Those of all paths that lose them.
    lost: Vec<&'j Journey<'a>>,
}

fn detect<'j, 'a>(case: &'j Case<'a>) -> Option<BlackHole<'j, 'a>> {
    let paths = sizes::paths(&case.journeys);
    let measured = paths.iter().filter_map(|path| match path.limit() {
        Limit::Between { passes, .. } => Some((path, passes)),
        _ => None,
    });
    let (path, passes) = measured.min_by_key(|(_, passes)| *passes)?;
    let alike = paths.iter().filter(|other| matches!(other.limit(), Limit::Below(_) | Limit::Between { .. }));
    Some(BlackHole { passes, narrowest: path.full, lost: alike.map(|each| each.full).collect() })
}

impl BlackHole<'_, '_> {
    fn describe(&self, case: &Case) -> Vec<Hypothesis> {
        let hypothesis = self.hypothesis(case);
        [&self.narrowest]
            .into_iter()
            .chain(&self.lost)
            .map(|each| hypothesis.clone().explaining(each))
            .collect()
    }

    fn hypothesis(&self, case: &Case) -> Hypothesis {
        let (journey, size, passes) = (self.narrowest, self.narrowest.size(), self.passes);
        let (from, to) = (journey.probe.source.short_label(), case.named(journey.probe.to));
        let what = format!(
            "Connections open, but full-size packets vanish, and no ICMP error tells the sender. From \
             {from} to {to}, packets of up to {passes} bytes pass, and a connection would send {size}."
        );
        let ends = [Some(journey.probe.source.host.as_str()), case.node_of(journey.probe.to.ip())];
        let hypothesis = Hypothesis::elsewhere(Cause::Mtu, what)
            // A check meets one limit on many paths.
            .key((
                (case.setup.mode != crate::recording::Mode::Check)
                    .then_some((&journey.probe.source, journey.probe.to)),
                passes,
                size,
            ))
            .involving(ends.into_iter().flatten())
            .evidence([format!("at {size} bytes, {}", case.describe_end(journey))]);

        if journey.is_egress()
            && routing::route_taken(journey, journey.end()).is_none_or(|route| route.gateway.is_some())
            && journey.is_unanswered_outside()
        {
            let server = journey.destination().ip();
            let headers = if server.is_ipv6() { 60 } else { 40 };
            return with_clamp(case, hypothesis, server, passes.saturating_sub(headers));
        }
        let Some((device, is_tunnel)) = device_to_shrink(journey) else {
            return hypothesis.advice(format!("Set the MTU of the pods' devices to {passes}."));
        };
        let carriers = case.recording.known_hosts().filter(|(name, _)| case.is_node(name));
        let too_wide =
            carriers.filter(|(_, host)| host.netns.link(device).is_some_and(|link| link.mtu > passes));
        let commands = too_wide.map(|(node, _)| {
            let run = format!("ip link set dev {} mtu {passes}", quote(device));
            Proposal::repair(Edits::Device(device.to_owned()), run).on(node)
        });
        let setting = if is_tunnel { "the overlay's MTU" } else { "the nodes' and pods' MTU" };
        hypothesis
            .advice(format!(
                "Raise the MTU of the network between the nodes, or set {setting} to {passes} in the CNI's \
             configuration and recreate the pods."
            ))
            .stopgap(case, "Until then:", commands)
    }
}

/// The tunnel that the packet went into, or else the uplink that it left by.
fn device_to_shrink<'a>(journey: &Journey<'a>) -> Option<(&'a str, bool)> {
    let sent = journey
        .leg(Leg::Request)
        .filter(|hop| hop.kind == HopKind::Transmit && journey.is_in_host_netns(hop));
    let link = sent
        .filter_map(|hop| journey.link(hop))
        .find(|link| matches!(link.role, LinkRole::Tunnel | LinkRole::Uplink))?;
    Some((&link.name, link.role == LinkRole::Tunnel))
}

/// For a limit that lies outside the cluster, where no node's MTU is wrong.
pub fn with_clamp(case: &Case, hypothesis: Hypothesis, server: std::net::IpAddr, mss: u32) -> Hypothesis {
    let advice = format!(
        "The limit lies beyond the nodes' gateway. Raise the MTU there, or have that link send ICMP \
         \"packet too big\". Until then, clamp the MSS for {server} to {mss}, on the gateway or on each \
         node."
    );
    let nodes = case.recording.known_hosts().map(|(name, _)| name).filter(|name| case.is_node(name));
    hypothesis.advice(advice).run(case, nodes.flat_map(|node| new_rules::clamp_mss(case, node, server, mss)))
}
