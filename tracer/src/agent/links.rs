//! The devices of the calling thread's namespace, and what each is for.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{
        BridgePortState, InfoBridgePort, InfoData, InfoGeneve, InfoKind, InfoPortData, InfoPortKind,
        InfoVxlan, LinkAttribute, LinkExtentMask, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
    },
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{BridgePort, Encapsulation, Link, LinkRole, SwitchPort, Vxlan};

use super::netlink::{Netlink, attribute};

/// Where kube-proxy and kube-router hold the Services' addresses for IPVS. The names are fixed in their code.
const SERVICE_DEVICES: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];
const OPEN_VSWITCH: &str = "openvswitch";

/// Each link, with the id by which this namespace knows its other end's, if that is elsewhere.
pub fn read() -> Result<Vec<(Link, Option<i32>)>> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut request = LinkMessage::default();
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    let links = netlink.dump(Message::GetLink(request)).context("cannot list network devices")?;
    let links: Vec<LinkMessage> = links
        .into_iter()
        .filter_map(|each| if let Message::NewLink(link) = each { Some(link) } else { None })
        .collect();
    let addresses =
        netlink.dump(Message::GetAddress(AddressMessage::default())).context("cannot list addresses")?;
    let addresses: Vec<(u32, IpNet)> = addresses.iter().filter_map(address).collect();

    let convert = |message: &LinkMessage| {
        let own =
            addresses.iter().filter(|(index, _)| *index == message.header.index).map(|(_, address)| *address);
        (
            link(message, own.collect(), &links),
            attribute!(message.attributes, LinkAttribute::LinkNetNsId(id) => *id),
        )
    };
    Ok(links.iter().map(convert).collect())
}

/// The ids by which this namespace knows those that hold the parents of its macvlans and ipvlans.
pub fn parents_elsewhere() -> Result<Vec<i32>> {
    let mut request = LinkMessage::default();
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    let parent = |message: Message| {
        let Message::NewLink(LinkMessage { attributes, .. }) = message else { return None };
        let info = attribute!(attributes, LinkAttribute::LinkInfo(info) => info)?;
        attribute!(info, LinkInfo::Kind(InfoKind::MacVlan | InfoKind::IpVlan) => ())?;
        attribute!(attributes, LinkAttribute::LinkNetNsId(id) => *id)
    };
    Ok(Netlink::open(NETLINK_ROUTE)?.dump_some(Message::GetLink(request), parent)?)
}

/// The names of the devices that are new, gone, or no longer as they were.
pub fn changed_since(before: &[Link]) -> Result<Vec<String>> {
    let now = read()?;
    let is_kept = |old: &Link| {
        now.iter().any(|(new, _)| {
            // A bridge's carrier only follows its ports.
            (old.index, &old.name, old.up) == (new.index, &new.name, new.up)
                && (old.carrier == new.carrier || old.role == LinkRole::Bridge)
                && old.addresses.iter().all(|address| new.addresses.contains(address))
        })
    };
    let added = now.iter().map(|(link, _)| link).filter(|new| !before.iter().any(|old| old.name == new.name));
    Ok(before.iter().filter(|old| !is_kept(old)).chain(added).map(|link| link.name.clone()).collect())
}

pub fn mac(bytes: &[u8]) -> String {
    itertools::join(bytes.iter().map(|byte| format!("{byte:02x}")), ":")
}

fn address(message: &Message) -> Option<(u32, IpNet)> {
    let Message::NewAddress(message) = message else { return None };
    // On a point-to-point device, `Address` is the peer's.
    let own = attribute!(message.attributes, AddressAttribute::Local(own) => *own)
        .or(attribute!(message.attributes, AddressAttribute::Address(own) => *own))?;
    let is_link_local = own.is_ipv6() && message.header.scope == AddressScope::Link;
    let address = IpNet::new(own, message.header.prefix_len).ok()?;
    (!own.is_loopback() && !is_link_local).then_some((message.header.index, address))
}

pub fn name(message: &LinkMessage) -> String {
    attribute!(message.attributes, LinkAttribute::IfName(name) => name.clone()).unwrap_or_default()
}

