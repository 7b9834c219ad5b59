//! The sockets that wait for traffic, and the processes that hold them.

use std::{collections::HashMap, net::SocketAddr};

use anyhow::{Context as _, Result};
use netlink_packet_sock_diag::{
    IPPROTO_TCP, IPPROTO_UDP,
    inet::{ExtensionFlags, StateFlags, nlas::Nla},
};
use nettrace_core::model::{Listener, Protocol};

use super::sockets;
use crate::agent::{netlink::attribute, process_files};

/// What a firewall can tell a socket's packets by.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub mark: u32,
}

pub fn read() -> Result<Vec<Listener>> {
    Ok(with_owners()?.into_iter().map(|(listener, _)| listener).collect())
}

/// Of the TCP socket that listens there.
pub fn owner(address: SocketAddr) -> Result<Owner> {
    let found = with_owners()?.into_iter().find(|(listener, _)| listener.takes(Protocol::Tcp, address));
    let (listener, owner) = found.context("nothing listens there")?;
    let status = listener
        .process
        .map(|process| process_files::status(format!("/proc/{}", process.pid).as_ref(), "status"));
    // A proxy may open its listener as root, and its connections as another user.
    let id = |field: &str| {
        status
            .as_ref()?
            .lines()
            .find_map(|line| line.strip_prefix(field))?
            .split_whitespace()
            .last()?
            .parse()
            .ok()
    };
    Ok(Owner { uid: id("Uid:").unwrap_or(owner.uid), gid: id("Gid:").unwrap_or(owner.gid), ..owner })
}

fn with_owners() -> Result<Vec<(Listener, Owner)>> {
    // The kernel calls an unconnected UDP socket closed.
    let kinds =
        [(Protocol::Tcp, IPPROTO_TCP, StateFlags::LISTEN), (Protocol::Udp, IPPROTO_UDP, StateFlags::CLOSE)];
    let mut by_inode = HashMap::new();
    for (protocol, number, states) in kinds {
        sockets::for_each(number, &states, &ExtensionFlags::empty(), |socket| {
            let header = &socket.header;
            let listener = Listener {
                protocol,
                address: SocketAddr::new(header.socket_id.source_address, header.socket_id.source_port),
                dual_stack: socket.nlas.contains(&Nla::SkV6Only(false)),
                queued: header.recv_queue,
                queue_limit: header.send_queue,
                process: None,
            };
            let mark = attribute!(socket.nlas, Nla::Mark(mark) => *mark).unwrap_or(0);
            by_inode.insert(header.inode, (listener, Owner { uid: header.uid, gid: header.uid, mark }));
        })
        .with_context(|| format!("cannot list {protocol} sockets"))?;
    }
    for (inode, process) in process_files::holders(by_inode.keys().copied().collect()) {
        by_inode.entry(inode).and_modify(|(listener, _)| listener.process = Some(process));
    }
    let mut listeners: Vec<(Listener, Owner)> = by_inode.into_values().collect();
    listeners.sort_by_key(|(listener, _)| (listener.protocol, listener.address.port(), listener.address));
    Ok(listeners)
}
