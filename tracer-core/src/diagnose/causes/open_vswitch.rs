//! The packet went into Open vSwitch and did not come out. Its flows are out of our sight.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{journey::Journey, words::quote};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let hop = journey.ended_in_switch()?;
    let (port, flow) = (hop.device?, hop.packet.outer());
    let (family, fields) = if flow.source.is_ipv6() { ("6", "ipv6") } else { ("", "nw") };
    let protocol = flow.protocol.keyword();
    let packet = format!(
        "in_port={port},{protocol}{family},{fields}_src={},{fields}_dst={},{protocol}_dst={}",
        flow.source.ip(),
        flow.destination.ip(),
        flow.destination.port()
    );
    let replay =
        format!("ovs-appctl ofproto/trace \"$(ovs-vsctl port-to-br {})\" {}", quote(port), quote(&packet));
    Hypothesis::on(hop.node, Cause::KernelDrop, format!("the packets end in the Open vSwitch datapath. They enter by its port {port}, and leave by none."))
        .key("switch")
        .evidence([case.ending(journey)])
        .observed_if(journey.drop().is_some())
        .advice(format!("Mend the flows through whatever writes them, such as OVN, Antrea or Weave. `{replay}` names the flow that decides."))
        .found()
}
