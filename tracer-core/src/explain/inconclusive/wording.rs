//! A reason in words.

use super::reason::{NextHost, RealTraffic, Reason, Response};
use crate::{case::Case, journey::Journey, words::list};

/// `journey` is any one that has this reason.
pub fn why(case: &Case, journey: &Journey, reason: &Reason) -> String {
    match reason {
        Reason::NotSent { node, error } => format!("{node} could not send them: {error}."),
        Reason::StillUnderWay { node } => {
            format!("The trace on {node} ended before it showed what happened to them.")
        }
        Reason::QueryUnanswered { server } => format!(
            "The query got to the socket of {}, and the DNS server did not answer.",
            case.named(*server)
        ),
        Reason::AnsweredTooLate => "The answer came too late: the probe had already timed out.".to_owned(),
        Reason::PrivateAddress => format!(
            "{} is a private address, which {} may have no route to, so the lack of an answer proves \
             nothing. Call the load balancer or a node's public address, or trace from that network.",
            journey.probe.to.ip(),
            journey.probe.source.label()
        ),
        Reason::PolicyUnread { node, why } => {
            format!(
                "The CNI on {node} dropped them, as it does for a policy. No policy that could be read \
                 explains it, and {why}."
            )
        }
        Reason::RateLimited { node, rule } => format!(
            "A rate limit of the firewall on {node} dropped them ({rule}). Earlier probes had counted \
             against it, so real clients may not be affected."
        ),
        Reason::EventsLost => "The agents missed some kernel events, so the packets may have got further \
                               than was seen. Run it again with a larger --buffer."
            .to_owned(),
        Reason::NodesUnread(_) => {
            format!("The trace ended before the nodes were read: {}.", case.describe_end(journey))
        }
        Reason::LastSeen { node, device, programs, is_reduced, response, .. } => {
            let place = device.map_or(String::new(), |device| format!(" at {device}"));
            let seen = format!("The packets were last seen on {node}{place}{}", case.inside(journey.end()));
            let taker = if programs.is_empty() {
                String::new()
            } else {
                format!(" The TC program {} gets them first there.", list(programs))
            };
            let heard = heard(journey, *response);
            if let Some((_, drop_info)) = journey.drop() {
                format!("{seen}, where they were dropped ({drop_info}).{taker}{heard}")
            } else if *is_reduced {
                format!(
                    "{seen}, where nettrace cannot read kernel memory and so sees only the firewall's \
                     drops.{taker}{heard}"
                )
            } else {
                format!("{seen}, with no drop reported.{taker}{heard}")
            }
        }
        Reason::Left { node, toward, response } => {
            let status = match toward {
                NextHost::Blind(next) | NextHost::Untraced(next) => crate::case::status::of_node(case, next),
                _ => None,
            };
            left(node, *toward)
                + &heard(journey, *response)
                + &status.map_or(String::new(), |status| format!(" {status}"))
        }
        Reason::RealTraffic(reason) => of_real_traffic(case, journey, reason),
    }
}

fn heard(journey: &Journey, response: Option<Response>) -> String {
    match (journey.icmp(), response) {
        (Some(icmp), _) => format!(" {} answered with ICMP {}.", icmp.from, icmp.meaning()),
        (_, Some(Response::Refused)) => {
            " The connection was refused, by the server's host or by a firewall.".to_owned()
        }
        (_, Some(Response::Error(error))) => format!(" The socket said: {error}."),
        _ => String::new(),
    }
}

fn left(node: &str, toward: NextHost) -> String {
    match toward {
        NextHost::Blind(next) => {
            format!("The packets left {node} toward {next}, which is a blind spot: its agent failed.")
        }
        NextHost::Untraced(next) => format!("The packets left {node} toward {next}, which was not traced."),
        NextHost::BehindWireguard(next) => format!(
            "The packets went into WireGuard on {node} and did not come out on {next}, though the two ends' \
             settings agree."
        ),
        NextHost::NotWatching(next) => {
            format!("The packets left {node} toward {next}, whose agent could not see arrivals.")
        }
        NextHost::NoNode { to, gateway } => {
            let through = gateway.map_or(String::new(), |gateway| format!(" through {gateway}"));
            format!("The packets left {node} toward {to}{through}, where there is no agent.")
        }
    }
}

fn of_real_traffic(case: &Case, journey: &Journey, reason: &RealTraffic) -> String {
    let end = case.describe_end(journey);
    match *reason {
        RealTraffic::Reset { server, first_seen_on } => format!(
            "Connections are reset by a packet with the address of {}, which did not come from any traced \
             node. It was first seen on {first_seen_on}.",
            case.named(server)
        ),
        RealTraffic::Forgotten { server, translator } => format!(
            "{} resets packets of connections that it does not know. Either it has restarted, or \
             {translator} has lost their conntrack entries and translated them as new connections.",
            case.named(server)
        ),
        RealTraffic::LostIfLarge { node } => format!(
            "Large packets leave {node} and do not arrive, and only smaller ones do. A trace measures the \
             largest that passes."
        ),
        RealTraffic::Unanswered { server, .. } => {
            format!(
                "New connections to {} get no SYN-ACK from it, and no drop was seen: {end}.",
                case.named(server)
            )
        }
        RealTraffic::NodesUnread(_) => format!("The watch ended before the nodes were read: {end}."),
        RealTraffic::NoRuleMatched(_) => format!("nettrace could not see why: {end}."),
    }
}
