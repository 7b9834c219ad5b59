//! The packets here are built by another library, so that builder and parser share no mistake.

use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, icmpv4, icmpv6};
use proptest::{prelude::*, test_runner::RngSeed};
use tracer_ebpf::{headers::Mark, prefilter};

use super::*;

const TAG: Tag = Tag::new(0xbe01);
const PROBE: u32 = TAG.probe(7);

fn ip(ipv6: bool) -> PacketBuilderStep<IpHeaders> {
    if ipv6 {
        PacketBuilder::ipv6([1; 16], [2; 16], 61)
    } else {
        PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 61)
    }
}

macro_rules! built {
    ($builder:expr, $payload:expr) => {{
        let mut bytes = Vec::new();
        $builder.write(&mut bytes, $payload).unwrap();
        bytes
    }};
}

fn in_vxlan(ipv6: bool, inner: &[u8]) -> Vec<u8> {
    let ether_type: [u8; 2] = if inner[0] >> 4 == 6 { [0x86, 0xdd] } else { [8, 0] };
    built!(
        ip(ipv6).udp(50_000, 8472),
        &[&[8, 0, 0, 0, 0, 0, 42, 0][..], &[9; 12], &ether_type, inner].concat()
    )
}

fn in_icmp(ipv6: bool, quoted: &[u8]) -> Vec<u8> {
    if ipv6 {
        built!(ip(true).icmpv6(Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port)), quoted)
    } else {
        built!(
            ip(false).icmpv4(Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port)),
            quoted
        )
    }
}

fn identity(bytes: &[u8], tag: &Tag) -> Option<(Mark, u32)> {
    headers::locate(bytes, tag).map(|located| (located.mark, located.probe))
}

#[test]
fn a_probe_is_found_through_every_mix_of_families_tunnel_and_error() {
    for (inner_v6, outer_v6) in itertools::iproduct!([false, true], [false, true]) {
        let syn = built!(ip(inner_v6).tcp(4000, 80, PROBE, 100).syn(), &[]);
        let query = built!(ip(inner_v6).udp(4000, 80), &dns_query(&TAG, PROBE).unwrap());
        for (request, mark) in [(syn, Mark::TcpRequest), (query, Mark::Label)] {
            let tunnelled = in_vxlan(outer_v6, &request);
            let error = in_icmp(inner_v6, &request);
            let cases = [
                (in_vxlan(outer_v6, &error), Leg::Error, true),
                (in_icmp(outer_v6, &tunnelled), Leg::Error, false),
                (request, Leg::Request, false),
                (tunnelled, Leg::Request, true),
                (error, Leg::Error, false),
            ];
            for (bytes, leg, is_tunnelled) in cases {
                assert_eq!(identity(&bytes, &TAG), Some((mark, PROBE)));
                let captured = &bytes[..bytes.len().min(tracer_ebpf::event::HEADER_BYTES)];
                let packet = packet(captured, &TAG, false).unwrap();
                assert_eq!((packet.leg, packet.ttl, packet.flow.source.port()), (leg, 61, 4000));
                assert_eq!(packet.flow.destination.is_ipv6(), inner_v6);
                assert_eq!(packet.tunnel.and_then(|tunnel| tunnel.vni), is_tunnelled.then_some(42));
            }
        }
    }
}

#[test]
fn a_probe_is_found_inside_ipip_and_inside_geneve_with_options() {
    let syn = built!(ip(false).tcp(4000, 80, PROBE, 100).syn(), &[]);
    let mut ipip = Vec::new();
    ip(false).write(&mut ipip, etherparse::IpNumber::IPV4, &syn).unwrap();
    let geneve = |words: u8| {
        let options = vec![7; 4 * usize::from(words)];
        built!(
            ip(true).udp(50_000, 6081),
            &[&[words, 0, 0x65, 0x58, 0, 0, 42, 0][..], &options, &[9; 12], &[8, 0], &syn].concat()
        )
    };
    for (bytes, expected) in [
        (ipip, "IPIP, IP protocol 4"),
        (geneve(0), "Geneve, UDP port 6081"),
        (geneve(8), "Geneve, UDP port 6081"),
    ] {
        let packet = packet(&bytes, &TAG, false).unwrap();
        assert_eq!(
            (packet.tunnel.unwrap().to_string().as_str(), packet.flow.destination.port()),
            (expected, 80)
        );
    }
}

#[test]
fn only_the_first_ipv6_fragment_holds_an_identity() {
    let syn = built!(ip(true).tcp(4000, 80, PROBE, 100).syn(), &[]);
    for (offset, expected) in [(0, Some((Mark::TcpRequest, PROBE))), (1, None), (32, None)] {
        let header = etherparse::Ipv6FragmentHeader::new(
            etherparse::IpNumber::TCP,
            offset.try_into().unwrap(),
            true,
            5,
        );
        let mut fragment = [&syn[..40], &header.to_bytes(), &syn[40..]].concat();
        fragment[6] = etherparse::IpNumber::IPV6_FRAGMENTATION_HEADER.0;
        assert_eq!(identity(&fragment, &TAG), expected);
    }
}