fn link(message: &LinkMessage, addresses: Vec<IpNet>, all: &[LinkMessage]) -> Link {
    let (header, attributes) = (&message.header, &message.attributes);
    let info = attribute!(attributes, LinkAttribute::LinkInfo(info) => info.as_slice()).unwrap_or_default();
    let bridge_port =
        attribute!(info, LinkInfo::PortData(InfoPortData::BridgePort(port)) => port).and_then(|port| {
            let bridge = attribute!(attributes, LinkAttribute::Controller(index) => *index)?;
            let bridge = name(all.iter().find(|link| link.header.index == bridge)?);
            Some(BridgePort {
                bridge,
                hairpin: port.contains(&InfoBridgePort::HairpinMode(true)),
                is_blocked: attribute!(port, InfoBridgePort::State(state) => *state)
                    .is_some_and(|state| state != BridgePortState::Forwarding),
                restrictions: port.iter().filter_map(restriction).map(str::to_owned).collect(),
            })
        });
    let xdp = attribute!(attributes, LinkAttribute::Xdp(xdp) => xdp.as_slice()).unwrap_or_default();
    let kind = attribute!(info, LinkInfo::Kind(kind) => kind);
    let geneve = attribute!(info, LinkInfo::Data(InfoData::Geneve(settings)) => settings);
    let (service_addresses, addresses) = if SERVICE_DEVICES.contains(&name(message).as_str()) {
        (addresses.iter().map(IpNet::addr).collect(), Vec::new())
    } else {
        (Vec::new(), addresses)
    };
    Link {
        index: header.index,
        name: name(message),
        role: role(message, kind, &addresses),
        mac: attribute!(attributes, LinkAttribute::Address(bytes) => mac(bytes))
            .filter(|_| header.link_layer_type == LinkLayerType::Ether),
        mtu: attribute!(attributes, LinkAttribute::Mtu(mtu) => *mtu).unwrap_or_default(),
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        skips_arp: header.flags.contains(LinkFlags::Noarp)
            && header.link_layer_type == LinkLayerType::Ether
            && matches!(
                kind,
                None | Some(
                    InfoKind::Veth
                        | InfoKind::Bridge
                        | InfoKind::Vxlan
                        | InfoKind::Bond
                        | InfoKind::Vlan
                        | InfoKind::MacVlan
                )
            ),
        addresses,
        bridge_port,
        peer: None,
        vxlan: attribute!(info, LinkInfo::Data(InfoData::Vxlan(settings)) => vxlan(settings)),
        xdp_program: attribute!(xdp, LinkXdp::ProgId(id) => *id),
        encapsulation: match kind {
            Some(InfoKind::Vxlan) => Some(Encapsulation::Vxlan),
            Some(InfoKind::Geneve) => Some(Encapsulation::Geneve),
            Some(InfoKind::IpIp) => Some(Encapsulation::Ipip),
            Some(InfoKind::Wireguard) => Some(Encapsulation::Wireguard),
            _ => None,
        },
        geneve_port: geneve.and_then(|settings| attribute!(settings, InfoGeneve::Port(port) => *port)),
        switch_port: info.iter().find_map(|each| match each {
            LinkInfo::Kind(InfoKind::Other(kind)) if kind == OPEN_VSWITCH => Some(SwitchPort::Internal),
            LinkInfo::PortKind(InfoPortKind::Other(kind)) if kind == OPEN_VSWITCH => {
                Some(SwitchPort::Attached)
            }
            _ => None,
        }),
        service_addresses,
    }
}

const fn restriction(flag: &InfoBridgePort) -> Option<&'static str> {
    Some(match flag {
        InfoBridgePort::Isolated(true) => "isolated on",
        InfoBridgePort::Locked(true) => "locked on",
        InfoBridgePort::Learning(false) => "learning off",
        InfoBridgePort::UnicastFlood(false) => "flood off",
        InfoBridgePort::BroadcastFlood(false) => "bcast_flood off",
        InfoBridgePort::MulticastFlood(false) => "mcast_flood off",
        InfoBridgePort::NeighSupress(true) => "neigh_suppress on",
        _ => return None,
    })
}

fn vxlan(settings: &[InfoVxlan]) -> Vxlan {
    Vxlan {
        vni: attribute!(settings, InfoVxlan::Id(vni) => *vni).unwrap_or_default(),
        port: attribute!(settings, InfoVxlan::Port(port) => *port).unwrap_or_default(),
        local: attribute!(settings, InfoVxlan::Local(local) => IpAddr::from(*local))
            .or(attribute!(settings, InfoVxlan::Local6(local) => IpAddr::from(*local))),
        external: settings.contains(&InfoVxlan::CollectMetadata(true)),
    }
}

fn role(message: &LinkMessage, kind: Option<&InfoKind>, addresses: &[IpNet]) -> LinkRole {
    use InfoKind as Kind;
    match kind {
        _ if message.header.flags.contains(LinkFlags::Loopback) => LinkRole::Other,
        // Where the node is itself a container, its uplink is a veth too. A pod's port has no subnet.
        Some(Kind::Veth | Kind::Netkit)
            if addresses.iter().all(|own| own.prefix_len() == own.max_prefix_len()) =>
        {
            LinkRole::PodPort
        }
        Some(Kind::Bridge) => LinkRole::Bridge,
        Some(Kind::Other(kind)) if kind == OPEN_VSWITCH => LinkRole::Bridge,
        Some(
            Kind::Vxlan
            | Kind::Geneve
            | Kind::IpIp
            | Kind::Ip6Tnl
            | Kind::GreTun
            | Kind::GreTap
            | Kind::Wireguard,
        ) => LinkRole::Tunnel,
        None
        | Some(
            Kind::Veth
            | Kind::Netkit
            | Kind::Bond
            | Kind::Team
            | Kind::Vlan
            | Kind::MacVlan
            | Kind::IpVlan
            | Kind::Tun,
        ) => LinkRole::Uplink,
        Some(_) => LinkRole::Other,
    }
}
