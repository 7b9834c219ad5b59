//! The two busiest tracepoints again, for kernels whose verifier lets a program load a packet's bytes
//! itself (from Linux 6.17). Other traffic then costs no helper call.

use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};
use tracer_ebpf::{
    config::{NEW_FLOWS, PROBES, QUESTIONS},
    event::{Hook, Point},
    headers::{Bytes, Wire},
    prefilter::{self, Window},
    traffic::{Kind, is_datagram_sampled},
};

use crate::{
    emit::HookContext,
    maps::{selects, setting},
    recognise::{is_dismissed, may_be_wanted},
    skb::{arrived_header, network_header, report_at},
    watch::SHARES,
};

/// The address of a packet's outermost IP header.
struct Mapped(usize);

#[inline(always)]
fn load<T>(base: usize, offset: u32) -> T {
    // SAFETY: the verifier checks each load, and makes one that would fault give zero.
    unsafe { ((base + offset as usize) as *const T).read_volatile() }
}

impl Bytes for Mapped {
    #[inline(always)]
    fn read<T: Wire>(&self, offset: usize) -> Option<T> {
        // SAFETY: as in `load`.
        Some(unsafe { ((self.0 + offset) as *const T).read_unaligned() })
    }
}

impl Window for Mapped {
    #[inline(always)]
    fn byte(&self, offset: usize) -> u8 {
        load(self.0 + offset, 0)
    }

    #[inline(always)]
    fn pair(&self, offset: usize) -> u16 {
        load(self.0 + offset, 0)
    }
}

impl Mapped {
    #[inline(always)]
    fn is_wanted(&self) -> bool {
        !is_dismissed(self) && !self.is_unsampled_datagram() && may_be_wanted(self)
    }

    /// Spares most of a watched flood the parser.
    #[inline(always)]
    fn is_unsampled_datagram(&self) -> bool {
        const IPV4_HEADER: usize = 20;
        const WITH_EIGHT_BYTES: u16 = 36;
        let is_unsampled = |is_tcp: bool, transport: usize| {
            let [length, id] = [2, 4].map(|field| u16::from_be(self.pair(transport - IPV4_HEADER + field)));
            let is_left_out = |&share: &u64| !is_datagram_sampled(id, load(self.0 + transport, 8), share);
            !is_tcp
                && length >= WITH_EIGHT_BYTES
                && SHARES.get(Kind::Datagram.class()).is_some_and(is_left_out)
        };
        !selects(PROBES | QUESTIONS | NEW_FLOWS) && prefilter::dismisses(self, is_unsampled)
    }
}

#[btf_tracepoint(function = "netif_receive_skb")]
fn nt_receive_fast(context: BtfTracePointContext) -> i32 {
    let skb: usize = context.arg(0);
    if Mapped(load(skb, setting!(LAYOUT.skb_data))).is_wanted()
        && let Some(start) = arrived_header(skb)
    {
        report_at(skb, start, &HookContext::new(Point::Receive, Hook::Tracepoint));
    }
    0
}

#[btf_tracepoint(function = "net_dev_queue")]
fn nt_transmit_fast(context: BtfTracePointContext) -> i32 {
    let skb: usize = context.arg(0);
    let offset: u16 = load(skb, setting!(LAYOUT.skb_network_header));
    if Mapped(load::<usize>(skb, setting!(LAYOUT.skb_head)) + usize::from(offset)).is_wanted()
        && let Some(start) = network_header(skb)
    {
        report_at(skb, start, &HookContext::new(Point::Transmit, Hook::Tracepoint));
    }
    0
}
