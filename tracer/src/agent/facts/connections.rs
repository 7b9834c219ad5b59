//! The real connections that show a proxy to work.

use std::net::SocketAddr;

use anyhow::Result;
use netlink_packet_sock_diag::{
    IPPROTO_TCP,
    inet::{ExtensionFlags, InetResponse, StateFlags, nlas::Nla},
};

use super::listeners;
use crate::agent::netlink::attribute;

/// Older data says little of the present.
const RECENT_MS: u32 = 60_000;

/// How many the proxy that listens there has to the server, on which the server has lately sent data.
pub fn of_proxy(proxy: SocketAddr, server: SocketAddr) -> Result<usize> {
    let owner = listeners::owner(proxy)?;
    let sockets = listeners::dump(IPPROTO_TCP, &StateFlags::ESTABLISHED, &ExtensionFlags::INFO)?;
    let is_wanted = |socket: &&InetResponse| {
        let ends = &socket.header.socket_id;
        socket.header.uid == owner.uid
            && SocketAddr::new(ends.destination_address.to_canonical(), ends.destination_port) == server
            && attribute!(socket.nlas, Nla::TcpInfo(info) => has_recent_data(info)) == Some(Some(true))
    };
    Ok(sockets.iter().filter(is_wanted).count())
}

/// `info` is the kernel's `struct tcp_info`, which only ever grows at its end.
fn has_recent_data(info: &[u8]) -> Option<bool> {
    const LAST_DATA_RECV: usize = 52;
    const BYTES_RECEIVED: usize = 128;
    let age_ms = u32::from_ne_bytes(*info.get(LAST_DATA_RECV..)?.first_chunk()?);
    let bytes = u64::from_ne_bytes(*info.get(BYTES_RECEIVED..)?.first_chunk()?);
    Some(bytes > 0 && age_ms < RECENT_MS)
}
