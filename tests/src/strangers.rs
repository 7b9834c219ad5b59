//! Clients that nobody asked about. Those whom a firewall or a policy kept out must stay out after its fix.

use std::{
    io::{ErrorKind, Read as _},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{
    lab::{Lab, NODES, Pod},
    system::{Netns, eventually, patience},
};

/// The name and the `app` label of the pod among them.
pub const STRANGER: &str = "stranger";
/// A host that is routed through the node that drops, as a container or a VPN's client is.
pub const BEHIND_NODE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 2);
const ITS_GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const HOST_ON_LAN: u8 = 177;
const HOST_IN_POD_RANGE: u8 = 177;

/// A server whose traffic a node dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guarded {
    node: String,
    server: SocketAddr,
    protocol: i32,
    is_tunnel: bool,
    /// The node on which the dropped call began.
    first_node: String,
}

impl Guarded {
    pub fn node(&self) -> &str {
        &self.node
    }

    /// From one probe's hops, as the JSON answer has them. `None` if none is a drop.
    pub fn of(protocol: &str, hops: &[Value]) -> Option<Self> {
        let drop = hops.iter().find(|hop| hop["kind"] == "drop")?;
        let tunnel = &drop["tunnel"];
        let (server, protocol) = match (tunnel["kind"].as_str(), drop["leg"].as_str()) {
            (Some("ipip"), _) => (&tunnel["destination"], nix::libc::IPPROTO_IPIP),
            (Some(_), _) => (&tunnel["destination"], nix::libc::IPPROTO_UDP),
            (None, leg) => (
                &drop[if leg == Some("reply") { "source" } else { "destination" }],
                if protocol == "tcp" { nix::libc::IPPROTO_TCP } else { nix::libc::IPPROTO_UDP },
            ),
        };
        Some(Self {
            node: drop["node"].as_str()?.to_owned(),
            server: server.as_str()?.parse().ok()?,
            protocol,
            is_tunnel: !tunnel.is_null(),
            first_node: hops[0]["node"].as_str()?.to_owned(),
        })
    }
}

/// Runs `fix`, and fails if it lets in a stranger, or if there was none to keep out.
///
/// The strangers are a host on the LAN and one behind the node. If the question names its client, another pod is one too.
pub fn stay_out(
    lab: &mut Lab,
    guarded: &Guarded,
    is_client_named: bool,
    fix: impl FnOnce(&mut Lab) -> Result<()>,
) -> Result<()> {
    let strangers = Strangers::add(lab, guarded, is_client_named)?;
    let kept_out = eventually("a stranger is kept out", || {
        let kept_out = strangers.kept_out(lab, guarded)?;
        ensure!(
            !kept_out.is_empty(),
            "everyone reaches {guarded:?}, so the scenario proves nothing about its fix"
        );
        Ok(kept_out)
    })?;
    fix(lab)?;
    let still_out = strangers.kept_out(lab, guarded)?;
    let admitted = kept_out.iter().filter(|each| !still_out.contains(each)).map(|each| &each.0).join(" and ");
    ensure!(admitted.is_empty(), "the fix lets {admitted} reach {}", guarded.server);
    strangers.remove(lab)
}

struct Strangers {
    on_lan: Netns,
    behind_node: Netns,
    pod: Option<Pod>,
}

