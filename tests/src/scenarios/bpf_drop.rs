//! A TC or XDP program on a pod's veth drops everything.

use object::{
    Architecture, BinaryFormat, Endianness, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
    write::{Object, Symbol, SymbolSection},
};

use super::*;

pub const TC: Scenario = Scenario::new("bpf-drop-tc", |lab| {
    let (pod, direction) = (lab.backend(), lab.draw(&["ingress", "egress"]));
    let object = assemble(lab, "tc", 2)?;
    lab.node(pod.node).sh(&format!("tc qdisc add dev {0} clsact; tc filter add dev {0} {direction} protocol ip bpf da obj {object} sec tc", pod.port))?;
    let fault = Fault::new("bpf-drop", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault.says(format!("TC program on the {direction} of {}", pod.port)).says("deny_all"))
});

pub const XDP: Scenario = Scenario::new("bpf-drop-xdp", |lab| attach_xdp(lab, "xdpdrv"));
pub const GENERIC_XDP: Scenario = Scenario::new("bpf-drop-generic-xdp", |lab| attach_xdp(lab, "xdpgeneric"));

fn attach_xdp(lab: &Lab, mode: &str) -> Result<Fault> {
    let pod = lab.backend();
    let object = assemble(lab, "xdp", 1)?;
    // It drops ARP too, which would be another fault.
    let mac =
        pod.netns.sh("ip -brief link show eth0")?.split_whitespace().nth(2).unwrap_or_default().to_owned();
    let device = if lab.world.bridged { &lab.world.bridge } else { &pod.port };
    lab.node(pod.node).sh(&format!("ip neigh replace {} lladdr {mac} dev {device}", pod.address))?;
    lab.shell_pod(pod.node).netns.sh(&format!("ip neigh replace {} lladdr {mac} dev eth0", pod.address))?;
    pod.netns.sh(&format!("ip link set dev eth0 {mode} obj {object} sec xdp"))?;
    let fault = Fault::new("bpf-drop", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault.says(format!("XDP program on the ingress of eth0 (pod {})", pod.name)).says("deny_all"))
}

/// An object file with a program that returns one verdict.
fn assemble(lab: &Lab, section: &str, verdict: u8) -> Result<String> {
    let (set_result, exit) = ([0xb7, 0, 0, 0, verdict, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]);
    let mut object = Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
    let code = object.add_section(Vec::new(), section.into(), SectionKind::Text);
    let symbol = object.add_symbol(Symbol {
        name: b"deny_all".to_vec(),
        value: 0,
        size: 0,
        kind: SymbolKind::Text,
        scope: SymbolScope::Dynamic,
        weak: false,
        section: SymbolSection::Undefined,
        flags: SymbolFlags::None,
    });
    object.add_symbol_data(symbol, code, &[set_result, exit].concat(), 8);
    let path = lab.master.directory.join(format!("{section}.o"));
    std::fs::write(&path, object.write()?)?;
    Ok(path.display().to_string())
}
