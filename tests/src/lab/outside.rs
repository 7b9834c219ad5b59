//! What lies behind the LAN's gateway: a resolver, and the web server `far`.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::{GATEWAY_HOST, Lab};

/// The name of `far`.
pub const SHOP: &str = "shop.example";
/// It has more addresses than a plain UDP answer holds.
pub const MANY: &str = "many.example";
/// It has the first addresses of [`MANY`]: too many for a plain answer, and few enough for one with EDNS.
pub const SEVERAL: &str = "several.example";
pub const SEVERAL_ADDRESSES: usize = 40;
/// Under it, [`SHOP`] exists and has no address.
pub const EMPTY_DOMAIN: &str = "corp.example";

impl Lab {
    /// The gateway forwards to and from that network only, and has no route to the pods.
    pub(super) fn wire_outside(&mut self) -> Result<()> {
        let (lan, gateway) = (self.netns("lan"), self.world.outside(GATEWAY_HOST));
        lan.sh(&format!(
            "ip link add outside up type bridge; ip addr add {gateway}/24 dev outside
             ip route add blackhole default; sysctl -q net.ipv4.ip_forward=1
             nft 'table ip gateway {{ chain forward {{ type filter hook forward priority 0; iif switch oif \
             switch drop; }}; }}'"
        ))?;
        for (name, address) in [("upstream", self.world.upstream), ("far", self.world.far())] {
            self.add_netns(name)?.sh(&format!(
                "ip link add eth0 up type veth peer name {name} netns {0}; ip -n {0} link set {name} master \
                 outside up
                 ethtool -K eth0 tx off tso off gso off; ip addr add {address}/24 dev eth0; ip route add \
                 default via {gateway}",
                lan.0
            ))?;
        }
        for node in self.world.all_nodes().filter(|_| self.world.nat_card) {
            let (outside, gateway) = (self.world.outside(0), self.world.on_lan(GATEWAY_HOST));
            self.node(node).sh(&format!("ip route add {outside}/24 via {gateway}"))?;
        }
        self.serve("far", &self.netns("far"), "--tcp 0.0.0.0:80")?;
        self.start_upstream()
    }

    /// It knows the names above, and says that no other exists.
    pub fn start_upstream(&mut self) -> Result<()> {
        // With `--no-daemon` it would answer nobody else while a TCP connection is open.
        let flags = "--keep-in-foreground --pid-file --user=root --conf-file=/dev/null --no-resolv \
                     --no-hosts --log-queries --log-facility=- --local=/#/";
        let mut dnsmasq = self.netns("upstream").command("dnsmasq");
        dnsmasq
            .args(flags.split(' '))
            // The root's NS record, `ns.example`.
            .arg("--dns-rr=.,2,026e73076578616d706c6500")
            .arg(format!("--host-record={SHOP},{}", self.world.far()))
            .arg(format!("--host-record={},{}", super::FRONT, self.balancer_address()))
            .arg(format!("--txt-record={SHOP}.{EMPTY_DOMAIN},no address"))
            .args(self.many_addresses().map(|address| format!("--host-record={MANY},{address}")))
            .args(
                self.many_addresses()
                    .take(SEVERAL_ADDRESSES)
                    .map(|address| format!("--host-record={SEVERAL},{address}")),
            );
        self.start("upstream", &mut dnsmasq)
    }

    /// On port 443, with a certificate for this name.
    pub fn serve_tls_at_far(&mut self, name: &str, days: u32) -> Result<()> {
        let certificate = self.issue(name, days)?;
        self.serve("far-tls", &self.netns("far"), &format!("--tls 0.0.0.0:443 --certificate {certificate}"))
    }

    pub fn many_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        (100..200).map(|host| self.world.outside(host))
    }

    pub fn rule_in_gateway(&self, rule: &str) -> Result<()> {
        let chain = format!("chain forward {{ type filter hook forward priority 1; {rule}; }}");
        self.netns("lan").sh(&format!("nft 'table ip acl {{ {chain}; }}'")).map(drop)
    }

    pub fn clear_gateway_rules(&mut self) -> Result<()> {
        self.netns("lan").sh("nft delete table ip acl").map(drop)
    }
}
