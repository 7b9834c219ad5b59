//! The observer of connections. It runs when a socket changes state, and never for a packet.

#![no_std]
#![no_main]
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]
#![expect(clippy::needless_pass_by_value, reason = "aya's macros fix the programs' signatures")]
#![expect(clippy::cast_possible_truncation, reason = "TCP keeps 32 bits of jiffies")]

mod runtime;

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    helpers::{
        bpf_probe_read_kernel, bpf_probe_read_kernel_buf,
        generated::{bpf_get_current_task, bpf_jiffies64},
    },
    macros::{map, raw_tracepoint},
    maps::{HashMap, LruHashMap, PerCpuArray, RingBuf},
    programs::RawTracePointContext,
};
use tracer_ebpf::connections::{Ending, IPV6, Opener, SocketLayout, state};

#[unsafe(no_mangle)]
static LAYOUT: SocketLayout = bytemuck::zeroed();

/// Whether the sockets that servers have accepted are reported too, with only their addresses.
#[unsafe(no_mangle)]
static WITH_ACCEPTED: u8 = 0;

/// The inode numbers of the namespaces that are observed.
#[map]
static NAMESPACES: HashMap<u32, u8> = HashMap::with_max_entries(2048, 0);

/// By the socket's address. With more open connections, the oldest lose their process's name.
#[map]
static OPENERS: LruHashMap<usize, Opener> = LruHashMap::with_max_entries(4096, 0);

/// Between two polls, that is room for 60,000 connections a second. A monitor has less.
#[map]
static ENDINGS: RingBuf = RingBuf::with_byte_size(2 << 20, 0);

/// Endings that found no room.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Reads one field of a kernel struct, or returns `None` from the function.
macro_rules! read {
    ($base:expr, $field:ident) => {{
        let base: usize = $base;
        // SAFETY: the layout is a static that the agent overwrites, and the helper checks the address.
        unsafe {
            let offset = core::ptr::read_volatile(&raw const LAYOUT.$field);
            bpf_probe_read_kernel((base + offset as usize) as *const _).ok()?
        }
    }};
}

/// Copies fields of a socket into those of the same names. One that cannot be read becomes zero.
macro_rules! copy {
    ($socket:ident => $ending:ident: $($field:ident),+) => {$(
        // SAFETY: as in `read`.
        let _ = unsafe {
            let offset = core::ptr::read_volatile(&raw const LAYOUT.$field);
            bpf_probe_read_kernel_buf(($socket + offset as usize) as *const u8, bytemuck::bytes_of_mut(&mut $ending.$field))
        };
    )+};
}

#[raw_tracepoint(tracepoint = "inet_sock_set_state")]
fn nt_socket_state(context: RawTracePointContext) -> i32 {
    let socket: usize = context.arg(0);
    let (old, new) = (context.arg::<u64>(1) as u8, context.arg::<u64>(2) as u8);
    if new == state::SYN_SENT {
        note_opener(socket);
    } else if old == state::ESTABLISHED || (old == state::SYN_SENT && new == state::CLOSE) {
        report_ending(socket, old, new);
    }
    0
}

#[inline(always)]
fn observed_netns(socket: usize) -> Option<u32> {
    let netns: u32 = read!(read!(socket, net), net_inum);
    NAMESPACES.get_ptr(netns).map(|_| netns)
}

#[inline(always)]
fn now() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_jiffies64() as u32 }
}

/// A thread's own name may be that of its pool, so it takes the process's.
#[inline(always)]
fn note_opener(socket: usize) -> Option<()> {
    observed_netns(socket)?;
    // SAFETY: the helper has no preconditions.
    let task = unsafe { bpf_get_current_task() } as usize;
    let opener = Opener { process: read!(read!(task, task_leader), task_name), at: now() };
    OPENERS.insert(socket, opener, 0).ok()
}

#[inline(always)]
fn report_ending(socket: usize, old_state: u8, new_state: u8) -> Option<()> {
    const TCP: u16 = 6;
    // An accepted socket inherits its listener's backlog.
    let backlog: u32 = read!(socket, max_backlog);
    // SAFETY: it is a static that the agent overwrites.
    let with_accepted = unsafe { core::ptr::read_volatile(&raw const WITH_ACCEPTED) } != 0;
    let netns = (backlog == 0 || with_accepted).then(|| observed_netns(socket))??;
    let protocol: u16 = read!(socket, protocol);
    if protocol != TCP {
        return None;
    }
    let Some(mut entry) = ENDINGS.reserve::<Ending>(0) else {
        let lost = LOST.get_ptr_mut(0)?;
        // SAFETY: this CPU's own slot.
        unsafe { *lost += 1 };
        return None;
    };
    // SAFETY: ring memory holds no uninitialised bytes, and any bytes are an `Ending`.
    let ending = unsafe { &mut *entry.as_mut_ptr() };
    (ending.netns, ending.is_accepted) = (netns, (backlog != 0).into());
    copy!(socket => ending: family, client_v4, server_v4, client_port, server_port);
    if ending.family == IPV6 {
        copy!(socket => ending: client_v6, server_v6);
    }
    if backlog == 0 {
        // SAFETY: the value is copied at once.
        ending.opener = unsafe { OPENERS.get(socket) }.copied().unwrap_or(bytemuck::zeroed());
        let _ = OPENERS.remove(socket);
        (ending.now, ending.old_state, ending.new_state) = (now(), old_state, new_state);
        copy!(socket => ending: uid, error, unacknowledged, timeouts, timeout, retransmits, round_trip, window);
        copy!(socket => ending: segments_sent, segments_received, bytes_received, early_segments);
        copy!(socket => ending: last_sent, last_received, last_acknowledged);
    }
    entry.submit(BPF_RB_NO_WAKEUP.into());
    Some(())
}
