//! A cable that takes its time, for kernels without netem. It carries every frame, ARP too.

use std::{
    io::Read as _,
    os::fd::AsRawFd as _,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nix::{
    ifaddrs::getifaddrs,
    libc::ETH_P_ALL,
    sys::socket::{bind, setsockopt, sockopt::RcvBufForce},
};
use socket2::{Domain, Socket, Type};

/// Passes each frame from either device on to the other, that much later.
pub fn join(devices: [&str; 2], delay: Duration) -> Result<()> {
    let [one, other] = [open(devices[0])?, open(devices[1])?];
    println!("listening");
    thread::scope(|scope| {
        scope.spawn(|| carry(&one, &other, delay));
        carry(&other, &one, delay);
    });
    Ok(())
}

fn open(device: &str) -> Result<Socket> {
    let every_protocol = i32::from(u16::try_from(ETH_P_ALL)?.to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into()))?;
    let mut own = getifaddrs()?.filter(|each| each.interface_name == device);
    let address = own.find_map(|each| each.address?.as_link_addr().copied());
    bind(socket.as_raw_fd(), &address.with_context(|| format!("there is no device {device}"))?)?;
    setsockopt(&socket, RcvBufForce, &(16 << 20))?;
    Ok(socket)
}

fn carry(mut from: &Socket, to: &Socket, delay: Duration) {
    let (sender, frames) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(|| {
            for (due, frame) in frames {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = to.send(&frame);
            }
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
        drop(sender);
    });
}
