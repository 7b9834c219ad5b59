//! Nodes and pods reach a webhook's Service, and the API server does not.

use super::*;
use crate::lab::{WEBHOOK, WEBHOOK_PORT};

pub const POLICY: Scenario = Scenario::new("webhook-policy", |lab| {
    lab.add_webhook()?;
    shut_out(lab)?;
    let fault = Fault::new("network-policy", lab.webhook_client()).says(WEBHOOK).says("from apiserver");
    Ok(fault.says(format!("{}/32", lab.api_address)).with_commands(1))
});

/// The policy's authors thought only of pods.
pub fn shut_out(lab: &mut Lab) -> Result<()> {
    let shells = json!({"podSelector": {"matchLabels": {"app": "shell"}}});
    let clauses = json!([{"ports": [{"port": lab.world.target_port}]}, {"from": [shells], "ports": [{"port": WEBHOOK_PORT}]}]);
    lab.guard_service(&clauses)
}

pub const CLOUD_FIREWALL: Scenario = Scenario::new("webhook-cloud-firewall", |lab| {
    lab.add_webhook()?;
    lab.rule_in_lan(&format!("ip saddr {} tcp dport {WEBHOOK_PORT} drop", lab.api_address))?;
    let fault = Fault::new("lost-between-nodes", lab.webhook_client()).says(WEBHOOK);
    Ok(fault
        .says(format!("must allow TCP port {WEBHOOK_PORT} from the control plane"))
        .mended_by(Lab::clear_lan_rules))
});
