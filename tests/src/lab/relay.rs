//! Makes a server that is elsewhere appear in one of the lab's namespaces.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use anyhow::Result;

use crate::system::Netns;

/// Passes each connection to `port` in `netns` on to `server`, from this process's own namespace.
pub fn start(netns: &Netns, port: u16, server: SocketAddr) -> Result<()> {
    let listener = netns.run(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?))?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || join(&client, &TcpStream::connect(server)?));
        }
    });
    Ok(())
}

fn join(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        to.set_nodelay(true)?;
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|scope| {
        scope.spawn(|| pass(client, server));
        pass(server, client)
    })
}
