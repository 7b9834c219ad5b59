//! Holds `follow`'s matches against tcpdump's, on frames that cross a veth.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv6Addr},
    os::fd::AsRawFd as _,
    path::Path,
    process::Command,
    thread::sleep,
};

use anyhow::{Context as _, Result, ensure};
use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder, TcpHeader};
use itertools::Itertools as _;
use nettrace_lab::{
    follow::Follow,
    lab::Lab,
    system::{Netns, eventually, output, patience},
};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, sendto, socket};

use crate::{Test, test, without_api};

pub const TESTS: &[Test] = &[
    test("each_matches_what_it_does_in_tcpdump", as_in_tcpdump),
    test("ifindex_picks_one_of_the_nodes_devices", ifindex),
];

const FILTERS: &[&str] = &[
    "host 10.1.0.1",
    "src 10.1.0.1",
    "dst host 10.2.0.2",
    "ip host 10.1.0.1",
    "arp host 10.1.0.1",
    "src and dst net 10.1.0.0/16",
    "host 10.1.0.1 and (10.2.0.2 or 192.168.7.7)",
    "ip host 10.1.0.1 and not 10.2.0.2",
    "not host 10.1.0.1 and 10.2.0.2",
    "net 10",
    "dst net 192.168",
    "net 10.2.0.0 mask 255.255.0.0",
    "host fd00:1::1",
    "ip6 dst net fd00:2::/32",
    "port 80",
    "port domain",
    "port ssh",
    "tcp dst port 80 or 53",
    "udp src port 53",
    "src or dst port (22 or 8080)",
    "portrange 50-100",
    "tcp src portrange 30000-65535",
    "tcp",
    "udp and not port 53",
    "sctp or esp",
    "icmp",
    "icmp6",
    "arp or rarp",
    "ip6",
    "not ip",
    "ip proto 47",
    "proto \\udp",
    "ip6 proto 6",
    "ip6 protochain 17",
    "ether proto 0x88cc",
    "ether proto \\arp",
    "stp",
    "not stp",
    "not arp and not stp and not ip",
    "proto ipip",
    "ip proto l2tp",
    "ip6 proto ipv6-frag",
    "net 0x0a01",
    "wlan dst 2:0:0:0:ff:1",
    "llc",
    "llc ui",
    "isis",
    "iso proto \\clnp or l2",
    "iih",
    "atalk or aarp",
    "ipx",
    "netbeui or lat",
    "ether dst 2:0:0:0:ff:1",
    "ether host 02:00:00:00:00:05",
    "broadcast",
    "ether multicast",
    "ip multicast",
    "ip6 multicast",
    "less 80",
    "greater 1000",
    "len = 64 + 14 + 20 + 8",
    "arp or udp and port 53",
    "!(tcp || udp) && ip",
    "tcp[tcpflags] & (tcp-syn|tcp-fin) != 0",
    "tcp[tcpflags] & (tcp-rst|tcp-ack) == (tcp-rst|tcp-ack)",
    "not tcp[13] = 2",
    "tcp and (((ip[2:2] - ((ip[0]&0xf)<<2)) - ((tcp[12]&0xf0)>>2)) != 0)",
    "tcp[((tcp[12:1] & 0xf0) >> 2):4] = 0x47455420",
    "udp[8:4] = 0x47455420 or icmp",
    "udp[900] = 46",
    "icmp[icmptype] != icmp-echo and icmp[icmptype] != icmp-echoreply",
    "icmp6[icmp6type] == icmp6-echo",
    "ip[0] & 0xf != 5",
    "ip[6:2] & 0x1fff != 0",
    "ip[2:2] > 576",
    "ip[8] * 2 / 3 <= 20",
    "ip[4:2] % 3 + 1 = 2",
    "ip[4:2] ^ 1 < 20",
    "ip[2:2] / (ip[9] - 6) > 9",
    "-ip[8] = 0xffffffc0",
    "ether[0] & 1 = 0 and ip[16] >= 224",
    "ip6[7] < 0100",
    "arp[6:2] = 2",
    "mpls 100 and udp",
    "pppoes and ip",
    "vlan",
    "vlan 7 and udp port 53",
    "geneve 11",
    "geneve and tcp port 80",
];

/// nettrace also tries a filter on what is inside these, where tcpdump must be told to.
const WRAPPERS: [&str; 2] = ["vlan", "geneve"];
const AT_ONCE: usize = 19;

