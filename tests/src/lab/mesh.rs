//! A proxy in a pod, behind redirect rules in the manner of a mesh.

use anyhow::{Result, ensure};

use super::{Lab, Pod};
use crate::system::eventually;

/// How the rules know the proxy's own connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mesh {
    /// By their user, as with Istio's and Linkerd's sidecars. The proxy is haproxy.
    Sidecar,
    /// By their mark, as in Istio's ambient mode. No packaged proxy marks its sockets, so this one is the lab's.
    Ambient,
}

const HAPROXY: &str = "global
    uid 1337
    gid 1337
    nbthread 1
    maxconn 100
defaults
    mode tcp
    retries 0
    timeout connect 2s
    timeout client 10s
    timeout server 10s
listen redirected
    bind 127.0.0.1:15001
    bind :15006
    server original 0.0.0.0
";

impl Lab {
    pub fn redirect(&self, pod: &Pod, mesh: Mesh) -> Result<()> {
        let own =
            if mesh == Mesh::Sidecar { "-m owner --uid-owner 1337" } else { "-m mark --mark 0x539/0xfff" };
        let iptables = format!("{} -t nat", self.world.iptables());
        let script = format!(
            "{iptables} -N MESH_OUT; {iptables} -A OUTPUT -p tcp -j MESH_OUT
            {iptables} -A MESH_OUT {own} -j RETURN; {iptables} -A MESH_OUT -o lo -j RETURN
            {iptables} -A MESH_OUT -p tcp -j REDIRECT --to-ports 15001
            {iptables} -A PREROUTING -p tcp ! --dport 15008 -j REDIRECT --to-ports 15006"
        );
        pod.netns.sh(&script).map(drop)
    }

    pub fn start_mesh_proxy(&mut self, pod: &Pod, mesh: Mesh) -> Result<()> {
        let name = format!("proxy-{}", pod.name);
        if mesh == Mesh::Ambient {
            return self.serve(
                &name,
                &pod.netns,
                "--marking-proxy 127.0.0.1:15001 --marking-proxy 0.0.0.0:15006",
            );
        }
        let config = self.master.directory.join("haproxy.cfg");
        std::fs::write(&config, HAPROXY)?;
        self.start(&name, pod.netns.command("haproxy").args(["-db", "-f"]).arg(config))?;
        let status = format!("/proc/{}/status", self.daemons[&name].pid());
        eventually("haproxy has given up root", || {
            ensure!(
                std::fs::read_to_string(&status)?.contains("Uid:\t1337"),
                "{}",
                std::fs::read_to_string(self.log(&name))?
            );
            Ok(())
        })
    }

    /// Nothing in the pod's spec tells of it.
    pub fn add_to_mesh(&mut self, pod: &Pod, mesh: Mesh) -> Result<()> {
        self.start_mesh_proxy(pod, mesh).and_then(|()| self.redirect(pod, mesh))
    }
}
