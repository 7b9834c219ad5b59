//! The client asks for `db`, and that Service is in another namespace.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("dns-name-unknown", |lab| {
    let (pod, World { namespace, cluster_domain: domain, .. }) = (&lab.app_pods()[0], &lab.world);
    Ok(Fault::new("dns-name-unknown", lab.client_by_name(pod, "db", lab.database()))
        .traced_with("addr db:5432 --from deploy/app")
        .says(format!("db.{namespace}.svc.{domain}"))
        .says(format!("db.svc.{domain}"))
        .says(format!("db.{domain}"))
        .says("db.prod")
        .then(lab.client_by_name(pod, "db.prod", lab.database()))
        .then_traced_with(DATABASE_FROM_APP.to_owned())
        .mended_by(|_| Ok(())))
})
.with_dns()
.chaos(Chaos::Alone);
