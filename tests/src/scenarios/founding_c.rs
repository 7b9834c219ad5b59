//! Under Vagrant every node registers the NAT card's address, so the API server calls its own kubelet.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("c", break_it).chaos(Chaos::Never).shaped(|world| {
    (world.nat_card, world.registers_nat_address) = (true, true);
    world.nodes = ["shepherd", "sheep01", "sheep02"].map(str::to_owned).into();
    (world.service, world.backends) = ("redis-master".to_owned(), vec![1]);
});

fn break_it(lab: &mut Lab) -> Result<Fault> {
    lab.serve_kubelets()?;
    let client =
        Client { server: Some("kubelet-1".to_owned()), ..Client::new(&lab.node(0), (NAT_ADDRESS, 10250)) };
    let address = lab.world.node_address(1);
    let fault = Fault::new("wrong-node-address", client).on(lab.name(1)).on(lab.name(0)).on(lab.name(2));
    Ok(fault.traced_with("node sheep01").says(format!("--node-ip={address} on sheep01")).says("arrived at shepherd").then(Client::new(&lab.node(0), (address, 10250))).mended_by(|lab| {
        NODES.iter().try_for_each(|&node| {
            let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": lab.world.node_address(node)}]}});
            lab.master.patch(&format!("/api/v1/nodes/{}/status", lab.name(node)), &status)?;
            // In nftables mode it serves NodePorts only on the address that it started with.
            if lab.world.mode == Mode::Nftables { lab.start_proxy(node) } else { Ok(()) }
        })
    }))
}
