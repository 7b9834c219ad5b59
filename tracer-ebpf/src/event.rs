//! What a program sends to the agent when it sees one of our packets.

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

/// Enough for an ICMP error inside VXLAN with IPv6 at every layer.
pub const HEADER_BYTES: usize = 208;
/// A whole packet on an ordinary link.
pub const PAYLOAD_BYTES: usize = 1536;

/// The slots of the programs' counters.
pub mod counter {
    /// Events that found no room.
    pub const LOST: u32 = 0;
    /// Drops that found no room in any tally.
    pub const UNTALLIED: u32 = 1;
    /// Sightings of real traffic that were left out for want of room, one slot for each class.
    pub const SKIPPED: u32 = 2;
    /// Sightings that did not match the filter, and that were not kept in case they match elsewhere.
    pub const FORGOTTEN: u32 = 4;
    /// Tallies that were made.
    pub const TALLIES: u32 = 5;
    pub const SLOTS: u32 = 6;
}

/// The place in the kernel where a packet was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern, NoUninit)]
#[repr(u8)]
pub enum Point {
    Receive,
    Transmit,
    Drop,
    Deliver,
    Netfilter,
    Nat,
    Confirm,
    Forward,
    NoRoute,
    NeighbourWait,
    NeighbourFailed,
    /// One of the functions that `follow` was given.
    Function,
}

/// The kind of program that saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern, NoUninit)]
#[repr(u8)]
pub enum Hook {
    Tracepoint,
    Tc,
    Kprobe,
    Cgroup,
}

/// What turned a packet away, as kprobes saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern, NoUninit)]
#[repr(u8)]
pub enum Check {
    Unknown,
    Nftables,
    Iptables,
    Ebtables,
    Conntrack,
    ConntrackInsert,
    AcceptQueue,
}

/// An nftables chain that the kernel calls directly. Each name ends with a zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ChainName {
    pub table: [u8; 64],
    pub chain: [u8; 64],
    pub family: u32,
}

/// What TC programs know as a packet's `cb`, in which one leaves notes for the next.
pub type ProgramNotes = [u32; 5];

/// Room for a kernel function's name, and its module's.
pub type Symbol = [u8; 128];

/// The packet follows it, from its outermost IP header on.
#[derive(Clone, Copy, CheckedBitPattern)]
#[repr(C)]
pub struct Event {
    /// `CLOCK_MONOTONIC`.
    pub at_ns: u64,
    /// For a drop, the address of the code that freed the packet. For a function, one inside it.
    pub caller: u64,
    /// For real traffic, the packet's fingerprint.
    pub probe: u32,
    /// For a drop of real traffic, the id of the tally that counts it. Otherwise zero.
    pub tally: u32,
    pub netns: u32,
    pub ifindex: u32,
    /// The kernel's reason for a drop, or the number of a netfilter hook.
    pub detail: u32,
    pub header_len: u32,
    pub mark: u32,
    /// The device that the packet last came in by. Zero if it was made here.
    pub ingress_ifindex: u32,
    /// The selectors that picked it: see [`crate::config::Config::subject`].
    pub selectors: u32,
    pub point: Point,
    pub hook: Hook,
    /// Non-zero for a reply, and for an ICMP error that quotes one.
    pub reply: u8,
    pub padding: [u8; 1],
    /// Empty from TC programs, which read no kernel memory.
    pub device: [u8; 16],
    /// For nftables the key of a [`ChainName`], and for the other firewalls the number of the hook.
    pub check_detail: u64,
    /// For a drop. They mean something only if a TC program has just written them.
    pub program_notes: ProgramNotes,
    pub check: Check,
}
