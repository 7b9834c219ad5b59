//! Debian's Open vSwitch, in place of a node's bridge.

use std::path::Path;

use anyhow::{Context as _, Result};

use super::Lab;
use crate::system::eventually;

impl Lab {
    /// Runs a script that uses the switch's tools, which `cargo xtask vm` unpacks and does not install.
    pub fn with_switch(&self, node: usize, script: &str) -> Result<String> {
        self.node(node).sh(&self.switch_script(script)?)
    }

    fn switch_script(&self, script: &str) -> Result<String> {
        let root = std::env::var("LAB_OVS").context("Open vSwitch runs only under `cargo xtask vm`")?;
        let state = self.master.directory.join("switch");
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"]
            .map(|path| Path::new(&root).join(path).display().to_string());
        Ok(format!(
            "mkdir -p {0}; cd {0}; export OVS_RUNDIR={0} OVS_DBDIR={0} OVS_LOGDIR={0} ROOT={root} LD_LIBRARY_PATH={1}
             PATH=$PATH:{root}/usr/bin:{root}/usr/sbin:{root}/usr/lib/openvswitch-switch; {script}",
            state.display(),
            libraries.join(":")
        ))
    }

    pub fn replace_bridge_with_switch(&mut self, node: usize) -> Result<()> {
        self.with_switch(
            node,
            "rm -f ./*; ovsdb-tool create conf.db $ROOT/usr/share/openvswitch/vswitch.ovsschema",
        )?;
        for daemon in ["ovsdb-server conf.db --remote=punix:db.sock", "ovs-vswitchd --pidfile"] {
            let script = self.switch_script(&format!("exec {daemon}"))?;
            self.start(
                daemon.split(' ').next().unwrap_or(daemon),
                self.node(node).command("sh").args(["-ec", &script]),
            )?;
            eventually("the switch's database answers", || {
                self.with_switch(node, "ovs-vsctl --no-wait init")
            })?;
        }
        let (bridge, gateway) = (&self.world.bridge, self.world.in_subnet(node, 1));
        let pods = || self.pods.iter().filter(|pod| pod.node == node);
        let ports = itertools::join(pods().map(|pod| format!("-- add-port {bridge} {}", pod.port)), " ");
        self.with_switch(node, &format!(
            "ip link delete {bridge}; ovs-vsctl --timeout=120 add-br {bridge} {ports}; ip link set {bridge} up; ip addr add {gateway}/24 dev {bridge}"
        ))?;
        pods().try_for_each(|pod| pod.netns.sh("ip neigh flush all").map(drop))
    }
}
