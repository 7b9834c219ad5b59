//! The hooks that every kernel has. They carry a whole diagnosis by themselves.

use aya_ebpf::{
    EbpfContext as _,
    macros::{cgroup_skb, raw_tracepoint},
    programs::{RawTracePointContext, SkBuffContext},
};
use tracer_ebpf::event::{Hook, Point};

use crate::{
    emit::HookContext,
    maps::setting,
    skb::{field, observe, observe_arrival, observe_drop},
    verdicts,
};

#[raw_tracepoint(tracepoint = "netif_receive_skb")]
fn nt_receive(context: RawTracePointContext) -> i32 {
    observe_arrival(context.arg(0), &HookContext::new(Point::Receive, Hook::Tracepoint));
    0
}

/// Not `net_dev_xmit`, which can fire after the driver has freed the packet.
#[raw_tracepoint(tracepoint = "net_dev_queue")]
fn nt_transmit(context: RawTracePointContext) -> i32 {
    observe(context.arg(0), &HookContext::new(Point::Transmit, Hook::Tracepoint));
    0
}

#[raw_tracepoint(tracepoint = "kfree_skb")]
fn nt_drop(context: RawTracePointContext) -> i32 {
    let mut hook_context = drop_context(&context);
    verdicts::add_check(context.arg(0), &mut hook_context);
    observe_drop(context.arg(0), &hook_context);
    0
}

#[inline(always)]
pub fn drop_context(context: &RawTracePointContext) -> HookContext {
    const THIRD_ARGUMENT: u32 = 16;
    let mut hook_context = HookContext::new(Point::Drop, Hook::Tracepoint);
    hook_context.caller = context.arg(1);
    if setting!(LAYOUT.has_drop_reason) != 0 {
        // A direct load, even one never reached, is refused where the argument does not exist.
        hook_context.detail = field(context.as_ptr() as usize, THIRD_ARGUMENT).unwrap_or(0);
    }
    hook_context
}

/// Sees a datagram get to its socket, which no tracepoint does.
#[cgroup_skb(ingress)]
fn nt_socket(context: SkBuffContext) -> i32 {
    const ALLOW: i32 = 1;
    // The context is the kernel's `sk_buff`. The verifier lets its address be used as a number
    // only once it has been through memory that it does not track.
    let address = context.as_ptr() as usize;
    if let Some(skb) = field((&raw const address) as usize, 0) {
        observe(skb, &HookContext::new(Point::Deliver, Hook::Cgroup));
    }
    ALLOW
}
