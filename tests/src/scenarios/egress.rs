//! Pods cannot reach `far`, the host behind the LAN's gateway.

use super::*;
use crate::lab::GATEWAY_HOST;

pub const NO_MASQUERADE: Scenario = Scenario::new("no-masquerade", |lab| {
    let pod = &lab.app_pods()[0];
    lab.node(pod.node).sh("nft flush chain ip cni outbound")?;
    let arguments = lab.draw(&[format!("addr {}:80", lab.world.far()), SHOP_FROM_APP.to_owned()]);
    Ok(Fault::new("no-masquerade", lab.far_client())
        .on(lab.name(pod.node))
        .traced_with(arguments)
        .says("The node itself gets through")
        .with_commands(1))
})
.with_dns();

pub const REJECTED: Scenario = Scenario::new("blocked-outside-rejected", |lab| {
    Ok(blocked(lab, "reject with icmp type admin-prohibited")?.says("ICMP prohibited"))
})
.with_dns();

pub const DROPPED: Scenario =
    Scenario::new("blocked-outside-dropped", |lab| Ok(blocked(lab, "drop")?.says("rising TTL"))).with_dns();

fn blocked(lab: &Lab, verdict: &str) -> Result<Fault> {
    lab.rule_in_gateway(&format!("ip daddr {} {verdict}", lab.world.far()))?;
    let fault = Fault::new("blocked-outside", lab.far_client())
        .traced_with(SHOP_FROM_APP)
        .mended_by(Lab::clear_gateway_rules);
    Ok(fault.says(format!("router {}", lab.world.on_lan(GATEWAY_HOST))).says("allow egress"))
}

pub const FIREWALL: Scenario = Scenario::new("egress-firewall", |lab| {
    let (pod, far) = (&lab.app_pods()[0], lab.world.far());
    lab.node(pod.node).sh(&format!("{} -I FORWARD -p tcp --dport 80 -j DROP", lab.world.iptables()))?;
    let fault = Fault::new("firewall", lab.far_client()).on(lab.name(pod.node)).traced_with(SHOP_FROM_APP);
    Ok(fault.says("outgoing traffic").says(format!("-s {}/32 -d {far}/32", pod.address)))
})
.shaped(|world| (world.dns, world.port) = (true, world.port.max(81)));

pub const MTU: Scenario = Scenario::new("mtu-beyond-gateway", |lab| {
    lab.rule_in_gateway("meta length > 1300 drop")?;
    Ok(Fault::new("mtu", lab.far_client())
        .traced_with(SHOP_FROM_APP)
        .says("up to 1300 bytes pass")
        .says("clamp the MSS")
        .says("1260"))
})
.with_dns();

pub const LARGE_REPLIES: Scenario = Scenario::new("mtu-large-replies", |lab| {
    lab.rule_in_gateway(&format!("ip saddr {} meta length > 1300 drop", lab.world.far()))?;
    let arguments = format!("request http://{SHOP} --from pod/app-0 --timeout 8");
    Ok(Fault::new("mtu", lab.far_client())
        .traced_with(arguments)
        .says("large packets from it vanish")
        .says("1240"))
})
.with_dns();
