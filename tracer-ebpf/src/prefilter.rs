//! A first look that dismisses most of a node's traffic with a handful of loads at fixed offsets.
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]

use crate::headers::{TCP, UDP, VXLAN_OVERHEAD};

/// IPv4 without options.
const PLAIN_IPV4: u8 = 0x45;
const HEADER: usize = 20;
const INNER: usize = HEADER + VXLAN_OVERHEAD;
/// How far it reads.
pub const BYTES: usize = INNER + HEADER + 14;

/// The start of a packet. Past its end, the bytes may be anything.
pub trait Window {
    fn byte(&self, offset: usize) -> u8;
    /// In the processor's order.
    fn pair(&self, offset: usize) -> u16;
}

impl Window for [u8; BYTES] {
    #[inline(always)]
    fn byte(&self, offset: usize) -> u8 {
        self[offset]
    }

    #[inline(always)]
    fn pair(&self, offset: usize) -> u16 {
        u16::from_ne_bytes([self[offset], self[offset + 1]])
    }
}

/// `is_irrelevant` judges a plain packet, alone or in VXLAN, by whether it is TCP and where that header starts.
#[inline(always)]
pub fn dismisses(window: &impl Window, is_irrelevant: impl Fn(bool, usize) -> bool) -> bool {
    let is = |offset: usize, value: u16| window.pair(offset) == value.to_be();
    if window.byte(0) != PLAIN_IPV4 {
        return false;
    }
    match window.byte(9) {
        TCP => is_irrelevant(true, HEADER),
        // Geneve, and what may be IPv6 in VXLAN.
        UDP if is(HEADER + 10, 0x6558) || is(INNER - 2, 0x86dd) => false,
        UDP if !is(INNER - 2, 0x0800) => is_irrelevant(false, HEADER),
        UDP if window.byte(HEADER + 8) == 0x08 && window.byte(INNER) == PLAIN_IPV4 => {
            match window.byte(INNER + 9) {
                TCP => is_irrelevant(true, INNER + HEADER),
                UDP => is_irrelevant(false, INNER + HEADER),
                _ => false,
            }
        }
        _ => false,
    }
}

/// Whether it can be no probe's. With `follow_tuples`, any datagram can.
#[inline(always)]
pub fn is_no_probe(window: &impl Window, follow_tuples: bool) -> bool {
    const SYN_OR_RESET: u8 = 0x06;
    dismisses(
        window,
        |is_tcp, transport| {
            if is_tcp { window.byte(transport + 13) & SYN_OR_RESET == 0 } else { !follow_tuples }
        },
    )
}
