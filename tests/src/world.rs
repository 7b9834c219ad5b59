//! Everything about a lab that could be otherwise. Scenarios draw it from a seed, so that nettrace
//! cannot pass by knowing any of it.

use std::net::{Ipv4Addr, Ipv6Addr};

use clap::ValueEnum;
use fastrand::Rng;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

pub const SERVICE_RANGE: &str = "100.64.0.0/16";
pub const SERVICE_RANGE_V6: &str = "fd00:64::/112";
pub const POD_RANGE_V6: &str = "fd00:b::/32";
pub const NAT_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Mode {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

impl Mode {
    /// Those that any kernel can host.
    pub const ALL: [Self; 3] = [Self::IptablesNft, Self::IptablesLegacy, Self::Nftables];

    /// As nettrace names the back end.
    pub const fn name(self) -> &'static str {
        match self {
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
            Self::Ipvs => "ipvs",
        }
    }

    /// The back end of the firewall rules that go with it.
    pub const fn firewall(self) -> &'static str {
        if matches!(self, Self::Ipvs) { Self::IptablesNft.name() } else { self.name() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encapsulation {
    Vxlan,
    Ipip,
    Geneve,
    Wireguard,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "independent choices")]
pub struct World {
    pub seed: u64,
    pub mode: Mode,
    /// Pods hang on a bridge, as with flannel, or are routed, as with Calico.
    pub bridged: bool,
    /// Traffic between nodes goes through a tunnel, or is routed as it is.
    pub overlay: bool,
    pub encapsulation: Encapsulation,
    pub dual_stack: bool,
    /// As under Vagrant: the default route leads to a second card, with the same address on every node.
    pub nat_card: bool,
    pub registers_nat_address: bool,
    pub nodes: Vec<String>,
    /// A /24.
    pub lan: Ipv4Net,
    /// What the CNI hands out, and what the cluster is told that it does. Both /16.
    pub pod_pool: Ipv4Net,
    pub cluster_cidr: Ipv4Net,
    /// The third byte of each node's pods' addresses.
    pub subnets: Vec<u8>,
    pub uplink: String,
    pub bridge: String,
    pub tunnel: String,
    pub tunnel_port: u16,
    pub vni: u32,
    pub namespace: String,
    pub service: String,
    pub cluster_ip: Ipv4Addr,
    pub port: u16,
    pub target_port: u16,
    pub node_port: u16,
    /// The node of each of the Service's pods.
    pub backends: Vec<usize>,
    /// `CoreDNS`, its upstream, an outside host and the applications that call them. They take time to start.
    pub dns: bool,
    pub cluster_domain: String,
    /// Of the Service `kube-dns`.
    pub dns_address: Ipv4Addr,
    /// In a /24 behind the LAN's gateway.
    pub upstream: Ipv4Addr,
}

fn net(a: u8, b: u8, c: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), length)
}

