//! Attaches the programs that read kernel memory. Each is held by a file descriptor, so the kernel
//! removes it however this process ends.

use std::fs::File;

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::{
    Btf, Ebpf,
    programs::{
        BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, Program, ProgramError,
        RawTracePoint, links::FdLink,
    },
};
use nettrace_core::{
    model::{Attachment, Hook},
    protocol::{Arming, Kprobes},
};

use super::{btf::KernelTypes, kprobes, symbols::Symbols, without_btf};
use crate::agent::{cgroups, node_files};

const PER_PACKET: [(&str, &str); 2] = [("nt_receive", "netif_receive_skb"), ("nt_transmit", "net_dev_queue")];
const TRACEPOINTS: [(&str, &str); 3] = [PER_PACKET[0], PER_PACKET[1], ("nt_drop", "kfree_skb")];

/// Returns the links of the tracepoints that run for every packet. The programs hold the others.
pub fn attach(
    programs: &mut Ebpf,
    types: Result<&KernelTypes, &anyhow::Error>,
    symbols: &Symbols,
    arming: &Arming,
    report: &mut Vec<Attachment>,
) -> Vec<FdLink> {
    let readable = || types.map(drop).map_err(|error| anyhow!("{error:#}"));
    let fast = types.ok().map(|types| &types.fast_tracepoints);
    let fast = fast.filter(|ids| !ids.is_empty() && arming.filter.is_none());
    let btf = fast.and_then(|ids| without_btf::of_tracepoints(ids).ok());
    if types.is_ok() && arming.filter.is_none() {
        load_side_by_side(programs, btf.as_ref(), arming);
    }
    let mut packet_links = Vec::new();
    for hook @ (name, tracepoint) in TRACEPOINTS {
        let result = readable().and_then(|()| {
            if let Some(link) = btf.as_ref().and_then(|btf| attach_fast(programs, name, tracepoint, btf).ok())
            {
                packet_links.push(link);
                return Ok(());
            }
            let suffix = if arming.filter.is_some() { "_follow" } else { "" };
            let program: &mut RawTracePoint = program(programs, &format!("{name}{suffix}"))?;
            if program.fd().is_err() {
                program.load()?;
            }
            let id = program.attach(tracepoint)?;
            if PER_PACKET.contains(&hook) {
                packet_links.push(program.take_link(id)?.into());
            }
            Ok(())
        });
        report.push(Attachment::new(Hook::Tracepoint, tracepoint, &result));
    }

    let has_reasons = types.is_ok_and(|types| !types.drop_reasons.is_empty());
    let reasons = readable().and_then(|()| {
        has_reasons.then_some(()).context("the kernel gives no drop reasons before Linux 5.17")
    });
    report.push(Attachment::new(Hook::DropReasons, "kfree_skb", &reasons));

    if types.is_ok() && !has_reasons && symbols.are_hidden() {
        let failure = Err::<(), _>(anyhow!("kernel.kptr_restrict is 2, which hides their functions too"));
        report.push(Attachment::new(Hook::DropReasons, Attachment::SYMBOLS, &failure));
    }

    // The rest add only detail, which is not worth a tax on every packet for as long as a watch lasts.
    if arming.watch.is_some() {
        return packet_links;
    }
    if arming.kprobes == Kprobes::Always {
        report.extend(kprobes::attach_all(programs, types));
    }
    let sees_delivery = |report: &[Attachment]| {
        report.iter().any(|each| each.target == kprobes::UDP_DELIVERY && each.failure.is_none())
    };
    if arming.udp && !sees_delivery(report) {
        let result = readable().and_then(|()| attach_cgroup(programs));
        if result.is_err() && arming.kprobes == Kprobes::Auto {
            report.extend(kprobes::attach_udp_delivery(programs, types));
        }
        if !sees_delivery(report) {
            report.push(Attachment::new(Hook::Cgroup, "ingress", &result));
        }
    }
    packet_links
}

/// Has the verifier check the usual programs at the same time. One that it refuses is tried again, and reported, when it is attached.
fn load_side_by_side(programs: &mut Ebpf, btf: Option<&Btf>, arming: &Arming) {
    let load = |name: &str, program: &mut Program| {
        let tracepoint =
            TRACEPOINTS.iter().find(|(own, _)| name.starts_with(own)).map(|&(_, tracepoint)| tracepoint);
        let _ = match (program, tracepoint.zip(btf)) {
            (Program::BtfTracePoint(program), Some((tracepoint, btf))) => program.load(tracepoint, btf),
            (Program::RawTracePoint(program), _) => program.load(),
            (Program::SocketFilter(program), _) => program.load(),
            (Program::CgroupSkb(program), _) => program.load(),
            _ => Ok(()),
        };
    };
    let is_usual = |name: &str| match name {
        "nt_receive_fast" | "nt_transmit_fast" => btf.is_some(),
        "nt_receive" | "nt_transmit" => btf.is_none(),
        "nt_tap" => arming.watch.is_none(),
        "nt_socket" => arming.udp && arming.watch.is_none() && arming.kprobes != Kprobes::Always,
        _ => name == "nt_drop",
    };
    std::thread::scope(|scope| {
        for (name, program) in programs.programs_mut().filter(|(name, _)| is_usual(name)) {
            scope.spawn(|| load(name, program));
        }
    });
}

/// Attaches whichever program was loaded for each tracepoint that runs for every packet.
pub fn attach_again(programs: &mut Ebpf) -> Result<Vec<FdLink>> {
    let attach = |(name, tracepoint): (&str, &str)| {
        let plain: &mut RawTracePoint = program(programs, name)?;
        if plain.fd().is_ok() {
            let id = plain.attach(tracepoint)?;
            return Ok(plain.take_link(id)?.into());
        }
        let fast: &mut BtfTracePoint = program(programs, &format!("{name}_fast"))?;
        let id = fast.attach()?;
        Ok(fast.take_link(id)?.into())
    };
    PER_PACKET.into_iter().map(attach).collect()
}

pub fn program<'a, P>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(programs.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}

/// Under lockdown the programs load, but every read fails and they would see nothing in silence.
pub fn require_no_lockdown() -> Result<()> {
    let lockdown =
        std::fs::read_to_string(node_files::path("/sys/kernel/security/lockdown")).unwrap_or_default();
    ensure!(!lockdown.contains("[confidentiality]"), "kernel lockdown forbids reading kernel memory");
    Ok(())
}

fn attach_fast(programs: &mut Ebpf, name: &str, tracepoint: &str, btf: &Btf) -> Result<FdLink> {
    let program: &mut BtfTracePoint = program(programs, &format!("{name}_fast"))?;
    if program.fd().is_err() {
        program
            .load(tracepoint, btf)
            .inspect_err(|error| log::debug!("{tracepoint} takes the slower program: {error}"))?;
    }
    let id = program.attach()?;
    Ok(program.take_link(id)?.into())
}

fn attach_cgroup(programs: &mut Ebpf) -> Result<()> {
    let root = cgroups::mount(node_files::path).context("cgroup v2 is not mounted")?;
    // Only the true root lacks this file. Below it, the program would miss other pods' sockets.
    ensure!(!root.join("cgroup.events").exists(), "only part of the cgroup tree is visible from here");
    let program: &mut CgroupSkb = program(programs, "nt_socket")?;
    if program.fd().is_err() {
        program.load()?;
    }
    // A link always shares the hook with other programs, and takes no flags.
    program.attach(File::open(root)?, CgroupSkbAttachType::Ingress, CgroupAttachMode::Single)?;
    Ok(())
}
