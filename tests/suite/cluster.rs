//! For `cargo xtask vm cluster`: real kubelets, containers and pods on two kernels, and the release's own files.

use std::{path::Path, process::Stdio, thread::sleep, time::SystemTime};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    machines::{self, CLOCK_ERROR_SECONDS, Machines, NAMES},
    monitors::{Past, seconds_apart},
    system::{Daemon, built, eventually, output, patience},
};
use serde_json::{Value, json};

type Test = fn(&Machines) -> Result<()>;

pub const TESTS: &[(&str, Test)] = &[
    ("two_kernels_with_clocks_apart_are_healthy", healthy),
    ("a_from_a_debug_pod", debug_pod),
    ("a_with_launched_pods", launched),
    ("a_with_standing_agents", standing),
    ("a_over_ssh_and_the_printed_fix", over_ssh),
    ("launched_pods_go_when_the_collector_is_killed", killed),
    ("c_breaks_port_forward_and_the_printed_fix_cures_it", c),
    ("b_d_and_e", b_d_and_e),
    ("the_kubelets_events_and_logs_are_quoted", events_and_logs),
    ("history_names_a_rule_after_the_monitor_is_restarted", history),
];

const IMAGE: &str = concat!("localhost/nettrace:", env!("CARGO_PKG_VERSION"));
const STOCK: &str = "--image localhost/busybox:lab";

fn fetch(machines: &Machines, url: &str) -> Result<String> {
    output(&mut machines.command("curl", &format!("--silent --show-error --max-time 5 {url}")))
}

fn await_service(machines: &Machines) -> Result<()> {
    eventually("the Service answers", || {
        contains(&fetch(machines, "192.168.56.11:32760")?, &["hello from jira"])
    })
}

fn over_via(machines: &Machines, arguments: &str) -> Result<Answer> {
    Answer::of(machines.nettrace(arguments)?.args(["--via", &machines.via()]))
}

fn break_a(machines: &Machines) -> Result<()> {
    machines.set_fault("a")?;
    contains(&fetch(machines, "192.168.56.12:32760")?, &["hello from jira"])?;
    contains(
        &fetch(machines, "192.168.56.11:32760").err().context("nuc1's port answers")?.to_string(),
        &["timed out"],
    )
}

/// The packet starts on nuc1's kernel, and dies on nuc2's.
fn expect_a(answer: &Answer) -> Result<()> {
    let finding = answer.only("firewall")?;
    contains(&finding.text(), &["chain FORWARD: policy DROP", "cover 10.5.0.0/16", "Move the CNI's pool"])?;
    ensure!(
        finding.node.as_deref() == Some("nuc2") && answer.note("blind-spot").is_err(),
        "{}",
        answer.digest()
    );
    let steps = answer
        .probe("node/nuc1", "cluster-ip")?
        .hops
        .iter()
        .map(|hop| format!("{} {}", hop["node"], hop["kind"]));
    let steps: Vec<String> = steps.map(|step| step.replace('"', "")).collect();
    let position = |step: &str| steps.iter().position(|each| each == step);
    let positions = ["nuc1 dnat", "nuc1 encap", "nuc2 decap", "nuc2 drop"].map(position);
    ensure!(positions[0].is_some() && positions.is_sorted(), "{steps:?}");
    Ok(())
}

fn expect_nothing_left(machines: &Machines) -> Result<()> {
    let objects =
        machines.kubectl("-n kube-system get pods,jobs -o name -l app.kubernetes.io/name=nettrace")?;
    let script =
        "pgrep -x 'nettrace(-agent)?' || true; ls -d /run/nettrace.* /dev/shm/nettrace.* /tmp/nettrace.* \
                  2>/dev/null || true
                  nft list tables | grep nettrace || true";
    let on_nodes = machines.on_each(|_, name| machines.sh(name, script))?.concat();
    ensure!(objects.is_empty() && on_nodes.is_empty(), "left behind: {objects}{on_nodes}");
    Ok(())
}

