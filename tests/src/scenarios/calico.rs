//! Real Felix, with VXLAN. It follows kube-proxy into nftables mode.

use serde_json::Value;

use super::*;
use crate::strangers::STRANGER;

const FELIX: CniAgent = CniAgent::Felix;
const GLOBAL: &str = "GlobalNetworkPolicy:globalnetworkpolicies";

const fn scenario(name: &'static str, break_it: fn(&mut Lab) -> Result<Fault>) -> Scenario {
    Scenario::new(name, break_it).chaos(Chaos::Never).shaped(shape)
}

fn shape(world: &mut World) {
    (world.bridged, world.overlay, world.target_port) = (false, true, world.port + 1000);
    if world.mode != Mode::Nftables {
        world.mode = Mode::IptablesNft;
    }
    world.backends.truncate(1);
}

fn policy_fault(lab: &Lab) -> Fault {
    Fault::new("network-policy", lab.client_of(&lab.backend()))
}

fn deny_all(lab: &mut Lab) -> Result<String> {
    let spec = json!({"order": 10, "selector": format!("app == '{}'", lab.world.service), "types": ["Ingress"], "ingress": [{"action": "Deny", "protocol": "TCP"}]});
    lab.add_calico_object(GLOBAL, "default.block", &spec)
}

pub const WRONG_PORT: Scenario =
    scenario("calico-wrong-port", |lab| lab.run_cni(FELIX).and_then(|()| kube_router::wrong_port(lab)));

pub const DENY_ALL: Scenario = scenario("calico-deny-all", |lab| {
    lab.run_cni(FELIX)?;
    let policy = deny_all(lab)?;
    let fault = policy_fault(lab)
        .says("GlobalNetworkPolicy default.block denies")
        .says("rule 1 of its ingress")
        .with_commands(0);
    fault
        .mended_by(move |lab| {
            lab.master.patch(&policy, &json!({"spec": {"ingress": [{"action": "Allow"}]}})).map(drop)
        })
        .once_it_holds()
});

pub const DENY_OVER_POLICY: Scenario = scenario("calico-deny-over-policy", |lab| {
    lab.run_cni(FELIX)?;
    let from = json!([{"from": [{"podSelector": {"matchLabels": {"app": "shell"}}}]}]);
    lab.add_policy("ok", &lab.world.service, "Ingress", &from)?;
    deny_all(lab)?;
    let fault = policy_fault(lab)
        .says("GlobalNetworkPolicy default.block")
        .says("A NetworkPolicy admits this client");
    fault.with_commands(1).staying_isolated().once_it_holds()
});

/// The tier's only policy selects the pod and passes nothing on.
pub const TIER: Scenario = scenario("calico-tier", |lab| {
    lab.run_cni(FELIX)?;
    lab.add_calico_object("Tier:tiers", "security", &json!({"order": 100}))?;
    let rule = json!({"action": "Allow", "protocol": "TCP", "source": {"selector": "app in {'audit'}"}});
    let spec = json!({"tier": "security", "selector": "has(app) && app != 'shell'", "types": ["Ingress"], "ingress": [rule]});
    lab.add_calico_object("NetworkPolicy:networkpolicies", "security.audit", &spec)?;
    let fault = policy_fault(lab)
        .traced_with(lab.svc_from_client())
        .says("/security.audit of tier security")
        .says("no ingress rule");
    fault.with_commands(1).staying_isolated().once_it_holds()
});

pub const ADMIN_POLICY: Scenario = scenario("calico-admin-policy", |lab| {
    lab.run_cni(FELIX)?;
    let pods =
        |app: &str| json!({"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": app}}}});
    let spec = json!({"priority": 5, "subject": pods(&lab.world.service), "ingress": [{"action": "Deny", "from": [pods("shell"), pods(STRANGER)]}]});
    let object = json!({"apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy", "metadata": {"name": "tenants"}, "spec": spec});
    lab.add_object("/apis/policy.networking.k8s.io/v1alpha1/adminnetworkpolicies", &object)?;
    policy_fault(lab)
        .traced_with(lab.svc_from_client())
        .says("AdminNetworkPolicy tenants denies")
        .with_commands(1)
        .once_it_holds()
});

