//! The parser that the kernel programs share with the agent.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use nettrace_core::{connections::Datagram, packets};
use tracer_ebpf::{
    headers::{Mark, locate},
    identity::Tag,
    prefilter,
};

const TAG: Tag = Tag::new(0xbe01).with_outside_clients();

pub fn check(input: &[u8]) {
    let _ = (packets::real_packet(input, false), packets::outermost_flow(input), Datagram::parse(input));
    let captured =
        |payload: bool| Some(BASE64_STANDARD.decode(packets::capture(input, payload)?.bytes).unwrap());
    assert!([captured(false), captured(true)].iter().flatten().all(|bytes| input.starts_with(bytes)));

    let mark = locate(input, &TAG).map(|located| located.mark);
    let Some(packet) = packets::packet(input, &TAG, false) else { return };
    if matches!(mark, Some(Mark::TcpRequest | Mark::TcpReply)) {
        let followed_by = |byte: u8| [input, &[byte; prefilter::BYTES]].concat();
        // In the kernel, anything may follow a packet's end.
        assert_eq!(packets::packet(&followed_by(0xff), &TAG, false), Some(packet));
        let window: [u8; prefilter::BYTES] = *followed_by(0).first_chunk().unwrap();
        assert!(!prefilter::is_no_probe(&window, true), "a prefilter dismisses {packet:?}");
    }
}
