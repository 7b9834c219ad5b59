//! The protocols that Ethernet carries besides IP and ARP. Most travel behind an LLC header.

use super::{expression::Test, headers::Headers};

/// Service access points that both ends of a frame must have.
const IP_SAP: u32 = 0x06;
const NETBEUI_SAP: u32 = 0xf0;
const ISO_SAP: u32 = 0xfe;
const IPX_SAP: u32 = 0xe0;
const APPLETALK: u32 = 0x809b;
const APPLETALK_ARP: u32 = 0x80f3;
const IPX: u32 = 0x8137;
/// Old IPX frames have this where LLC's access points would be.
const RAW_IPX: u32 = 0xffff;
const ISIS: u32 = 0x83;

/// For `ether proto`, in every framing that the protocol has.
pub fn has_type(headers: &Headers, number: u32) -> Test {
    let access_points = || headers.network.load(0, 2);
    let in_snap = |vendor: u32, ethertype: u32| {
        headers.is_llc()
            & headers.network.load(0, 4).is(0xaaaa_0300 | vendor >> 16)
            & headers.network.load(4, 4).is((vendor & 0xffff) << 16 | ethertype)
    };
    match number {
        IP_SAP | NETBEUI_SAP | ISO_SAP => headers.is_llc() & access_points().is(number << 8 | number),
        APPLETALK => headers.is(number) | in_snap(0x08_0007, number),
        APPLETALK_ARP => headers.is(number) | in_snap(0, number),
        IPX_SAP => {
            headers.is(IPX)
                | in_snap(0, IPX)
                | headers.is(IPX_SAP)
                | headers.is_llc() & access_points().is(RAW_IPX)
        }
        _ => headers.is(number),
    }
}

pub fn iso_protocol(name: &str) -> Option<u32> {
    match name {
        "clnp" => Some(0x81),
        "esis" | "es-is" => Some(0x82),
        "isis" | "is-is" => Some(ISIS),
        _ => None,
    }
}

pub fn in_iso(headers: &Headers, protocol: u32) -> Test {
    has_type(headers, ISO_SAP) & headers.network.load(3, 1).is(protocol)
}

/// For a word that names an OSI protocol, or some kinds of IS-IS message.
pub fn osi(headers: &Headers, name: &str) -> Option<Test> {
    let kinds: &[u32] = match name {
        "l1" => &[15, 17, 18, 24, 26],
        "l2" => &[16, 17, 20, 25, 27],
        "iih" => &[15, 16, 17],
        "lsp" => &[18, 20],
        "snp" => &[24, 25, 26, 27],
        "csnp" => &[24, 25],
        "psnp" => &[26, 27],
        _ => return iso_protocol(name).map(|protocol| in_iso(headers, protocol)),
    };
    Some(in_iso(headers, ISIS) & headers.network.load(7, 1).is_any(kinds))
}

/// For `llc`, and the kind of frame that may follow it. `None` if there is no such kind.
pub fn llc(headers: &Headers, kind: Option<&str>) -> Option<Test> {
    let is_llc = headers.is_llc() & !headers.network.load(0, 2).is(RAW_IPX);
    let Some(kind) = kind else { return Some(is_llc) };
    let (mask, control) = match kind {
        "i" => (0x01, 0x00),
        "s" => (0x03, 0x01),
        "u" => (0x03, 0x03),
        "rr" => (0x0f, 0x01),
        "rnr" => (0x0f, 0x05),
        "rej" => (0x0f, 0x09),
        "ui" => (0xef, 0x03),
        "ua" => (0xef, 0x63),
        "disc" => (0xef, 0x43),
        "dm" => (0xef, 0x0f),
        "sabme" => (0xef, 0x6f),
        "test" => (0xef, 0xe3),
        "xid" => (0xef, 0xaf),
        "frmr" => (0xef, 0x87),
        _ => return None,
    };
    Some(is_llc & (headers.network.load(2, 1) & mask).is(control))
}
