//! Three nodes, a control plane and an outside client on one LAN, with a Service in front of some pods.

mod calico;
mod certificates;
mod cni;
mod containers;
mod crowd;
mod debian;
mod dns;
mod ingress;
mod master;
mod mesh;
mod network;
mod objects;
mod outside;
mod overlay;
mod ovn;
mod plugins;
mod pods;
mod policies;
mod proxy;
mod relay;
mod reset;
pub mod rights;
mod ssh;
mod switch;
mod webhook;
mod workloads;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::{
    calico::CALICO_API,
    cni::CniAgent,
    containers::IDLE,
    dns::{FORWARD, NODE_CACHE},
    ingress::{FRONT, TRAEFIK},
    master::{API_PORT, Master},
    mesh::Mesh,
    objects::cluster_ip_of,
    outside::{EMPTY_DOMAIN, MANY, SEVERAL, SEVERAL_ADDRESSES, SHOP},
    pods::Pod,
    webhook::{WEBHOOK, WEBHOOK_PORT},
};
use crate::{
    answer::Answer,
    client::Client,
    system::{Daemon, Netns, built, eventually, patience},
    world::World,
};

/// Every world has these.
pub const NODES: [usize; 3] = [0, 1, 2];
pub const GATEWAY_HOST: u8 = 1;
pub const CLIENT_HOST: u8 = 200;
const MASTER_HOST: u8 = 88;

#[derive(Serialize, Deserialize)]
pub struct Lab {
    pub master: Master,
    pub world: World,
    pub api_address: Ipv4Addr,
    pub pods: Vec<Pod>,
    namespaces: Vec<Netns>,
    daemons: BTreeMap<String, Daemon>,
    /// The real ones that run on every node.
    cni_agents: Vec<CniAgent>,
    /// Whether the lab itself turns NetworkPolicies into rules.
    enforces_policies: bool,
    draws: u64,
}

impl Lab {
    pub fn new(master: Master, world: World) -> Self {
        let api_address = world.on_lan(MASTER_HOST);
        Self {
            master,
            world,
            api_address,
            pods: Vec::new(),
            namespaces: Vec::new(),
            daemons: BTreeMap::new(),
            cni_agents: Vec::new(),
            enforces_policies: false,
            draws: 0,
        }
    }

    /// Returns once plain clients reach the Service from every node.
    pub fn build(&mut self) -> Result<()> {
        self.wire_lan()?;
        self.announce_api()?;
        for node in self.world.all_nodes() {
            self.register_node(node)?;
            self.start_proxy(node)?;
        }
        for node in self.world.all_nodes() {
            self.wire_node(node)?;
            self.add_pod(&format!("shell-{node}"), node, 10, "shell")?;
        }
        self.add_service(&self.world.service.clone(), &self.service_spec())?;
        for node in self.world.backends.clone() {
            self.add_backend(node)?;
        }
        if self.world.dns {
            self.write_node_files()?;
            self.wire_outside()?;
            self.add_cluster_dns()?;
            self.add_applications()?;
            self.await_dns()?;
        }
        self.await_endpoints()?;
        self.world.all_nodes().try_for_each(|node| {
            eventually("the Service answers", || {
                Client::new(&self.shell_pod(node).netns, self.cluster_ip()).once().check()
            })
        })
    }

    /// Until every node's rules are current, and the Service answers each node, a pod on it and its NodePort.
    pub fn await_service(&self) -> Result<()> {
        self.await_endpoints()?;
        NODES.iter().try_for_each(|&node| {
            let clients = [
                Client::new(&self.node(node), self.cluster_ip()),
                Client::new(&self.shell_pod(node).netns, self.cluster_ip()),
                Client::new(&self.netns("client"), self.node_port(node)),
            ];
            clients.into_iter().try_for_each(|client| {
                let client = if self.backends().count() == 1 { client.once() } else { client };
                eventually(&format!("{} reaches {}", client.from.0, client.to), || client.check())
            })
        })
    }

    /// Removes all but the control plane, and hands that back empty.
    pub fn demolish(self) -> Result<Master> {
        self.remove_hosts();
        self.master.reset()?;
        Ok(self.master)
    }

    pub fn remove(self) {
        self.remove_hosts();
        self.master.stop();
    }

    fn remove_hosts(&self) {
        self.daemons.values().for_each(Daemon::stop);
        let _ = self.master.netns.sh("ip link delete eth0");
        self.namespaces.iter().for_each(Netns::delete);
    }

    /// One of the lab's namespaces: a node's name, `client` or `lan`.
    pub fn netns(&self, name: &str) -> Netns {
        Netns(format!("{}-{name}", self.master.prefix))
    }

    pub fn add_netns(&mut self, name: &str) -> Result<Netns> {
        let netns = Netns::create(self.netns(name).0)?;
        self.namespaces.push(netns.clone());
        let ipv6 = if self.world.dual_stack { "accept_dad=0" } else { "disable_ipv6=1" };
        netns.sh(&format!(
            "ip link set lo up; sysctl -q net.ipv6.conf.default.{ipv6} net.ipv4.ip_forward=0 \
             net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0"
        ))?;
        Ok(netns)
    }

