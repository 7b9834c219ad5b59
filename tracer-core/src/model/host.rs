//! What an agent says about its machine before anything is attached.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Encapsulation, Tunnel};

pub(crate) fn is_private(address: IpAddr) -> bool {
    match address {
        // The second range is for carriers' NAT.
        IpAddr::V4(address) => address.is_private() || matches!(address.octets(), [100, 64..128, ..]),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

/// A network namespace's inode number, which is unique within one running kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NetnsId(pub u32);

/// A node, or an outside client: one network namespace, and those of the pods behind it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub boot_id: String,
    pub kernel: String,
    /// The host's own network namespace.
    #[serde(rename = "home")]
    pub netns: Netns,
    pub pods: Vec<Netns>,
    /// The file that sets `KUBELET_EXTRA_ARGS`, on a node set up from kubeadm's packages.
    #[serde(default)]
    pub kubelet_flags_file: Option<String>,
    /// The cgroup programs that may change or refuse a probe's address in `connect()`, as "name (id N)".
    #[serde(default)]
    pub connect_programs: Vec<String>,
    /// The Unix time at which its monotonic clock read zero.
    #[serde(default)]
    pub epoch_ns: u64,
    /// A monitor has left files in the usual directory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_history: bool,
}

impl Host {
    pub fn namespaces(&self) -> impl Iterator<Item = &Netns> {
        std::iter::once(&self.netns).chain(&self.pods)
    }

    pub fn netns(&self, id: NetnsId) -> Option<&Netns> {
        self.namespaces().find(|netns| netns.id == id)
    }

    pub fn pod_with(&self, address: IpAddr) -> Option<&Netns> {
        self.pods.iter().find(|pod| pod.has(address))
    }

    /// What is here that can handle Services in kube-proxy's place, in words.
    pub fn other_data_paths(&self) -> Vec<String> {
        let programs = self.connect_programs.iter().map(|program| format!("the connect() program {program}"));
        let has_switch = self.netns.links.iter().any(|link| link.switch_port.is_some());
        programs.chain(has_switch.then(|| "Open vSwitch".to_owned())).collect()
    }

    /// The node's end of a pod's veth.
    pub fn port_of(&self, pod: NetnsId) -> Option<&Link> {
        self.netns.links.iter().find(|link| link.peer == Some(pod))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Netns {
    pub id: NetnsId,
    /// A file that `nsenter --net` takes.
    pub path: String,
    pub links: Vec<Link>,
}

impl Netns {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link_with(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|own| own.addr() == address))
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.link_with(address).is_some()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.links.iter().flat_map(|link| link.addresses.iter().copied())
    }

    /// Whether every port of the bridge leads to a pod.
    pub fn has_only_pods_on(&self, bridge: &Link) -> bool {
        let mut ports = self
            .links
            .iter()
            .filter(|link| link.bridge_port.as_ref().is_some_and(|port| port.bridge == bridge.name));
        ports.all(|port| port.peer.is_some())
    }

    pub fn links_as(&self, role: LinkRole) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(move |link| link.role == role)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkRole {
    /// Leads off this host.
    Uplink,
    Tunnel,
    Bridge,
    /// Leads to a pod.
    PodPort,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub role: LinkRole,
    /// Ethernet devices only.
    pub mac: Option<String>,
    pub mtu: u32,
    pub up: bool,
    pub carrier: bool,
    /// NOARP is set, on a kind of device that has it only if someone sets it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skips_arp: bool,
    /// Without loopback and link-local addresses.
    pub addresses: Vec<IpNet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bridge_port: Option<BridgePort>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<NetnsId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vxlan: Option<Vxlan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xdp_program: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encapsulation: Option<Encapsulation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub geneve_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch_port: Option<SwitchPort>,
    /// The Services' addresses, which IPVS needs every node to hold. They are not in `addresses`.
    #[serde(skip)]
    pub service_addresses: Vec<IpAddr>,
}

impl Link {
    pub fn is_wireguard(&self) -> bool {
        self.encapsulation == Some(Encapsulation::Wireguard)
    }

    pub fn unwraps(&self, tunnel: &Tunnel) -> bool {
        let port = tunnel.flow.destination.port();
        match tunnel.kind {
            Encapsulation::Vxlan => {
                self.vxlan.as_ref().is_some_and(|own| Some(own.vni) == tunnel.vni && own.port == port)
            }
            Encapsulation::Geneve => self.geneve_port == Some(port),
            // The module gives every namespace an idle device, which has no address.
            kind => self.encapsulation == Some(kind) && !self.addresses.is_empty(),
        }
    }
}

/// How a device belongs to Open vSwitch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SwitchPort {
    /// The switch takes what the device receives.
    Attached,
    /// The switch made the device, and takes what the node sends through it.
    Internal,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BridgePort {
    pub bridge: String,
    pub hairpin: bool,
    /// Its state is not "forwarding", as when the spanning tree holds it back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blocked: bool,
    /// The flags that hold frames back, and that a new port does not have, as `bridge link set` takes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restrictions: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vxlan {
    pub vni: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
    /// A program or switch picks each packet's destination, and the device's tables say nothing.
    pub external: bool,
}
