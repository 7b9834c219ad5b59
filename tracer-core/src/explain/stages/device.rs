//! A device that is down, or is set up not to hand a packet on.

use super::{drop_reasons, filter::removal, route, suspects};
use crate::{
    case::{
        Case,
        devices::Device,
        proposal::{Opens, Proposal},
        routing::{self, sysctl},
    },
    dataplane::{NodeView, Problem},
    diagnose::{
        device::{
            DeviceFault,
            bridge::UntrackedBridge,
            checksum::BadChecksum,
            forwarding::{ForwardingOff, Redirect, Redirector},
            link::Defect,
        },
        suspects::{Suspect, SuspectKind},
    },
    explain::Words,
    journey::{Hop, Journey},
    model::{Link, LinkRole, Route},
    path::expected_routes,
    words::{list, quote},
};

pub fn describe(case: &Case, journey: &Journey, fault: &DeviceFault) -> Words {
    match *fault {
        DeviceFault::BadChecksum(ref bad) => bad.describe(case, journey),
        DeviceFault::Defective(device, defect) => {
            let route = route::taken_at(case, journey, journey.end())
                .filter(|_| journey.end().device == Some(&device.2.name) && !device.2.carrier);
            defective(case, device, defect).evidence(route)
        }
        DeviceFault::InSwitch { entrance, is_filtered } => in_switch(case, journey, entrance, is_filtered),
        DeviceFault::Redirected(ref redirect) => redirect.describe(case, journey),
        DeviceFault::ForwardingOff(ref off) => off.describe(case, journey),
        DeviceFault::UntrackedBridge(ref bridge) => bridge.describe(case, journey),
        DeviceFault::HairpinOff(port) => hairpin_off(case, journey, port),
        DeviceFault::LowTtl(hop, ref setters) => low_ttl(case, hop, setters),
        DeviceFault::Vanished(ref odd) => {
            let end = journey.end();
            let what = format!(
                "the packets go into {}{}, and no further.",
                end.device.unwrap_or("a device"),
                case.inside(end)
            );
            suspects::as_candidates(case, odd, Words::on(end.node, what))
        }
        DeviceFault::NeverSent(error, ref odd) => {
            let end = journey.end();
            let what = format!("connect(){} fails before there is a packet: {error}.", case.inside(end));
            suspects::as_candidates(case, odd, Words::on(end.node, what))
        }
        DeviceFault::Qdisc => drop_reasons::by_qdisc(case, journey),
        DeviceFault::StrayFrame { sent, drop_info, suspects: ref odd } => {
            suspects::as_candidates(case, odd, drop_reasons::stray_frame(case, journey, sent, drop_info))
        }
        DeviceFault::Other(drop_info, ref odd) => {
            suspects::as_candidates(case, odd, drop_reasons::describe(case, journey, drop_info))
        }
    }
}

impl BadChecksum<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (device, hop) = (self.device, journey.end());
        let checksum = if hop.packet.tunnel.is_some() {
            "the tunnel's UDP checksum".to_owned()
        } else {
            format!("the {} checksum", hop.packet.flow.protocol)
        };
        let what = format!(
            "packets sent through {device} arrive with {checksum} wrong, and the receiver drops them. \
             Checksum offload on that device is the usual reason."
        );
        Words::on(self.sender, what)
            .advice(
                "Turn the offload off, and keep it off with a udev rule or a systemd .link file. If that \
                 does not help, something on the way corrupts them.",
            )
            .run(
                case,
                [Proposal::setting(format!("ethtool -K {} tx-checksum-ip-generic off", quote(device)))],
            )
    }
}

