//! An imitation of a policy engine. It writes the API's NetworkPolicies as a chain for each pod, as kube-router does.
//!
//! It knows port numbers, `ipBlock` and `matchLabels`, in the world's namespace.

use anyhow::{Result, ensure};
use itertools::{Itertools as _, iproduct};
use serde_json::{Value, json};

use super::{Lab, Pod, reset::items};

/// How policies and iptables name the parts of one direction.
struct Direction {
    policy_type: &'static str,
    rules_field: &'static str,
    peers_field: &'static str,
    pod_flag: &'static str,
    peer_flag: &'static str,
}

const INGRESS: Direction = Direction {
    policy_type: "Ingress",
    rules_field: "ingress",
    peers_field: "from",
    pod_flag: "-d",
    peer_flag: "-s",
};
const EGRESS: Direction = Direction {
    policy_type: "Egress",
    rules_field: "egress",
    peers_field: "to",
    pod_flag: "-s",
    peer_flag: "-d",
};

impl Lab {
    /// Creates the policy `guard` with these ingress rules for the Service's pods, and enforces it.
    pub fn guard_service(&mut self, ingress: &Value) -> Result<()> {
        let selector = json!({"matchLabels": {"app": self.world.service}});
        self.enforce_policy(
            "guard",
            &json!({"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress}),
        )
    }

    /// Creates a policy, and makes the lab its engine.
    pub fn enforce_policy(&mut self, name: &str, spec: &Value) -> Result<()> {
        self.master.create(&self.policies_path(), &json!({"metadata": {"name": name}, "spec": spec}))?;
        self.enforces_policies = true;
        self.sync_policies()
    }

    /// Brings the chains up to date with the policies and the pods, if the lab is the engine.
    pub fn sync_policies(&self) -> Result<()> {
        if !self.enforces_policies {
            return Ok(());
        }
        let policies = self.master.request("GET", &self.policies_path(), None)?;
        for direction in [INGRESS, EGRESS] {
            let mut isolating: Vec<(String, &Value)> = Vec::new();
            for spec in items(&policies["items"]).map(|policy| &policy["spec"]) {
                if items(&spec["policyTypes"]).any(|each| each == direction.policy_type) {
                    let selected = self.pod_addresses(&self.world.namespace, &spec["podSelector"])?;
                    isolating.extend(selected.into_iter().map(|address| (address, spec)));
                }
            }
            let by_address = isolating.into_iter().into_group_map();
            for pod in &self.pods {
                if let Some(specs) = by_address.get(&pod.address.to_string()) {
                    self.write_chain(pod, &direction, specs)?;
                }
            }
        }
        Ok(())
    }

    fn write_chain(&self, pod: &Pod, direction: &Direction, specs: &[&Value]) -> Result<()> {
        let Direction { pod_flag, peer_flag, .. } = direction;
        let mut matches = vec![
            "-m conntrack --ctstate ESTABLISHED,RELATED".to_owned(),
            format!("{peer_flag} {}", pod.address),
        ];
        for rule in specs.iter().flat_map(|spec| items(&spec[direction.rules_field])) {
            matches.extend(self.matches_of(rule, direction)?);
        }
        let prefix = match (direction.policy_type, self.world.seed % 3) {
            ("Egress", _) | (_, 0) => "KUBE-POD-FW-",
            (_, 1) => "cali-tw-",
            _ => "pod-",
        };
        let (iptables, chain) = (self.world.iptables(), format!("{prefix}{}", pod.port));
        let accepts = matches.iter().map(|each| format!("{iptables} -A {chain} {each} -j ACCEPT")).join("\n");
        let script = format!(
            "{iptables} -F {chain} 2>/dev/null || {{ {iptables} -N {chain}; {iptables} -I FORWARD {pod_flag} {} -j {chain}; }}
             {accepts}
             {iptables} -A {chain} -j DROP",
            pod.address
        );
        self.node(pod.node).sh(&script).map(drop)
    }

    /// One rule of a policy, as iptables' matches. A rule without peers or ports allows all.
    fn matches_of(&self, rule: &Value, direction: &Direction) -> Result<Vec<String>> {
        let peers: Vec<String> = match &rule[direction.peers_field] {
            Value::Null => vec!["0.0.0.0/0".to_owned()],
            peers => items(peers).map(|peer| self.addresses_of(peer)).flatten_ok().try_collect()?,
        };
        let ports = items(&rule["ports"])
            .map(|port| format!("-p {} --dport {}", port["protocol"].as_str().unwrap_or("TCP"), port["port"]))
            .pad_using(1, |_| String::new())
            .collect_vec();
        Ok(iproduct!(peers, ports)
            .map(|(peer, port)| format!("{} {peer} {port}", direction.peer_flag))
            .collect())
    }

    fn addresses_of(&self, peer: &Value) -> Result<Vec<String>> {
        if let Some(range) = peer["ipBlock"]["cidr"].as_str() {
            return Ok(vec![range.to_owned()]);
        }
        let namespaces = match &peer["namespaceSelector"] {
            Value::Null => vec![self.world.namespace.clone()],
            selector => self.selected("/api/v1/namespaces", selector, "/metadata/name")?,
        };
        namespaces.iter().map(|each| self.pod_addresses(each, &peer["podSelector"])).flatten_ok().collect()
    }

    fn pod_addresses(&self, namespace: &str, selector: &Value) -> Result<Vec<String>> {
        self.selected(&format!("/api/v1/namespaces/{namespace}/pods"), selector, "/status/podIP")
    }

    /// One field of each object that the selector matches. The API server does the matching.
    fn selected(&self, path: &str, selector: &Value, field: &str) -> Result<Vec<String>> {
        ensure!(selector["matchExpressions"].is_null(), "the lab cannot enforce {selector}");
        let labels = selector["matchLabels"].as_object().into_iter().flatten();
        let labels =
            labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default())).join(",");
        let list = self.master.request("GET", &format!("{path}?labelSelector={labels}"), None)?;
        Ok(items(&list["items"])
            .filter_map(|item| item.pointer(field)?.as_str().map(str::to_owned))
            .collect())
    }
}
