//! Traefik takes every connection, and cannot pass the request on.

use super::*;
use crate::{
    lab::{FRONT, TRAEFIK},
    strangers::BEHIND_NODE,
};

pub const URL: &str = "http://front.example/";

/// Once curl gets that status.
fn giving(lab: &Lab, status: u16, cause: &'static str) -> Result<Fault> {
    let client = lab.front_client();
    eventually("Traefik gives the error", || {
        let error = client.check().err().context("it gives a page")?;
        crate::answer::contains(&format!("{error:#}"), &[format!("error: {status}")])
    })?;
    Ok(Fault::new(cause, client).traced_with(URL))
}

pub const FIREWALL: Scenario = Scenario::new("ingress-firewall", |lab| {
    let (controller, pod) = (lab.add_working_ingress()?, lab.backend());
    let rule = format!(
        "-s {},{BEHIND_NODE} -d {} -m comment --comment 'no ingress' -j DROP",
        controller.address, pod.address
    );
    lab.node(pod.node).sh(&format!("{} -I FORWARD {rule}", lab.world.iptables()))?;
    let arguments =
        lab.draw(&[URL.to_owned(), format!("request {URL} --from here"), "ingress front".to_owned()]);
    Ok(giving(lab, 504, "firewall")?.traced_with(arguments).on(lab.name(pod.node)).says("no ingress"))
})
.with_dns();

pub const POLICY: Scenario = Scenario::new("ingress-policy", |lab| {
    lab.add_working_ingress()?;
    let shells = json!({"podSelector": {"matchLabels": {"app": "shell"}}});
    lab.guard_service(&json!([{"from": [shells], "ports": [{"port": lab.world.target_port}]}]))?;
    Ok(giving(lab, 504, "network-policy")?.says(TRAEFIK).with_commands(1).staying_isolated())
})
.with_dns();

pub const TARGET_PORT: Scenario = Scenario::new("ingress-target-port", |lab| {
    lab.add_working_ingress()?;
    let World { port, target_port, node_port, .. } = lab.world;
    lab.patch_service(
        &json!({"ports": [{"port": port, "targetPort": target_port + 1, "nodePort": node_port}]}),
    )?;
    let fault = giving(lab, 502, "not-listening")?.says("targetPort").with_commands(1);
    Ok(lab.backends().map(|pod| lab.name(pod.node)).fold(fault, Fault::on))
})
.with_dns();

pub const NO_SERVICE: Scenario = Scenario::new("ingress-no-service", |lab| {
    lab.add_traefik(false)?;
    lab.add_ingress("/", &format!("{}s", lab.world.service), lab.world.port)?;
    Ok(giving(lab, 404, "route-misconfigured")?.says("does not exist").with_commands(1))
})
.with_dns();

pub const NO_PORT: Scenario = Scenario::new("ingress-no-port", |lab| {
    lab.add_traefik(false)?;
    lab.add_ingress("/", &lab.world.service.clone(), lab.world.target_port)?;
    Ok(giving(lab, 404, "route-misconfigured")?
        .traced_with(format!("request {FRONT}"))
        .says("is its pods' port")
        .with_commands(1))
})
.with_dns();

pub const ROUTE_WITHOUT_PORT: Scenario = Scenario::new("httproute-no-port", |lab| {
    lab.add_traefik(true)?;
    lab.add_http_route(&lab.world.service.clone(), lab.world.port + 1)?;
    Ok(giving(lab, 500, "route-misconfigured")?.says("HTTPRoute").says("no such port").with_commands(1))
})
.with_dns();
