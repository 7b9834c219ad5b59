//! The answer on a terminal, and in a recording.

use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt as _, process::Command};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    meddling::Stage,
    system::{built, output, patience},
};
use nix::sys::signal::{Signal, killpg};

use crate::{Test, as_nobody, test};

pub const TESTS: &[Test] = &[
    test("explain_gives_the_live_answer_without_root", explain),
    test("every_capture_opens_whole_in_tcpdump_and_tshark", captures).shaped(|world| world.dual_stack = true),
    test("colour_and_progress_only_on_a_terminal", terminal),
    test("a_rules_comment_cannot_drive_the_terminal", injection),
    test("a_recording_is_written_as_it_goes_and_holds_no_secret", as_it_goes),
    test("an_output_that_cannot_be_written_stops_it_before_any_agent", unwritable),
];

fn explain(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let file = lab.master.directory.join("explain.ntr");
    let (path, client) = (file.display(), lab.netns("client"));
    for form in ["", "-v", "-o json"] {
        let live = Run::of(&mut lab.nettrace_everywhere(&format!("svc jira --record {path} {form}"))?)?;
        ensure!(fs::metadata(&file)?.permissions().mode() & 0o777 == 0o600, "others can read the recording");
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
        let later = Run::of(&mut as_nobody(lab, &client, &format!("explain {path} {form}"))?)?;
        ensure!(
            (later.status, &later.stdout) == (Some(1), &live.stdout),
            "{}\n{}{}",
            live.stdout,
            later.stdout,
            later.stderr
        );
    }

    let kept = fs::read(&file)?;
    Run::of(&mut lab.nettrace_everywhere(&format!("svc jria --record {path}"))?)?
        .refused(&["Did you mean"])?;
    ensure!(fs::read(&file)? == kept, "a typo cost the recording");
    Run::of(&mut lab.nettrace_everywhere("svc jira --record /nonexistent/x")?)?
        .refused(&["cannot write the recording /nonexistent/x"])?;

    fs::write(&file, &kept[..kept.len() - 5])?;
    let cut = Answer::of(&mut lab.nettrace(&client, &format!("explain {path}"))?)?;
    cut.only("firewall").and(cut.note("cut-short")).map(drop)
}

fn captures(lab: &mut Lab) -> Result<()> {
    let file = |name: &str| lab.master.directory.join(name).display().to_string();
    lab.trace(&format!("svc jira --udp --pcap {} --record {}", file("trace"), file("trace.ntr")))?;
    lab.trace(&format!("check --pcap {}", file("check")))?;
    let explain = format!("explain {} --pcap {}", file("trace.ntr"), file("explain"));
    Run::of(&mut lab.nettrace(&lab.netns("client"), &explain)?)?;
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let watch = lab.watch(&format!("svc jira --pcap {}", file("watch")))?;
    let follow =
        lab.follow(&format!("host {} --count 1 --pcap {}", lab.cluster_ip().ip(), file("follow")))?;
    let (client, to) = (lab.shell_pod(0).netns, lab.cluster_ip());
    ensure!(
        client.run(|| Ok(TcpStream::connect_timeout(&to, patience(3.5))?)).is_err(),
        "the rule does not drop"
    );
    follow.wait()?;
    watch.stop()?;
    for name in ["trace", "check", "explain", "watch", "follow"] {
        let lengths = output(Command::new("tcpdump").args(["-Z", "root", "-tenq", "-r", &file(name)]))?;
        let read = lengths.lines().filter(|line| line.contains(", length ")).count();
        let fields = ["-Y", "tcp or udp", "-T", "fields", "-e", "frame.interface_name"];
        let interfaces = output(Command::new("tshark").args(["-r", &file(name)]).args(fields))?;
        ensure!(read == interfaces.lines().count(), "{name}: {lengths}{interfaces}");
        contains(&interfaces, &["nuc1/", "nuc3/"])?;
    }
    Ok(())
}

