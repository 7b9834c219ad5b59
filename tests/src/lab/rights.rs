//! A user who may do less than the administrator.

use std::path::PathBuf;

use anyhow::Result;

use super::Lab;
use crate::system::eventually;

/// What every trace needs to read, and no more.
pub fn minimal_role() -> serde_json::Value {
    let resources = ["services", "pods", "nodes", "namespaces", "endpointslices", "networkpolicies"];
    serde_json::json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["list"]}])
}

impl Lab {
    /// For a user with this role of the cluster's and no other permission. It lasts as long as the lab.
    pub fn kubeconfig_with(&self, rules: &serde_json::Value) -> Result<PathBuf> {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let metadata = serde_json::json!({"name": "limited"});
        self.add_object(
            &format!("/apis/{RBAC}/v1/clusterroles"),
            &serde_json::json!({"metadata": metadata, "rules": rules}),
        )?;
        let binding = serde_json::json!({
        "metadata": metadata,
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "limited"},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "nobody"}],
        });
        self.add_object(&format!("/apis/{RBAC}/v1/clusterrolebindings"), &binding)?;
        let kubeconfig = self.master.write_kubeconfig("limited", self.api_address, "nobody")?;
        eventually("the role holds", || {
            self.netns("client").sh(&format!(
                "HOME={} kubectl --kubeconfig {} auth can-i list services",
                self.master.directory.display(),
                kubeconfig.display()
            ))
        })?;
        Ok(kubeconfig)
    }
}
