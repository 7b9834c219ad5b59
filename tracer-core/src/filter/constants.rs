//! The names that a filter may use, and their numbers.

pub const PROTOCOLS: &[&str] = &[
    "ip", "ip6", "arp", "rarp", "stp", "tcp", "udp", "sctp", "icmp", "icmp6", "igmp", "igrp", "pim", "vrrp",
    "carp", "ah", "esp", "atalk", "aarp", "decnet", "lat", "sca", "moprc", "mopdl", "ipx", "netbeui", "iso",
    "esis", "es-is", "isis", "is-is", "clnp", "l1", "l2", "iih", "lsp", "snp", "csnp", "psnp",
];

/// Each means the frame's own link layer, and is read as `ether`.
pub const LINK_LAYERS: &[&str] = &["ether", "link", "fddi", "tr", "wlan", "ppp", "slip"];

/// Never a host's or a port's name.
pub const RESERVED: &[&str] = &[
    "and",
    "or",
    "not",
    "src",
    "dst",
    "host",
    "net",
    "mask",
    "port",
    "portrange",
    "proto",
    "protochain",
    "gateway",
    "less",
    "greater",
    "len",
    "length",
];

pub fn ethertype(name: &str) -> Option<u32> {
    Some(match name {
        "ip" => 0x0800,
        "ip6" => 0x86dd,
        "arp" => 0x0806,
        "rarp" => 0x8035,
        "loopback" => 0x9000,
        "atalk" => 0x809b,
        "aarp" => 0x80f3,
        "mopdl" => 0x6001,
        "moprc" => 0x6002,
        "decnet" => 0x6003,
        "lat" => 0x6004,
        "sca" => 0x6007,
        // Service access points of LLC, as is any number up to 1500.
        "stp" => 0x42,
        "ipx" => 0xe0,
        "netbeui" => 0xf0,
        "iso" => 0xfe,
        _ => return None,
    })
}

/// The names in `/etc/protocols`, which an image may lack, with their aliases and libpcap's own keywords.
const IP_PROTOCOLS: &str = "0 ip hopopt, 1 icmp, 2 igmp, 3 ggp, 4 ipencap ip-encap ipv4, 5 st, 6 tcp, 8 egp, 9 igp \
    igrp, 12 pup, 17 udp, 20 hmp, 22 xns-idp, 27 rdp, 29 iso-tp4, 33 dccp, 36 xtp, 37 ddp, 38 idpr-cmtp, 41 ipv6, \
    43 ipv6-route, 44 ipv6-frag, 45 idrp, 46 rsvp, 47 gre, 50 esp ipsec-esp, 51 ah ipsec-ah, 57 skip, 58 ipv6-icmp \
    icmp6, 59 ipv6-nonxt, 60 ipv6-opts, 73 rspf cphb, 81 vmtp, 88 eigrp, 89 ospf ospfigp, 93 ax.25, 94 ipip, 97 \
    etherip, 98 encap, 103 pim, 108 ipcomp, 112 vrrp carp, 115 l2tp, 124 isis, 132 sctp, 133 fc, 135 \
    mobility-header, 136 udplite, 137 mpls-in-ip, 138 manet, 139 hip, 140 shim6, 141 wesp, 142 rohc, 143 ethernet, \
    262 mptcp";

pub fn ip_protocol(name: &str) -> Option<u32> {
    IP_PROTOCOLS.split(", ").find_map(|entry| {
        let (number, names) = entry.split_once(' ')?;
        names.split(' ').any(|own| own == name).then(|| number.parse().ok())?
    })
}

/// The offsets and values that stand for a number.
pub fn named(name: &str) -> Option<u32> {
    const TCP_FLAGS: &str = "fin syn rst push ack urg ece cwr";
    const ICMP: &str = "echoreply . . unreach sourcequench redirect . . echo routeradvert routersolicit \
                        timxceed paramprob tstamp tstampreply ireq ireqreply maskreq maskreply";
    const ICMP6_ERRORS: &str = ". destinationunreach packettoobig timeexceeded parameterproblem";
    const ICMP6_FROM_128: &str = "echo echoreply multicastlistenerquery multicastlistenerreportv1 \
                                  multicastlistenerdone routersolicit routeradvert neighborsolicit \
                                  neighboradvert redirect routerrenum nodeinformationquery \
                                  nodeinformationresponse ineighbordiscoverysolicit \
                                  ineighbordiscoveryadvert multicastlistenerreportv2 \
                                  homeagentdiscoveryrequest homeagentdiscoveryreply mobileprefixsolicit \
                                  mobileprefixadvert certpathsolicit certpathadvert . multicastrouteradvert \
                                  multicastroutersolicit multicastrouterterm";
    let (family, member) = name.split_once('-').unwrap_or((name, ""));
    let place_in = |names: &str| {
        (0..).zip(names.split(' ')).find(|&(_, own)| own == member && own != ".").map(|(place, _)| place)
    };
    match (family, member) {
        ("icmptype" | "icmp6type", "") => Some(0),
        ("icmpcode" | "icmp6code", "") => Some(1),
        ("tcpflags", "") => Some(13),
        ("tcp", _) => place_in(TCP_FLAGS).map(|bit| 1 << bit),
        ("icmp", _) => place_in(ICMP),
        ("icmp6", _) => place_in(ICMP6_ERRORS).or(place_in(ICMP6_FROM_128).map(|place| 128 + place)),
        _ => None,
    }
}
