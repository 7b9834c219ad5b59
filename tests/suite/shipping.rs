//! Nodes that lack nettrace, or have the wrong one, and the other forms that the binary takes.

use std::{
    fs,
    os::unix::{fs::symlink, process::CommandExt as _},
};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::{Lab, NODES},
    system::{built, eventually, output},
    watch::Watch,
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use crate::{Test, as_nobody, programs, test};

pub const TESTS: &[Test] = &[
    test("ssh_sends_the_binary_past_a_banner_and_leaves_nothing", ssh),
    test("another_version_is_replaced_and_another_processor_named", mismatches),
    test("the_small_agent_serves_unless_it_is_missing_or_a_strangers", small_agent),
    test("it_is_a_kubectl_plugin_with_completions_and_a_man_page", plugin),
];

fn ssh(lab: &mut Lab) -> Result<()> {
    let via = lab.serve_ssh()?;
    let on_node = |node: usize, script: &str| {
        let prefix = via.replace("{ip}", &lab.world.node_address(node).to_string());
        lab.netns("client").sh(&format!("{prefix} '{script}'"))
    };
    NODES
        .iter()
        .try_for_each(|&node| eventually("ssh works", || on_node(node, "! command -v nettrace")).map(drop))?;

    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer = Answer::of(as_nobody(lab, &lab.netns("client"), "svc jira")?.args(["--via", &via]))?;
    ensure!(
        answer.only("firewall")?.nodes == ["nuc3"] && answer.note("blind-spot").is_err(),
        "{}",
        answer.digest()
    );
    // Each ssh is killed with the collector, in the middle of a watch.
    let before = lab.footprint()?;
    let watch = Watch::start(
        as_nobody(lab, &lab.netns("client"), "watch svc jira")?.args(["--via", &via]).process_group(0),
    )?;
    ensure!(lab.footprint()? != before, "the watch has added nothing");
    killpg(Pid::from_raw(watch.process.id().cast_signed()), Signal::SIGKILL)?;
    lab.await_footprint(&before)?;
    for node in NODES {
        let left = on_node(node, "ls /run /dev/shm")?;
        ensure!(left.starts_with("Welcome") && !left.contains("nettrace."), "{left}");
    }
    Ok(())
}

fn small_agent(lab: &mut Lab) -> Result<()> {
    let directory = lab.master.directory.join("installed");
    let [program, agent] = ["nettrace", "nettrace-agent"].map(|name| directory.join(name));
    fs::create_dir_all(&directory)?;
    fs::copy(built("nettrace")?, &program)?;
    let serving = || {
        let mut command = lab.command_of(&program, &lab.netns("client"), "watch svc jira --nodes nuc3");
        let watch = Watch::start(command.args(["--via", &lab.via()]))?;
        let name = lab.node(2).sh("pgrep --ns $$ --nslist net --list-name nettrace | cut -d' ' -f2")?;
        watch.stop().map(|_| name)
    };
    ensure!(serving()? == "nettrace\n");
    fs::copy(built("nettrace")?.with_file_name("nettrace-agent"), &agent)?;
    ensure!(serving()? == "nettrace-agent\n");
    Run::of(&mut lab.node(0).command(&agent))?.refused(&["Run `nettrace`"])?;
    std::os::unix::fs::chown(&agent, Some(65534), None)?;
    ensure!(serving()? == "nettrace\n");
    Ok(fs::remove_dir_all(directory)?)
}

fn mismatches(lab: &mut Lab) -> Result<()> {
    let newer = (
        "nettrace",
        r#"[ "$1" = agent ] && echo '{"protocol":99,"version":"9.0.0"}' || echo nettrace 9.0.0"#,
    );
    let foreign = if cfg!(target_arch = "aarch64") { "x86_64" } else { "aarch64" };
    let uname = ("uname", &*format!("echo {foreign}"));
    let trace = |name: &str, scripts: &[(&str, &str)], arguments: &str| {
        let via = format!(
            "{} env PATH={}:/usr/sbin:/usr/bin:/sbin:/bin",
            lab.via(),
            programs(lab, name, scripts)?.display()
        );
        Run::of(
            lab.nettrace(&lab.netns("client"), &format!("svc jira --nodes nuc3 {arguments}"))?
                .args(["--via", &via]),
        )
    };
    let replaced = trace("newer", &[newer], "")?;
    ensure!(replaced.status == Some(0), "{}{}", replaced.stdout, replaced.stderr);
    contains(&replaced.stderr, &["nuc3 has nettrace 9.0.0"])?;
    trace("newer", &[newer], "--agent-path nettrace")?
        .refused(&["version 9.0.0, which cannot work with this one"])?;
    trace("both", &[newer, uname], "")?.refused(&[&format!("its processor is {foreign}")])?;
    trace("foreign", &[uname], "")?.refused(&[&format!("its processor is {foreign}"), "--agent-binary"])?;
    trace("foreign", &[uname], "--agent-binary /etc/passwd")?.refused(&["/etc/passwd", "not a Linux program"])
}

fn plugin(lab: &mut Lab) -> Result<()> {
    let (client, directory) = (lab.netns("client"), lab.master.directory.join("kubectl-plugins"));
    fs::create_dir(&directory)?;
    symlink(built("nettrace")?, directory.join("kubectl-nettrace"))?;
    let kubectl = |arguments: &str| {
        let mut command = client.command("kubectl");
        command.arg("nettrace").args(arguments.split(' ')).env("KUBECONFIG", lab.kubeconfig());
        Run::of(command.env("PATH", format!("{}:{}", directory.display(), std::env::var("PATH")?)))
    };
    contains(&kubectl("--help")?.stdout, &["Usage: kubectl nettrace"])?;
    contains(&kubectl("svc jira")?.stdout, &["no agents", "kubectl nettrace svc jira --launch"])?;
    let pages = lab.master.directory.join("man");
    std::fs::create_dir(&pages)?;
    kubectl(&format!("man --into {}", pages.display()))?;
    let page = std::fs::read_to_string(pages.join("nettrace-follow.1"))?;
    contains(&page, &[r"\-\-functions", "four packets"])?;
    ensure!(!page.contains(r"\-\-connect"), "{page}");
    contains(&kubectl("explain mtu")?.stdout, &["Cause", "full-size", "Fix"])?;
    kubectl("explain firewal")?.refused(&["no cause has that code", "firewall"])?;
    contains(&kubectl("man")?.stdout, &[".TH nettrace 1", r"\-\-launch"])?;

    let complete = format!(
        "source <('{}' completion bash); COMP_WORDS=(nettrace svc --lau); COMP_CWORD=2; _nettrace nettrace \
         --lau svc; echo $COMPREPLY",
        built("nettrace")?.display()
    );
    contains(&output(client.command("bash").args(["-c", &complete]))?, &["--launch"])
}
