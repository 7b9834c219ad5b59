//! What a killed agent leaves where the kernel cannot take it back, and how it is told from a live one's.

use std::io;

use anyhow::Result;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{firewall, inventory::Inventory};

/// A name that is held for exactly as long as its process lives, within one network namespace.
///
/// It is an abstract socket that does not listen, so it works across process and mount namespaces.
pub struct Claim {
    _bound: Socket,
}

impl Claim {
    /// Fails while another holds it.
    pub fn take(name: &str) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(format!("\0{name}"))?)?;
        Ok(Self { _bound: socket })
    }
}

/// Removes them, and says what they were. An agent that left something in a pod left something on
/// the node too, so the pods are searched only then, or if `thorough`.
pub fn sweep(inventory: &Inventory, thorough: bool) -> Result<Vec<String>> {
    let host = &inventory.host;
    let mut removed = firewall::sweep(inventory.namespace(host.netns.id)?)?;
    if thorough || !removed.is_empty() {
        for pod in &host.pods {
            let namespace = inventory.namespace(pod.id)?;
            let inside = namespace.run(|| firewall::sweep(namespace))?;
            removed.extend(inside.into_iter().map(|what| format!("{what} in {}", pod.path)));
        }
    }
    Ok(removed)
}
