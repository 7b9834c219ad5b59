//! Draws one change to a node's or a pod's network state.

use fastrand::Rng;

use crate::{
    lab::{GATEWAY_HOST, Lab, Pod},
    system::Netns,
    world::World,
};

pub struct Change {
    pub netns: Netns,
    pub script: String,
    /// An answer names the change itself if one finding has all of these.
    pub marks: Vec<String>,
}

/// A namespace, and what a change there may refer to.
pub struct Site<'a> {
    world: &'a World,
    netns: Netns,
    devices: Vec<String>,
    /// Its neighbours' addresses, each with the device that leads there.
    neighbours: Vec<(String, String)>,
    gateways: Vec<String>,
    /// Of single hosts that are not this one.
    addresses: Vec<String>,
    hooks: &'static [&'static str],
    ranges: Vec<String>,
}

fn pick<T: ToString>(rng: &mut Rng, choices: &[T]) -> String {
    choices[rng.usize(..choices.len())].to_string()
}

impl<'a> Site<'a> {
    /// `peer` is another node.
    pub fn node(lab: &'a Lab, node: usize, peer: usize) -> Self {
        let world = &lab.world;
        let pod = pod_on(lab, node);
        let to_pods = if world.bridged { &world.bridge } else { &pod.port };
        let to_nodes = if world.overlay { &world.tunnel } else { &world.uplink };
        let neighbours = [
            (pod.address, to_pods),
            (world.node_address(peer), &world.uplink),
            (world.on_lan(GATEWAY_HOST), &world.uplink),
            (world.in_subnet(peer, 0), &world.tunnel),
        ];
        let gateways = [world.on_lan(GATEWAY_HOST), world.node_address(peer), world.on_lan(177)];
        let addresses =
            [lab.backend().address, lab.shell_pod(peer).address, world.node_address(peer), world.cluster_ip];
        let ranges = [world.subnet(peer), world.subnet(node), world.pod_pool].map(|range| range.to_string());
        Self {
            world,
            netns: lab.node(node),
            devices: [&world.uplink, to_pods, &pod.port, to_nodes].map(String::clone).into(),
            neighbours: neighbours.map(|(address, device)| (address.to_string(), device.clone())).into(),
            gateways: gateways.map(|address| address.to_string()).into(),
            addresses: addresses.map(|address| address.to_string()).into(),
            hooks: &["prerouting", "input", "forward", "forward", "output", "postrouting"],
            ranges: ranges.into_iter().chain(["203.0.113.0/24".to_owned()]).collect(),
        }
    }

    /// The Service's pod if that node has it, and else the node's client.
    pub fn pod(lab: &'a Lab, node: usize, peer: usize) -> Self {
        const GATEWAY: &str = "$(ip route show default | cut -d' ' -f3)";
        Self {
            netns: pod_on(lab, node).netns,
            devices: vec!["eth0".to_owned()],
            neighbours: vec![(GATEWAY.to_owned(), "eth0".to_owned())],
            gateways: vec![lab.world.in_subnet(node, 177).to_string()],
            hooks: &["prerouting", "input", "output", "postrouting"],
            ..Self::node(lab, node, peer)
        }
    }

    pub fn draw(&self, rng: &mut Rng) -> Change {
        let device = pick(rng, &self.devices);
        let range = pick(rng, &[&self.addresses[..], &self.ranges].concat());
        let (script, marks) = match rng.usize(..11) {
            0..=2 => self.firewall_rule(&range, &device, rng),
            3 => self.route(&range, &device, rng),
            4 => self.routing_rule(&range, &device, rng),
            5 => setting(&device, rng),
            6 => self.neighbour(rng),
            7 => queue(&device, rng),
            8 => self.address(&device, rng),
            _ => link(&device, rng),
        };
        Change { netns: self.netns.clone(), script, marks }
    }

    fn firewall_rule(&self, range: &str, device: &str, rng: &mut Rng) -> (String, Vec<String>) {
        let world = self.world;
        let port = pick(rng, &[world.target_port, world.port, world.node_port, 9]);
        let matches = [
            format!("ip saddr {range}"),
            format!("ip daddr {range}"),
            format!("tcp dport {port}"),
            format!("tcp sport {port}"),
            format!("udp dport {}", world.tunnel_port),
            format!("iifname {device}"),
            format!("oifname {device}"),
        ];
        let hook = pick(rng, self.hooks);
        let matched = pick(rng, &matches);
        let more = pick(rng, &["", "", "", "", "ct state new", "meta length gt 1000"]);
        let verdict = pick(
            rng,
            &["drop", "drop", "drop", "reject", "notrack", "ip ttl set 1", "meta mark set 0x80", "counter"],
        );
        let table = format!("t{}", rng.u16(1000..));
        let priority = pick(rng, &[-310, -150, 10]);
        let chain = format!("type filter hook {hook} priority {priority}; {matched} {more} {verdict};");
        (format!("nft 'table ip {table} {{ chain c {{ {chain} }}; }}'"), vec![table])
    }