fn as_it_goes(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let file = lab.master.directory.join("killed.ntr");
    let held = lab.hold(&format!("svc jira --record {}", file.display()), Stage::Reading)?;
    killpg(held.id(), Signal::SIGKILL)?;
    held.finish()?;
    let cut = Answer::of(&mut lab.nettrace(&lab.netns("client"), &format!("explain {}", file.display()))?)?;
    ensure!(cut.probe("node/nuc1", "cluster-ip")?.outcome == "dropped", "{}", cut.digest());
    cut.note("cut-short").and(cut.blames_nothing())?;
    contains(&cut.note("inconclusive")?.summary, &["ended before the nodes were read", "nuc3 dropped"])?;

    let mut command = lab.nettrace(
        &lab.netns("client"),
        &format!("svc jira --nodes nuc1,nuc2,nuc3 --record {}", file.display()),
    )?;
    // One node fails, so that the prefix is quoted in its error too.
    let via = format!("env TOKEN=hunter2 sh -c '[ {{node}} != nuc2 ] && exec \"$@\"' sh {}", lab.via());
    let digest = Answer::of(command.args(["--via", &via]))?.digest();
    let recorded = fs::read_to_string(&file)?;
    contains(&recorded, &["TOKEN=SECRET"])?;
    for secret in ["hunter2", &lab.master.token_of("admin")] {
        ensure!(!recorded.contains(secret) && !digest.contains(secret), "{secret} is given away");
    }
    Ok(())
}

fn unwritable(lab: &mut Lab) -> Result<()> {
    let (full, started) = (lab.master.directory.join("full"), lab.master.directory.join("started"));
    fs::create_dir(&full)?;
    for (output, words) in [
        ("--record /", "Is a directory"),
        ("--record full/trace.ntr", "No space left"),
        ("--pcap /dev/full", "No space left"),
        ("--html missing/page.html", "No such file"),
        (">/dev/full", "cannot write the answer"),
    ] {
        let script = format!(
            "mount -t tmpfs -o size=4k full full; head -c 4k /dev/zero >full/ballast; {} svc jira --via \
             'touch started {{node}}' {output}",
            built("nettrace")?.display()
        );
        let mut command = lab.netns("client").command("unshare");
        command.args(["--mount", "sh", "-ec", &script]).current_dir(&lab.master.directory);
        Run::of(command.env("KUBECONFIG", lab.kubeconfig()))?.refused(&["cannot write", words])?;
        ensure!(!started.exists(), "{output} let an agent start");
    }
    let script = format!(
        "mount -t tmpfs -o size=4k full full; {} svc jira --record full/trace.ntr -o json",
        built("nettrace")?.display()
    );
    let mut command = lab.node(0).command("unshare");
    command.args(["--mount", "sh", "-ec", &script]).current_dir(&lab.master.directory);
    let filled = Run::of(command.env("KUBECONFIG", lab.kubeconfig()))?;
    Answer::from_run(&filled)?.is("healthy")?;
    contains(&filled.stderr, &["No space left", "cut short"])?;

    lab.trace(&format!("svc jira --record {}/whole.ntr", full.display()))?;
    lab.node(0).sh(&format!("gzip {}/whole.ntr", full.display()))?;
    Answer::of(&mut lab.nettrace(&lab.node(0), &format!("explain {}/whole.ntr.gz", full.display()))?)?
        .is("healthy")
        .map(drop)
}

fn terminal(lab: &mut Lab) -> Result<()> {
    const RED: &str = "\x1b[31m";
    let line = format!("{} addr 10.10.0.77:80", built("nettrace")?.display());
    let on_terminal = |no_color: &str| {
        let mut script = lab.node(0).command("script");
        script
            .args(["--quiet", "--return", "--command", &line, "/dev/null"])
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color);
        Run::of(script.env("KUBECONFIG", lab.kubeconfig())).map(|run| run.stdout)
    };
    contains(&on_terminal("")?, &[RED, "waiting for 2 probes", "neighbour-unreachable"])?;
    ensure!(!on_terminal("1")?.contains(RED), "NO_COLOR is ignored");
    let piped = Run::of(&mut lab.nettrace(&lab.node(0), "addr 10.10.0.77:80")?)?;
    ensure!(!piped.stdout.contains('\x1b') && piped.stderr.is_empty(), "{}{}", piped.stdout, piped.stderr);
    Ok(())
}

fn injection(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -m comment --comment \"$(printf 'a\\033[2Jb')\" -j DROP")?;
    let run = Run::of(lab.nettrace_everywhere("svc jira -v")?.env("CLICOLOR_FORCE", "1"))?;
    ensure!(!run.stdout.contains("\x1b[2J"), "the comment reached the terminal");
    contains(&run.stdout, &[r"a\u{1b}[2Jb"])
}