impl Strangers {
    fn add(lab: &mut Lab, guarded: &Guarded, is_client_named: bool) -> Result<Self> {
        let index_of = |name: &str| NODES.into_iter().find(|&node| lab.name(node) == name);
        let node = index_of(&guarded.node).context("no node dropped it")?;
        let pods_node = index_of(&guarded.first_node).unwrap_or(node);
        let gateway = lab.world.node_address(node);

        let on_lan = lab.add_netns("stranger-on-lan")?;
        lab.plug(&on_lan, "eth0", HOST_ON_LAN)?;
        on_lan.sh(&format!("ip route add default via {gateway}"))?;

        let behind_node = lab.add_netns("stranger-behind-node")?;
        behind_node.sh(&format!(
            "ip link add eth0 up type veth peer name {STRANGER} netns {0}; ip addr add {BEHIND_NODE}/30 dev eth0
             ip -n {0} link set {STRANGER} up; ip -n {0} addr add {ITS_GATEWAY}/30 dev {STRANGER}
             ip route add default via {ITS_GATEWAY}",
            lab.node(node).0
        ))?;
        let others = NODES.into_iter().filter(|&other| other != node).map(|other| lab.node(other));
        for host in others.chain([lab.netns("lan")]) {
            // A node whose uplink is down takes no route.
            let _ = host.sh(&format!("ip route replace {BEHIND_NODE} via {gateway}"));
        }

        // A node masquerades a pod that calls a tunnel's port, and so cannot tell it from the tunnel.
        let pod = (is_client_named && !guarded.is_tunnel)
            .then(|| lab.add_pod(STRANGER, pods_node, HOST_IN_POD_RANGE, STRANGER))
            .transpose()?;
        lab.sync_policies()?;
        Ok(Self { on_lan, behind_node, pod })
    }

    fn kept_out(&self, lab: &Lab, guarded: &Guarded) -> Result<Vec<Netns>> {
        let all = [&self.on_lan, &self.behind_node].into_iter().chain(self.pod.iter().map(|pod| &pod.netns));
        thread::scope(|scope| {
            let tries = all.map(|from| (from, scope.spawn(|| reaches(lab, from, guarded)))).collect_vec();
            let mut kept_out = Vec::new();
            for (from, attempt) in tries {
                if !attempt.join().expect("no attempt panics")? {
                    kept_out.push(from.clone());
                }
            }
            Ok(kept_out)
        })
    }

    fn remove(self, lab: &mut Lab) -> Result<()> {
        for host in [&self.on_lan, &self.behind_node] {
            host.sh("ip link delete eth0")?;
            host.delete();
        }
        if let Some(pod) = &self.pod {
            lab.remove_pod(pod)?;
            pod.netns.delete();
        }
        Ok(())
    }
}

/// Whether a handshake completes, or a datagram gets past the firewall of the host that it is for.
fn reaches(lab: &Lab, from: &Netns, guarded: &Guarded) -> Result<bool> {
    let (domain, server, wait) = (Domain::for_address(guarded.server), guarded.server, patience(0.3));
    let protocol = Protocol::from(guarded.protocol);
    if protocol == Protocol::TCP {
        return from.run(|| {
            Ok(Socket::new(domain, Type::STREAM, None)?.connect_timeout(&server.into(), wait).is_ok())
        });
    }
    // A raw socket gets its copy after the INPUT hook, whether or not anything listens.
    let mut listener =
        host_with(lab, server.ip())?.run(|| Ok(Socket::new(domain, Type::RAW, Some(protocol))?))?;
    listener.set_read_timeout(Some(wait))?;
    let mark = format!("{:032x}", fastrand::u128(..));
    let kind = if protocol == Protocol::UDP { Type::DGRAM } else { Type::RAW };
    from.run(|| Ok(Socket::new(domain, kind, Some(protocol))?.send_to(mark.as_bytes(), &server.into())?))?;
    let deadline = std::time::Instant::now() + wait;
    let mut packet = [0; 2048];
    while std::time::Instant::now() < deadline {
        match listener.read(&mut packet) {
            Ok(length) if packet[..length].ends_with(mark.as_bytes()) => return Ok(true),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
    }
    Ok(false)
}

fn host_with(lab: &Lab, address: IpAddr) -> Result<Netns> {
    let pods = lab.pods.iter().map(|pod| (pod.address, pod.netns.clone()));
    let nodes = NODES.map(|node| (lab.world.node_address(node), lab.node(node)));
    let outside = [(lab.world.upstream, lab.netns("upstream")), (lab.world.far(), lab.netns("far"))];
    let found = pods.chain(nodes).chain(outside).find(|(own, _)| address == *own);
    let is_clouds = matches!(address, IpAddr::V4(address) if address.is_link_local());
    found
        .map(|(_, netns)| netns)
        .or_else(|| is_clouds.then(|| lab.netns("lan")))
        .with_context(|| format!("no host of the lab has {address}"))
}