    fn route(&self, range: &str, device: &str, rng: &mut Rng) -> (String, Vec<String>) {
        let gateway = pick(rng, &self.gateways);
        let ways = [
            (format!("{range} via {gateway}"), format!("via {gateway}")),
            (format!("{range} dev {device}"), format!("dev {device}")),
            (format!("blackhole {range}"), "blackhole".to_owned()),
            (format!("prohibit {range}"), "prohibit".to_owned()),
        ];
        let (route, mark) = ways[rng.usize(..ways.len())].clone();
        (format!("ip route replace {route}"), vec![range.to_owned(), mark])
    }

    fn routing_rule(&self, range: &str, device: &str, rng: &mut Rng) -> (String, Vec<String>) {
        let selectors = [
            format!("from {range}"),
            format!("to {range}"),
            format!("iif {device}"),
            format!("ipproto tcp dport {}", self.world.target_port),
        ];
        let selector = pick(rng, &selectors);
        let action = pick(rng, &["unreachable", "blackhole", "lookup 77", "lookup 77"]);
        let gateway = pick(rng, &self.gateways);
        let priority = rng.u16(10_000..30_000);
        let route = format!("ip route replace default via {gateway} dev {} onlink table 77", self.devices[0]);
        (format!("{route}; ip rule add pref {priority} {selector} {action}"), vec![priority.to_string()])
    }

    fn neighbour(&self, rng: &mut Rng) -> (String, Vec<String>) {
        let (address, device) = &self.neighbours[rng.usize(..self.neighbours.len())];
        let mac = mac(rng);
        (format!("ip neigh replace {address} dev {device} lladdr {mac}"), vec![mac])
    }

    fn address(&self, device: &str, rng: &mut Rng) -> (String, Vec<String>) {
        if rng.usize(..3) == 0 {
            return (
                format!("ip -4 address flush dev {device}"),
                vec![device.to_owned(), "address".to_owned()],
            );
        }
        let address = pick(rng, &self.addresses);
        let length = pick(rng, &[32, 32, 24]);
        (format!("ip address add {address}/{length} dev {device}"), vec![address, device.to_owned()])
    }
}

fn pod_on(lab: &Lab, node: usize) -> Pod {
    Some(lab.backend()).filter(|pod| pod.node == node).unwrap_or_else(|| lab.shell_pod(node))
}

fn mac(rng: &mut Rng) -> String {
    format!("02:00:00:00:00:{:02x}", rng.u8(..))
}

fn setting(device: &str, rng: &mut Rng) -> (String, Vec<String>) {
    const OF_DEVICE: [(&str, u8); 8] = [
        ("forwarding", 0),
        ("rp_filter", 1),
        ("arp_ignore", 8),
        ("arp_ignore", 2),
        ("arp_filter", 1),
        ("proxy_arp", 1),
        ("accept_local", 1),
        ("disable_policy", 1),
    ];
    const OF_NAMESPACE: [(&str, &str, u8); 5] = [
        ("ipv4", "ip_default_ttl", 1),
        ("ipv4", "ip_no_pmtu_disc", 1),
        ("netfilter", "nf_conntrack_tcp_loose", 0),
        ("ipv4", "tcp_timestamps", 0),
        ("bridge", "bridge-nf-call-iptables", 0),
    ];
    let of_device = format!("ipv4/conf/{device}");
    let (directory, name, value) = if rng.usize(..3) == 0 {
        OF_NAMESPACE[rng.usize(..OF_NAMESPACE.len())]
    } else {
        let (name, value) = OF_DEVICE[rng.usize(..OF_DEVICE.len())];
        (of_device.as_str(), name, value)
    };
    (format!("sysctl -q net/{directory}/{name}={value}; ip neigh flush dev {device}"), vec![name.to_owned()])
}

fn queue(device: &str, rng: &mut Rng) -> (String, Vec<String>) {
    const QUEUES: [(&str, &str); 4] = [
        ("pfifo", "limit 0"),
        ("pfifo", "limit 500"),
        ("tbf", "rate 1gbit burst 1000 limit 99999"),
        ("tbf", "rate 1gbit burst 99999 limit 99999"),
    ];
    let (kind, options) = QUEUES[rng.usize(..QUEUES.len())];
    (format!("tc qdisc replace dev {device} root {kind} {options}"), vec![kind.to_owned(), device.to_owned()])
}

fn link(device: &str, rng: &mut Rng) -> (String, Vec<String>) {
    let mac = mac(rng);
    let new_address = format!("address {mac}");
    let settings = [
        ("down", "down"),
        ("mtu 900", "900"),
        ("arp off", "NOARP"),
        (new_address.as_str(), mac.as_str()),
        ("nomaster", "bridge"),
        ("type bridge_slave state 0", "disabled"),
        ("type bridge_slave hairpin off", "hairpin"),
        ("promisc on", "PROMISC"),
        ("txqueuelen 0", "qlen"),
    ];
    let (setting, mark) = settings[rng.usize(..settings.len())];
    (format!("ip link set dev {device} {setting}"), vec![device.to_owned(), mark.to_owned()])
}