    pub fn node(&self, node: usize) -> Netns {
        self.netns(&self.world.nodes[node])
    }

    pub fn name(&self, node: usize) -> String {
        self.world.nodes[node].clone()
    }

    pub fn cluster_ip(&self) -> SocketAddr {
        (self.world.cluster_ip, self.world.port).into()
    }

    pub fn node_port(&self, node: usize) -> SocketAddr {
        (self.world.node_address(node), self.world.node_port).into()
    }

    /// One of these, by the world's seed.
    pub fn draw<T: Clone>(&mut self, choices: &[T]) -> T {
        self.draws += 1;
        choices[fastrand::Rng::with_seed(self.world.seed.wrapping_mul(1000).wrapping_add(self.draws))
            .usize(..choices.len())]
        .clone()
    }

    /// A node that runs none of the Service's pods.
    pub fn draw_client_node(&mut self) -> usize {
        let free: Vec<usize> =
            NODES.into_iter().filter(|&node| self.backends().all(|pod| pod.node != node)).collect();
        self.draw(&free)
    }

    pub fn start(&mut self, name: &str, command: &mut Command) -> Result<()> {
        self.stop(name);
        self.daemons.insert(name.to_owned(), Daemon::start(command, &self.log(name))?);
        Ok(())
    }

    pub fn stop(&mut self, name: &str) {
        self.daemons.remove(name).iter().for_each(Daemon::stop);
    }

    /// By name.
    pub fn process_ids(&self) -> impl Iterator<Item = (&str, i32)> {
        self.daemons.iter().map(|(name, daemon)| (name.as_str(), daemon.pid()))
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.master.directory.join(format!("{name}.log"))
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.master.directory.join("admin.kubeconfig")
    }

    /// The `--via` prefix that reaches the lab's nodes.
    pub fn via(&self) -> String {
        let enter = format!("nsenter --net=/run/netns/{}-{{node}}", self.master.prefix);
        if self.world.dns { format!("{enter} sh {}", self.as_node().display()) } else { enter }
    }

    /// On a host of the LAN. In a lab with DNS, its resolver is the upstream.
    pub fn command_on(&self, host: &Netns, program: impl AsRef<OsStr>) -> Command {
        if !self.world.dns {
            return host.command(program);
        }
        let mut command = host.command("sh");
        command.arg(self.as_node()).arg(program);
        command
    }

    /// The built binary, run in one of the lab's namespaces with the administrator's kubeconfig.
    pub fn nettrace(&self, from: &Netns, arguments: &str) -> Result<Command> {
        Ok(self.command_of(&built("nettrace")?, from, arguments))
    }

    /// The same with another build.
    pub fn command_of(&self, nettrace: &Path, from: &Netns, arguments: &str) -> Command {
        let mut command = self.command_on(from, nettrace);
        command.args(shlex::split(arguments).unwrap_or_default()).env("KUBECONFIG", self.kubeconfig());
        // Three agents and their tools share one emulated processor, and one that is late counts as lost.
        if std::env::var_os("LAB_SLOWNESS").is_some() {
            command.args([
                format!("--timeout={}", patience(30.0).as_secs()),
                format!("--setup-timeout={}", patience(30.0).as_secs()),
            ]);
        }
        command
    }

    /// The same from the outside client, with an agent on every node.
    pub fn nettrace_everywhere(&self, arguments: &str) -> Result<Command> {
        let mut command = self.nettrace(&self.netns("client"), arguments)?;
        command.args(["--via", &self.via()]);
        Ok(command)
    }

    pub fn trace(&self, arguments: &str) -> Result<Answer> {
        self.answer(self.nettrace_everywhere(arguments)?)
    }

    /// Runs a trace, and records it if recordings are wanted.
    pub fn answer(&self, command: Command) -> Result<Answer> {
        Answer::of(&mut self.recorded(command))
    }

    pub fn recorded(&self, mut command: Command) -> Command {
        if recordings().is_some() && !command.get_args().any(|argument| argument == "--record") {
            command.arg("--record").arg(self.latest_recording());
        }
        command
    }

    fn latest_recording(&self) -> PathBuf {
        self.master.directory.join("latest.ntr")
    }

    /// Saves the latest trace under this name, if recordings are wanted.
    pub fn keep_recording(&self, name: &str) -> Result<()> {
        if let Some(directory) = recordings().filter(|_| self.latest_recording().exists()) {
            // A founding case runs in several labs at once.
            let partial = directory.join(&self.master.prefix);
            std::fs::copy(self.latest_recording(), &partial)?;
            std::fs::rename(partial, directory.join(format!("{name}.ntr")))?;
        }
        Ok(())
    }

    /// The arguments that trace the world's Service.
    pub fn svc(&self) -> String {
        format!("svc {}", self.world.service)
    }
}

fn recordings() -> Option<PathBuf> {
    std::env::var_os("LAB_RECORDINGS").map(PathBuf::from)
}
