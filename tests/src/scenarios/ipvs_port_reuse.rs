//! A client uses one source port again and again, and IPVS keeps sending it to a pod that is gone.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("ipvs-port-reuse", |lab| {
    let (node, old) = (lab.draw_client_node(), lab.backend());
    // The first is what kube-proxy sets before Linux 5.9. The second undoes a remedy that those kernels lack.
    lab.node(node).sh("sysctl -q net.ipv4.vs.conn_reuse_mode=0 net.ipv4.vs.expire_nodest_conn=0")?;
    let client = Client {
        source_port: Some(20_000),
        ..Client::new(&lab.shell_pod(node).netns, lab.cluster_ip()).once()
    };
    client.check()?;
    let new = lab.add_backend(old.node)?;
    lab.remove_pod(&old)?;
    let (old, new) = (lab.endpoint(&old).to_string(), lab.endpoint(&new).to_string());
    lab.await_rules(&NODES, |rules| rules.contains(&new) && !rules.contains(&old))?;
    eventually("a fresh port works", || Client { source_port: None, ..client.clone() }.check())?;
    Ok(Fault::new("stale-service-rules", client)
        .on(lab.name(node))
        .says(format!("the real server {old} with weight 0")))
})
.shaped(|world| {
    world.mode = Mode::Ipvs;
    world.backends.truncate(1);
});
