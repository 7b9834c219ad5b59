//! Nothing is wrong with cluster DNS, and the API server's proxy URL still says that it has no endpoints.

use super::*;

/// Adds kube-dns, served by a real DNS server, and checks what plain clients make of it.
pub fn set_up(lab: &mut Lab) -> Result<()> {
    let namespace = std::mem::replace(&mut lab.world.namespace, "kube-system".to_owned());
    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}]);
    lab.add_service(
        "kube-dns",
        &json!({"clusterIP": "100.64.0.10", "selector": {"app": "kube-dns"}, "ports": ports}),
    )?;
    let pod = lab.add_pod("coredns", 1, 53, "kube-dns")?;
    lab.world.namespace = namespace;
    let arguments = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --log-queries --local=/cluster.local/ \
                     --host-record=kubernetes.default.svc.cluster.local,100.64.0.1";
    lab.start("coredns", pod.netns.command("dnsmasq").args(arguments.split_whitespace()))?;

    for (node, transport) in itertools::iproduct!(NODES, ["+notcp", "+tcp"]) {
        lab.await_rules(&[node], |rules| rules.matches(&format!("{}:53", pod.address)).count() >= 2)?;
        let answer = eventually("DNS answers", || {
            crate::client::dig(&lab.node(node), ([100, 64, 0, 10], 53).into(), transport)
        })?;
        ensure!(answer == "100.64.0.1", "DNS answers {answer}");
    }
    let proxied = lab.master.request("GET", "/api/v1/namespaces/kube-system/services/kube-dns/proxy/", None);
    let complaint = proxied.err().map(|error| error.to_string()).unwrap_or_default();
    crate::answer::contains(&complaint, &["503", "no endpoints available"])
}
