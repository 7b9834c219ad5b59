//! Pods: a namespace, a veth, an object in the API, and perhaps a server.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{CniAgent, Lab, calico};
use crate::system::{Netns, built, eventually, guest};

const FIRST_BACKEND_HOST: u8 = 202;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub app: String,
    pub node: usize,
    pub address: Ipv4Addr,
    pub address_v6: Ipv6Addr,
    pub netns: Netns,
    /// The node's end of its veth.
    pub port: String,
}

impl Lab {
    pub fn backends(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.app == self.world.service)
    }

    pub fn backend(&self) -> Pod {
        self.backends().next().expect("the Service has a pod").clone()
    }

    pub fn endpoint(&self, pod: &Pod) -> SocketAddr {
        (pod.address, self.world.target_port).into()
    }

    /// The pod on this node that does nothing, and so is an ordinary client.
    pub fn shell_pod(&self, node: usize) -> Pod {
        self.pods
            .iter()
            .find(|pod| pod.app == "shell" && pod.node == node)
            .expect("each node has one")
            .clone()
    }

    pub fn pod_path(&self, name: &str) -> String {
        format!("/api/v1/namespaces/{}/pods/{name}", self.world.namespace)
    }

    pub fn add_backend(&mut self, node: usize) -> Result<Pod> {
        let service = self.world.service.clone();
        let number =
            self.namespaces.iter().filter(|netns| netns.0.contains(&format!("-pod-{service}-"))).count();
        let pod = self.add_pod(
            &format!("{service}-{number}"),
            node,
            FIRST_BACKEND_HOST + u8::try_from(number)?,
            &service,
        )?;
        self.serve_normally(&pod)?;
        Ok(pod)
    }

    pub fn serve_normally(&mut self, pod: &Pod) -> Result<()> {
        let any = if self.world.dual_stack { "[::]" } else { "0.0.0.0" };
        self.serve(&pod.name, &pod.netns, &format!("--tcp {any}:{}", self.world.target_port))
    }

    /// Starts `lab serve` under this name, in place of any before it.
    pub fn serve(&mut self, name: &str, netns: &Netns, arguments: &str) -> Result<()> {
        self.start_listening(
            name,
            netns.command(built("lab")?).args(["serve", name]).args(arguments.split(' ')),
        )
    }

    /// Returns once it has printed that it listens.
    pub(super) fn start_listening(&mut self, name: &str, command: &mut std::process::Command) -> Result<()> {
        self.start(name, command)?;
        eventually("the server listens", || {
            let log = std::fs::read_to_string(self.log(name))?;
            ensure!(log.contains("listening"), "{log}");
            Ok(())
        })
    }

    /// How many connections or datagrams a server has taken.
    pub fn served(&self, name: &str) -> Result<usize> {
        Ok(std::fs::read_to_string(self.log(name))?.matches("took").count())
    }

    pub fn add_pod(&mut self, name: &str, node: usize, host: u8, app: &str) -> Result<Pod> {
        let ports = json!([{"name": "web", "containerPort": self.world.target_port}]);
        self.add_pod_with(name, (node, host), app, &if app == self.world.service { ports } else { json!([]) })
    }

    pub fn add_pod_with(
        &mut self,
        name: &str,
        (node, host): (usize, u8),
        app: &str,
        ports: &Value,
    ) -> Result<Pod> {
        let spec = json!({"containers": [{"name": "main", "image": "none", "ports": ports}]});
        self.add_pod_in((&self.world.namespace.clone(), name), (node, host), app, (json!({"app": app}), spec))
    }

    /// `object` is its labels and its spec.
    pub(super) fn add_pod_in(
        &mut self,
        (namespace, name): (&str, &str),
        (node, host): (usize, u8),
        app: &str,
        object: (Value, Value),
    ) -> Result<Pod> {
        let pod = Pod {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            app: app.to_owned(),
            node,
            address: self.world.in_subnet(node, host),
            address_v6: self.world.in_subnet_v6(node, host),
            netns: self.add_netns(&format!("pod-{name}"))?,
            port: if self.cni_agents.contains(&CniAgent::Felix) {
                calico::port_name(namespace, name)?
            } else {
                format!(
                    "{}{:02x}{host:02x}",
                    if self.world.bridged { "veth" } else { "cali" },
                    self.world.subnets[node]
                )
            },
        };
        self.wire_pod(&pod)?;
        let addresses = [pod.address.to_string()]
            .into_iter()
            .chain(self.world.dual_stack.then(|| pod.address_v6.to_string()));
        self.create_pod(namespace, name, node, object, &addresses.collect::<Vec<_>>())?;
        if self.world.dns {
            self.add_container(&pod)?;
        }
        self.pods.push(pod.clone());
        Ok(pod)
    }

    pub(super) fn wire_pod(&self, pod: &Pod) -> Result<()> {
        // An emulator takes seconds to start each plugin.
        if self.world.bridged && guest().is_err() {
            return self.wire_with_plugin(pod, "bridge").map(drop);
        }
        let Pod { node, address, address_v6, port, netns: Netns(netns), .. } = pod;
        let (world, mtu) = (&self.world, self.world.pod_mtu());
        let inside = format!("ip -n {netns}");
        let veth = format!(
            "ip link add {port} up mtu {mtu} address ee:ee:ee:ee:ee:ee type veth peer name eth0 mtu {mtu} \
             netns {netns}; {inside} link set eth0 up"
        );
        let (ipv4, ipv6) = if world.bridged {
            (
                format!(
                    "ip link set {port} address 0e:00:00:00:00:{:02x} master {}; bridge link set dev {port} \
                     hairpin on
                     {inside} addr add {address}/24 dev eth0; {inside} route add default via {}",
                    address.octets()[3],
                    world.bridge,
                    world.in_subnet(*node, 1)
                ),
                format!(
                    "{inside} addr add {address_v6}/64 dev eth0 nodad; {inside} route add default via {}",
                    world.in_subnet_v6(*node, 1)
                ),
            )
        } else {
            (
                format!(
                    "ip route add {address} dev {port}; {inside} addr add {address}/32 dev eth0; {inside} \
                     route add 169.254.1.1 dev eth0
                     {inside} neigh add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0; {inside} route add \
                     default via 169.254.1.1"
                ),
                format!(
                    "ip addr add fe80::1/64 dev {port} nodad; ip route add {address_v6} dev {port}
                     {inside} addr add {address_v6}/128 dev eth0 nodad; {inside} route add default via \
                     fe80::1 dev eth0"
                ),
            )
        };
        self.node(*node)
            .sh(&[veth, ipv4, if world.dual_stack { ipv6 } else { String::new() }].join("\n"))
            .map(drop)
    }

    /// Takes away its server and its network, and leaves its object in the API.
    pub fn unplug_pod(&mut self, pod: &Pod) -> Result<()> {
        self.stop(&pod.name);
        self.stop_container(&pod.name);
        self.pods.retain(|each| each.name != pod.name);
        self.node(pod.node).sh(&format!("ip link delete {}", pod.port)).map(drop)
    }

    pub fn remove_pod(&mut self, pod: &Pod) -> Result<()> {
        self.unplug_pod(pod)?;
        self.master.delete(&self.pod_path(&pod.name)).map(drop)
    }

    pub fn set_ready(&self, pod: &Pod, is_ready: bool) -> Result<()> {
        let conditions = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
        self.master
            .patch(
                &format!("{}/status", self.pod_path(&pod.name)),
                &json!({"status": {"conditions": conditions}}),
            )
            .map(drop)
    }

    /// Does what the portmap plugin does.
    pub fn map_host_port(&self, pod: &Pod, host_port: u16) -> Result<()> {
        let rule = format!("fib daddr type local tcp dport {host_port} dnat to {}", self.endpoint(pod));
        self.node(pod.node)
            .sh(&format!("nft add rule ip cni hostports {rule}; nft add rule ip cni own-hostports {rule}"))
            .map(drop)
    }
}
