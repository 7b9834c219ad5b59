//! The two busiest tracepoints again, for kernels whose verifier lets a program load a packet's bytes
//! itself (from Linux 6.17). Other traffic then costs no helper call.

use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};
use tracer_ebpf::{
    event::{Hook, Point},
    headers::{Bytes, Wire},
    prefilter::Window,
};

use crate::{
    emit::HookContext,
    maps::setting,
    recognise::{is_dismissed, may_be_wanted},
    skb::{observe, observe_arrival},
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
        !is_dismissed(self) && may_be_wanted(self)
    }
}

#[btf_tracepoint(function = "netif_receive_skb")]
fn nt_receive_fast(context: BtfTracePointContext) -> i32 {
    let skb: usize = context.arg(0);
    if Mapped(load(skb, setting!(LAYOUT.skb_data))).is_wanted() {
        observe_arrival(skb, &HookContext::new(Point::Receive, Hook::Tracepoint));
    }
    0
}

#[btf_tracepoint(function = "net_dev_queue")]
fn nt_transmit_fast(context: BtfTracePointContext) -> i32 {
    let skb: usize = context.arg(0);
    let network_header: u16 = load(skb, setting!(LAYOUT.skb_network_header));
    if Mapped(load::<usize>(skb, setting!(LAYOUT.skb_head)) + usize::from(network_header)).is_wanted() {
        observe(skb, &HookContext::new(Point::Transmit, Hook::Tracepoint));
    }
    0
}
