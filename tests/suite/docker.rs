//! A host without Kubernetes, whose container publishes a port.

use std::{process::Command, time::Duration};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    lab::Lab,
    system::{Netns, eventually, guest, output},
    watch::Watch,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[test("a_process_behind_rules_like_dockers", imitated)];
pub const IN_A_VM: &[Test] = &[test("a_real_container_with_a_published_port", real)];

const PUBLISHED: &str = "10.10.0.40:8080";

fn add_host(lab: &mut Lab) -> Result<Netns> {
    let host = lab.add_netns("host")?;
    lab.plug(&host, "eth0", 40)?;
    host.sh("ip route add default via 10.10.0.1")?;
    lab.serve("client", &lab.netns("client"), "--tcp 0.0.0.0:80")?;
    Ok(host)
}

fn nettrace(lab: &Lab, host: &Netns, arguments: &str) -> Result<Command> {
    let mut command = lab.nettrace(host, arguments)?;
    command.env_remove("KUBECONFIG").env("HOME", &lab.master.directory);
    if let Ok(docker) = std::env::var("LAB_DOCKER") {
        command.env("PATH", format!("{docker}:{}", std::env::var("PATH")?));
    }
    Ok(command)
}

/// `name` is what the answers must call the container, and `from` is its source.
fn check(lab: &Lab, host: &Netns, name: &str, from: &str) -> Result<()> {
    let client =
        Client::new(&lab.netns("client"), PUBLISHED.parse::<std::net::SocketAddr>()?).with_curl(PUBLISHED);
    eventually("the container answers", || client.check())?;
    let text = Run::of(&mut nettrace(lab, host, &format!("addr 10.10.0.200:80 --from {from}"))?)?.stdout;
    contains(&text, &["Healthy", from, &format!("container {name}")])?;
    ensure!(!["kubeconfig", "API", "pod"].iter().any(|word| text.contains(word)), "{text}");

    host.sh("iptables-nft -I DOCKER-USER -i eth0 -m comment --comment 'office only' -j DROP")?;
    let answer = Answer::of(&mut nettrace(lab, host, &format!("addr {PUBLISHED}"))?)?.is("healthy")?;
    contains(&answer.note("local-probe")?.summary, &["skips the FORWARD chain"])?;

    let watch = Watch::start(&mut nettrace(lab, host, &format!("watch addr {PUBLISHED}"))?)?;
    for _ in 0..2 {
        ensure!(client.check().is_err(), "the rule stops nothing");
    }
    let answer = watch.until_found(0.0, || std::thread::sleep(Duration::from_millis(100)))?;
    contains(&answer.only("firewall")?.text(), &["DOCKER-USER", "office only"])
}

fn imitated(lab: &mut Lab) -> Result<()> {
    let (host, container) = (add_host(lab)?, lab.add_netns("container")?);
    host.sh(&format!(
        "sysctl -q net.ipv4.ip_forward=1; ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev \
         docker0
        ip link add veth0 up master docker0 type veth peer name eth0 netns {0}
        ip -n {0} link set eth0 up; ip -n {0} addr add 172.17.0.2/16 dev eth0; ip -n {0} route add default \
         via 172.17.0.1
        iptables-nft -N DOCKER-USER; iptables-nft -A FORWARD -j DOCKER-USER
        iptables-nft -t nat -N DOCKER; iptables-nft -t nat -A DOCKER -p tcp --dport 8080 -j DNAT \
         --to-destination 172.17.0.2:80
        for chain in PREROUTING OUTPUT; do iptables-nft -t nat -A $chain -m addrtype --dst-type LOCAL -j \
         DOCKER; done
        iptables-nft -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE",
        container.0
    ))?;
    lab.serve("web", &container, "--tcp 0.0.0.0:80")?;
    let pid = output(Command::new("ip").args(["netns", "pids", &container.0]))?;
    Run::of(&mut nettrace(lab, &host, "addr 10.10.0.200:80 --from pid/4000000")?)?
        .refused(&["no such process"])?;
    check(lab, &host, "172.17.0.2", &format!("pid/{}", pid.trim()))
}

fn real(lab: &mut Lab) -> Result<()> {
    guest()?;
    let path = format!(
        "{}:{}",
        std::env::var("LAB_DOCKER").context("Docker is not unpacked")?,
        std::env::var("PATH")?
    );
    let (host, directory) = (add_host(lab)?, lab.master.directory.display().to_string());
    // The guest's root is read-only, and Docker leaves a mount on its data that the lab could not remove.
    let settings = serde_json::json!({"data-root": "/run/tmp/docker", "storage-driver": "vfs", "deprecated-key-path": format!("{directory}/key.json"), "userland-proxy": false});
    std::fs::write(format!("{directory}/daemon.json"), settings.to_string())?;
    lab.start(
        "dockerd",
        host.command("dockerd")
            .args(["--config-file", &format!("{directory}/daemon.json")])
            .env("PATH", &path),
    )?;
    let docker = |script: &str| output(host.command("sh").args(["-ec", script]).env("PATH", &path));
    eventually("Docker runs", || {
        docker("docker version")
            .with_context(|| std::fs::read_to_string(lab.log("dockerd")).unwrap_or_default())
    })?;
    docker(
        "cd /run/tmp; echo page >index.html; tar -c busybox index.html | docker import - web
        docker run --detach --name web --publish 8080:80 web /busybox httpd -f",
    )?;
    Run::of(&mut nettrace(lab, &host, "addr 10.10.0.200:80 --from container/wbe")?)?
        .refused(&["Did you mean web"])?;
    let checked = check(lab, &host, "web", "container/web");
    docker("docker rm --force web").and(checked)
}