struct Frames {
    /// Each with its place in the last byte of its source address, and with the wrapper that it is in.
    all: Vec<(Vec<u8>, &'static str)>,
    random: fastrand::Rng,
}

impl Frames {
    fn add(
        &mut self,
        destination: [u8; 6],
        ethertype: u16,
        payload: &[u8],
        wrapper: &'static str,
    ) -> Result<()> {
        let source = [2, 0, 0, 0, 0, self.all.len().try_into()?];
        self.all.push(([&destination[..], &source, &ethertype.to_be_bytes(), payload].concat(), wrapper));
        Ok(())
    }

    /// Its body is as unlike the others' as real ones are.
    fn body(&mut self, length: usize) -> Vec<u8> {
        let mut body =
            format!("{}{:04x}", ["GET ", "PUT "][self.random.usize(..2)], self.random.u16(..)).into_bytes();
        body.resize(length, b'.');
        body
    }

    fn header(&mut self, is_ipv6: bool) -> Result<IpHeaders> {
        let addresses: &[&str] = if is_ipv6 {
            &["fd00:1::1", "fd00:2::2", "fd00:1::7", "ff02::5"]
        } else {
            &["10.1.0.1", "10.2.0.2", "10.1.9.9", "192.168.7.7", "224.0.0.5"]
        };
        let (source, destination) = (
            addresses[self.random.usize(..addresses.len() - 1)],
            addresses[self.random.usize(..addresses.len())],
        );
        let ttl = [1, 30, 64][self.random.usize(..3)];
        Ok(if let (IpAddr::V4(source), IpAddr::V4(destination)) = (source.parse()?, destination.parse()?) {
            let mut header = Ipv4Header::new(0, ttl, IpNumber::UDP, source.octets(), destination.octets())?;
            header.identification = self.all.len().try_into()?;
            if self.random.u8(..5) == 0 {
                header.options = [1; 8].into();
            }
            IpHeaders::Ipv4(header, etherparse::Ipv4Extensions::default())
        } else {
            let (source, destination) =
                (source.parse::<Ipv6Addr>()?.octets(), destination.parse::<Ipv6Addr>()?.octets());
            IpHeaders::Ipv6(
                Ipv6Header { source, destination, hop_limit: ttl, ..Ipv6Header::default() },
                etherparse::Ipv6Extensions::default(),
            )
        })
    }

    fn packet(&mut self, is_ipv6: bool, protocol: u8, port: u16) -> Result<Vec<u8>> {
        let (builder, mut bytes) = (PacketBuilder::ip(self.header(is_ipv6)?), Vec::new());
        let length = [8, 64, 1200][self.random.usize(..3)];
        let (body, client) = (self.body(length), self.random.u16(30_000..));
        let (from, to) = if self.all.len().is_multiple_of(3) { (port, client) } else { (client, port) };
        match protocol {
            6 => {
                let mut tcp = TcpHeader::new(from, to, self.random.u32(..), 1000);
                let flags = [0x02, 0x12, 0x10, 0x10, 0x11, 0x14][self.random.usize(..6)];
                (tcp.fin, tcp.syn, tcp.rst, tcp.ack) =
                    (flags & 1 != 0, flags & 2 != 0, flags & 4 != 0, flags & 0x10 != 0);
                tcp.set_options_raw(&[1; 12][..12 * self.random.usize(..2)])?;
                builder.tcp_header(tcp).write(&mut bytes, if flags == 0x10 { &body } else { &[] })?;
            }
            17 => builder.udp(from, to).write(&mut bytes, &body)?,
            1 => builder.icmpv4_raw(port.try_into()?, 0, [0; 4]).write(&mut bytes, &body)?,
            58 => builder.icmpv6_raw(port.try_into()?, 0, [0; 4]).write(&mut bytes, &body)?,
            other => builder.write(
                &mut bytes,
                other.into(),
                &[&from.to_be_bytes()[..], &to.to_be_bytes(), &body[4..], &body].concat(),
            )?,
        }
        Ok(bytes)
    }