fn defective(case: &Case, device @ (node, netns, link): Device, defect: Defect) -> Words {
    let name = &link.name;
    let is_in_pod = case.recording.host(node).is_some_and(|host| host.netns.id != netns.id);
    let unnamed = is_in_pod.then(|| format!("in {}", netns.path));
    let place = case
        .pod_at(node, link.peer.unwrap_or(netns.id))
        .or(unnamed)
        .map_or(String::new(), |pod| format!(" ({pod})"));
    let words = |state: &str| Words::on(node, format!("the device {name}{place} {state}."));
    let set = |words: Words, setting: &str| {
        let command = Proposal::on_device(name, format!("ip link set dev {} {setting}", quote(name)));
        words
            .advice("Set it back, and find what has changed it.")
            .run(case, [command.inside(case, node, netns.id)])
            .or_by_a_restart(case)
    };
    match defect {
        Defect::Down => down(case, device, words("is down")),
        Defect::NoCarrier => words("has no carrier").advice("Check its cable, its switch port, the hypervisor's side of it, or the program behind it, such as a VPN client."),
        Defect::OffBridge(bridge) => words(&format!("is not a port of the bridge {}, which has that pod's subnet", bridge.name))
            .advice("Recreate the pod. A bridge that is made anew has none of its old ports."),
        Defect::BlockedPort => words("is a bridge port that is blocked or disabled, and forwards nothing")
            .advice("If the bridge runs the spanning tree protocol, look for a loop, or turn that off. `bridge link` shows the port's state."),
        // Its permanent entries and its routes' neighbours go with the flag.
        Defect::SkipsArp if link.role == LinkRole::Tunnel => words("has the flag NOARP, so it addresses every frame to itself")
            .advice(format!("Clear it with `ip link set dev {} arp on`. Then restart the CNI's agent, which writes its neighbour entries.", quote(name))),
        Defect::SkipsArp => set(words("has the flag NOARP, so it addresses every frame to itself, and answers no ARP"), "arp on"),
        Defect::NoAddress if is_in_pod => {
            words("has lost its address, and with it its routes").advice("Recreate the pod, so that the CNI sets both again.")
        }
        Defect::NoAddress if link.role == LinkRole::Uplink => words("has lost its address, and with it its routes")
            .advice("Have the node's network configuration applied again, or its DHCP lease renewed."),
        Defect::NoAddress => words("has lost its address, and with it its routes")
            .advice("Restart the CNI's agent there. A bridge gets its address back when the next pod starts."),
        Defect::NarrowPrefix(own, usual) => words(&format!("has the address {own}, where the other nodes have the prefix /{usual}, so it has no route to them"))
            .advice("Correct the prefix in the node's network configuration, and have that applied again."),
        Defect::SharedMac(other) => words(&format!("has the MAC {}, and so has a device of {other}", link.mac.as_deref().unwrap_or_default()))
            .advice("Give each its own. Machines that were cloned from one image keep its MAC, or the machine-id that it is made from."),
        Defect::SmallMtu(usual) => {
            let state = format!("has the MTU {}, where its siblings have {usual}. Connections open, and full-size packets vanish there", link.mtu);
            set(words(&state), &format!("mtu {usual}"))
        }
    }
}

fn down(case: &Case, (node, netns, link): Device, words: Words) -> Words {
    let name = &link.name;
    if case.pod_at(node, netns.id).is_some() {
        return words
            .advice("Recreate the pod. Setting the device up does not bring back the routes that it had.");
    }
    let lost = lost_routes(case, node, link);
    if lost.is_empty() && link.role == LinkRole::Tunnel {
        return words.advice("Restart the CNI's agent there, which sets it up and writes the routes that went with it. Then find what took it down.");
    }
    let also = if lost.is_empty() { "" } else { ", and put back the routes that went with it" };
    words
        .advice(format!(
            "Set it up{also}. Then find what took it down, such as NetworkManager managing the CNI's devices."
        ))
        .run(case, [Proposal::on_device(name, format!("ip link set dev {} up", quote(name)))])
        .run(case, lost.iter().flat_map(|route| routing::restore(case, node, route)))
        .or_by_a_restart(case)
}

fn lost_routes(case: &Case, node: &str, link: &Link) -> Vec<Route> {
    let families = link.addresses.iter().map(|own| own.addr().is_ipv6());
    let has_no_default = |ipv6: &bool| {
        case.recording.host_network(node).is_some_and(|network| {
            !network.routes.iter().any(|route| route.is_default() && route.prefix.addr().is_ipv6() == *ipv6)
        })
    };
    let defaults =
        families.filter(has_no_default).filter_map(|ipv6| expected_routes::default_route(case, node, ipv6));
    // The kernel brings back the routes to the device's own subnets.
    let lost = (expected_routes::missing(case, node).into_iter().chain(defaults)).filter(|route| {
        route.device.as_ref() == Some(&link.name)
            && !link.addresses.iter().any(|own| own.trunc() == route.prefix)
    });
    lost.collect()
}

fn in_switch(case: &Case, journey: &Journey, entrance: &Hop, is_filtered: bool) -> Words {
    let node = NodeView::of(case.recording, entrance.node);
    let remedy = node.remedy(case, &Problem::SwitchDrop(journey));
    let evidence = node.evidence(journey);
    if is_filtered {
        let what = format!("{} drops {}.", remedy.detail, case.traffic_at(journey.end()));
        return Words::on(node.name, what).evidence(evidence).remedy(case, remedy);
    }
    let port = entrance.device.unwrap_or_default();
    Words::on(
        node.name,
        format!("the packets end in {}. They enter by its port {port}, and leave by none.", remedy.detail),
    )
    .evidence([evidence, remedy.evidence].concat())
    .could_be("One of its flows drops them, or it has none for them.", remedy.advice)
}

