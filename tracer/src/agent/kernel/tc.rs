//! Attaches the TC programs to uplinks and tunnels, ahead of any others and without displacing them.

use anyhow::{Result, bail};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        tc::{NlOptions, TcAttachOptions, TcHandle, qdisc_add_clsact},
    },
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::hooks::program;
use crate::{
    agent::{facts::device, netlink::Netlink},
    model::{Attachment, Hook, Link, LinkRole, Netns},
};

const PROGRAMS: [(&str, TcAttachType, &str); 2] =
    [("nt_tc_ingress", TcAttachType::Ingress, "ingress"), ("nt_tc_egress", TcAttachType::Egress, "egress")];

/// Each detach waits for a grace period, and a host can have hundreds of virtual functions.
const MAX_DEVICES: usize = 8;

pub fn attach(programs: &mut Ebpf, home: &Netns, qdiscs: &mut Vec<AddedQdisc>, report: &mut Vec<Attachment>) {
    let matters = |link: &&Link| {
        matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel) && link.carrier && link.mac.is_some()
    };
    for link in home.links.iter().filter(matters).take(MAX_DEVICES) {
        for (name, direction, word) in PROGRAMS {
            let result =
                program(programs, name).and_then(|program| attach_one(program, link, direction, qdiscs));
            report.push(Attachment::new(Hook::Tc, format!("{} {word}", link.name), &result));
        }
    }
}

fn attach_one(
    program: &mut SchedClassifier,
    link: &Link,
    direction: TcAttachType,
    qdiscs: &mut Vec<AddedQdisc>,
) -> Result<()> {
    if program.fd().is_err() {
        program.load()?;
    }
    if program
        .attach_with_options(&link.name, direction, TcAttachOptions::TcxOrder(LinkOrder::first()))
        .is_ok()
    {
        return Ok(());
    }
    // No tcx: a classic filter it is.
    match device::qdisc(&Netlink::open(NETLINK_ROUTE)?, link.index, device::INGRESS)?.as_deref() {
        Some("clsact") => {}
        Some(_) if direction == TcAttachType::Ingress => {}
        Some(other) => bail!("the device's {other} qdisc has no egress side"),
        None => {
            qdisc_add_clsact(&link.name)?;
            qdiscs.push(AddedQdisc { device: link.index });
        }
    }
    // CNIs replace their filter by its handle, which is 1 or thereabouts. Ours must never be that.
    let options = NlOptions { priority: 1, handle: TcHandle::new(0x6e74, fastrand::u16(1..)), classid: None };
    program.attach_with_options(&link.name, direction, TcAttachOptions::Netlink(options))?;
    Ok(())
}

/// A clsact qdisc that we added. It goes again, unless someone else has put a filter on it since.
pub struct AddedQdisc {
    device: u32,
}

impl AddedQdisc {
    fn remove(&self) -> Result<()> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        if device::filters(&netlink, self.device, false)?.is_empty()
            && device::filters(&netlink, self.device, true)?.is_empty()
        {
            let mut message = TcMessage::with_index(self.device.cast_signed());
            message.header.parent = device::INGRESS;
            message.attributes.push(TcAttribute::Kind("clsact".to_owned()));
            netlink.request(Message::DelQueueDiscipline(message))?;
        }
        Ok(())
    }
}

impl Drop for AddedQdisc {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            log::warn!("an empty clsact qdisc stays on device {}: {error:#}", self.device);
        }
    }
}