#[test]
fn replies_are_known_by_their_acknowledgement() {
    let reset = built!(ip(false).tcp(80, 4000, 0, 0).rst().ack(PROBE + 1), &[]);
    assert_eq!(identity(&reset, &TAG), Some((Mark::TcpReply, PROBE)));
    assert!(packet(&reset, &TAG, true).unwrap().reset);
}

#[test]
fn a_transfer_that_passes_through_our_numbers_is_not_ours() {
    assert_eq!(identity(&built!(ip(false).tcp(1, 2, PROBE, 0).ack(PROBE + 1), b"data"), &TAG), None);
}

#[test]
fn a_label_left_in_a_reused_buffer_is_not_the_packets_own() {
    let query = built!(ip(false).udp(4000, 53), &dns_query(&TAG, PROBE).unwrap());
    let located = headers::locate(&query[..], &TAG).unwrap();
    assert_eq!((located.within(query.len()).mark, located.within(28).mark), (Mark::Label, Mark::Bare));
    assert_eq!(located.within(28).needs, 28);
}

#[test]
fn eight_quoted_bytes_are_enough() {
    let syn = built!(ip(false).tcp(4000, 80, PROBE, 100).syn(), &[]);
    let error = packet(&in_icmp(false, &syn[..28]), &TAG, false).unwrap();
    assert_eq!(
        (error.flow.destination.port(), error.icmp.unwrap().meaning().as_str()),
        (80, "port unreachable")
    );
}

