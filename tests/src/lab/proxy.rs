//! Each node's kube-proxy.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Lab, NODES};
use crate::{
    system::{eventually, output},
    world::{Mode, POD_RANGE_V6},
};

fn daemon(node: usize) -> String {
    format!("kube-proxy-{node}")
}

impl Lab {
    /// In place of any that runs, and with a Pod object, so that it can be restarted as in a cluster.
    pub fn start_proxy(&mut self, node: usize) -> Result<()> {
        let (name, directory) = (daemon(node), self.master.directory.clone());
        self.stop_proxy(node)?;
        let world = &self.world;
        let ranges = [world.cluster_cidr.to_string()]
            .into_iter()
            .chain(world.dual_stack.then(|| POD_RANGE_V6.to_owned()));
        let mut config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "mode": world.mode.name().split('-').next(),
            "hostnameOverride": self.name(node),
            "clusterCIDR": ranges.collect::<Vec<_>>().join(","),
            "clientConnection": {"kubeconfig": self.kubeconfig()},
            "iptables": {"minSyncPeriod": "1ms", "syncPeriod": "1h"},
            "nftables": {"minSyncPeriod": "1ms", "syncPeriod": "1h"},
            "ipvs": {"minSyncPeriod": "1ms", "syncPeriod": "1h"},
            // Anything else would change settings of the whole machine.
            "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
            "oomScoreAdj": 0,
        });
        // The release that can be built for Arm knows only a version of EndpointSlices that is long gone.
        if std::env::var_os("LAB_OLD_PROXY").is_some() {
            config["featureGates"] = json!({"EndpointSliceProxying": false});
        }
        let config_path = directory.join(format!("{name}.json"));
        fs::write(&config_path, config.to_string())?;

        // kube-proxy uses whichever iptables comes first in PATH.
        let tools = directory.join(format!("{}-{}", world.iptables(), world.dual_stack));
        if fs::create_dir(&tools).is_ok() {
            let multi = format!("/usr/sbin/{}-multi", world.iptables().replace("iptables", "xtables"));
            for (program, suffix) in
                itertools::iproduct!(["iptables", "ip6tables"], ["", "-save", "-restore"])
            {
                // Rules for a family that the cluster lacks would be a tenth of a lab's work.
                let is_left_out = program == "ip6tables" && !world.dual_stack;
                let target = if is_left_out { "/bin/false" } else { &multi };
                symlink(target, tools.join(format!("{program}{suffix}")))?;
            }
        }
        let mut command = self.node(node).command("kube-proxy");
        command.arg("--config").arg(config_path).env("KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK", "1");
        command.env("PATH", format!("{}:{}:/usr/sbin:/sbin", tools.display(), std::env::var("PATH")?));
        self.start(&name, &mut command)?;

        let _ = self.master.delete(&format!("/api/v1/namespaces/kube-system/pods/{name}"));
        let spec = json!({"hostNetwork": true, "containers": [{"name": "kube-proxy", "image": "none"}]});
        self.create_pod(
            "kube-system",
            &name,
            node,
            (json!({"k8s-app": "kube-proxy"}), spec),
            &[self.world.node_address(node).to_string()],
        )
    }

    /// Ends it, and takes away its rules.
    pub fn stop_proxy(&mut self, node: usize) -> Result<()> {
        if self.daemons.contains_key(&daemon(node)) {
            self.stop(&daemon(node));
            let iptables = self.world.iptables();
            let flush = format!("{iptables} -t nat -F; {iptables} -t nat -X");
            let script = match self.world.mode {
                Mode::Nftables => "nft delete table ip kube-proxy".to_owned(),
                Mode::Ipvs => format!("{flush}; ipvsadm --clear; ip link delete kube-ipvs0"),
                Mode::IptablesNft | Mode::IptablesLegacy => flush,
            };
            self.node(node).sh(&script)?;
        }
        Ok(())
    }

    pub fn freeze_proxy(&self, node: usize) {
        self.daemons[&daemon(node)].signal(Signal::SIGSTOP);
    }

    /// Does the DaemonSet's job: starts a kube-proxy wherever its pod has been deleted.
    pub fn restart_deleted_proxies(&mut self) -> Result<()> {
        for node in NODES {
            if self
                .master
                .request("GET", &format!("/api/v1/namespaces/kube-system/pods/{}", daemon(node)), None)
                .is_err()
            {
                self.start_proxy(node)?;
                self.await_rules(&[node], |rules| rules.contains(&self.world.cluster_ip.to_string()))?;
            }
        }
        Ok(())
    }

    pub fn await_rules(&self, nodes: &[usize], is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let lister = match self.world.mode {
            Mode::Nftables => "nft list table ip kube-proxy".to_owned(),
            Mode::Ipvs => "ipvsadm --save --numeric | grep -v -e '-w 0'".to_owned(),
            Mode::IptablesNft | Mode::IptablesLegacy => format!("{}-save", self.world.iptables()),
        };
        nodes.iter().try_for_each(|&node| {
            eventually("kube-proxy has caught up", || {
                let rules = output(self.node(node).command("sh").args(["-c", &lister]))?;
                ensure!(
                    is_wanted(&rules),
                    "on {}:\n{rules}\n{}",
                    self.name(node),
                    fs::read_to_string(self.log(&daemon(node)))?
                );
                Ok(())
            })
        })
    }

    /// Until every node sends to each of the Service's pods.
    pub fn await_endpoints(&self) -> Result<()> {
        self.await_rules(&NODES, |rules| {
            self.backends().all(|pod| rules.contains(&self.endpoint(pod).to_string()))
        })
    }

    /// Until every node refuses the Service for want of endpoints.
    pub fn await_no_endpoints(&self) -> Result<()> {
        self.await_rules(&NODES, |rules| {
            self.backends().all(|pod| !rules.contains(&self.endpoint(pod).to_string()))
        })
    }
}
