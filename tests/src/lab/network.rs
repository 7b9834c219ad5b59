//! The LAN, and what a CNI's agent sets up on each node.

use anyhow::Result;

use super::{CLIENT_HOST, GATEWAY_HOST, Lab, MASTER_HOST};
use crate::{
    system::{Netns, built},
    world::{NAT_ADDRESS, World},
};

impl Lab {
    /// The LAN's bridge is also its gateway, and forwards nothing, but for the outside network of a lab with DNS.
    pub(super) fn wire_lan(&mut self) -> Result<()> {
        let gateway = self.world.on_lan(GATEWAY_HOST);
        let lan = self.add_netns("lan")?;
        // Without an address of its own, a bridge changes to that of a port when a host is plugged in.
        lan.sh(&format!(
            "ip link add switch up address 0a:00:00:00:01:01 type bridge; ip addr add {gateway}/24 dev switch
             sysctl -q net.bridge.bridge-nf-call-iptables=0"
        ))?;
        self.plug(&self.master.netns, "eth0", MASTER_HOST)?;
        let client = self.add_netns("client")?;
        self.plug(&client, "eth0", CLIENT_HOST)?;
        client.sh(&format!("ip route add default via {gateway}"))?;
        for node in self.world.all_nodes() {
            let netns = self.add_netns(&self.name(node))?;
            self.plug(&netns, &self.world.uplink, World::node_host(node))?;
            netns.sh(&if self.world.nat_card {
                format!(
                    "ip link add nat0 up type veth peer name nat{node} netns {lan}; ip -n {lan} link set \
                     nat{node} up
                     ip addr add {NAT_ADDRESS}/24 dev nat0; ip neigh add 10.0.2.2 lladdr 52:54:00:12:35:02 \
                     dev nat0
                     ip route add default via 10.0.2.2",
                    lan = lan.0
                )
            } else {
                format!("ip route add default via {gateway}")
            })?;
        }
        Ok(())
    }

    /// The switch's port is named `port<host>`. With offloads on, a veth passes oversize and corrupt packets.
    pub fn plug(&self, netns: &Netns, device: &str, host: u8) -> Result<()> {
        let (lan, offloads) = (self.netns("lan").0, "tx off rx off tso off gso off gro off");
        let mut script = format!(
            "ip link add {device} up type veth peer name port{host} netns {lan}; ip -n {lan} link set \
             port{host} master switch up
             ethtool -K {device} {offloads}; nsenter --net=/run/netns/{lan} ethtool -K port{host} {offloads}
             ip addr add {}/24 dev {device}\n",
            self.world.on_lan(host)
        );
        if self.world.dual_stack {
            script = format!(
                "{script}ip addr add {}/64 dev {device} nodad; ip -6 route replace default via {}",
                World::on_lan_v6(host),
                World::on_lan_v6(GATEWAY_HOST)
            );
        }
        netns.sh(&script).map(drop)
    }

    pub(super) fn wire_node(&self, node: usize) -> Result<()> {
        let world = &self.world;
        let World { bridge, tunnel, pod_pool, .. } = world;
        let (mut both, mut ipv6) = (Vec::new(), vec!["sysctl -q net.ipv6.conf.all.forwarding=1".to_owned()]);
        both.push(format!(
            "sysctl -q net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
             nft 'table ip cni {{
                 chain outbound {{ type nat hook postrouting priority 110; ip saddr {pod_pool} ip daddr != \
             {pod_pool} masquerade; }}
                 chain hostports {{ type nat hook prerouting priority -90; }}
                 chain own-hostports {{ type nat hook output priority -90; }}
             }}'"
        ));
        if world.bridged {
            let mac = format!("0a:00:00:00:00:{:02x}", world.subnets[node]);
            both.push(format!(
                "ip link add {bridge} up address {mac} mtu {} type bridge; ip addr add {}/24 dev {bridge}",
                world.pod_mtu(),
                world.in_subnet(node, 1)
            ));
            ipv6.push(format!("ip addr add {}/64 dev {bridge} nodad", world.in_subnet_v6(node, 1)));
        } else {
            both.push(format!("ip route add blackhole {}", world.subnet(node)));
        }
        if world.overlay {
            both.push(self.tunnel_device(node)?);
            both.push(format!("ip addr add {}/32 dev {tunnel}", world.in_subnet(node, 0)));
            ipv6.push(format!("ip addr add {}/128 dev {tunnel} nodad", world.in_subnet_v6(node, 0xff)));
        }
        for peer in world.all_nodes().filter(|&peer| peer != node) {
            let (subnet, subnet_v6, address) =
                (world.subnet(peer), world.in_subnet_v6(peer, 0), world.node_address(peer));
            if world.overlay {
                both.extend(self.tunnel_peer(peer)?);
                both.push(self.tunnel_route(peer, &subnet.to_string(), subnet.network().into()));
                ipv6.push(self.tunnel_route(
                    peer,
                    &format!("{subnet_v6}/64"),
                    world.in_subnet_v6(peer, 0xff).into(),
                ));
            } else {
                both.push(format!("ip route add {subnet} via {address}"));
                ipv6.push(format!(
                    "ip route add {subnet_v6}/64 via {}",
                    World::on_lan_v6(World::node_host(peer))
                ));
            }
        }
        both.extend(ipv6.into_iter().filter(|_| world.dual_stack));
        self.node(node).sh(&both.join("\n")).map(drop)
    }

    /// Makes each frame to or from this port of one of the LAN's bridges take that long.
    pub fn slow_down(&mut self, (bridge, port): (&str, &str), milliseconds: u64) -> Result<()> {
        let (lan, cable) = (self.netns("lan"), format!("to-{port}"));
        lan.sh(&format!(
            "ip link set {port} nomaster arp off; ip link add {cable} up arp off type veth peer name at-{port}
             ethtool -K at-{port} tx off tso off gso off; ip link set at-{port} master {bridge} up"
        ))?;
        let mut delay = lan.command(built("lab")?);
        self.start_listening(&cable, delay.args(["delay", port, &cable, &milliseconds.to_string()]))
    }

    /// Adds a rule to the LAN's switch, as a cloud's network might have one.
    pub fn rule_in_lan(&self, rule: &str) -> Result<()> {
        self.netns("lan")
            .sh(&format!(
                "nft 'table bridge cloud {{ chain acl {{ type filter hook forward priority 0; {rule}; }}; \
                 }}'"
            ))
            .map(drop)
    }

    pub fn clear_lan_rules(&mut self) -> Result<()> {
        self.netns("lan").sh("nft delete table bridge cloud").map(drop)
    }
}
