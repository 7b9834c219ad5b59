//! The values that the agent fixes when it loads the programs.

use bytemuck::{Pod, Zeroable};

use crate::{
    dns::{MAX_NAMES, NamePrefix},
    event::{Check, Point},
    identity::Tag,
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Config {
    pub tag: Tag,
    /// The node's own network namespace, which is where every TC program sits.
    pub home_netns: u32,
    /// Non-zero if some replies are known only by tuple, which costs other packets a map look-up.
    pub follow_tuples: u32,
    /// The selectors in force, in any combination: [`PROBES`], [`TARGETS`] and the rest.
    pub subject: u32,
    /// Non-zero to send [`crate::event::PAYLOAD_BYTES`] of each packet.
    pub payload: u32,
    /// With this many bytes of events waiting, real traffic is skipped to leave room for drops.
    pub room_for_samples: u32,
    pub padding: u32,
    /// How much of each frame a filter gets.
    pub frame_bytes: u64,
    /// For [`QUESTIONS`] and [`NEW_FLOWS`].
    pub names: [NamePrefix; MAX_NAMES],
}

/// A sample of the real traffic of some addresses, by fingerprint.
pub const TARGETS: u32 = 1;
pub const ALL_DROPS: u32 = 2;
/// Packets that carry the tag.
pub const PROBES: u32 = 4;
/// The trace's DNS queries for real names, and their answers.
pub const QUESTIONS: u32 = 8;
/// DNS connections, and queries for the names, as they leave a socket in one of some namespaces.
pub const NEW_FLOWS: u32 = 16;
/// A sample of the DNS answers that carry an error code.
pub const DNS_ERRORS: u32 = 32;

/// Frames that match a filter. They have programs of their own, and start at the Ethernet header.
pub const MATCHES: u32 = 64;
/// Other frames that those programs report, since they may match at another place.
pub const CANDIDATES: u32 = 128;

/// One program for each argument that can be the packet.
pub const FUNCTION_PROGRAMS: [&str; 5] =
    ["nt_function_0", "nt_function_1", "nt_function_2", "nt_function_3", "nt_function_4"];
/// The buffers that each processor has for frames: one for each program that can interrupt another.
pub const FRAME_SLOTS: u32 = 5;
/// The flows whose allowance of [`CANDIDATES`] is counted at once.
pub const FLOW_SLOTS: u32 = 8192;

/// Byte offsets into the running kernel's structs, from its BTF. Kprobes have a copy of their own, with what
/// only they need, since that takes the modules' BTF too.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    pub skb_dev: u32,
    pub skb_sk: u32,
    pub skb_dst: u32,
    pub skb_head: u32,
    pub skb_data: u32,
    pub skb_tail: u32,
    pub skb_network_header: u32,
    pub skb_protocol: u32,
    pub skb_mark: u32,
    pub skb_iif: u32,
    pub skb_cb: u32,
    pub dev_name: u32,
    pub dev_ifindex: u32,
    pub dev_net: u32,
    pub sock_net: u32,
    pub dst_dev: u32,
    pub net_inum: u32,
    pub hook_state_hook: u32,
    /// Non-zero if the `kfree_skb` tracepoint has a reason argument.
    pub has_drop_reason: u32,
    /// Where in `pt_regs` the `nf_hook_state` argument of `nf_hook_slow` is.
    pub hook_state_register: u32,
    /// Where in `pt_regs` each of [`KPROBES`] finds its packet. With these as data, one object
    /// serves every 64-bit little-endian processor.
    pub skb_registers: [u32; KPROBES.len()],
    pub skb_len: u32,
    /// The same for each of [`FUNCTION_PROGRAMS`], and for the instruction pointer.
    pub argument_registers: [u32; FUNCTION_PROGRAMS.len()],
    pub instruction_register: u32,
    pub return_register: u32,
    /// The same for each of [`FILTERS`], and for the argument after its packet.
    pub filter_registers: [[u32; 2]; FILTERS.len()],
    pub sock_backlog: u32,
    pub sock_max_backlog: u32,
    /// Zero where the BTF does not describe nftables.
    pub chain_name: u32,
    pub chain_table: u32,
    pub table_name: u32,
    pub table_family: u32,
}

/// One kprobe program and the kernel functions that it watches.
pub struct Kprobe {
    pub program: &'static str,
    pub point: Point,
    /// All take the packet in the same position.
    pub functions: &'static [&'static str],
    /// That position, for functions that the kernel's BTF does not describe.
    pub usual_skb_argument: usize,
}

const fn kprobe(
    program: &'static str,
    point: Point,
    functions: &'static [&'static str],
    usual_skb_argument: usize,
) -> Kprobe {
    Kprobe { program, point, functions, usual_skb_argument }
}

/// The steps of a packet inside a node.
pub const KPROBES: [Kprobe; 9] = [
    kprobe("nt_netfilter", Point::Netfilter, &["nf_hook_slow"], 0),
    kprobe("nt_nat", Point::Nat, &["nf_nat_manip_pkt"], 0),
    kprobe("nt_confirm", Point::Confirm, &["__nf_conntrack_confirm"], 0),
    kprobe("nt_forward", Point::Forward, &["ip_forward", "ip6_forward"], 0),
    kprobe("nt_no_route", Point::NoRoute, &["ip_error", "ip6_pkt_discard"], 0),
    kprobe("nt_neigh_wait", Point::NeighbourWait, &["__neigh_event_send"], 1),
    kprobe("nt_neigh_fail", Point::NeighbourFailed, &["arp_error_report", "ndisc_error_report"], 1),
    kprobe("nt_udp_deliver", Point::Deliver, &["__udp_enqueue_schedule_skb"], 1),
    kprobe("nt_tcp_deliver", Point::Deliver, &["tcp_conn_request"], 3),
];

/// A program for the entry of functions that return a netfilter verdict.
pub struct Filter {
    pub program: &'static str,
    pub check: Check,
    /// All take the packet in the same position. That is the first, unless the BTF says otherwise.
    pub functions: &'static [&'static str],
}

const fn filter(program: &'static str, check: Check, functions: &'static [&'static str]) -> Filter {
    Filter { program, check, functions }
}

/// The kernel gives one reason for the drops of all these.
pub const FILTERS: [Filter; 5] = [
    filter("nt_nftables", Check::Nftables, &["nft_do_chain"]),
    filter("nt_iptables", Check::Iptables, &["ipt_do_table", "ip6t_do_table"]),
    filter("nt_ebtables", Check::Ebtables, &["ebt_do_table"]),
    filter("nt_ct_lookup", Check::Conntrack, &["nf_conntrack_in"]),
    filter("nt_ct_insert", Check::ConntrackInsert, &["__nf_conntrack_confirm"]),
];
