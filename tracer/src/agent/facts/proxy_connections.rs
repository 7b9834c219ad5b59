//! The real connections that show a proxy to work.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use netlink_packet_sock_diag::{
    IPPROTO_TCP,
    inet::{ExtensionFlags, StateFlags},
};

use super::{listeners, sockets};

/// Older data says little of the present.
const RECENT: Duration = Duration::from_mins(1);

/// How many the proxy that listens there has to the server, on which the server has lately sent data.
pub fn count(proxy: SocketAddr, server: SocketAddr) -> Result<usize> {
    let owner = listeners::owner(proxy)?;
    let mut count = 0;
    sockets::for_each(IPPROTO_TCP, &StateFlags::ESTABLISHED, &ExtensionFlags::INFO, |socket| {
        let has_recent_data = sockets::tcp_info(&socket)
            .is_some_and(|info| info.bytes_received > 0 && info.since_received < RECENT);
        count += usize::from(
            socket.header.uid == owner.uid && sockets::ends(&socket).1 == server && has_recent_data,
        );
    })?;
    Ok(count)
}
