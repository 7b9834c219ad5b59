//! Checks BTF from a file against the running kernel. With another kernel's offsets the programs
//! load and see nothing, and that would read as packets that vanish.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context as _, Result, ensure};
use aya::{maps::RingBuf, programs::RawTracePoint};
use nettrace_core::{model::Host, packets::dns_query, protocol::Arming};

use super::{btf::KernelTypes, events::Decoder, hooks::program, load};

/// Sends a datagram to a socket of its own over loopback, and expects to see it leave.
pub fn passed(types: KernelTypes, host: &Host, arming: &Arming) -> Result<KernelTypes> {
    if types.foreign.is_none() {
        return Ok(types);
    }
    let (arming, tag) = (
        Arming { udp: true, debug: false, buffer_kib: 64, watch: None, filter: None, ..arming.clone() },
        arming.tag(),
    );
    let mut programs = load(host, &arming, types.layout)?;
    let transmit: &mut RawTracePoint = program(&mut programs, "nt_transmit")?;
    transmit.load()?;
    transmit.attach("net_dev_queue")?;

    let socket =
        UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).context("--btf cannot be checked without loopback")?;
    socket
        .send_to(&dns_query(&tag, tag.probe(0))?, socket.local_addr()?)
        .context("--btf cannot be checked over loopback")?;
    let mut events = RingBuf::try_from(programs.take_map("EVENTS").context("no such map")?)?;
    let mut decoder = Decoder::new(&mut programs, &arming, &host.netns, types.drop_reasons.clone())?;
    let device = events.next().and_then(|event| decoder.decode(&event)?.sighting?.device);
    ensure!(
        device.as_deref() == Some("lo"),
        "the file of --btf describes another kernel than {}",
        host.kernel
    );
    Ok(types)
}
