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

/// The policy allows the cluster's DNS pods, and the kubelet gives pods a link-local server of the cloud's.
pub const CLOUDS_NAMESERVER: Scenario = Scenario::new("dns-egress-policy-link-local", |lab| {
    const SERVER: &str = "169.254.77.77";
    let (pod, service) = (lab.app_pods()[0].clone(), lab.world.service.clone());
    let name = lab.in_cluster(&format!("{service}.{}", lab.world.namespace));
    let cloud = lab.netns("lan");
    cloud.sh(&format!("ip addr add {SERVER}/32 dev switch"))?;
    let flags = format!(
        "--keep-in-foreground --no-resolv --pid-file= --local=/#/ --host-record={name},{}",
        lab.world.cluster_ip
    );
    lab.start("cloud-dns", cloud.command("dnsmasq").args(flags.split(' ')))?;
    let resolver = lab.resolver(&pod.name);
    let file = resolver.files.join("resolv.conf");
    std::fs::write(
        &file,
        std::fs::read_to_string(&file)?.replace(&lab.dns_server().ip().to_string(), SERVER),
    )?;
    let client = lab.client_by_name(&pod, &service, lab.cluster_ip());
    eventually("the cloud's server answers", || client.check())?;

    let to_pods = json!([{"to": [{"ipBlock": {"cidr": lab.world.pod_pool}}]}]);
    lab.enforce_policy(
        "outbound",
        &json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": to_pods}),
    )?;
    let arguments = format!("dns {service} --from pod/{}", pod.name);
    Ok(Fault::new("network-policy", client).traced_with(arguments).says(SERVER).with_commands(1))
})
.with_dns()
.chaos(Chaos::Never);
