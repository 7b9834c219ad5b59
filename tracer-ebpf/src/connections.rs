//! What the observer of connections reports: one event for each client socket, when it stops being open.

use bytemuck::{Pod, Zeroable};

/// The address family.
pub const IPV6: u16 = 10;

/// The kernel's numbers for TCP's states.
pub mod state {
    pub const ESTABLISHED: u8 = 1;
    pub const SYN_SENT: u8 = 2;
    pub const CLOSE: u8 = 7;
    pub const CLOSE_WAIT: u8 = 8;
}

/// Byte offsets into the running kernel's structs, from its BTF. All but the last three are into a TCP socket.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SocketLayout {
    pub net: u32,
    pub protocol: u32,
    pub max_backlog: u32,
    pub uid: u32,
    pub family: u32,
    pub client_v4: u32,
    pub server_v4: u32,
    pub client_v6: u32,
    pub server_v6: u32,
    pub client_port: u32,
    pub server_port: u32,
    pub error: u32,
    pub unacknowledged: u32,
    pub timeouts: u32,
    pub retransmits: u32,
    pub segments_sent: u32,
    pub segments_received: u32,
    pub bytes_received: u32,
    pub early_segments: u32,
    pub last_sent: u32,
    pub last_received: u32,
    pub last_acknowledged: u32,
    pub timeout: u32,
    pub round_trip: u32,
    pub window: u32,
    pub net_inum: u32,
    pub task_leader: u32,
    pub task_name: u32,
}

/// Who called `connect()`, and when. All zeros for a socket that is older than the observer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Opener {
    pub process: [u8; 16],
    pub at: u32,
}

/// Its times are in jiffies.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ending {
    pub bytes_received: u64,
    /// The root of the tree of segments that have come after a gap, or zero.
    pub early_segments: u64,
    pub opener: Opener,
    pub now: u32,
    pub netns: u32,
    pub uid: u32,
    pub client_v4: [u8; 4],
    pub server_v4: [u8; 4],
    /// Only if the family is [`IPV6`].
    pub client_v6: [u8; 16],
    pub server_v6: [u8; 16],
    pub client_port: [u8; 2],
    pub server_port: [u8; 2],
    pub error: i32,
    pub unacknowledged: u32,
    pub retransmits: u32,
    pub segments_sent: u32,
    pub segments_received: u32,
    pub last_sent: u32,
    pub last_received: u32,
    pub last_acknowledged: u32,
    pub timeout: u32,
    /// In eighths of a microsecond.
    pub round_trip: u32,
    pub window: u32,
    pub family: u16,
    pub timeouts: u8,
    pub old_state: u8,
    pub new_state: u8,
    /// If so, it has only its namespace and its addresses, of which the "client's" is its own.
    pub is_accepted: u8,
    pub padding: [u8; 2],
}
