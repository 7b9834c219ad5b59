//! An admission webhook on a second port of the world's Service, which the real API server calls.

use anyhow::Result;
use serde_json::json;

use super::{API_PORT, Lab, NODES};
use crate::{client::Client, system::eventually};

pub const WEBHOOK: &str = "validate.lab.example";
/// The pods'. The Service's is 443.
pub const WEBHOOK_PORT: u16 = 9443;

impl Lab {
    /// Returns once the API server gets its answers. As in a managed cluster, no agent runs beside the API server.
    pub fn add_webhook(&mut self) -> Result<()> {
        let (world, pods) = (self.world.clone(), self.backends().cloned().collect::<Vec<_>>());
        let certificate = self.issue(&format!("{}.{}.svc", world.service, world.namespace), 1)?;
        for pod in &pods {
            self.serve(
                &format!("webhook-{}", pod.name),
                &pod.netns,
                &format!("--tls 0.0.0.0:{WEBHOOK_PORT} --certificate {certificate}"),
            )?;
            self.master.netns.sh(&format!(
                "ip route replace {} via {}",
                world.subnet(pod.node),
                world.node_address(pod.node)
            ))?;
        }
        let web = json!({"name": "web", "port": world.port, "targetPort": world.target_port, "nodePort": world.node_port});
        self.patch_service(
            &json!({"ports": [web, {"name": "webhook", "port": 443, "targetPort": WEBHOOK_PORT}]}),
        )?;
        self.await_rules(&NODES, |rules| {
            pods.iter().all(|pod| rules.contains(&format!("{}:{WEBHOOK_PORT}", pod.address)))
        })?;

        let authority = self.netns("client").sh(&format!("base64 -w0 {}", self.authority().display()))?;
        let webhook = json!({
            "name": WEBHOOK, "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 1,
            "clientConfig": {"caBundle": authority, "service": {"namespace": world.namespace, "name": world.service}},
            "objectSelector": {"matchLabels": {"validated": "yes"}},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}],
        });
        let object = json!({"metadata": {"name": "lab-policy"}, "webhooks": [webhook]});
        self.add_object("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", &object)?;
        eventually("the API server calls the webhook", || self.webhook_client().check())
    }

    /// It makes an object that only the webhook's warning shows to have been admitted.
    pub fn webhook_client(&self) -> Client {
        let object = json!({"metadata": {"name": "probe", "labels": {"validated": "yes"}}});
        let url = format!(
            "https://{}:{API_PORT}/api/v1/namespaces/default/configmaps?dryRun=All",
            self.api_address
        );
        let arguments = format!(
            "--insecure --include --oauth2-bearer {} --json '{object}' {url} | grep 'hello from'",
            self.master.token_of("admin")
        );
        Client::new(&self.netns("client"), (self.api_address, API_PORT)).with_curl(&arguments)
    }
}