impl World {
    /// The cluster of the README.
    pub fn jira(mode: Mode) -> Self {
        Self {
            seed: 0,
            mode,
            bridged: true,
            overlay: true,
            encapsulation: Encapsulation::Vxlan,
            dual_stack: false,
            nat_card: false,
            registers_nat_address: false,
            nodes: ["nuc1", "nuc2", "nuc3"].map(str::to_owned).into(),
            lan: net(10, 10, 0, 24),
            pod_pool: net(10, 5, 0, 16),
            cluster_cidr: net(10, 5, 0, 16),
            subnets: vec![122, 123, 124],
            uplink: "eth0".to_owned(),
            bridge: "cni0".to_owned(),
            tunnel: "flannel.1".to_owned(),
            tunnel_port: 8472,
            vni: 1,
            namespace: "wittlesouth".to_owned(),
            service: "jira".to_owned(),
            cluster_ip: Ipv4Addr::new(100, 64, 148, 66),
            port: 8082,
            target_port: 8082,
            node_port: 32760,
            backends: vec![2],
            dns: false,
            cluster_domain: "cluster.local".to_owned(),
            dns_address: Ipv4Addr::new(100, 64, 0, 10),
            upstream: Ipv4Addr::new(198, 51, 100, 53),
        }
    }

    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let pick = |rng: &mut Rng, words: &[&str]| words[rng.usize(..words.len())].to_owned();
        let word = |rng: &mut Rng| (0..rng.usize(4..8)).map(|_| rng.lowercase()).collect::<String>();
        let (pod_pool, first_subnet, first_backend) =
            (net(10, rng.u8(100..250), 0, 16), rng.u8(1..200), rng.usize(..3));
        Self {
            seed,
            mode: Mode::ALL[rng.usize(..3)],
            bridged: rng.bool(),
            overlay: rng.bool(),
            nodes: [1, 2, 3].map(|number| format!("{}-{number}", word(rng))).into(),
            lan: net(172, rng.u8(16..32), rng.u8(..), 24),
            pod_pool,
            cluster_cidr: pod_pool,
            subnets: vec![first_subnet, first_subnet + rng.u8(1..20), first_subnet + rng.u8(20..40)],
            uplink: pick(rng, &["eth0", "ens5", "enp0s8"]),
            bridge: pick(rng, &["cni0", "cbr0", "kube-bridge"]),
            tunnel: pick(rng, &["flannel.1", "vxlan.calico", "overlay0"]),
            tunnel_port: [8472, 4789, 6784][rng.usize(..3)],
            vni: rng.u32(1..5000),
            namespace: word(rng),
            service: word(rng),
            cluster_ip: Ipv4Addr::new(100, 64, rng.u8(2..), rng.u8(1..255)),
            port: rng.u16(80..2000),
            target_port: rng.u16(3000..9000),
            node_port: rng.u16(30_000..32_768),
            backends: (0..rng.usize(1..3)).map(|offset| (first_backend + offset) % 3).collect(),
            cluster_domain: pick(rng, &["cluster.local", "k8s.internal", "east.kube.test"]),
            dns_address: Ipv4Addr::new(100, 64, 0, rng.u8(20..250)),
            upstream: Ipv4Addr::new(198, 18, rng.u8(..), rng.u8(2..80)),
            ..Self::jira(Mode::IptablesNft)
        }
    }

    pub fn on_lan(&self, host: u8) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.lan.network().to_bits() + u32::from(host))
    }

    pub fn with_dns(self) -> Self {
        Self { dns: true, ..self }
    }

    pub fn outside(&self, host: u8) -> Ipv4Addr {
        let [a, b, c, _] = self.upstream.octets();
        Ipv4Addr::new(a, b, c, host)
    }

    /// The outside web server.
    pub fn far(&self) -> Ipv4Addr {
        self.outside(80)
    }

    /// The second also has a replica of `CoreDNS`, and the first has none.
    pub fn app_nodes(&self) -> [usize; 2] {
        [0, 1].map(|offset| (usize::from(self.seed.to_le_bytes()[0]) + offset) % 3)
    }

    pub fn dns_nodes(&self) -> [usize; 2] {
        self.app_nodes().map(|node| (node + 1) % 3)
    }

    pub fn node_host(node: usize) -> u8 {
        11 + u8::try_from(node).expect("the LAN has room")
    }

    pub fn all_nodes(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    /// The same world with this many nodes.
    pub fn grown_to(self, nodes: u8) -> Self {
        Self {
            nodes: (1..=nodes).map(|number| format!("nuc{number}")).collect(),
            subnets: (122..122 + nodes).collect(),
            ..self
        }
    }

    pub fn node_address(&self, node: usize) -> Ipv4Addr {
        self.on_lan(Self::node_host(node))
    }

    pub fn on_lan_v6(host: u8) -> Ipv6Addr {
        Ipv6Addr::new(0xfd00, 0xa, 0, 0, 0, 0, 0, host.into())
    }

    pub fn in_subnet(&self, node: usize, host: u8) -> Ipv4Addr {
        let [a, b, ..] = self.pod_pool.network().octets();
        Ipv4Addr::new(a, b, self.subnets[node], host)
    }

    pub fn in_subnet_v6(&self, node: usize, host: u8) -> Ipv6Addr {
        Ipv6Addr::new(0xfd00, 0xb, self.subnets[node].into(), 0, 0, 0, 0, host.into())
    }

    pub fn subnet(&self, node: usize) -> Ipv4Net {
        Ipv4Net::new_assert(self.in_subnet(node, 0), 24)
    }

    pub fn tunnel_mac(&self, node: usize) -> String {
        format!("06:00:00:{:02x}:{:02x}:01", self.seed % 256, self.subnets[node])
    }

    pub fn use_overlay(&mut self, encapsulation: Encapsulation) {
        let (tunnel, port) = match encapsulation {
            Encapsulation::Vxlan => ("vxlan.calico", 4789),
            Encapsulation::Ipip => ("tunl0", 0),
            Encapsulation::Geneve => ("genev_sys_6081", 6081),
            Encapsulation::Wireguard => ("flannel-wg", 51820),
        };
        (self.overlay, self.encapsulation, self.tunnel, self.tunnel_port) =
            (true, encapsulation, tunnel.to_owned(), port);
    }

    /// The overlay's outer packets: as `nft` matches and prints them, and in nettrace's words.
    pub fn outer_packets(&self) -> (String, String) {
        match self.tunnel_port {
            _ if self.encapsulation == Encapsulation::Ipip => {
                ("meta l4proto ipencap".to_owned(), "IP protocol 4".to_owned())
            }
            port => (format!("udp dport {port}"), format!("UDP port {port}")),
        }
    }

    pub const fn pod_mtu(&self) -> u32 {
        match self.encapsulation {
            _ if !self.overlay => 1500,
            Encapsulation::Vxlan => 1450,
            Encapsulation::Geneve => 1442,
            Encapsulation::Ipip => 1480,
            Encapsulation::Wireguard => 1420,
        }
    }

    /// The iptables that shares kube-proxy's rule engine.
    pub const fn iptables(&self) -> &'static str {
        if matches!(self.mode, Mode::IptablesLegacy) { "iptables-legacy" } else { "iptables-nft" }
    }
}
