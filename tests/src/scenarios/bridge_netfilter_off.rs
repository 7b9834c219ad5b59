//! Client and backend share a bridge, and the reply skips conntrack.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("bridge-netfilter-off", |lab| {
    let node = lab.backend().node;
    lab.node(node).sh("sysctl -q net.bridge.bridge-nf-call-iptables=0")?;
    let fault = Fault::new("bridge-netfilter-off", Client::new(&lab.shell_pod(node).netns, lab.cluster_ip()))
        .on(lab.name(node));
    Ok(fault.says("the reply came back untranslated"))
})
.shaped(|world| world.bridged = true);
