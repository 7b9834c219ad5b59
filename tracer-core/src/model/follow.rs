//! What `follow` asks of the agents, and what they say of a frame.

use serde::{Deserialize, Serialize};

/// A tcpdump filter, compiled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// eBPF instructions.
    pub code: Vec<u64>,
    /// It reads a payload, a VLAN tag or a device's index, which only a packet socket's program always can.
    pub is_deep: bool,
    /// It may match a frame as it leaves one node, and not as it gets to the next: it reads what the way changes.
    pub is_local: bool,
}

/// What a sighting of a followed packet has besides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// The filter matched it at this place.
    pub is_match: bool,
    pub ethernet: [u8; 14],
    /// Such as "SYN-ACK" or "echo request".
    pub kind: String,
    pub is_syn_ack: bool,
    /// TCP data or a later fragment, which the kernel may join to the packet before it.
    pub is_part: bool,
    /// The bytes after its TCP or UDP header.
    pub data: usize,
}
