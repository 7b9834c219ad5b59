//! The socket options that no crate of ours offers.

use std::{io, os::fd::AsRawFd as _};

use nettrace_core::connections::TcpInfo;
use nix::{errno::Errno, libc};
use socket2::Socket;

pub fn set(socket: &Socket, level: i32, option: i32, value: i32) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) };
    Ok(Errno::result(result).map(drop)?)
}

/// Of a TCP socket: what it has been given to send, and the other end has not acknowledged.
pub fn unacknowledged_bytes(socket: &Socket) -> Option<i32> {
    let mut bytes = 0_i32;
    // SAFETY: the kernel writes one integer to `bytes`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    (result == 0).then_some(bytes)
}

/// Has a packet socket get all that passes the device with this index, or with 0 any device.
pub fn bind_to_device(socket: &Socket, index: u32) -> anyhow::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET.try_into()?,
        sll_protocol: u16::try_from(libc::ETH_P_ALL)?.to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address).try_into()?;
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(())
}

fn get<const BYTES: usize>(socket: &Socket, level: i32, option: i32) -> Option<[u8; BYTES]> {
    let (mut value, mut length) = ([0; BYTES], libc::socklen_t::try_from(BYTES).ok()?);
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, value.as_mut_ptr().cast(), &raw mut length)
    };
    (result == 0).then_some(value)
}

pub fn tcp_info(socket: &Socket) -> Option<TcpInfo> {
    TcpInfo::parse(&get::<256>(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?)
}

/// Of a packet socket: whether its buffer has overflowed since this was last asked.
pub fn has_dropped_packets(socket: &Socket) -> bool {
    get::<8>(socket, libc::SOL_PACKET, libc::PACKET_STATISTICS).is_some_and(|counts| counts[4..] != [0; 4])
}
