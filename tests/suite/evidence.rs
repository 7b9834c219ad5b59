//! What is handed on: times, the capture and the page.

use std::{fs, io::BufReader, path::Path, process::Command};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Run, contains},
    lab::Lab,
    system::output,
    traffic::{Sender, during},
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("the_slow_hop_is_named", slow_hop),
    test("tshark_reads_the_capture", capture),
    test("tcpdump_and_tshark_read_an_empty_capture", empty_capture),
    test("chromium_shows_the_page_narrow_and_wide_in_light_and_dark", page),
];

fn slow_hop(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace("svc jira")?;
    let hops = &answer.probe("node/nuc1", "cluster-ip")?.hops;
    let is_timed = |hop: &serde_json::Value| hop["elapsed_us"].is_u64() || hop["wire_round_trip_us"].is_u64();
    ensure!(
        hops.iter().filter(|hop| !is_timed(hop)).count() <= 2
            && hops.iter().any(|hop| hop["wire_round_trip_us"].is_u64()),
        "{hops:#?}"
    );

    // A queue that other traffic keeps full holds each packet for about 100 ms.
    let pod = lab.backend();
    let mut filler = Sender::new(&lab.node(2), 0)?;
    for (netns, device, to, words) in [
        (
            lab.node(2),
            pod.port.as_str(),
            pod.address,
            format!("the queue of {} on nuc3, whose qdisc htb holds", pod.port),
        ),
        (lab.netns("lan"), "port11", lab.world.node_address(0), "the way from nuc".to_owned()),
    ] {
        netns.sh(&format!(
            "tc qdisc add dev {device} root handle 1: htb default 1; tc class add dev {device} parent 1: \
             classid 1:1 htb rate 84800 burst 1 cburst 1 quantum 1500; tc qdisc add dev {device} parent 1:1 \
             pfifo limit 1000"
        ))?;
        let refill = || {
            let backlog = netns.sh(&format!("tc -s -j qdisc show dev {device} root")).unwrap_or_default();
            let queued = serde_json::from_str::<serde_json::Value>(&backlog)
                .ok()
                .and_then(|qdisc| qdisc[0]["qlen"].as_u64());
            (queued.unwrap_or(0)..20).for_each(|_| filler.send((to, 9).into()));
        };
        let answer =
            during(refill, || lab.trace("svc jira --no-full-size --from node/nuc1"))?.is("healthy")?;
        contains(&answer.note("slow-hop")?.summary, &[words])?;
        netns.sh(&format!("tc qdisc del dev {device} root"))?;
    }
    Ok(())
}

fn tshark(file: &Path, filter: &str, fields: &str) -> Result<String> {
    let fields = fields.split(' ').flat_map(|field| ["-e", field]);
    output(Command::new("tshark").args(["-n", "-T", "fields", "-Y", filter, "-r"]).arg(file).args(fields))
}

fn empty_capture(lab: &mut Lab) -> Result<()> {
    let file = lab.master.directory.join("empty.pcapng");
    lab.trace(&format!("watch svc jira --duration 200ms --pcap {}", file.display()))?;
    let by_tcpdump = output(Command::new("tcpdump").args(["-n", "-Z", "root", "-r"]).arg(&file))?;
    ensure!(by_tcpdump.is_empty() && tshark(&file, "frame", "frame.number")?.is_empty(), "{by_tcpdump}");
    Ok(())
}

