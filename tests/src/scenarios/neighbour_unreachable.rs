//! An endpoint is listed, and nothing has its address.

use super::*;

/// A Service without a selector points at a host on the LAN that has been taken away.
pub const HOST: Scenario = Scenario::new("neighbour-unreachable-host", |lab| {
    let database: SocketAddr = (lab.world.on_lan(150), 5432).into();
    let service = lab.add_service("database", &json!({"ports": [{"port": 5432}]}))?;
    lab.set_endpoints(&lab.world.namespace, "database", "", &[database])?;
    lab.await_rules(&NODES, |rules| rules.contains(&database.to_string()))?;
    let client = Client::new(&lab.node(0), (crate::lab::cluster_ip_of(&service)?, 5432));
    let fault = NODES
        .into_iter()
        .fold(Fault::new("neighbour-unreachable", client), |fault, node| fault.on(lab.name(node)));
    Ok(fault
        .traced_with("svc database")
        .says(format!("{} does not answer ARP on {}", database.ip(), lab.world.uplink))
        .mended_by(|lab| {
            let host = lab.add_netns("database")?;
            lab.plug(&host, "eth0", 150)?;
            lab.serve("database", &host, "--tcp 0.0.0.0:5432")
        }))
})
.chaos(Chaos::Never)
// The client calls from one node.
.watched(Outcome::SolvedAtClient);

/// A pod's sandbox is gone, and the API still lists it as ready.
pub const POD: Scenario = Scenario::new("neighbour-unreachable-pod", vanish)
    .shaped(|world| world.bridged = true)
    .chaos(Chaos::First);

/// With no bridge, its route goes too, and the packets fall into the CNI's blackhole.
pub const ROUTED_POD: Scenario = Scenario::new("neighbour-unreachable-routed-pod", vanish)
    .shaped(|world| world.bridged = false)
    .chaos(Chaos::First)
    .reduced(Outcome::Partly(&[UNSEEN]));

fn vanish(lab: &mut Lab) -> Result<Fault> {
    let pod = lab.backend();
    lab.add_backend(pod.node)?;
    lab.await_endpoints()?;
    lab.unplug_pod(&pod)?;
    let fault = Fault::new("neighbour-unreachable", Client::new(&lab.node(pod.node), lab.cluster_ip()))
        .on(lab.name(pod.node));
    Ok(fault.says(pod.address).says(&pod.name).mended_by(move |lab| {
        lab.master.delete(&lab.pod_path(&pod.name))?;
        lab.await_rules(&NODES, |rules| !rules.contains(&lab.endpoint(&pod).to_string()))
    }))
}
