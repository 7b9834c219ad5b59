//! All that an agent can add to a node or change on it, as text that is the same before and after a trace.

use anyhow::{Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType};

use crate::{
    lab::{Lab, NODES},
    system::eventually,
};

const AGENTS: &str = "pgrep --ns $$ --nslist net --exact 'nettrace(-agent)?' || true";

impl Lab {
    pub fn footprint(&self) -> Result<String> {
        let devices = [&self.world.uplink, &self.world.tunnel];
        let script = format!(
            "nft --stateless list ruleset 2>/dev/null; tc qdisc; for device in {} {}; do tc filter show dev \
             $device ingress; done
             cat /proc/sys/net/netfilter/nf_log/2 /proc/net/netfilter/nfnetlink_log \
             /proc/net/ip_tables_names /proc/net/packet 2>/dev/null || true
             ls /run/nettrace-nf_log-$(stat --dereference --format %i /proc/self/ns/net)-* 2>/dev/null || \
             true
             {AGENTS}",
            devices[0], devices[1]
        );
        // A kernel without tcx refuses the question.
        let programs = |device: &String| {
            SchedClassifier::query_tcx(device, TcAttachType::Ingress).map_or(0, |(_, all)| all.len())
        };
        let of_node = |&node: &usize| {
            Ok(format!(
                "{}tcx {:?}\n",
                self.node(node).sh(&script)?,
                self.node(node).run(|| Ok(devices.map(programs)))?
            ))
        };
        NODES.iter().map(of_node).collect()
    }

    pub fn await_footprint(&self, before: &str) -> Result<()> {
        eventually("the nodes are as before", || {
            let now = self.footprint()?;
            let differences: Vec<&str> = now.lines().filter(|line| !before.contains(line)).collect();
            ensure!(now == before, "this stays: {differences:#?}");
            Ok(())
        })
    }

    /// The ids of the BPF programs that the agents hold, wherever those are attached.
    pub fn agents_programs(&self) -> Result<Vec<u32>> {
        let script =
            format!("for agent in $({AGENTS}); do cat /proc/$agent/fdinfo/* 2>/dev/null || true; done");
        let descriptors: String =
            NODES.iter().map(|&node| self.node(node).sh(&script)).collect::<Result<_>>()?;
        Ok(descriptors
            .lines()
            .filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok())
            .collect())
    }
}