fn capture(lab: &mut Lab) -> Result<()> {
    lab.add_udp_port()?;
    lab.node(2).sh("iptables-nft -P FORWARD DROP")?;
    let [live, later, recording] =
        ["live.pcapng", "later.pcapng", "trace.ntr"].map(|name| lab.master.directory.join(name));
    let trace = format!("svc jira --udp --pcap {} --record {}", live.display(), recording.display());
    lab.trace(&trace)?;
    let packets = tshark(&live, "ip", "frame.interface_name frame.protocols frame.comment")?;
    contains(
        &packets,
        &[
            "nuc1/eth0\teth:ethertype:ip:udp:",
            "nuc3/flannel.1\teth:ethertype:ip:tcp",
            "nuc1/pod shell-0/eth0",
            "DNAT -> 10.5.124.202:8082 (pod jira-0)",
            "DROPPED FORWARD policy DROP",
        ],
    )?;
    let seconds: f64 = tshark(&live, "frame.number == 1", "frame.time_epoch")?.trim().parse()?;
    ensure!(
        (std::time::UNIX_EPOCH.elapsed()?.as_secs_f64() - seconds).abs() < 600.0,
        "the time is {seconds}"
    );
    let has_payload =
        |file: &Path| anyhow::Ok(fs::read(file)?.windows(8).any(|bytes| bytes == b"\x07cluster"));
    ensure!(!has_payload(&live)?, "the capture holds a payload");

    let explain = |flags: String| {
        Run::of(&mut lab.nettrace(&lab.netns("client"), &format!("explain {} {flags}", recording.display()))?)
    };
    explain(format!("--pcap {}", later.display()))?;
    ensure!(fs::read(&later)? == fs::read(&live)?, "the recording gives another capture");
    explain(format!("--pcap {}", recording.display()))?.refused(&["a file of their own"])?;
    Run::of(&mut lab.nettrace_everywhere("svc jira --pcap /nonexistent/x")?)?
        .refused(&["cannot write /nonexistent/x"])?;
    Run::of(&mut lab.nettrace_everywhere(&format!("svc jria --pcap {}", live.display()))?)?
        .refused(&["Did you mean"])?;
    ensure!(fs::read(&later)? == fs::read(&live)?, "a typo cost the capture");

    lab.trace(&format!("{trace} --payload"))?;
    ensure!(
        has_payload(&live)?
            && tshark(&live, "udp.port == 8082", "frame.len frame.cap_len")?
                .lines()
                .all(|line| line.split_once('\t').is_some_and(|(whole, kept)| whole == kept)),
        "--payload is ignored"
    );
    Ok(())
}

/// The screenshot's first pixel, and how many are plainly red.
fn colours(screenshot: &Path) -> Result<(u8, usize)> {
    let mut image = png::Decoder::new(BufReader::new(fs::File::open(screenshot)?)).read_info()?;
    let mut pixels = vec![0; image.output_buffer_size().context("too large")?];
    let channels = image.next_frame(&mut pixels)?.color_type.samples();
    Ok((pixels[0], pixels.chunks(channels).filter(|pixel| pixel[0] > 180 && pixel[1] < 130).count()))
}

fn page(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -m comment --comment \
                     '</text><script>document.title=1</script><img src=x>' -j DROP")?;
    let [live, later, recording, screenshot] =
        ["live.html", "later.html", "trace.ntr", "page.png"].map(|name| lab.master.directory.join(name));
    lab.trace(&format!("svc jira --html {} --record {}", live.display(), recording.display()))?;
    Run::of(&mut lab.nettrace(
        &lab.netns("client"),
        &format!("explain {} --html {}", recording.display(), later.display()),
    )?)?;
    ensure!(fs::read(&later)? == fs::read(&live)?, "the recording gives another page");

    // In a namespace with no device, the page has nothing but itself.
    let (offline, home) = (lab.add_netns("browser")?, &lab.master.directory);
    let chromium = |flags: &str| {
        let mut command = offline.command("chromium");
        command.args(["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]);
        output(command.args(flags.split(' ')).arg(&live).env("HOME", home))
    };
    for ((scheme, paper), width) in itertools::iproduct!([(1, 240..=255), (0, 0..=40)], [500, 1300]) {
        let dom = chromium(&format!(
            "--blink-settings=preferredColorScheme={scheme} --window-size={width},1100 --dump-dom --screenshot={}",
            screenshot.display()
        ))?;
        contains(
            &dom,
            &[
                "<title>nettrace: wittlesouth/jira</title>",
                "<span class=\"badge\">Broken</span>",
                "<section id=\"finding-1\">",
                "<th>ClusterIP</th>",
                "class=\"failing\"",
                "&lt;script&gt;",
                ">nuc3</text>",
            ],
        )?;
        ensure!(!["<script", "<img", "<link", "url("].iter().any(|outside| dom.contains(outside)), "{dom}");
        let (first, red) = colours(&screenshot)?;
        ensure!(paper.contains(&first) && red > 200, "the paper is {first}, and {red} pixels are red");
    }
    Ok(())
}