    fn new() -> Result<Self> {
        const UNICAST: [[u8; 6]; 2] = [[2, 0, 0, 0, 0xff, 1], [2, 0, 0, 0, 0xff, 2]];
        const MULTICAST: [u8; 6] = [1, 0x80, 0xc2, 0, 0, 0];
        let mut frames = Self { all: Vec::new(), random: fastrand::Rng::with_seed(3) };
        let with_ports =
            itertools::iproduct!([false, false, false, true], [6, 6, 17, 17], [22, 53, 80, 8080]);
        let others = [
            (false, 1, 0),
            (false, 1, 8),
            (false, 1, 3),
            (true, 58, 128),
            (true, 58, 1),
            (false, 47, 0),
            (false, 132, 80),
            (true, 50, 0),
            (false, 94, 0),
            (false, 115, 0),
        ];
        for (index, (is_ipv6, protocol, port)) in with_ports.chain(others).enumerate() {
            let packet = frames.packet(is_ipv6, protocol, port)?;
            frames.add(UNICAST[index % 2], if is_ipv6 { 0x86dd } else { 0x0800 }, &packet, "")?;
        }
        let mut fragment = frames.packet(false, 17, 80)?;
        fragment[6..8].copy_from_slice(&[0, 100]);
        frames.add(UNICAST[0], 0x0800, &fragment, "")?;
        // With a fragment header, and with hop-by-hop options.
        for (extension, protocol) in [(44, 6), (0, 17)] {
            let mut packet = frames.packet(true, protocol, 80)?;
            packet.splice(40..40, [protocol, 0, 0, 1, 0, 0, 0, 0]);
            let length = u16::try_from(packet.len() - 40)?;
            packet.splice(4..7, length.to_be_bytes().into_iter().chain([extension]));
            frames.add(UNICAST[0], 0x86dd, &packet, "")?;
        }
        for (ethertype, operation, sender, target) in
            [(0x0806, 1, 1, 2), (0x0806, 2, 2, 1), (0x0806, 1, 2, 2), (0x8035, 3, 1, 1)]
        {
            let arp = [
                &[0, 1, 8, 0, 6, 4, 0, operation][..],
                &[2; 6],
                &[10, sender, 0, sender],
                &[0; 6],
                &[10, target, 0, target],
            ]
            .concat();
            frames.add(if operation == 1 { [0xff; 6] } else { UNICAST[1] }, ethertype, &arp, "")?;
        }
        let (lldp, stp) = (frames.body(50), [&[0x42, 0x42, 3][..], &frames.body(43)].concat());
        frames.add(MULTICAST, 0x88cc, &lldp, "")?;
        frames.add(MULTICAST, 46, &stp, "")?;
        let behind_llc: [&[u8]; 7] = [
            &[0xfe, 0xfe, 3, 0x83, 27, 1, 0, 15],
            &[0xfe, 0xfe, 3, 0x83, 27, 1, 0, 20],
            &[0xfe, 0xfe, 3, 0x81],
            &[0xaa, 0xaa, 3, 8, 0, 7, 0x80, 0x9b],
            &[0xe0, 0xe0, 3],
            &[0xff, 0xff],
            &[0xf0, 0xf0, 0],
        ];
        for header in behind_llc {
            let body = [header, &frames.body(46 - header.len())].concat();
            frames.add(MULTICAST, 46, &body, "")?;
        }
        for (number, protocol, port) in
            [(7, 17, 53), (7, 6, 80), (11, 17, 53), (11, 6, 80), (100, 17, 53), (100, 6, 80)]
        {
            let packet = frames.packet(false, protocol, port)?;
            frames.add(UNICAST[0], 0x8100, &[&[0, number, 8, 0][..], &packet].concat(), "vlan")?;
            let packet = frames.packet(false, protocol, port)?;
            frames.add(
                UNICAST[0],
                0x8847,
                &[&(u32::from(number) << 12 | 0x140).to_be_bytes()[..], &packet].concat(),
                "",
            )?;
            let packet = frames.packet(false, protocol, port)?;
            frames.add(
                UNICAST[0],
                0x8864,
                &[&[0x11, 0, 0, number, 0, 0, 0, 0x21][..], &packet].concat(),
                "",
            )?;
            let inner = [
                &[1, 0, 0x65, 0x58, 0, 0, number, 0, 0, 0, 0, 0][..],
                &[6; 12],
                &[8, 0],
                &frames.packet(false, protocol, port)?,
            ]
            .concat();
            let mut packet = Vec::new();
            PacketBuilder::ip(frames.header(false)?).udp(40_000, 6081).write(&mut packet, &inner)?;
            frames.add(UNICAST[0], 0x0800, &packet, "geneve")?;
        }
        Ok(frames)
    }

