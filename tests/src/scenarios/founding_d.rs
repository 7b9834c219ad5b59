//! A kubelet calls the master's port 8080, which is bound to loopback. There is no API to ask.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("d", break_it).chaos(Chaos::Never);

fn break_it(lab: &mut Lab) -> Result<Fault> {
    let (master, worker, address) = (lab.name(0), lab.name(1), lab.world.node_address(0));
    lab.serve("apiserver", &lab.node(0), "--tcp 127.0.0.1:8080 --tcp 0.0.0.0:443")?;
    lab.master.write_kubeconfig("admin", address, "admin")?;

    let fault = Fault::new("not-listening", Client::new(&lab.node(1), (address, 8080))).on(master.clone());
    Ok(fault
        .traced_with(format!("addr {address}:8080 --nodes {master},{worker}"))
        .says("127.0.0.1:8080 (lab, pid")
        .says("0.0.0.0:443 (lab, pid")
        .says(format!("Point the client at {address}:443, where the same process listens"))
        .says("no authentication")
        .then(Client::new(&lab.node(1), (address, 443)))
        .then_traced_with(format!("addr {address}:443 --nodes {master},{worker}"))
        .mended_by(|_| Ok(())))
}
