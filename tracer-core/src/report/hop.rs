//! What a hop is called, in JSON and in words.

use crate::{
    case::{Case, translator},
    journey::{Hop, HopKind, Journey, Translation, netfilter_hook, rules},
    model::{Aim, Encapsulation, Leg, Protocol},
};

/// The fixed name, and the word for people.
pub fn names(journey: &Journey, hop: &Hop) -> (&'static str, &'static str) {
    match hop.kind {
        _ if journey.enters_wireguard(hop) => ("encap", Encapsulation::Wireguard.name()),
        _ if journey.leaves_wireguard(hop) => ("decap", "unwrapped"),
        HopKind::Send => ("send", "sent"),
        HopKind::Receive => ("receive", "received"),
        HopKind::Transmit => ("transmit", "left"),
        HopKind::Translate(Translation::Dnat, _) => ("dnat", "DNAT"),
        HopKind::Translate(Translation::Snat, _) => ("snat", "SNAT"),
        HopKind::Translate(Translation::UndoDnat, _) => ("undo-dnat", "undo DNAT"),
        HopKind::Translate(Translation::UndoSnat, _) => ("undo-snat", "undo SNAT"),
        HopKind::Flood => ("flood", "flooded"),
        HopKind::Encap => ("encap", hop.packet.tunnel.map_or("wrapped", |tunnel| tunnel.kind.name())),
        HopKind::Decap => ("decap", "unwrapped"),
        HopKind::Deliver => ("deliver", "delivered"),
        HopKind::Drop(_) => ("drop", "DROPPED"),
        HopKind::Netfilter(_) => ("netfilter", "netfilter"),
        HopKind::Confirm => ("conntrack", "conntrack"),
        HopKind::Forward => ("forward", "forwarded"),
        HopKind::NoRoute => ("no-route", "no route"),
        HopKind::NeighbourWait => ("neighbour-wait", "neighbour"),
        HopKind::NeighbourFailed => ("neighbour-failed", "neighbour"),
    }
}

pub fn detail(case: &Case, journey: &Journey, hop: &Hop) -> String {
    let flow = hop.packet.flow;
    let rule = rules::printed(journey, hop);
    let by = rule.as_ref().map(|rule| format!("{} ({})", rule.chain, rule.backend));
    let by = by.or_else(|| translator(journey, hop)).map_or(String::new(), |by| format!("  {by}"));
    if let Some(icmp) = hop.packet.icmp {
        return format!("ICMP {}, {} -> {}", icmp.meaning(), icmp.from, icmp.to);
    }
    match hop.kind {
        HopKind::Send => match journey.question() {
            Some(question) => format!("{flow} {} {} {}", flow.protocol, question.record, question.name),
            None if matches!(journey.probe.aim, Aim::Reply(_)) => format!("{flow} SYN-ACK"),
            None => format!("{flow} {}", if flow.protocol == Protocol::Tcp { "SYN" } else { "UDP" }),
        },
        HopKind::Translate(Translation::Dnat | Translation::UndoSnat, _) => {
            format!("-> {}{by}", case.named(flow.destination))
        }
        HopKind::Translate(..) => format!("from {}{by}", flow.source),
        HopKind::Encap => hop.packet.tunnel.map_or(String::new(), |tunnel| {
            let (from, to) = (tunnel.flow.source.ip(), tunnel.flow.destination);
            match tunnel.vni {
                Some(vni) => format!("{from} -> {} vni {vni}", case.named(to)),
                None => format!("{from} -> {}{}", to.ip(), case.whose(to.ip())),
            }
        }),
        HopKind::Drop(drop_info) => match rule {
            Some(rule) => format!("{} {} ({})", rule.chain, rule.text, rule.backend),
            None => drop_info.to_string(),
        },
        HopKind::Deliver if hop.packet.leg == Leg::Request => {
            format!("to the socket of {}", flow.destination)
        }
        HopKind::Netfilter(hook) => netfilter_hook(hook).to_owned(),
        HopKind::Flood => "to every port, and none took it".to_owned(),
        HopKind::Confirm => "new entry".to_owned(),
        HopKind::NeighbourWait => "asking for the next hop's address".to_owned(),
        HopKind::NeighbourFailed => "the next hop did not answer".to_owned(),
        HopKind::Receive | HopKind::Transmit if hop.packet.reset => "reset".to_owned(),
        _ if journey.enters_switch(hop) => "into Open vSwitch".to_owned(),
        _ => String::new(),
    }
}
