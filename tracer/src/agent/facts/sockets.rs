//! The sockets of the calling thread's namespace, as `sock_diag` lists them.

use std::net::SocketAddr;

use anyhow::Result;
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, SockDiagMessage as Message,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nettrace_core::connections::TcpInfo;

use crate::agent::netlink::{Netlink, attribute};

/// Those of both IP versions, one at a time, since there can be very many.
pub fn for_each(
    protocol: u8,
    states: &StateFlags,
    extensions: &ExtensionFlags,
    mut take: impl FnMut(InetResponse),
) -> Result<()> {
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let request = InetRequest {
            family,
            protocol,
            extensions: extensions.clone(),
            states: states.clone(),
            socket_id,
        };
        netlink.dump_some(Message::InetRequest(request), |message| {
            if let Message::InetResponse(socket) = message {
                take(*socket);
            }
            None::<()>
        })?;
    }
    Ok(())
}

/// Its own address, and its peer's.
pub fn ends(socket: &InetResponse) -> (SocketAddr, SocketAddr) {
    let id = &socket.header.socket_id;
    (
        SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
    )
}

pub fn tcp_info(socket: &InetResponse) -> Option<TcpInfo> {
    TcpInfo::parse(attribute!(socket.nlas, Nla::TcpInfo(info) => info)?)
}
