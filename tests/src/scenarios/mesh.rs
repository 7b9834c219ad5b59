//! A proxy in a pod takes every connection, or is meant to.

use super::*;
use crate::lab::Mesh;

pub const SERVER_DEAD: Scenario = Scenario::new("mesh-server-dead", |lab| server_dead(lab, Mesh::Sidecar));

pub const AMBIENT_SERVER_DEAD: Scenario =
    Scenario::new("ambient-server-dead", |lab| server_dead(lab, Mesh::Ambient));

fn server_dead(lab: &mut Lab, mesh: Mesh) -> Result<Fault> {
    let pod = lab.backend();
    lab.add_to_mesh(&pod, mesh)?;
    lab.client_of(&pod).check()?;
    lab.stop(&pod.name);
    let fault = Fault::new("not-listening", lab.client_of(&pod))
        .on(lab.name(pod.node))
        .says("The proxy on port 15006")
        .with_commands(0)
        .then_traced_with(request(lab.endpoint(&pod), &lab.shell_pod((pod.node + 1) % NODES.len())));
    Ok(fault.mended_by(move |lab| lab.serve_normally(&pod)))
}

pub const DESTINATION_DEAD: Scenario =
    Scenario::new("mesh-destination-dead", |lab| destination_dead(lab, Mesh::Sidecar)).with_dns();

pub const AMBIENT_DESTINATION_DEAD: Scenario =
    Scenario::new("ambient-destination-dead", |lab| destination_dead(lab, Mesh::Ambient)).with_dns();

fn destination_dead(lab: &mut Lab, mesh: Mesh) -> Result<Fault> {
    lab.add_to_mesh(&lab.app_pods()[0], mesh)?;
    lab.far_client().check()?;
    lab.netns("far").sh("ip link set eth0 down")?;
    let restore = format!(
        "ip link set eth0 up; ip route add default via {}",
        lab.world.outside(crate::lab::GATEWAY_HOST)
    );
    let fault = Fault::new("blocked-outside", lab.far_client())
        .traced_with(format!("http://{SHOP} --from pod/app-0"))
        .then_traced_with(request(SHOP, &lab.app_pods()[0]));
    Ok(fault
        .says(format!("{} is running", lab.world.far()))
        .mended_by(move |lab| lab.netns("far").sh(&restore).map(drop)))
}

pub const NO_PROXY_OUTBOUND: Scenario = Scenario::new("sidecar-missing-outbound", |lab| {
    let node = lab.draw_client_node();
    let pod = lab.shell_pod(node);
    let arguments = format!("{} --from pod/{}", lab.svc().replace("svc ", "svc svc/"), pod.name);
    Ok(without_proxy(lab, &pod, Client::new(&pod.netns, lab.cluster_ip()))?
        .traced_with(arguments)
        .then_traced_with(request(lab.cluster_ip(), &pod))
        .says("REDIRECT --to-ports 15001"))
});

pub const NO_PROXY_INBOUND: Scenario = Scenario::new("sidecar-missing-inbound", |lab| {
    let pod = lab.backend();
    Ok(without_proxy(lab, &pod, lab.client_of(&pod))?
        .traced_with(format!("pod {}", pod.name))
        .then_traced_with(request(lab.endpoint(&pod), &lab.shell_pod((pod.node + 1) % NODES.len())))
        .says("REDIRECT --to-ports 15006"))
});

fn without_proxy(lab: &mut Lab, pod: &Pod, client: Client) -> Result<Fault> {
    let pod = pod.clone();
    lab.serve_kubelets().and_then(|()| lab.redirect(&pod, Mesh::Sidecar))?;
    Ok(Fault::new("sidecar", client)
        .on(lab.name(pod.node))
        .with_commands(0)
        .mended_by(move |lab| lab.start_mesh_proxy(&pod, Mesh::Sidecar)))
}

/// A handshake cannot show that a proxy works.
fn request(server: impl std::fmt::Display, client: &Pod) -> String {
    format!("request http://{server} --from pod/{}", client.name)
}