    /// Slowly enough not to be sampled.
    fn send(&self, host: &Netns) -> Result<()> {
        host.run(|| {
            let mut devices = nix::ifaddrs::getifaddrs()?.filter(|each| each.interface_name == "near");
            let device =
                devices.find_map(|each| each.address?.as_link_addr().copied()).context("no such device")?;
            let sender = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
            for (frame, _) in &self.all {
                sendto(sender.as_raw_fd(), frame, &device, MsgFlags::empty())?;
                sleep(patience(0.01));
            }
            Ok(())
        })
    }
}

/// The places of the frames that tcpdump prints.
fn read(file: &Path, filter: &str) -> Result<BTreeSet<usize>> {
    let text =
        output(Command::new("tcpdump").args(["-Z", "root", "-tenq", "-r"]).arg(file).args(["--", filter]))?;
    let places = text.lines().filter_map(|line| line.strip_prefix("02:00:00:00:00:")?.get(..2));
    places.map(|place| Ok(usize::from_str_radix(place, 16)?)).collect()
}

fn as_in_tcpdump(lab: &mut Lab) -> Result<()> {
    let (host, frames, all) =
        (lab.add_netns("sniffed")?, Frames::new()?, lab.master.directory.join("all.pcap"));
    host.sh(
        "ip link add near type veth peer name far; ip link set near up mtu 3000; ip link set far up mtu 3000",
    )?;
    lab.start(
        "tcpdump",
        host.command("tcpdump").args(["-Z", "root", "-Ui", "far", "--immediate-mode", "-w"]).arg(&all),
    )?;
    eventually("tcpdump listens", || {
        std::fs::read_to_string(lab.log("tcpdump"))?.find("listening").context("not yet")
    })?;
    let mut differences = Vec::new();
    for filters in FILTERS.chunks(AT_ONCE) {
        let file = |index: usize| lab.master.directory.join(format!("{index}.pcapng"));
        let start = |(index, filter): (usize, &&str)| {
            Follow::start(
                without_api(&mut lab.nettrace(&host, "follow --no-rule-trace --pcap")?)
                    .arg(file(index))
                    .args(["--", filter]),
            )
        };
        let running: Vec<Follow> = filters.iter().enumerate().map(start).try_collect()?;
        frames.send(&host)?;
        running.into_iter().try_for_each(|follow| follow.stop().map(drop))?;
        for (index, filter) in filters.iter().enumerate() {
            let is_comparable = |&place: &usize| {
                WRAPPERS.iter().all(|own| frames.all[place].1 != *own || filter.starts_with(own))
            };
            let [theirs, ours] = [read(&all, filter)?, read(&file(index), "")?]
                .map(|places| places.into_iter().filter(is_comparable).collect_vec());
            differences.extend(theirs.is_empty().then(|| format!("{filter} matches none of the frames")));
            differences
                .extend((theirs != ours).then(|| format!("{filter}: tcpdump {theirs:?}, nettrace {ours:?}")));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

/// tcpdump takes this keyword only in a live capture.
fn ifindex(lab: &mut Lab) -> Result<()> {
    let node = lab.node(0);
    let uplink = node.sh("ip -o link show eth0 | cut -d: -f1")?;
    let start = |index: &str| {
        Follow::start(&mut lab.nettrace(&node, &format!("follow 'icmp and ifindex {index}' -o json"))?)
    };
    let on_uplink = start(uplink.trim())?;
    let on_loopback = start("1")?;
    node.sh(&format!("ping -c 1 {}; ping -c 1 127.0.0.1", lab.world.on_lan(1)))?;
    sleep(patience(1.0));
    for (follow, expected) in
        [(on_uplink, lab.world.on_lan(1).to_string()), (on_loopback, "127.0.0.1".to_owned())]
    {
        let journeys = follow.stop()?.journeys()?;
        let requests = journeys.iter().filter(|each| each["kind"] == "ICMP echo request");
        let called = requests.map(|each| each["destination"].to_string()).collect_vec();
        ensure!(called.len() == 1 && called[0].contains(&expected), "{expected}: {called:?}");
    }
    Ok(())
}