fn import_image(machines: &Machines) -> Result<()> {
    let archive = built("nettrace")?.with_file_name("nettrace-image.tar");
    let import = |_, name: &str| {
        machines.copy(&archive, name, "image.tar")?;
        machines.sh(name, "ctr --namespace k8s.io images import image.tar")
    };
    machines.on_each(import).map(drop)
}

fn healthy(machines: &Machines) -> Result<()> {
    machines.set_fault("none")?;
    await_service(machines)?;
    let seen =
        machines.on_each(|_, name| machines.sh(name, "date +%s; cat /proc/sys/kernel/random/boot_id"))?;
    let [(time, kernel), (other_time, other_kernel)] =
        [0, 1].map(|node| seen[node].split_once('\n').unwrap_or_default());
    let error = other_time.parse::<u64>()?.abs_diff(time.parse()?);
    ensure!(kernel != other_kernel && error.abs_diff(CLOCK_ERROR_SECONDS) < 60, "{seen:?}");
    let answer = over_via(machines, "svc jira")?.is("healthy")?;
    ensure!(answer.probes.iter().all(|probe| probe.outcome == "ok"), "{:#?}", answer.probes);
    Ok(())
}

fn debug_pod(machines: &Machines) -> Result<()> {
    import_image(machines)?;
    break_a(machines)?;
    let debug = |profile: &str| {
        let line = format!(
            "stty cols 120 rows 40; kubectl debug node/nuc2 -it --profile={profile} --image={IMAGE} -- \
             nettrace svc jira"
        );
        Run::of(machines.command("script", "--quiet /dev/null --command").arg(line)).map(|run| run.stdout)
    };
    // Paragraphs are wrapped and labels coloured, so only single words are sure to be whole.
    let text = debug("sysadmin")?;
    println!("{text}");
    contains(&text, &["wittlesouth/jira", "firewall", "FORWARD", "10.5.0.0/16", "jira-0", "kube-proxy's"])?;
    contains(&debug("netadmin")?, &["CAP_SYS_ADMIN", "--profile=sysadmin"])?;
    machines.kubectl("delete pods --all")?;
    expect_nothing_left(machines)
}

fn launched(machines: &Machines) -> Result<()> {
    break_a(machines)?;
    expect_a(&Answer::of(&mut machines.nettrace(&format!("svc jira --launch {STOCK}"))?)?)?;
    expect_nothing_left(machines)?;
    Run::of(&mut machines.nettrace("svc jira --launch --image localhost/absent:1")?)?
        .refused(&["nuc1: its pod cannot pull the image localhost/absent:1", "nuc2: its pod cannot pull"])?;
    expect_nothing_left(machines)
}

/// With the release's image, and with no permission but the manifest's.
fn standing(machines: &Machines) -> Result<()> {
    import_image(machines)?;
    break_a(machines)?;
    let manifest = machines::file("manifest.yaml");
    std::fs::write(&manifest, output(&mut machines.nettrace(&format!("manifest --image {IMAGE}"))?)?)?;
    machines.kubectl(&format!("apply --validate=false -f {manifest}"))?;
    let traced = (|| {
        machines.kubectl("-n nettrace rollout status --timeout=10m daemonset/nettrace")?;
        expect_nothing_left(machines).context("while the agents are idle")?;
        let answer = Answer::of(machines.nettrace("svc jira")?.env("KUBECONFIG", operator(machines)?))?;
        ensure!(answer.note("no-api").is_err(), "{}", answer.digest());
        expect_a(&answer).and_then(|()| expect_nothing_left(machines))
    })();
    machines.kubectl("-n nettrace delete daemonset/nettrace --cascade=foreground").and(traced)
}

fn apply_fix(machines: &Machines, answer: &Answer) -> Result<()> {
    let commands = &answer.findings[0].commands;
    ensure!(!commands.is_empty(), "the fix has no command: {}", answer.digest());
    commands.iter().try_for_each(|command| {
        machines.sh(command.node.as_ref().context("no node")?, &command.run).map(drop)
    })
}

