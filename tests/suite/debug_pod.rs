//! A debug pod's surroundings, made by hand: an empty root, a service account, and a ClusterIP that leads nowhere.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    system::built,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("the_api_is_reached_at_its_real_address", real_address),
    test("without_permission_the_nodes_own_tools_read_its_rules", no_permission),
    test("a_weaker_profile_is_told_which_to_use", weaker_profile),
];

/// On nuc3. `wrapper` runs before nettrace, outside the root.
fn in_debug_pod(lab: &Lab, user: &str, wrapper: &str) -> Result<Command> {
    let (directory, nettrace) = (lab.master.directory.display(), built("nettrace")?);
    let kubelet = lab.master.write_kubeconfig("kubelet", lab.api_address, "admin")?;
    let script = format!(
        r#"mkdir -p {directory}/pod; mount -t tmpfs pod {directory}/pod; cd {directory}/pod
        for file in $(ldd '{nettrace}' | grep -o '/[^ ]*'); do install -D "$file" ".$file"; done
        touch nettrace; mount --bind '{nettrace}' nettrace
        for mount in proc sys dev; do mkdir $mount; mount --rbind /$mount $mount; done
        account=var/run/secrets/kubernetes.io/serviceaccount
        install -D {directory}/api.crt $account/ca.crt; printf {token} >$account/token; printf default >$account/namespace
        install -D {kubelet} host/etc/kubernetes/kubelet.conf
        hostname nuc3
        exec {wrapper} chroot . /nettrace "$@""#,
        nettrace = nettrace.display(),
        token = lab.master.token_of(user),
        kubelet = kubelet.display(),
    );
    let path = lab.master.directory.join("debug-pod");
    fs::write(&path, script)?;
    let mut command = lab.node(2).command("unshare");
    command.args(["--mount", "--uts", "sh", "-e"]).arg(path).args(["svc", "jira"]);
    command.env("KUBERNETES_SERVICE_HOST", "100.64.9.9").env("KUBERNETES_SERVICE_PORT", "443");
    Ok(command)
}

fn real_address(lab: &mut Lab) -> Result<()> {
    let answer = Answer::of(&mut in_debug_pod(lab, "admin", "")?)?.is("healthy")?;
    ensure!(answer.note("no-api").is_err(), "{}", answer.digest());
    answer.probe("pod/wittlesouth/shell-2", "cluster-ip").map(drop)
}

fn no_permission(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I OUTPUT -p tcp --dport 8082 -j DROP")?;
    let answer = Answer::of(&mut in_debug_pod(lab, "nobody", "")?)?;
    contains(
        &answer.only("firewall")?.text(),
        &["On nuc3", "chain OUTPUT: -p tcp -m tcp --dport 8082 -j DROP"],
    )?;
    // The kubelet's credentials, which would have been allowed, are left alone.
    contains(&answer.note("no-api")?.summary, &["kube-proxy's rules on nuc3", "may not list"])
}

fn weaker_profile(lab: &mut Lab) -> Result<()> {
    Run::of(&mut in_debug_pod(lab, "nobody", "setpriv --bounding-set=-sys_admin")?)?
        .refused(&["CAP_SYS_ADMIN", "--profile=sysadmin --image=IMAGE -- nettrace svc jira"])
}
