//! The kernel program that reports each client socket when it stops being open.

use std::{
    ffi::CStr,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray, RingBuf},
    programs::RawTracePoint,
};
use nettrace_core::{
    connections::{Closer, Phase, Socket, TcpInfo},
    model::{CallKey, NetnsId, Protocol},
};
use nix::{
    errno::Errno,
    time::{ClockId, clock_getres},
};
use tracer_ebpf::connections::{Ending, IPV6, state};

use super::{btf, hooks, take_map, without_btf};

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("NETTRACE_BPF_OBJECTS"), "/connections.bpf.o"));

/// In one poll. The kernel refills the buffer while it is read.
const MAX_ENDINGS: usize = 32_768;

/// Between two polls, that is room for 13,000 endings a second.
const SMALL_BUFFER_BYTES: u32 = 512 << 10;

pub enum Ended<'a> {
    /// With the name of the process that opened it, if that is known.
    Client(&'a Socket, Option<&'a str>),
    Accepted {
        client: SocketAddr,
        server: SocketAddr,
    },
}

pub struct Endings {
    programs: Ebpf,
    events: RingBuf<MapData>,
    lost: PerCpuArray<MapData, u64>,
    jiffy: Duration,
}

impl Endings {
    /// With `with_accepted`, servers' sockets are reported too, and the buffer is small.
    pub fn attach(with_accepted: bool) -> Result<Self> {
        hooks::require_no_lockdown()?;
        let layout = btf::socket_layout()?;
        let (mut loader, switch) = (without_btf::loader(), u8::from(with_accepted));
        loader.override_global("LAYOUT", bytemuck::bytes_of(&layout), true).override_global(
            "WITH_ACCEPTED",
            &switch,
            true,
        );
        if with_accepted {
            loader.map_max_entries("ENDINGS", SMALL_BUFFER_BYTES);
        }
        let mut programs = loader.load(OBJECT)?;
        let program: &mut RawTracePoint = hooks::program(&mut programs, "nt_socket_state")?;
        program.load()?;
        program.attach("inet_sock_set_state")?;
        Ok(Self {
            events: take_map(&mut programs, "ENDINGS")?,
            lost: take_map(&mut programs, "LOST")?,
            // That clock moves on once a jiffy.
            jiffy: clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?.into(),
            programs,
        })
    }

    pub fn admit(&mut self, namespaces: &[NetnsId]) -> Result<()> {
        super::admit(&mut self.programs, namespaces)
    }

    pub fn drain(&mut self, mut take: impl FnMut(Ended)) {
        for _ in 0..MAX_ENDINGS {
            let Some(bytes) = self.events.next() else { break };
            let Ok(ending) = bytemuck::try_pod_read_unaligned::<Ending>(&bytes) else { continue };
            if ending.is_accepted != 0 {
                let (server, client) = ends(&ending);
                take(Ended::Accepted { client, server });
                continue;
            }
            let name = CStr::from_bytes_until_nul(&ending.opener.process)
                .map(CStr::to_string_lossy)
                .unwrap_or_default();
            take(Ended::Client(&socket(&ending, self.jiffy), Some(&*name).filter(|name| !name.is_empty())));
        }
    }

    pub fn lost(&self) -> Result<u64> {
        Ok(self.lost.get(&0, 0)?.iter().sum())
    }
}

/// Its own address, and its peer's.
fn ends(ending: &Ending) -> (SocketAddr, SocketAddr) {
    let address = |v4: [u8; 4], v6: [u8; 16], port: [u8; 2]| {
        let ip = if ending.family == IPV6 { IpAddr::from(v6).to_canonical() } else { v4.into() };
        SocketAddr::new(ip, u16::from_be_bytes(port))
    };
    (
        address(ending.client_v4, ending.client_v6, ending.client_port),
        address(ending.server_v4, ending.server_v6, ending.server_port),
    )
}

fn socket(ending: &Ending, jiffy: Duration) -> Socket {
    // Another processor may have seen the next jiffy already.
    let since = |then: u32| jiffy * ending.now.wrapping_sub(then).cast_signed().max(0).cast_unsigned();
    let by = match Errno::from_raw(ending.error) {
        _ if ending.new_state == state::CLOSE_WAIT => Closer::Server,
        Errno::ECONNREFUSED | Errno::ECONNRESET => Closer::Reset,
        Errno::ETIMEDOUT => Closer::Timeout,
        Errno::UnknownErrno | Errno::ECONNABORTED => Closer::Client,
        _ => Closer::Unreachable,
    };
    let age = (ending.opener.process[0] != 0).then(|| since(ending.opener.at));
    let (client, server) = ends(ending);
    Socket {
        key: CallKey { netns: NetnsId(ending.netns), protocol: Protocol::Tcp, server, uid: ending.uid },
        client,
        phase: if ending.old_state == state::SYN_SENT {
            Phase::NeverOpened { by, age }
        } else {
            Phase::Ended(by)
        },
        info: TcpInfo {
            timeouts: ending.timeouts,
            timeout: jiffy * ending.timeout,
            unacknowledged: ending.unacknowledged,
            retransmits: ending.retransmits,
            segments_sent: ending.segments_sent,
            segments_received: ending.segments_received,
            bytes_received: ending.bytes_received,
            since_sent: since(ending.last_sent),
            since_received: since(ending.last_received),
            since_acknowledged: since(ending.last_acknowledged),
            round_trip: Duration::from_micros((ending.round_trip / 8).into()),
            window: ending.window,
            has_gap: ending.early_segments != 0,
            ..TcpInfo::default()
        },
    }
}