fn over_ssh(machines: &Machines) -> Result<()> {
    break_a(machines)?;
    machines.on_each(|_, name| machines.sh(name, "! command -v nettrace"))?;
    let answer = over_via(machines, "svc jira")?;
    expect_a(&answer)?;
    expect_nothing_left(machines)?;
    machines.on_each(|_, name| machines.sh(name, "iptables-save -t filter >before-the-fix"))?;
    apply_fix(machines, &answer)?;
    await_service(machines)?;
    over_via(machines, "svc jira")?.is("healthy")?;
    machines.on_each(|_, name| machines.sh(name, "iptables-restore <before-the-fix")).map(drop)
}

fn killed(machines: &Machines) -> Result<()> {
    import_image(machines)?;
    let arguments = format!("addr 192.168.56.77:80 -v --launch --image {IMAGE} --setup-timeout 60");
    let mut collector = machines.command(built("nettrace")?, &arguments).stdout(Stdio::null()).spawn()?;
    let attached = machines.sh(
        "nuc2",
        "for _ in $(seq 600); do nft list tables | grep -q nettrace && exit; sleep 0.2; done; exit 1",
    );
    collector.kill()?;
    ensure!(collector.wait()?.code().is_none(), "the trace was over before it could be killed");
    attached?;
    ensure!(expect_nothing_left(machines).is_err(), "there was nothing to clean up");
    eventually("the pods are gone", || expect_nothing_left(machines))
}

/// What comes through a forwarded port, or what kubectl says.
fn port_forward(machines: &Machines) -> Result<String> {
    let log = machines::file("port-forward.log");
    let mut kubectl = machines.command("kubectl", "-n wittlesouth port-forward jira-0 18082:8082");
    let kubectl = Daemon::start(&mut kubectl, Path::new(&log))?;
    let said = eventually("kubectl speaks", || {
        Some(std::fs::read_to_string(&log)?).filter(|said| said.contains('\n')).context("it is silent")
    });
    let page = fetch(machines, "127.0.0.1:18082");
    kubectl.stop();
    page.or(said)
}

fn c(machines: &Machines) -> Result<()> {
    machines.set_fault("c")?;
    eventually("both nodes have the NAT address", || {
        let addresses = machines.kubectl("get nodes -o jsonpath={..status.addresses[0].address}")?;
        contains(&addresses, &["10.0.2.15 10.0.2.15"])
    })?;
    eventually("port-forward fails", || contains(&port_forward(machines)?, &["pod does not exist"]))?;
    Answer::of(&mut machines.nettrace("node nuc2")?)?.only("wrong-node-address")?;
    let launched = Answer::of(&mut machines.nettrace(&format!("svc jira --launch {STOCK}"))?)?;
    contains(
        &launched.note("blind-spot")?.summary,
        &["nuc2", "kubelet at 10.0.2.15:10250", "nuc1 registered too"],
    )?;

    let answer = over_via(machines, "pod jira-0")?;
    let finding = answer.only("wrong-node-address")?;
    ensure!(finding.node.as_deref() == Some("nuc2") && finding.basis == "observed", "{}", answer.digest());
    apply_fix(machines, &answer)?;
    eventually("port-forward works", || contains(&port_forward(machines)?, &["hello from jira"]))?;
    machines.kubectl("wait --for=condition=Ready --timeout=300s nodes --all")?;
    over_via(machines, "pod jira-0")?.is("healthy").map(drop)
}

