//! A WireGuard device's peers. The kernel's answer holds the private keys too, which go no further than here.

use anyhow::Result;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use itertools::Itertools as _;
use netlink_packet_wireguard::{
    WireguardAllowedIp, WireguardAllowedIpAttr as Range, WireguardAttribute as Device, WireguardCmd,
    WireguardMessage, WireguardPeerAttribute as Peer,
};
use nettrace_core::model::{Link, Wireguard, WireguardPeer};

use crate::agent::netlink::{Family, attribute};

pub fn read(link: &Link) -> Result<Wireguard> {
    let netlink = Family::open()?;
    let request =
        WireguardMessage { cmd: WireguardCmd::GetDevice, attributes: vec![Device::IfIndex(link.index)] };
    let attributes = netlink.dump(request)?.into_iter().flat_map(|part| part.attributes).collect_vec();

    let peers =
        attributes.iter().filter_map(|each| if let Device::Peers(peers) = each { Some(peers) } else { None });
    // A peer with many ranges goes on in the next message.
    #[expect(clippy::result_large_err, reason = "coalesce fixes the type")]
    let peers = peers.flatten().filter_map(|each| peer(&each.0)).coalesce(|mut first, next| {
        if first.public_key != next.public_key {
            return Err((first, next));
        }
        first.allowed.extend(next.allowed);
        Ok(first)
    });
    Ok(Wireguard {
        device: link.name.clone(),
        public_key: attribute!(attributes, Device::PublicKey(key) => BASE64_STANDARD.encode(key))
            .unwrap_or_default(),
        port: attribute!(attributes, Device::ListenPort(port) => *port).unwrap_or_default(),
        peers: peers.collect(),
    })
}

fn peer(attributes: &[Peer]) -> Option<WireguardPeer> {
    let range = |WireguardAllowedIp(range): &WireguardAllowedIp| {
        IpNet::new(
            attribute!(range, Range::IpAddr(address) => *address)?,
            attribute!(range, Range::Cidr(length) => *length)?,
        )
        .ok()
    };
    Some(WireguardPeer {
        public_key: attribute!(attributes, Peer::PublicKey(key) => BASE64_STANDARD.encode(key))?,
        endpoint: attribute!(attributes, Peer::Endpoint(endpoint) => *endpoint),
        allowed:
            attribute!(attributes, Peer::AllowedIps(ranges) => ranges.iter().filter_map(range).collect())
                .unwrap_or_default(),
    })
}
