//! The state that the programs share with each other and with the agent.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use tracer_ebpf::{
    config::{Config, Layout, PROBES},
    event::counter,
    headers::Tuple,
};

use crate::{PROBES_ONLY, emit::Identity};

#[unsafe(no_mangle)]
pub static CONFIG: Config = bytemuck::zeroed();

#[unsafe(no_mangle)]
pub static LAYOUT: Layout = bytemuck::zeroed();

/// The agent fills it in before it attaches a kprobe.
#[map]
pub static KPROBE_LAYOUT: Array<Layout> = Array::with_max_entries(1, 0);

/// Reads one field of a global that the agent overwrites at load time.
macro_rules! setting {
    ($($field:tt)+) => {
        // SAFETY: a field of a static. Volatile, or the compiler would use the zero it was given.
        unsafe { core::ptr::read_volatile(&raw const $crate::maps::$($field)+) }
    };
}
pub(crate) use setting;

#[inline(always)]
pub fn selects(any_of: u32) -> bool {
    let subject = if PROBES_ONLY { PROBES } else { setting!(CONFIG.subject) };
    subject & any_of != 0
}

/// The inode numbers of this node's network namespaces, and non-zero where new flows are wanted. The agent sets the size.
#[map]
pub static NAMESPACES: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

/// Each tuple that a labelled request was seen with, and its reverse. The agent sets the size.
#[map]
pub static TUPLES: HashMap<Tuple, Identity> = HashMap::with_max_entries(1, 0);

/// The agent sets the size.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(counter::SLOTS, 0);

#[inline(always)]
pub fn count(slot: u32) {
    if let Some(counter) = COUNTERS.get_ptr_mut(slot) {
        // SAFETY: this CPU's own slot.
        unsafe { *counter += 1 };
    }
}

/// This CPU's count.
#[inline(always)]
pub fn counted(slot: u32) -> Option<u64> {
    COUNTERS.get(slot).copied()
}