impl Redirect<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (end, device) = (journey.end(), self.device);
        let target = self
            .target
            .map_or("a device that cannot take them".to_owned(), |name| format!("{name}, where they end"));
        let by = |author: &str, name: &str| {
            Words::on(
                end.node,
                format!("{author} on the ingress of {device} redirects the packets to {target}{name}."),
            )
        };
        match &self.author {
            Redirector::Programs(programs) => {
                let removal =
                    removal(programs, device).map(|command| command.inside(case, end.node, end.netns));
                by("a TC program", &format!(": {}", list(programs)))
                    .advice("That program redirects to the wrong device. Restart whatever loaded it.")
                    .stopgap(case, "If it is a leftover, remove it:", removal)
            }
            Redirector::Filter => {
                let show = case.command_in(
                    end.node,
                    end.netns,
                    &format!("tc filter show dev {} ingress", quote(device)),
                );
                by("a TC filter", "").advice(format!(
                    "Remove the filter whose action is a redirect, in whatever added it. `{show}` lists them."
                ))
            }
            Redirector::Rule(rule) => by("a firewall rule", "")
                .evidence([suspects::in_words(rule)])
                .advice("Remove that rule, in whatever loads that table."),
        }
    }
}

impl ForwardingOff {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (setting, end) = (&self.setting, journey.end());
        if let Some(pod) = case.pod_at(end.node, end.netns) {
            let what = format!(
                "forwarding is off in {pod} ({} is 0), so it discards the packets that it should pass on.",
                setting.replace('/', ".")
            );
            return Words::on(end.node, what)
                .advice(
                    "Turn it on in the pod's securityContext.sysctls or an init container. Until the pod is \
                     recreated:",
                )
                .run(
                    case,
                    [sysctl(setting, 1)
                        .which_opens(Opens::new(
                            "the networks that the pod can reach",
                            "any host that routes through it",
                        ))
                        .inside(case, end.node, end.netns)],
                );
        }
        let what = format!(
            "forwarding is off ({} is 0), so the node discards packets for pods and other nodes.",
            setting.replace('/', ".")
        );
        Words::on(journey.end().node, what)
            .advice("Turn it on, and remove whatever in /etc/sysctl.conf or /etc/sysctl.d turns it off.")
            .run(
                case,
                [sysctl(setting, 1).which_opens(Opens::new(
                    "the pods and the node's other networks",
                    "any host that routes through it",
                ))],
            )
    }
}

impl UntrackedBridge<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (&Self { node, bridge, setting, is_module_loaded, reply_from }, to) = (self, journey.probe.to);
        let (state, load) = if is_module_loaded {
            (format!("{} is 0", setting.replace('/', ".")), None)
        } else {
            ("the br_netfilter module is not loaded".to_owned(), Some("modprobe br_netfilter".to_owned()))
        };
        let what = format!(
            "traffic across the bridge {bridge} skips conntrack, because {state}. A pod that calls a \
             Service gets the reply of a backend on the same node untranslated."
        );
        Words::on(node, what)
            .evidence([format!(
                "{} called {to}, and the reply came back untranslated, from {}",
                journey.probe.source.label(),
                reply_from
            )])
            .advice("Turn it on, and keep it on through /etc/modules-load.d and /etc/sysctl.d.")
            .run(case, load.map(Proposal::setting).into_iter().chain([sysctl(setting, 1)]))
    }
}

fn hairpin_off(case: &Case, journey: &Journey, port: &Link) -> Words {
    let end = journey.end();
    let source = &journey.probe.source;
    let what = format!(
        "{} cannot reach itself through its Service: hairpin mode is off on its bridge port, {}. Other \
             clients are not affected.",
        source.label().replacen('/', " ", 1),
        port.name
    );
    Words::on(end.node, what)
        .evidence(case.translation(journey))
        .advice(
            "Set \"hairpinMode\": true for the bridge plugin in /etc/cni/net.d, which covers new pods. \
                 For this one:",
        )
        .run(
            case,
            [Proposal::on_device(
                &port.name,
                format!("bridge link set dev {} hairpin on", quote(&port.name)),
            )],
        )
}

fn low_ttl(case: &Case, hop: &Hop, setters: &[Suspect]) -> Words {
    let what = format!(
        "{} get a TTL of {}{}, which runs out on their way.",
        case.traffic_at(hop),
        hop.packet.ttl,
        case.inside(hop)
    );
    let words = Words::on(hop.node, what).evidence(setters.iter().map(suspects::in_words));
    match setters.first().map(|setter| &setter.kind) {
        Some(SuspectKind::Setting { path, .. }) => words
            .advice("Set it back, here and wherever it is configured:")
            .run(case, [sysctl(path, 64).inside(case, hop.node, hop.netns)]),
        Some(_) => words.advice("Remove the rule that sets it, in whatever loads that table."),
        None => words.advice(
            "Set net.ipv4.ip_default_ttl back to 64 there, or remove the firewall rule that sets the TTL.",
        ),
    }
}
