//! A namespace's egress policy allows the port that the application calls, and leaves out port 53.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("dns-egress-policy", |lab| {
    let World { service, port, target_port, .. } = lab.world.clone();
    let egress = json!([{"ports": [{"port": target_port}]}]);
    lab.enforce_policy("outbound", &json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": egress}))?;
    let pod = &lab.app_pods()[0];
    Client::new(&pod.netns, lab.cluster_ip()).check()?;
    Ok(Fault::new("network-policy", lab.client_by_name(pod, &service, lab.cluster_ip()))
        .traced_with(format!("http://{service}:{port} --from deploy/app"))
        .says("outbound")
        .says("port 53")
        .with_commands(1)
        .mended_by(|lab| {
            let name = lab.in_cluster("kubernetes.default");
            crate::client::dig(&lab.app_pods()[0].netns, lab.dns_server(), &name, "+tcp").map(drop)
        }))
})
.with_dns()
.chaos(Chaos::Alone);
