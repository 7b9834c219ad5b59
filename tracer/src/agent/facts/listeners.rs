//! The sockets that wait for traffic, and the processes that hold them.

use std::{collections::HashMap, net::SocketAddr};

use anyhow::{Context as _, Result};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, SockDiagMessage as Message,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nettrace_core::model::{Listener, Process, Protocol};

use crate::agent::{
    netlink::{Netlink, attribute},
    process_files,
};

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

/// This namespace's sockets, of both IP versions.
pub(super) fn dump(
    protocol: u8,
    states: &StateFlags,
    extensions: &ExtensionFlags,
) -> Result<Vec<InetResponse>> {
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    let mut sockets = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        for message in netlink.dump(Message::InetRequest(InetRequest {
            family,
            protocol,
            extensions: extensions.clone(),
            states: states.clone(),
            socket_id,
        }))? {
            if let Message::InetResponse(socket) = message {
                sockets.push(*socket);
            }
        }
    }
    Ok(sockets)
}

fn with_owners() -> Result<Vec<(Listener, Owner)>> {
    // The kernel calls an unconnected UDP socket closed.
    let kinds =
        [(Protocol::Tcp, IPPROTO_TCP, StateFlags::LISTEN), (Protocol::Udp, IPPROTO_UDP, StateFlags::CLOSE)];
    let mut by_inode = HashMap::new();
    for (protocol, number, states) in kinds {
        for socket in dump(number, &states, &ExtensionFlags::empty())
            .with_context(|| format!("cannot list {protocol} sockets"))?
        {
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
        }
    }
    name_processes(&mut by_inode);
    let mut listeners: Vec<(Listener, Owner)> = by_inode.into_values().collect();
    listeners.sort_by_key(|(listener, _)| (listener.protocol, listener.address.port(), listener.address));
    Ok(listeners)
}

/// Looks only at processes in this namespace: the rest of a busy node holds very many descriptors.
fn name_processes(by_inode: &mut HashMap<u32, (Listener, Owner)>) {
    for process in process_files::in_this_netns() {
        let Some(pid) = process.file_name().and_then(|name| name.to_str()?.parse().ok()) else { continue };
        let name = process_files::status(&process, "comm");
        for inode in process_files::sockets(&process) {
            if let Some((listener, _)) = by_inode.get_mut(&inode) {
                listener.process.get_or_insert_with(|| Process { pid, name: name.clone() });
            }
        }
    }
}