fn b_d_and_e(machines: &Machines) -> Result<()> {
    machines.set_fault("e")?;
    machines.kubectl("-n kube-system rollout status --timeout=10m deployment/kube-dns")?;
    let proxied = machines.kubectl("get --raw /api/v1/namespaces/kube-system/services/kube-dns/proxy/");
    contains(&proxied.err().context("the proxy URL works")?.to_string(), &["no endpoints available"])?;
    over_via(machines, "svc kube-dns")?.is("healthy")?.note("proxy-url")?;

    machines.set_fault("d")?;
    eventually("the port is open on loopback", || machines.sh("nuc1", "curl -sf 127.0.0.1:8080/version"))?;
    ensure!(machines.sh("nuc2", "curl -s 192.168.56.11:8080").is_err(), "the port is open to all");
    contains(
        &over_via(machines, "addr 192.168.56.11:8080")?.only("not-listening")?.text(),
        &["127.0.0.1:8080"],
    )?;

    let call_api = |name: &str| machines.sh(name, "curl -sfk --max-time 10 https://100.64.0.1/readyz");
    machines.set_fault("b")?;
    eventually("nuc1 follows the API server", || call_api("nuc1"))?;
    ensure!(call_api("nuc2").is_err(), "nuc2 follows it too");
    let answer = over_via(machines, "svc kubernetes")?;
    ensure!(answer.only("stale-service-rules")?.nodes == ["nuc2"], "{}", answer.digest());

    machines.set_fault("none")?;
    NAMES.iter().try_for_each(|name| eventually("the cluster is mended", || call_api(name)).map(drop))
}

/// With no permission but the manifest's.
fn events_and_logs(machines: &Machines) -> Result<()> {
    machines.set_fault("none")?;
    let workload = |name: &str, script: &str, probe: Value| {
        let labels = json!({"app": name});
        let container = json!({"name": "main", "image": "localhost/busybox:lab", "command": ["sh", "-c", script], "readinessProbe": probe});
        let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
        let metadata = json!({"name": name, "namespace": "wittlesouth"});
        [
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": [{"port": 80}]}}),
            json!({
                "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
                "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
            }),
        ]
    };
    let items = [
        workload("misprobed", "exec httpd -f -p 80", json!({"tcpSocket": {"port": 81}, "periodSeconds": 2})),
        workload("crashing", "echo starting; echo FATAL no database, password=hunter2; exit 1", Value::Null),
    ];
    let (objects, role) = (machines::file("workloads.json"), machines::file("role.json"));
    std::fs::write(
        &objects,
        json!({"apiVersion": "v1", "kind": "List", "items": items.concat()}).to_string(),
    )?;
    let mut manifest: Value = serde_json::from_str(&output(&mut machines.nettrace("manifest -o json")?)?)?;
    let listed = manifest["items"].as_array_mut().context("the manifest is no list")?;
    listed.retain(|object| object["kind"].as_str().is_some_and(|kind| kind.starts_with("ClusterRole")));
    std::fs::write(&role, manifest.to_string())?;
    machines.kubectl(&format!("apply --validate=false -f {objects} -f {role}"))?;
    let kubeconfig = operator(machines)?;
    let quoted = |arguments: &str, words: &[&str]| {
        eventually("the kubelet has reported it", || {
            let mut command = machines.nettrace(arguments)?;
            let answer = Answer::of(command.args(["--via", &machines.via()]).env("KUBECONFIG", &kubeconfig))?;
            let text = answer.only("no-endpoints")?.text();
            contains(&text, words).map(|()| text)
        })
    };
    let traced = (|| {
        let words = [
            "calls port 81",
            "The pod listens on 80",
            "Unhealthy: Readiness probe failed",
            "connection refused",
        ];
        println!("{}", quoted("svc misprobed", &words)?);
        let text = quoted(
            "svc crashing --logs all",
            &["has crashed", "FATAL no database, password=SECRET", "BackOff"],
        )?;
        println!("{text}");
        ensure!(!text.contains("hunter2") && !text.contains("not read"), "{text}");
        machines.kubectl("-n wittlesouth scale deployment misprobed --replicas 0")?;
        println!("{}", quoted("svc misprobed", &["is scaled to zero", "spec.replicas of Deployment"])?);
        Ok(())
    })();
    machines.kubectl(&format!("delete --cascade=foreground -f {objects}")).and(traced)
}

