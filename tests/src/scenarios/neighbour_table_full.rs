//! Questions for hosts that do not exist fill the ARP table, which all of the lab's nodes share.

use std::net::UdpSocket;

use super::*;

const LIMIT: u8 = 32;

pub const SCENARIO: Scenario = Scenario::new("neighbour-table-full", |lab| {
    // The way to the API must not need the table.
    let pin = r#"ip -4 neigh | while read -r address _ device kind mac _; do
        [ "$kind" != lladdr ] || ip neigh replace "$address" dev "$device" lladdr "$mac" nud permanent
    done"#;
    eventually("the API answers", || {
        Client::new(&lab.netns("client"), (lab.api_address, crate::lab::API_PORT)).once().check()
    })?;
    lab.netns("client").sh(pin)?;
    lab.master.netns.sh(pin)?;
    crate::system::output(std::process::Command::new("sh").args(["-c", pin]))?;

    // A full table takes a new entry whenever it can forget an old one.
    lab.pods.iter().try_for_each(|pod| pod.netns.sh(pin).map(drop))?;
    let lan = lab.netns("lan");
    lan.sh(pin)?;
    lan.sh(
        "sysctl -q net.ipv4.neigh.switch.mcast_solicit=10000 net.ipv4.neigh.switch.retrans_time_ms=60000",
    )?;
    lan.run(|| {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        (0..LIMIT)
            .try_for_each(|host| Ok(socket.send_to(&[], (lab.world.on_lan(100 + host), 9)).map(drop)?))
    })?;
    let limits = [
        MachineSetting::change("net/ipv4/neigh/default/gc_thresh2", LIMIT)?,
        MachineSetting::change("net/ipv4/neigh/default/gc_thresh3", LIMIT)?,
    ];
    NODES.iter().try_for_each(|&node| lab.node(node).sh("ip neigh flush all").map(drop))?;

    let fault = Fault::new("neighbour-table-full", lab.client_of(&lab.backend()));
    let fault = NODES.into_iter().fold(fault, |fault, node| fault.on(lab.name(node)));
    Ok(fault.says(format!("entries, and net.ipv4.neigh.default.gc_thresh3 is {LIMIT}")).holding(limits))
});
