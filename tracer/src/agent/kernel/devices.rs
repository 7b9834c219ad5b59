//! Attaches programs to devices, ahead of any others and without displacing them.
//!
//! The same parser runs as a TC program or as the filter of a packet socket. A socket costs more for each packet,
//! above all on the way out. But attaching or detaching a TC program holds the kernel's lock on all devices for a grace
//! period, so a trace that has tracepoints uses sockets. So does every kernel before Linux 6.6: there a TC program
//! needs a qdisc, and adding or removing one makes the device discard all that it sends for a moment.

use anyhow::{Context as _, Result};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, SocketFilter, TcAttachType,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use nettrace_core::model::{Attachment, Hook, Link, LinkRole, Netns};
use nix::libc;
use socket2::{Domain, Socket, Type};

use super::hooks::program;
use crate::agent::socket_options;

/// For Ethernet devices, then for those that carry bare IP.
const PROGRAMS: [(&str, &str, TcAttachType, &str); 2] = [
    ("nt_tc_ingress", "nt_tc_ip_in", TcAttachType::Ingress, "ingress"),
    ("nt_tc_egress", "nt_tc_ip_out", TcAttachType::Egress, "egress"),
];

/// Each detach waits for a grace period, and a host can have hundreds of virtual functions.
const MAX_DEVICES: usize = 8;
const LOOPBACK_INDEX: u32 = 1;

/// Uplinks and tunnels. Without tracepoints, also those that only tracepoints would see.
pub fn edges(host_netns: &Netns, is_reduced: bool) -> impl Iterator<Item = &Link> {
    let matters = move |link: &&Link| match link.role {
        LinkRole::Uplink | LinkRole::Tunnel => link.mac.is_some() || is_reduced,
        _ => link.index == LOOPBACK_INDEX && is_reduced,
    };
    host_netns.links.iter().filter(|link| link.carrier).filter(matters).take(MAX_DEVICES)
}

/// Dropping it detaches them.
#[derive(Default)]
pub struct Devices {
    sockets: Vec<Socket>,
    links: Vec<SchedClassifierLink>,
}

impl Devices {
    /// On what comes in by these devices, or with `None` on all that passes any.
    pub fn attach_filter<'a>(
        &mut self,
        programs: &mut Ebpf,
        links: Option<impl Iterator<Item = &'a Link>>,
    ) -> Vec<Attachment> {
        let devices: Vec<(u32, &str)> = links.map_or(vec![(0, "every device")], |links| {
            links.map(|link| (link.index, link.name.as_str())).collect()
        });
        let attach = |(index, name): (u32, &str)| {
            let result =
                tap(programs, "nt_tap_follow", index, index == 0).map(|socket| self.sockets.push(socket));
            Attachment::new(Hook::Tc, format!("{name} by packet socket"), &result)
        };
        devices.into_iter().map(attach).collect()
    }

    pub fn attach_socket(&mut self, programs: &mut Ebpf, link: &Link, with_egress: bool) -> Attachment {
        let result = tap(programs, "nt_tap", link.index, with_egress).map(|socket| self.sockets.push(socket));
        Attachment::new(Hook::Tc, format!("{} by packet socket", link.name), &result)
    }

    pub fn attach<'a>(
        &mut self,
        programs: &mut Ebpf,
        links: impl Iterator<Item = &'a Link>,
        with_egress: bool,
    ) -> Vec<Attachment> {
        let mut attachments = Vec::new();
        for link in links {
            if SchedClassifier::query_tcx(&link.name, TcAttachType::Ingress).is_err() {
                attachments.push(self.attach_socket(programs, link, with_egress));
                continue;
            }
            for (for_ethernet, for_ip, direction, word) in
                PROGRAMS.into_iter().take(1 + usize::from(with_egress))
            {
                let name =
                    if link.mac.is_some() || link.index == LOOPBACK_INDEX { for_ethernet } else { for_ip };
                let result = program(programs, name)
                    .and_then(|program| attach_first(program, link, direction))
                    .map(|link| self.links.push(link));
                attachments.push(Attachment::new(Hook::Tc, format!("{} {word}", link.name), &result));
            }
        }
        attachments
    }
}

impl Drop for Devices {
    /// Closing one waits for a grace period, and they can all wait for the same.
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            self.sockets.drain(..).for_each(|socket| drop(scope.spawn(|| drop(socket))));
        });
    }
}

fn attach_first(
    program: &mut SchedClassifier,
    link: &Link,
    direction: TcAttachType,
) -> Result<SchedClassifierLink> {
    if program.fd().is_err() {
        program.load()?;
    }
    let id =
        program.attach_with_options(&link.name, direction, TcAttachOptions::TcxOrder(LinkOrder::first()))?;
    Ok(program.take_link(id)?)
}

/// With index 0, on every device.
fn tap(programs: &mut Ebpf, name: &str, index: u32, with_egress: bool) -> Result<Socket> {
    const IGNORE_OUTGOING: i32 = 23;
    let filter: &mut SocketFilter = program(programs, name)?;
    if filter.fd().is_err() {
        filter.load()?;
    }
    // Without a protocol it gets nothing until it is bound, and by then it has its filter.
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, None).context("cannot open a packet socket")?;
    filter.attach(&socket)?;
    socket_options::set(&socket, libc::SOL_PACKET, IGNORE_OUTGOING, (!with_egress).into())?;
    socket_options::bind_to_device(&socket, index).map(|()| socket)
}
