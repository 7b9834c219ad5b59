//! The objects of a large cluster.

use std::{fmt::Write as _, fs};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

use super::{API_PORT, Lab, NODES};
use crate::system::output;

const SERVICES: usize = 2000;
/// Of those. Their selectors match no pod.
const WITHOUT_ENDPOINTS: usize = 20;
const PODS: usize = 2000;
const POLICIES: usize = 500;

impl Lab {
    /// The Services lead to the lab's real backend. The pods are only objects, and half of the policies select every pod.
    pub fn add_crowd(&mut self) -> Result<()> {
        // They would rewrite their rules all the while.
        NODES.into_iter().try_for_each(|node| self.stop_proxy(node))?;
        let (backend, namespace) = (self.backend(), self.world.namespace.clone());
        let mut objects = Vec::new();
        let mut add = |group: &str, kind: &str, object: Value| {
            objects.push((format!("{group}/namespaces/{namespace}/{kind}"), object));
        };
        for index in 0..SERVICES {
            let name = format!("app-{index}");
            let mut service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
            if index < WITHOUT_ENDPOINTS {
                service["spec"]["selector"] = json!({"app": format!("wroker-{index}")});
            } else {
                let slice = json!({
                    "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                    "addressType": "IPv4",
                    "ports": [{"name": "", "port": self.endpoint(&backend).port()}],
                    "endpoints": [{"addresses": [backend.address], "nodeName": self.name(backend.node)}],
                });
                add("apis/discovery.k8s.io/v1", "endpointslices", slice);
            }
            add("api/v1", "services", service);
        }
        for index in 0..PODS {
            let name = format!("worker-{index}");
            let spec = json!({"nodeName": self.name(index % NODES.len()), "containers": [{"name": "app", "image": "app"}]});
            add("api/v1", "pods", json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec}));
        }
        for index in 0..POLICIES {
            let selector = if index % 2 == 0 { json!({}) } else { json!({"matchLabels": {"app": "absent"}}) };
            let from_team =
                json!({"from": [{"podSelector": {"matchLabels": {"team": format!("t{index}")}}}]});
            let spec = json!({"podSelector": selector, "ingress": [{}, from_team]});
            let policy = json!({"metadata": {"name": format!("policy-{index}")}, "spec": spec});
            add("apis/networking.k8s.io/v1", "networkpolicies", policy);
        }
        create_all(self, &objects)?;
        NODES.into_iter().try_for_each(|node| self.start_proxy(node))?;
        self.await_rules(&NODES, |rules| rules.matches("-A KUBE-SERVICES").count() > SERVICES)
    }
}

/// Over connections that stay open, which is many times faster than one for each.
fn create_all(lab: &Lab, objects: &[(String, Value)]) -> Result<()> {
    let token = lab.master.token_of("admin");
    let mut requests = String::new();
    for (path, object) in objects {
        writeln!(
            requests,
            "next\nurl = https://127.0.0.1:{API_PORT}/{path}\ninsecure\nfail\nnoproxy = *\noutput = /dev/null\n\
             oauth2-bearer = {token}\njson = {}",
            json!(object.to_string())
        )?;
    }
    let file = lab.master.directory.join("requests");
    fs::write(&file, requests.trim_start_matches("next"))?;
    let mut curl = lab.master.netns.command("curl");
    curl.args(["--no-progress-meter", "--fail-early", "--parallel", "--parallel-max", "16", "--config"])
        .arg(file);
    output(&mut curl).map(drop).context("cannot create the objects")
}