pub const HOST_ENDPOINT: Scenario = scenario("calico-host-endpoint", |lab| {
    lab.run_cni(FELIX)?;
    lab.serve_kubelets()?;
    let (name, address) = (lab.name(1), lab.world.node_address(1));
    let rules = json!([{"action": "Deny", "protocol": "TCP", "destination": {"ports": ["10000:11000"]}}, {"action": "Allow"}]);
    let spec = json!({"selector": "name == 'card'", "types": ["Ingress", "Egress"], "ingress": rules, "egress": [{"action": "Allow"}]});
    lab.add_calico_object(GLOBAL, "default.hosts", &spec)?;
    let endpoint = json!({"node": name, "interfaceName": lab.world.uplink, "expectedIPs": [address]});
    lab.add_calico_object("HostEndpoint:hostendpoints", "card", &endpoint)?;
    let fault = Fault::new("network-policy", Client::new(&lab.node(0), (address, 10250)).once())
        .traced_with(format!("node {name}"));
    fault
        .says("GlobalNetworkPolicy default.hosts")
        .says(format!("host endpoint of {name}"))
        .with_commands(1)
        .once_it_holds()
});

pub const DEAD_STALE_POLICY: Scenario =
    scenario("calico-dead-stale-policy", |lab| dies_with_policy(lab, &json!([])));

/// Clients on the pod's own node still get in.
pub const DEAD_PARTIAL: Scenario = scenario("calico-dead-partial", |lab| {
    dies_with_policy(lab, &json!([{"from": [{"ipBlock": {"cidr": lab.world.subnet(lab.backend().node)}}]}]))
});

fn dies_with_policy(lab: &mut Lab, rules: &Value) -> Result<Fault> {
    lab.run_cni(FELIX)?;
    let (policy, pod) = (lab.add_policy("old", &lab.world.service, "Ingress", rules)?, lab.backend());
    let fault = Fault::new("cni-agent", lab.client_of(&pod)).on(lab.name(pod.node)).once_it_holds()?;
    lab.kill_agent(FELIX, pod.node)?;
    lab.master.delete(&policy)?;
    Ok(fault
        .says("/old, which has been deleted")
        .says(format!("kube-system/{}, is not ready", FELIX.pod(pod.node)))
        .with_commands(1))
}

pub const DEAD_UNKNOWN_POD: Scenario = scenario("calico-dead-unknown-pod", |lab| {
    lab.run_cni(FELIX)?;
    let old = lab.backend();
    lab.kill_agent(FELIX, old.node)?;
    let new = lab.add_backend(old.node)?;
    lab.await_endpoints()?;
    Ok(Fault::new("cni-agent", lab.client_of(&new))
        .on(lab.name(new.node))
        .says("has not set up a pod")
        .with_commands(1))
});

pub const WRONG_ADDRESS: Scenario = scenario("calico-wrong-address", |lab| {
    lab.run_cni(FELIX)?;
    let (node, wrong) = (lab.draw(&NODES), lab.world.on_lan(99));
    lab.annotate(node, "projectcalico.org/IPv4Address", &format!("{wrong}/24"))?;
    for other in NODES.into_iter().filter(|&other| other != node) {
        eventually("the others have heard", || {
            lab.node(other).sh(&format!("bridge fdb show dev vxlan.calico | grep {wrong}"))
        })?;
    }
    let fault = Fault::new("wrong-node-address", lab.client_across(node)).on(lab.name(node));
    fault.says(wrong).says("IP_AUTODETECTION_METHOD=kubernetes-internal-ip").with_commands(2).once_it_holds()
});

pub const NO_OUTGOING_NAT: Scenario = Scenario::new("calico-no-outgoing-nat", |lab| {
    lab.run_cni(FELIX)?;
    lab.master
        .patch("/apis/crd.projectcalico.org/v1/ippools/pods", &json!({"spec": {"natOutgoing": false}}))?;
    let pod = &lab.app_pods()[0];
    let fault = Fault::new("no-masquerade", lab.far_client()).on(lab.name(pod.node));
    let fault = fault.traced_with(format!("addr {}:80 --from pod/{}", lab.world.far(), pod.name));
    fault.says("IPPool pods has natOutgoing off").with_commands(1).once_it_holds()
})
.chaos(Chaos::Never)
.shaped(|world| {
    shape(world);
    world.dns = true;
});
