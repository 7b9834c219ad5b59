//! Asks by ARP who has an address, and hears every answer, where the kernel would keep only one.

use std::{
    io::Read as _,
    net::{IpAddr, Ipv4Addr},
    os::fd::AsRawFd as _,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail};
use etherparse::{ArpEthIpv4Packet, ArpOperation, NetHeaders, PacketBuilder, PacketHeaders};
use itertools::Itertools as _;
use nettrace_core::model::Netns;
use nix::{ifaddrs::getifaddrs, libc, sys::socket::bind};
use socket2::{Domain, Socket, Type};

/// How long answers are awaited after each request. It asks again only if none has come.
pub const WAITS: [Duration; 3] =
    [Duration::from_millis(60), Duration::from_millis(300), Duration::from_millis(600)];

pub fn ask(netns: &Netns, address: IpAddr, waits: &[Duration]) -> Result<Vec<String>> {
    let on_link = netns
        .links
        .iter()
        .find_map(|link| Some((link, link.addresses.iter().find(|own| own.contains(&address))?.addr())));
    let (Some((link, IpAddr::V4(own))), IpAddr::V4(address)) = (on_link, address) else {
        bail!("no device is on that network");
    };
    let mut device = getifaddrs()?.filter(|each| each.interface_name == link.name);
    let device =
        device.find_map(|each| each.address?.as_link_addr().copied()).context("the device is gone")?;
    let mac = device.addr().filter(|_| link.mac.is_some()).context("the device has no MAC")?;

    let protocol = u16::try_from(libc::ETH_P_ARP)?.to_be();
    let mut socket = Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(protocol).into()))?;
    bind(socket.as_raw_fd(), &device)?;
    let request = ArpEthIpv4Packet {
        operation: ArpOperation::REQUEST,
        sender_mac: mac,
        sender_ipv4: own.octets(),
        target_mac: [0; 6],
        target_ipv4: address.octets(),
    };
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [u8::MAX; 6]).arp(request.into()).write(&mut frame)?;

    let (mut macs, mut buffer) = (Vec::new(), [0; 128]);
    for &wait in waits {
        socket.send(&frame)?;
        let deadline = Instant::now() + wait;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            macs.extend(socket.read(&mut buffer).ok().and_then(|length| sender(&buffer[..length], address)));
        }
        if !macs.is_empty() {
            break;
        }
    }
    Ok(macs.into_iter().unique().map(|mac| mac.iter().map(|byte| format!("{byte:02x}")).join(":")).collect())
}

fn sender(frame: &[u8], address: Ipv4Addr) -> Option<[u8; 6]> {
    let NetHeaders::Arp(packet) = PacketHeaders::from_ethernet_slice(frame).ok()?.net? else { return None };
    let packet = packet.try_eth_ipv4().ok()?;
    (packet.operation == ArpOperation::REPLY && packet.sender_ipv4 == address.octets())
        .then_some(packet.sender_mac)
}
