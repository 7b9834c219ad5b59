//! Pods whose connections a proxy takes. Their faults are in the catalogue.

use std::{io::Read as _, net::TcpStream};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::contains,
    client::Client,
    lab::{Lab, Mesh, NODES, Pod},
    system::eventually,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("meshed_pods_are_sources_and_servers", all_meshed),
    test("a_check_passes_where_every_pod_has_a_sidecar", check_of_sidecars),
    test("a_real_connection_shows_that_a_proxy_works", in_use),
    test("what_a_proxy_hides_is_never_healthy", hidden),
    test("a_redirect_of_one_port_to_the_application_is_no_proxy", own_redirect),
];

fn all_meshed(lab: &mut Lab) -> Result<()> {
    for pod in NODES.map(|node| lab.shell_pod(node)).into_iter().chain([lab.backend()]) {
        lab.add_to_mesh(&pod, Mesh::Sidecar)?;
    }
    lab.await_service()?;
    let served = lab.served("jira-0")?;
    let answer = lab.trace("svc jira")?.is("inconclusive")?;
    contains(
        &answer.digest(),
        &["in pod jira-0 was not tested", "sent with that proxy's user and mark", "behind it is listening"],
    )?;
    ensure!(
        answer.untested.iter().any(|each| each["part"] == "proxy" && each["required"] == true),
        "{:?}",
        answer.untested
    );
    let probe = answer.probe("pod/wittlesouth/shell-0", "cluster-ip")?;
    ensure!(probe.hops.iter().any(|hop| hop["pod"] == "jira-0"), "{probe:#?}");
    ensure!(lab.served("jira-0")? == served, "a probe reached the application");
    lab.trace("request http://100.64.148.66:8082 --from pod/shell-0")?.is("healthy")?;

    lab.node(2).sh("iptables-nft -I FORWARD -s 10.5.122.10 -j DROP")?;
    for command in ["svc svc/jira", "request 10.5.124.202:8082"] {
        ensure!(
            lab.trace(&format!("{command} --from pod/shell-0"))?.only("firewall")?.nodes == ["nuc3"],
            "{command}"
        );
    }
    Ok(())
}

fn check_of_sidecars(lab: &mut Lab) -> Result<()> {
    let pod = start_greeter(lab)?;
    for shell in NODES.map(|node| lab.shell_pod(node)) {
        lab.add_to_mesh(&shell, Mesh::Sidecar)?;
    }
    let _connection = greeted_connection(lab, &pod)?;
    lab.serve_kubelets()?;
    lab.trace("check")?.is("healthy").map(drop)
}

fn in_use(lab: &mut Lab) -> Result<()> {
    let pod = start_greeter(lab)?;
    lab.trace("svc jira --from pod/shell-0")?.is("inconclusive")?;
    let _connection = greeted_connection(lab, &pod)?;
    lab.trace("svc jira --from pod/shell-0")?.is("healthy").map(drop)
}

/// In place of the Service's server, and behind a sidecar.
fn start_greeter(lab: &mut Lab) -> Result<Pod> {
    const GREETER: &str = "import socket; server = socket.create_server(('', 8082)); clients = []
while True: clients.append(server.accept()[0]); clients[-1].send(b'220')";
    let pod = lab.backend();
    lab.start(&pod.name, pod.netns.command("python3").args(["-c", GREETER]))?;
    lab.add_to_mesh(&pod, Mesh::Sidecar)?;
    eventually("the server listens", || pod.netns.sh("ss -Hltn sport = 8082 | grep -q .").map(drop))?;
    Ok(pod)
}

fn greeted_connection(lab: &Lab, pod: &Pod) -> Result<TcpStream> {
    let server = lab.endpoint(pod);
    lab.shell_pod(0).netns.run(|| {
        let mut connection = TcpStream::connect(server)?;
        connection.read_exact(&mut [0; 3])?;
        Ok(connection)
    })
}

fn hidden(lab: &mut Lab) -> Result<()> {
    let (client, server) = (lab.shell_pod(0), lab.backend());
    lab.add_to_mesh(&client, Mesh::Sidecar)?;
    client.netns.sh("iptables-nft -t nat -D MESH_OUT 1")?;
    let answer = lab.trace("addr 10.10.0.99:80 --from pod/shell-0")?.is("inconclusive")?;
    contains(
        &answer.note("inconclusive")?.summary,
        &["port 15001 (haproxy)", "no probe could be sent past it"],
    )?;

    lab.add_to_mesh(&server, Mesh::Sidecar)?;
    lab.serve(&server.name, &server.netns, "--tcp 127.0.0.1:8082")?;
    let answer = lab.trace("svc jira --from node/nuc2")?.is("inconclusive")?;
    contains(&answer.note("inconclusive")?.summary, &["only at loopback"])
}

fn own_redirect(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    lab.serve(&pod.name, &pod.netns, "--tcp 0.0.0.0:9090")?;
    pod.netns.sh("nft 'table ip own { chain in { type nat hook prerouting priority dstnat; tcp dport \
                   8082 redirect to 9090; }; }'")?;
    Client::new(&lab.node(0), lab.cluster_ip()).check()?;
    lab.trace("svc jira")?.is("healthy").map(drop)
}