/// With the release's image and manifest, and with no permission but the manifest's.
fn history(machines: &Machines) -> Result<()> {
    machines.set_fault("none")?;
    import_image(machines)?;
    await_service(machines)?;
    let manifest = machines::file("monitor.yaml");
    std::fs::write(&manifest, output(&mut machines.nettrace("manifest --monitor")?)?)?;
    machines.kubectl(&format!("apply --validate=false -f {manifest}"))?;
    let checked = start_checkout(machines).and_then(|()| rule_in_history(machines));
    machines.kubectl("-n wittlesouth delete deployment/checkout --cascade=foreground")?;
    machines.kubectl("-n nettrace delete daemonset/nettrace --cascade=foreground")?;
    machines.on_each(|_, name| machines.sh(name, "rm -rf /var/lib/nettrace")).and(checked)
}

/// A Deployment on the first node that keeps calling the Service.
fn start_checkout(machines: &Machines) -> Result<()> {
    let (labels, file) = (json!({"app": "checkout"}), machines::file("checkout.json"));
    let script = "while true; do timeout 3 wget -qO /dev/null http://$JIRA_SERVICE_HOST:8082; sleep 1; done";
    let container =
        json!({"name": "main", "image": "localhost/busybox:lab", "command": ["sh", "-c", script]});
    let pod = json!({"nodeName": "nuc1", "terminationGracePeriodSeconds": 1, "containers": [container]});
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "checkout", "namespace": "wittlesouth"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    });
    std::fs::write(&file, deployment.to_string())?;
    machines.kubectl(&format!("apply --validate=false -f {file}"))?;
    machines.kubectl("-n wittlesouth rollout status --timeout=10m deployment/checkout").map(drop)
}

fn await_monitors(machines: &Machines) -> Result<()> {
    machines.kubectl("-n nettrace rollout status --timeout=10m daemonset/nettrace")?;
    eventually("both monitors observe", || {
        let logs = machines.kubectl("-n nettrace logs -l app.kubernetes.io/name=nettrace")?;
        contains(&logs, &["Monitoring nuc1", "Monitoring nuc2"])
    })
}

fn rule_in_history(machines: &Machines) -> Result<()> {
    await_monitors(machines)?;
    let server = machines.kubectl("-n wittlesouth get pod jira-0 -o jsonpath={.status.podIP}")?;
    let change = |flag: &str| {
        machines.sh("nuc2", &format!("iptables {flag} FORWARD -d {server} -j DROP"))?;
        let time = SystemTime::now();
        sleep(patience(4.0).max(std::time::Duration::from_secs(20)));
        anyhow::Ok(time)
    };
    let (added, removed) = (change("-I")?, change("-D")?);
    machines.kubectl("-n nettrace delete pods --field-selector spec.nodeName=nuc2")?;
    await_monitors(machines)?;

    let kubeconfig = operator(machines)?;
    println!("{}", Run::of(machines.nettrace("history --since 15m")?.env("KUBECONFIG", &kubeconfig))?.stdout);
    let past = Past::of(machines.nettrace("history svc/jira --since 15m")?.env("KUBECONFIG", &kubeconfig))?;
    let episode = past.episode("firewall")?;
    ensure!(
        episode["node"] == "nuc2" && episode["clients"] == json!(["deploy/wittlesouth/checkout"]),
        "{episode:#}"
    );
    for (change, verb, time) in [("began_with", "added", added), ("ended_with", "removed", removed)] {
        let change = &episode[change];
        contains(&change.to_string(), &[verb, "FORWARD", &server, "iptables (pid "])
            .context(episode.clone())?;
        // The node's own clock is minutes off.
        ensure!(seconds_apart(&change["time"], time)? < 15.0, "{change} is not at {time:?}");
    }
    Ok(())
}

/// The path of a kubeconfig for the group that the manifest gives its role to.
fn operator(machines: &Machines) -> Result<String> {
    let user = "kubeadm kubeconfig user --config /etc/nettrace-lab/kubeadm.yaml --client-name operator \
                --org nettrace-operators";
    let kubeconfig = machines::file("operator");
    std::fs::write(&kubeconfig, machines.sh(NAMES[0], user)?)?;
    Ok(kubeconfig)
}
