//! Reads a kernel `sk_buff` through the offsets that the agent found in BTF.

use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_buf};
use tracer_ebpf::{
    config::ALL_DROPS,
    event::ProgramNotes,
    headers::{Bytes, Wire},
    prefilter,
};

use crate::{
    emit::{HookContext, Location, PacketBuffer},
    maps::{NAMESPACES, selects, setting},
    recognise::{is_dismissed, report},
};

/// Reads integers or bytes at a kernel address. A bad address gives `None`.
#[inline(always)]
pub fn field<T>(base: usize, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and callers ask only for plain data.
    unsafe { bpf_probe_read_kernel((base + offset as usize) as *const T) }.ok()
}

#[inline(always)]
fn pointer(base: usize, offset: u32) -> Option<usize> {
    field(base, offset).filter(|&address| address != 0)
}

#[inline(always)]
pub fn network_header(skb: usize) -> Option<usize> {
    let offset: u16 = field(skb, setting!(LAYOUT.skb_network_header))?;
    Some(pointer(skb, setting!(LAYOUT.skb_head))? + usize::from(offset))
}

/// Of a packet that has only just arrived, and has no network header yet.
#[inline(always)]
pub fn arrived_header(skb: usize) -> Option<usize> {
    pointer(skb, setting!(LAYOUT.skb_data))
}

/// One read, where the parser makes two or four.
///
/// Call it from no closure. That could become a function with a large frame of its own, and an old kernel, which
/// rounds each frame up to 32 bytes, would refuse the program for the size of its stack.
#[inline(always)]
fn is_undismissed(start: usize) -> bool {
    !field::<[u8; prefilter::BYTES]>(start, 0).is_some_and(|window| is_dismissed(&window))
}

/// The address of the network header, unless the prefilter shows that the packet is of no interest.
#[inline(always)]
pub fn worth_a_look(skb: usize) -> Option<usize> {
    let start = network_header(skb)?;
    is_undismissed(start).then_some(start)
}

/// Reports a packet whose network header is set.
#[inline(always)]
pub fn observe(skb: usize, hook_context: &HookContext) -> Option<()> {
    report_at(skb, worth_a_look(skb)?, hook_context)
}

/// The same for a dropped packet, which a watch may count whatever it is.
#[inline(always)]
pub fn observe_drop(skb: usize, hook_context: &HookContext) -> Option<()> {
    let start = network_header(skb)?;
    if selects(ALL_DROPS) || is_undismissed(start) { report_at(skb, start, hook_context) } else { None }
}

/// Reports a packet that has only just arrived.
#[inline(always)]
pub fn observe_arrival(skb: usize, hook_context: &HookContext) -> Option<()> {
    let start = arrived_header(skb)?;
    if is_undismissed(start) { report_at(skb, start, hook_context) } else { None }
}

#[inline(always)]
pub fn report_at(skb: usize, start: usize, hook_context: &HookContext) -> Option<()> {
    report(&Skb { address: skb, start }, hook_context)
}

pub struct Skb {
    pub address: usize,
    /// The outermost IP header.
    pub start: usize,
}

impl Skb {
    #[inline(always)]
    fn route_device(&self) -> Option<usize> {
        const NO_REFERENCE_FLAG: usize = 1;
        let route = pointer(self.address, setting!(LAYOUT.skb_dst))? & !NO_REFERENCE_FLAG;
        pointer(route, setting!(LAYOUT.dst_dev))
    }
}

impl Bytes for Skb {
    #[inline(always)]
    fn read<T: Wire>(&self, offset: usize) -> Option<T> {
        field(self.start + offset, 0)
    }
}

impl PacketBuffer for Skb {
    #[inline(always)]
    fn is_ip(&self) -> bool {
        matches!(
            field::<[u8; 2]>(self.address, setting!(LAYOUT.skb_protocol)),
            Some([0x08, 0x00] | [0x86, 0xdd])
        )
    }

    /// Of the linear part: pages are out of reach from here, and left to the TC programs.
    #[inline(always)]
    fn length(&self) -> Option<usize> {
        let head = pointer(self.address, setting!(LAYOUT.skb_head))?;
        let tail: u32 = field(self.address, setting!(LAYOUT.skb_tail))?;
        (head + tail as usize).checked_sub(self.start)
    }

    #[inline(always)]
    fn place(&self) -> Option<Location> {
        // A packet has no device until it has passed OUTPUT, but it has a route or a socket.
        let device = pointer(self.address, setting!(LAYOUT.skb_dev)).or_else(|| self.route_device());
        let mut place = Location { netns: 0, ifindex: 0, device: [0; 16] };
        let net = if let Some(device) = device {
            place.ifindex = field(device, setting!(LAYOUT.dev_ifindex))?;
            place.device = field(device, setting!(LAYOUT.dev_name))?;
            pointer(device, setting!(LAYOUT.dev_net))?
        } else {
            pointer(pointer(self.address, setting!(LAYOUT.skb_sk))?, setting!(LAYOUT.sock_net))?
        };
        place.netns = field(net, setting!(LAYOUT.net_inum))?;
        NAMESPACES.get_ptr(place.netns).map(|_| place)
    }

    #[inline(always)]
    fn mark_and_ingress(&self) -> (u32, u32) {
        let read = |offset: u32| field(self.address, offset).unwrap_or(0);
        (read(setting!(LAYOUT.skb_mark)), read(setting!(LAYOUT.skb_iif)))
    }

    #[inline(always)]
    fn copy_program_notes(&self, notes: &mut ProgramNotes) {
        /// Where `qdisc_skb_cb` has them.
        const IN_CONTROL_BLOCK: usize = 8;
        let start = self.address + setting!(LAYOUT.skb_cb) as usize + IN_CONTROL_BLOCK;
        // SAFETY: the helper checks the address, and leaves zeros if it is bad.
        _ = unsafe { bpf_probe_read_kernel_buf(start as *const u8, bytemuck::bytes_of_mut(notes)) };
    }

    #[inline(always)]
    fn starts_followed_flow(&self, netns: u32) -> bool {
        let of_socket = || {
            let net = pointer(pointer(self.address, setting!(LAYOUT.skb_sk))?, setting!(LAYOUT.sock_net))?;
            field::<u32>(net, setting!(LAYOUT.net_inum))
        };
        // SAFETY: the value is compared at once.
        unsafe { NAMESPACES.get(netns) }.is_some_and(|&is_followed| is_followed != 0)
            && of_socket() == Some(netns)
    }

    #[inline(always)]
    fn copy_to(&self, headers: &mut [u8]) -> Option<()> {
        // SAFETY: the helper checks the address.
        unsafe { bpf_probe_read_kernel_buf(self.start as *const u8, headers) }.ok()
    }
}
