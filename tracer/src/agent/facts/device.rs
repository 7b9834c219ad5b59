//! The qdisc and the BPF programs on one device.

use anyhow::{Context as _, Result};
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{AttachedProgram, DeviceHooks, Link, ProgramAttachment, Qdisc};

use crate::agent::netlink::{Netlink, attribute};

const OUR_PREFIX: &str = "nt_tc_";

pub fn hooks(link: &Link) -> Result<DeviceHooks> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let (mut programs, mut has_other_filters) = (Vec::new(), [false; 2]);
    for (egress, direction) in [(false, TcAttachType::Ingress), (true, TcAttachType::Egress)] {
        // This fails only where the kernel has no tcx.
        let (_, attached) = SchedClassifier::query_tcx(&link.name, direction).unwrap_or_default();
        programs.extend(attached.iter().map(|info| described(info, egress, ProgramAttachment::Tcx)));
        let filters = filters(&netlink, link.index, egress)?;
        programs.extend(filters.iter().filter_map(|filter| filter_program(filter, egress)));
        has_other_filters[usize::from(egress)] = filters.iter().any(|filter| {
            attribute!(filter.attributes, TcAttribute::Kind(kind) => kind != "bpf") == Some(true)
        });
    }
    let xdp = link.xdp_program.and_then(program_with_id);
    programs.extend(xdp.map(|info| described(&info, false, ProgramAttachment::Xdp)));
    programs.retain(|program| !program.name.starts_with(OUR_PREFIX));
    Ok(DeviceHooks {
        root_qdisc: find_root_qdisc(&netlink, link)?.map(|qdisc| qdisc.kind),
        programs,
        has_other_filters,
    })
}

pub fn root_qdisc(link: &Link) -> Result<Qdisc> {
    find_root_qdisc(&Netlink::open(NETLINK_ROUTE)?, link)?.context("it has no qdisc")
}

fn find_root_qdisc(netlink: &Netlink, link: &Link) -> Result<Option<Qdisc>> {
    let of_link = |message| match message {
        Message::NewQueueDiscipline(qdisc)
            if (qdisc.header.parent, qdisc.header.index) == (TcHandle::ROOT, link.index.cast_signed()) =>
        {
            Some(Qdisc {
                kind: attribute!(qdisc.attributes, TcAttribute::Kind(kind) => kind.clone())?,
                waiting: attribute!(qdisc.attributes, TcAttribute::Stats(stats) => stats.qlen)?,
                drops: attribute!(qdisc.attributes, TcAttribute::Stats(stats) => stats.drops)?,
            })
        }
        _ => None,
    };
    Ok(netlink.dump_some(Message::GetQueueDiscipline(TcMessage::default()), of_link)?.pop())
}

fn filters(netlink: &Netlink, device: u32, egress: bool) -> Result<Vec<TcMessage>> {
    let mut request = TcMessage::with_index(device.cast_signed());
    request.header.parent = TcHandle {
        major: TcHandle::INGRESS.major,
        minor: if egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS },
    };
    let filters = netlink.dump(Message::GetTrafficFilter(request))?.into_iter();
    Ok(filters
        .filter_map(
            |message| if let Message::NewTrafficFilter(filter) = message { Some(filter) } else { None },
        )
        .collect())
}

pub fn program_with_id(id: u32) -> Option<ProgramInfo> {
    loaded_programs().flatten().find(|info| info.id() == id)
}

fn described(info: &ProgramInfo, egress: bool, attachment: ProgramAttachment) -> AttachedProgram {
    AttachedProgram {
        id: Some(info.id()),
        name: info.name_as_str().unwrap_or_default().to_owned(),
        egress,
        attachment,
    }
}

fn filter_program(filter: &TcMessage, egress: bool) -> Option<AttachedProgram> {
    let options = attribute!(filter.attributes, TcAttribute::Options(options) => options)?;
    attribute!(options, TcOption::Bpf(_) => ())?;
    let attachment = ProgramAttachment::Filter {
        priority: (filter.header.info >> 16) as u16,
        handle: filter.header.handle.into(),
    };
    let info =
        attribute!(options, TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => *id).and_then(program_with_id);
    let classic = || AttachedProgram { id: None, name: "classic BPF".to_owned(), egress, attachment };
    Some(info.map_or_else(classic, |info| described(&info, egress, attachment)))
}
