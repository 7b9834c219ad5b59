//! The socket options that no crate of ours offers.

use std::{io, os::fd::AsRawFd as _};

use nix::{errno::Errno, libc};
use socket2::Socket;

pub fn set(socket: &Socket, level: i32, option: i32, value: i32) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) };
    Ok(Errno::result(result).map(drop)?)
}
