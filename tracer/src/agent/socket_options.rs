//! The socket options that no crate of ours offers.

use std::{io, os::fd::AsRawFd as _};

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
