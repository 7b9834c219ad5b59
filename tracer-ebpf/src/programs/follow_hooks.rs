//! The programs of `follow`. Each copies a frame's start for [`report`].

use aya_ebpf::{
    EbpfContext as _,
    bindings::bpf_hdr_start_off::BPF_HDR_START_MAC,
    helpers::{bpf_probe_read_kernel_buf, generated::bpf_skb_load_bytes_relative},
    macros::{kprobe, raw_tracepoint, socket_filter},
    programs::{ProbeContext, RawTracePointContext, SkBuffContext},
};
use tracer_ebpf::{
    config::{FRAME_SLOTS, FUNCTION_PROGRAMS},
    event::{Hook, Point},
    frame::{ETHERNET, FILTER_REACH, IPV4, IPV6, TAGGED, UNKNOWN},
};

use crate::{
    emit::{HookContext, PacketBuffer as _},
    follow::{FURTHEST, Scratch, below, report, scratch},
    maps::setting,
    skb::{Skb, field},
    tc::{Frame, NO_BYTES, OUTGOING},
    tracepoints::drop_context,
};

/// Such a frame is seen again where the kernel has taken the tag out, or before it puts it in.
#[inline(always)]
const fn has_tag_inside(ethertype: u16) -> bool {
    matches!(ethertype, 0x8100 | 0x88a8)
}

#[raw_tracepoint(tracepoint = "netif_receive_skb")]
fn nt_receive_follow(context: RawTracePointContext) -> i32 {
    observe(context.arg(0), &HookContext::new(Point::Receive, Hook::Tracepoint), 0);
    0
}

#[raw_tracepoint(tracepoint = "net_dev_queue")]
fn nt_transmit_follow(context: RawTracePointContext) -> i32 {
    observe(context.arg(0), &HookContext::new(Point::Transmit, Hook::Tracepoint), 1);
    0
}

#[raw_tracepoint(tracepoint = "kfree_skb")]
fn nt_drop_follow(context: RawTracePointContext) -> i32 {
    observe(context.arg(0), &drop_context(&context), 2);
    0
}

macro_rules! function_programs {
    ($($index:literal => $name:ident),+) => {$(
        const _: () = assert!(FUNCTION_PROGRAMS[$index].eq_ignore_ascii_case(stringify!($name)));

        #[kprobe]
        fn $name(context: ProbeContext) -> u32 {
            observe_call(context.as_ptr() as usize, setting!(LAYOUT.argument_registers[$index]));
            0
        }
    )+};
}

function_programs!(0 => nt_function_0, 1 => nt_function_1, 2 => nt_function_2, 3 => nt_function_3, 4 => nt_function_4);

#[inline(always)]
fn observe_call(registers: usize, argument: u32) -> Option<()> {
    let mut hook_context = HookContext::new(Point::Function, Hook::Kprobe);
    hook_context.caller = field::<u64>(registers, setting!(LAYOUT.instruction_register))? + 1;
    observe(field(registers, argument)?, &hook_context, 3)
}

/// Reads pages and VLAN tags, which the others cannot, and needs no BTF. The socket gets nothing.
#[socket_filter]
fn nt_tap_follow(context: SkBuffContext) -> i64 {
    observe_on_socket(&Frame { buffer: context.skb, start: 0 });
    NO_BYTES
}

/// Between one and [`FILTER_REACH`].
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a small setting")]
fn copied(available: usize) -> usize {
    below(FILTER_REACH, available.min(setting!(CONFIG.frame_bytes) as usize).wrapping_sub(1)) + 1
}

impl Scratch {
    #[inline(always)]
    fn skb_field<T>(&self, offset: u32) -> T {
        // SAFETY: inside the buffer, and callers ask only for numbers.
        unsafe { self.skb.as_ptr().add(below(FURTHEST, offset as usize)).cast::<T>().read_unaligned() }
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a packet's length, and a hash")]
fn observe(skb: usize, hook_context: &HookContext, slot: u32) -> Option<()> {
    let scratch = scratch(slot)?;
    // One read for all the fields, of which `data` is the last.
    let fields = below(FURTHEST, setting!(LAYOUT.skb_data) as usize) + size_of::<usize>();
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel_buf(skb as *const u8, &mut scratch.skb[..fields]) }.ok()?;
    let head: usize = scratch.skb_field(setting!(LAYOUT.skb_head));
    let data: usize = scratch.skb_field(setting!(LAYOUT.skb_data));
    let ethertype = u16::from_be(scratch.skb_field(setting!(LAYOUT.skb_protocol)));
    // What has no type is no frame.
    if (ethertype == 0 && hook_context.point != Point::Function) || has_tag_inside(ethertype) {
        return None;
    }
    let start = match hook_context.point {
        Point::Receive => data,
        _ => head + usize::from(scratch.skb_field::<u16>(setting!(LAYOUT.skb_network_header))),
    };
    let tail = head + scratch.skb_field::<u32>(setting!(LAYOUT.skb_tail)) as usize;
    let captured = copied(tail.checked_sub(start)? + ETHERNET);
    // SAFETY: as above.
    unsafe { bpf_probe_read_kernel_buf((start - ETHERNET) as *const u8, &mut scratch.frame[..captured]) }
        .ok()?;
    let length = scratch.skb_field::<u32>(setting!(LAYOUT.skb_len)) as usize;
    scratch.input.captured = captured as u32;
    scratch.input.length = (data + length + ETHERNET).wrapping_sub(start) as u32;
    scratch.input.vlan = UNKNOWN;
    scratch.input.ifindex = UNKNOWN;
    scratch.input.outbound = match hook_context.point {
        Point::Receive => 0,
        Point::Transmit => 1,
        _ => UNKNOWN,
    };
    // The sender's IP header is built before the type is set.
    let by_version = if scratch.frame[ETHERNET] >> 4 == 6 { IPV6 } else { IPV4 };
    scratch.set_ethertype(if ethertype == 0 { by_version } else { ethertype });
    let device: u32 = scratch.skb_field(setting!(LAYOUT.skb_dev));
    report(&Skb { address: skb, start }, scratch, hook_context, device)
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a packet's length and type")]
fn observe_on_socket(frame: &Frame) -> Option<()> {
    let (scratch, skb) = (scratch(FRAME_SLOTS - 1)?, frame.buffer.skb);
    // SAFETY: the context is valid while the program runs.
    let ethertype = u16::from_be(unsafe { (*skb).protocol } as u16);
    let length = frame.length().filter(|_| !has_tag_inside(ethertype))?;
    let captured = copied(length);
    frame.copy_to(&mut scratch.frame[ETHERNET..ETHERNET + captured])?;
    // SAFETY: the context is valid while the program runs, and the helper writes as many bytes as it is told.
    let (is_outgoing, device) = unsafe {
        bpf_skb_load_bytes_relative(
            skb.cast(),
            0,
            scratch.frame.as_mut_ptr().cast(),
            ETHERNET as u32,
            BPF_HDR_START_MAC,
        );
        scratch.set_ethertype(ethertype);
        scratch.input.vlan = if (*skb).vlan_present == 0 { 0 } else { TAGGED | (*skb).vlan_tci };
        ((*skb).pkt_type == OUTGOING, (*skb).ifindex)
    };
    scratch.input.captured = (captured + ETHERNET) as u32;
    scratch.input.length = (length + ETHERNET) as u32;
    scratch.input.outbound = is_outgoing.into();
    scratch.input.ifindex = device;
    let point = if is_outgoing { Point::Transmit } else { Point::Receive };
    report(frame, scratch, &HookContext::new(point, Hook::Tc), device)
}
