//! A node's DNS cache is dead, and its address and NOTRACK rules stay.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("dns-cache-dead", |lab| {
    lab.add_node_caches()?;
    let pod = lab.draw(&lab.app_pods());
    lab.stop_container(&Lab::node_cache(pod.node));
    let fault = Fault::new("not-listening", lab.client_by_name(&pod, "db.prod", lab.database()));
    Ok(fault
        .on(lab.name(pod.node))
        .traced_with(DATABASE_FROM_APP)
        .says("DNS cache")
        .says(crate::lab::NODE_CACHE)
        .mended_by(move |lab| lab.start_node_cache(pod.node)))
})
.with_dns()
.chaos(Chaos::Alone);
