//! The applications of a lab with DNS: the Deployment `app`, and the database `db.prod` that it calls.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use serde_json::json;

use super::{Lab, NODES, Pod, outside::SHOP};
use crate::{client::Client, resolver::Resolver};

const DATABASE: (Ipv4Addr, u16) = (Ipv4Addr::new(100, 64, 0, 254), 5432);

impl Lab {
    pub(super) fn add_applications(&mut self) -> Result<()> {
        self.add_workload("Deployment", "app", &self.world.app_nodes(), 20)?;
        let (labels, (address, port)) = (json!({"app": "db"}), DATABASE);
        let spec =
            json!({"containers": [{"name": "main", "image": "none", "ports": [{"containerPort": port}]}]});
        let pod =
            self.add_pod_in(("prod", "db-0"), (self.world.dns_nodes()[1], 30), "db", (labels.clone(), spec))?;
        self.serve(&pod.name, &pod.netns, &format!("--tcp 0.0.0.0:{port}"))?;
        let spec = json!({"clusterIP": address, "selector": labels, "ports": [{"port": port}]});
        self.master
            .create("/api/v1/namespaces/prod/services", &json!({"metadata": {"name": "db"}, "spec": spec}))?;
        self.await_rules(&NODES, |rules| rules.contains(&format!("{}:{port}", pod.address)))
    }

    /// With a pod on each of these nodes, whose addresses end in `host`. No controller acts on it.
    pub fn add_workload(&mut self, kind: &str, name: &str, nodes: &[usize], host: u8) -> Result<()> {
        let labels = json!({"app": name});
        let mut spec = json!({
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}},
        });
        match kind {
            "Job" => {
                spec["manualSelector"] = json!(true);
                spec["template"]["spec"]["restartPolicy"] = json!("Never");
            }
            "DaemonSet" => {}
            _ => spec["replicas"] = json!(nodes.len()),
        }
        let group = if kind == "Job" { "batch" } else { "apps" };
        let path = format!("/apis/{group}/v1/namespaces/{}/{}s", self.world.namespace, kind.to_lowercase());
        self.master.create(&path, &json!({"metadata": {"name": name}, "spec": spec}))?;
        for (number, &node) in nodes.iter().enumerate() {
            self.add_pod(&format!("{name}-{number}"), node, host, name)?;
        }
        Ok(())
    }

    /// `app-0` and `app-1`.
    pub fn app_pods(&self) -> Vec<Pod> {
        self.pods.iter().filter(|pod| pod.app == "app").cloned().collect()
    }

    pub fn database(&self) -> SocketAddr {
        DATABASE.into()
    }

    pub fn resolver(&self, pod: &str) -> Resolver {
        Resolver { files: self.files_of(pod) }
    }

    /// It looks the name up in the pod, which must give this address, and then calls it.
    pub fn client_by_name(&self, pod: &Pod, name: &str, to: impl Into<SocketAddr>) -> Client {
        Client::new(&pod.netns, to).by_name(self.resolver(&pod.name), name)
    }

    pub fn shop_client(&self, pod: &Pod) -> Client {
        self.client_by_name(pod, SHOP, (self.world.far(), 80))
    }
}
