//! One replica of `CoreDNS`, or each, answers every question with an error.

use super::*;
use crate::lab::FORWARD;

pub const ONE_FAILS: Scenario = Scenario::new("dns-server-one-fails", |lab| one(lab, "SERVFAIL")).with_dns();
pub const ONE_REFUSES: Scenario =
    Scenario::new("dns-server-one-refuses", |lab| one(lab, "REFUSED")).with_dns();
pub const ALL_FAIL: Scenario =
    Scenario::new("dns-server-all-fail", |lab| every(lab, "SERVFAIL")).with_dns().chaos(Chaos::Alone);
pub const ALL_REFUSE: Scenario =
    Scenario::new("dns-server-all-refuse", |lab| every(lab, "REFUSED")).with_dns().chaos(Chaos::Alone);

fn one(lab: &mut Lab, code: &str) -> Result<Fault> {
    let (replica, client) = (lab.draw(&lab.replicas()), lab.shop_client(&lab.app_pods()[0]));
    Ok(answer_with(lab, vec![replica], code, client)?.traced_with(SHOP_FROM_APP))
}

fn every(lab: &mut Lab, code: &str) -> Result<Fault> {
    let client = lab.client_by_name(&lab.app_pods()[0], "db.prod", lab.database());
    Ok(answer_with(lab, lab.replicas(), code, client)?.traced_with(DATABASE_FROM_APP))
}

fn answer_with(lab: &mut Lab, replicas: Vec<Pod>, code: &str, client: Client) -> Result<Fault> {
    let mut fault = Fault::new("dns-server", client).says(code);
    for pod in &replicas {
        lab.restart_replica(
            pod,
            &format!("{FORWARD}\n    template ANY ANY {{\n        rcode {code}\n    }}"),
        )?;
        fault = fault.on(lab.name(pod.node)).says(&pod.name);
    }
    Ok(fault.mended_by(move |lab| replicas.iter().try_for_each(|pod| lab.restart_replica(pod, FORWARD))))
}