#[test]
fn an_outside_client_is_known_by_its_segment_size_only_when_asked_for() {
    let tag = TAG.with_outside_clients();
    let probe = tag.probe(tracer_ebpf::identity::FIRST_OUTSIDE_SERIAL + 3);
    let syn = |mss: u32| {
        let option = etherparse::TcpOptionElement::MaximumSegmentSize(mss.try_into().unwrap());
        built!(ip(false).tcp(4000, 80, 1, 100).syn().options(&[option]).unwrap(), &[])
    };
    let marked = syn(tag.mss_of(probe).unwrap());
    assert_eq!(identity(&marked, &tag), Some((Mark::Label, probe)));
    assert_eq!(identity(&marked, &TAG), None);
    assert_eq!(identity(&syn(1460), &tag), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_packet_cut_short_is_read_right_or_not_at_all(ipv6: bool, outer_v6: bool, length in 0_usize..130) {
        let whole = in_vxlan(outer_v6, &built!(ip(ipv6).tcp(4000, 80, PROBE, 100).syn(), &[]));
        let cut = &whole[..length.min(whole.len())];
        if let Some(read) = packet(cut, &TAG, false).filter(|read| read.flow.protocol == Protocol::Tcp) {
            prop_assert_eq!(Some(read), packet(&whole, &TAG, false));
        }
    }
}

#[test]
fn the_prefilter_dismisses_other_traffic_and_no_probe() {
    let dismisses = |bytes: &[u8], follow_tuples| {
        let padded = [bytes, &[0; prefilter::BYTES]].concat();
        prefilter::is_no_probe(padded.first_chunk::<{ prefilter::BYTES }>().unwrap(), follow_tuples)
    };
    let forms = |packet: Vec<u8>| {
        [in_vxlan(false, &packet), in_vxlan(true, &packet), in_icmp(false, &packet), packet]
    };
    for ipv6 in [false, true] {
        let syn = built!(ip(ipv6).tcp(4000, 80, PROBE, 100).syn(), &[]);
        let reset = built!(ip(ipv6).tcp(80, 4000, 0, 0).rst().ack(PROBE + 1), &[]);
        assert!([syn, reset].into_iter().flat_map(forms).all(|bytes| !dismisses(&bytes, false)));
        let query = built!(ip(ipv6).udp(4000, 53), &dns_query(&TAG, PROBE).unwrap());
        assert!(forms(query).iter().all(|bytes| !dismisses(bytes, true)));
    }
    for other in
        [built!(ip(false).tcp(1, 2, PROBE, 0).ack(1), b"data"), built!(ip(false).udp(1, 2), &[7; 64])]
    {
        assert!(dismisses(&in_vxlan(false, &other), false) && dismisses(&other, false));
    }
}

#[test]
fn a_real_packet_keeps_its_fingerprint_through_nat_and_a_tunnel_and_a_syn_shares_it_with_its_answer() {
    let fingerprint =
        |bytes: &[u8]| Traits::of(bytes, &headers::locate_any(bytes).unwrap().inner).unwrap().fingerprint();
    let syn = fingerprint(&built!(ip(false).tcp(4000, 80, 77, 100).syn(), &[]));
    let translated = PacketBuilder::ipv4([10, 9, 9, 9], [10, 8, 8, 8], 3);
    assert_eq!(syn, fingerprint(&in_vxlan(true, &built!(translated.tcp(5, 8080, 77, 100).syn(), &[]))));
    assert_eq!(syn, fingerprint(&built!(ip(false).tcp(80, 4000, 5, 100).syn().ack(78), &[])));
    assert_ne!(syn, fingerprint(&built!(ip(false).tcp(4000, 80, 78, 100).syn(), &[])));
}

#[test]
fn a_capture_ends_with_the_headers_unless_the_payload_is_asked_for() {
    let bytes = in_vxlan(false, &built!(ip(false).tcp(1, 2, 3, 4).ack(5), b"secret"));
    let kept = |payload| BASE64_STANDARD.decode(capture(&bytes, payload).unwrap().bytes).unwrap();
    assert_eq!((kept(false), kept(true)), (bytes.strip_suffix(b"secret").unwrap().to_vec(), bytes.clone()));
}

/// What `follow` keeps of an IP packet, and what a trace or a watch keeps, which must be the same.
fn headers_kept(packet: &[u8]) -> Vec<u8> {
    let ethertype: [u8; 2] = if packet[0] >> 4 == 6 { [0x86, 0xdd] } else { [8, 0] };
    let followed = crate::follow::frames::parse(&[&[0; 12][..], &ethertype, packet].concat(), true, false);
    let kept = followed.unwrap().capture;
    assert_eq!(Some(&kept), capture(packet, false).as_ref());
    BASE64_STANDARD.decode(kept.bytes).unwrap()
}

fn of_protocol(ipv6: bool, protocol: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = built!(ip(ipv6).udp(1, 2), &body[8..]);
    let start = bytes.len() - body.len();
    bytes[start..].copy_from_slice(body);
    bytes[if ipv6 { 6 } else { 9 }] = protocol;
    bytes
}

#[test]
fn every_protocol_is_cut_where_its_payload_begins() {
    // It begins as an IPv4 header does.
    const SECRET: &[u8] = b"Every byte of this belongs to somebody else";
    let after = |header: &[u8]| [header, SECRET].concat();
    let udp_header = [0, 1, 0, 2, 0, 51, 0, 0];
    let mut later_fragment = of_protocol(false, 17, SECRET);
    later_fragment[7] = 100;
    let mut packets = vec![
        later_fragment,
        built!(ip(false).icmpv4_echo_request(1, 2), SECRET),
        built!(ip(true).icmpv6_echo_reply(1, 2), SECRET),
        of_protocol(true, 44, &after(&[17, 0, 0, 8, 0, 0, 0, 1])),
        of_protocol(true, 44, &after(&[[17, 0, 0, 1, 0, 0, 0, 1], udp_header].concat())),
        of_protocol(
            true,
            0,
            &after(&[[60, 0, 1, 4, 0, 0, 0, 0], [17, 0, 1, 4, 0, 0, 0, 0], udp_header].concat()),
        ),
        of_protocol(true, 60, &after(&[253, 0, 1, 4, 0, 0, 0, 0])),
        of_protocol(false, 4, &built!(ip(false).udp(1, 2), SECRET)),
        of_protocol(false, 41, &built!(ip(true).udp(1, 2), SECRET)),
    ];
    for ipv6 in [false, true] {
        packets.extend([253, 4, 41, 115].map(|protocol| of_protocol(ipv6, protocol, SECRET)));
        packets.push(built!(ip(ipv6).tcp(1, 2, 3, 4).ack(5), SECRET));
        packets.push(built!(ip(ipv6).udp(1, 2), SECRET));
    }
    for plain in packets {
        let ipv6 = plain[0] >> 4 == 6;
        let tunnelled = in_vxlan(!ipv6, &plain);
        let error = in_icmp(ipv6, &plain);
        for packet in [in_icmp(!ipv6, &tunnelled), in_vxlan(ipv6, &error), tunnelled, error, plain] {
            assert_eq!(headers_kept(&packet), packet.strip_suffix(SECRET).unwrap());
        }
    }
}

#[test]
fn a_datagram_that_only_looks_like_a_tunnel_is_not_read_as_one() {
    let mut body = built!(ip(false).tcp(7, 8, 3, 4).ack(5), b"data");
    body.extend([0; 30]);
    let datagram = in_vxlan(false, &body);
    assert_eq!(headers_kept(&datagram), datagram[..28]);
    let (packet, _) = real_packet(&datagram, false).unwrap();
    assert_eq!((packet.tunnel, packet.flow.destination.port()), (None, 8472));
}

#[test]
fn nothing_is_kept_of_a_frame_of_another_type() {
    let frame = [&[2; 12][..], &[0x88, 0xb5], b"somebody's data"].concat();
    assert_eq!(crate::follow::frames::parse(&frame, true, false).unwrap().capture.bytes, "");
}
