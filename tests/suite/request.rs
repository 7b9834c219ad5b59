//! Real requests: what they send, where they stop, and what they keep to themselves.

use std::fs;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::{Lab, SHOP},
    system::eventually,
};

use crate::{Test, as_nobody, test};

pub const TESTS: &[Test] = &[
    test("no_secret_and_no_body_reaches_any_output", secrets).with_dns(),
    test("a_marked_secret_is_in_no_output_and_no_dns_query", marked_secrets).with_dns(),
    test("backends_get_the_secrets_only_on_request", backends),
    test("what_curl_takes_is_healthy", like_curl),
    test("it_ends_at_a_redirect_the_cap_or_the_time_out", endings),
    test("a_rule_that_drops_large_replies_is_named", large_replies),
    test("a_certificate_that_is_its_own_authority", self_signed).with_dns(),
    test("bad_input_is_refused_with_the_reason", bad_input),
];

const JIRA: &str = "http://100.64.148.66:8082/";

fn answering(lab: &mut Lab, answer: &str, flags: &str) -> Result<Answer> {
    let pod = lab.backend();
    lab.serve(&pod.name, &pod.netns, &format!("--http 0.0.0.0:8082 --answer {answer}"))?;
    lab.trace(&format!("request {JIRA} --from pod/shell-0 {flags}"))
}

fn secrets(lab: &mut Lab) -> Result<()> {
    lab.serve("far", &lab.netns("far"), "--http 0.0.0.0:80")?;
    let files = ["ntr", "pcapng", "html"].map(|end| lab.master.directory.join(format!("request.{end}")));
    let [record, pcap, html] = files.each_ref().map(|path| path.display());
    let url = format!("'http://ann:hunter2@{SHOP}/Cart?key=hunter2' -H 'X-Token: hunter2'");
    let arguments =
        format!("request {url} --from pod/app-0 -v --debug --record {record} --pcap {pcap} --html {html}");
    let run = Run::of(&mut lab.nettrace_everywhere(&arguments)?)?;
    contains(&run.stdout, &["Healthy", "http://shop.example/Cart", "200"])
        .map_err(|error| error.context(run.stderr.clone()))?;
    contains(
        &fs::read_to_string(lab.log("far"))?,
        &["GET /Cart?key=hunter2", "x-token: hunter2", "Basic YW5uOmh1bnRlcjI="],
    )?;

    let unprivileged = Run::of(&mut as_nobody(
        lab,
        &lab.node(0),
        "request http://ann:hunter2@shop.example/?hunter2 -HX:hunter2",
    )?)?;
    contains(&unprivileged.stdout, &["sudo", "SECRET"])?;
    let written = files
        .iter()
        .map(|path| Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
        .collect::<Result<Vec<String>>>()?;
    for text in written.iter().chain([&run.stdout, &run.stderr, &unprivileged.stdout, &unprivileged.stderr]) {
        ensure!(
            !["hunter2", "YW5uOmh1bnRlcjI", "........"].iter().any(|secret| text.contains(secret)),
            "{text}"
        );
    }
    Ok(())
}

fn marked_secrets(lab: &mut Lab) -> Result<()> {
    const FORMS: [&str; 16] = [
        "request 'http://ann:$@shop.example/?t=$#$'",
        "request 'http://$@shop.example/' -H 'X-Token: $'",
        "request shop.example -H X-Token: '$'",
        "request --expect 'http://ann:$@shop.example/'",
        "addr 'ann:$@shop.example:80'",
        "'shop.example:80/a?t=$'",
        "'host=db password=$'",
        "addr host=db 'password=$'",
        "'app:$@tcp(db.prod:5432)/shop'",
        "dns 'postgres://app:$@db.prod/shop'",
        "svc 'jdbc:postgresql://db.prod/shop?password=$'",
        "pod 'ann:$@jira-0'",
        "ingress 'front?t=$'",
        "svc jira --from 'http://ann:$@shop.example/'",
        "explain 'http://ann:$@shop.example/'",
        "wach 'http://ann:$@shop.example/'",
    ];
    lab.serve("far", &lab.netns("far"), "--http 0.0.0.0:80")?;
    let record = lab.master.directory.join("marked.ntr");
    let mut random = fastrand::Rng::with_seed(1);
    for form in FORMS {
        let awkward = random.choice("/?#@:; ^{ä".chars().collect::<Vec<char>>()).unwrap_or('/');
        for secret in ["ZqMark".to_owned(), format!("ZqMark{awkward}ZqMark")] {
            let typed = form.replace('$', &secret);
            let arguments =
                format!("{typed} --nodes nuc1 --from pod/app-0 --debug --record {}", record.display());
            let run = Run::of(&mut lab.nettrace_everywhere(&arguments)?)?;
            let shown = [run.stdout, run.stderr, fs::read_to_string(&record).unwrap_or_default()].concat();
            ensure!(!shown.to_lowercase().contains("zqmark"), "{typed} shows it: {shown}");
        }
    }
    let mut queries = fs::read_to_string(lab.log("upstream"))?;
    for replica in lab.replicas() {
        queries += &lab.container_log(&replica.name)?;
    }
    contains(&queries, &["shop.example.wittlesouth.svc", "db.prod"])?;
    ensure!(!queries.to_lowercase().contains("zqmark"), "{queries}");
    contains(&fs::read_to_string(lab.log("far"))?, &["GET /?t=ZqMark ", "x-token: ZqMark"])
}

fn backends(lab: &mut Lab) -> Result<()> {
    let flags = "-H 'Authorization: hunter2' --expect 200";
    let with_secret =
        |lab: &Lab| Ok::<_, anyhow::Error>(fs::read_to_string(lab.log("jira-0"))?.matches("hunter2").count());
    let answer = answering(lab, "guarded", flags)?.is("healthy")?;
    answer.note("secrets-withheld")?;
    ensure!(answer.step("10.5.124.202:8082", "http")?.status == Some(401), "{:#?}", answer.requests);
    ensure!(with_secret(lab)? == 1, "only the client's own request has it");

    let answer = lab
        .trace(&format!("request {JIRA} --from pod/shell-0 {flags} --secrets-to-backends"))?
        .is("healthy")?;
    ensure!(answer.step("10.5.124.202:8082", "http")?.status == Some(200), "{:#?}", answer.requests);

    let answer = lab.trace(&format!("request {JIRA} {flags}"))?.is("healthy")?;
    let senders =
        answer.requests.iter().filter(|request| request.steps.iter().any(|step| step.status == Some(200)));
    let senders: Vec<&str> = senders.map(|request| request.from.as_str()).collect();
    ensure!(
        senders == ["node/nuc1", "node/nuc2", "node/nuc3"],
        "a pod that nobody named got it: {senders:?}"
    );

    contains(&answering(lab, "unavailable", flags)?.only("http-error")?.summary, &["jira-0", "answers 503"])
}

fn like_curl(lab: &mut Lab) -> Result<()> {
    answering(lab, "odd-headers", "")?.is("healthy")?;
    lab.shell_pod(0).netns.sh(&format!("curl --fail --silent {JIRA}"))?;
    let answer = answering(lab, "download", "--timeout 8")?.is("healthy")?;
    contains(&answer.note("long-body")?.summary, &["still arriving"])?;
    contains(
        &answering(lab, "stall", "--timeout 6")?.only("http-error")?.summary,
        &["stops after 10000 bytes"],
    )
}

fn endings(lab: &mut Lab) -> Result<()> {
    let answer = answering(lab, "redirect", "")?.is("healthy")?;
    contains(&answer.note("redirect")?.summary, &["302"])?;
    ensure!(!fs::read_to_string(lab.log("jira-0"))?.contains("GET /elsewhere"), "it followed the redirect");
    contains(
        &answering(lab, "redirect", "--expect 200")?.only("http-error")?.summary,
        &["answers 302, and 200 is expected"],
    )?;

    answering(lab, "page", "--head")?.is("healthy")?;
    contains(&fs::read_to_string(lab.log("jira-0"))?, &["HEAD / "])?;

    let answer = answering(lab, "flood", "")?.is("healthy")?;
    ensure!(answer.step(JIRA, "http")?.bytes == Some(1 << 20), "{:#?}", answer.requests);
    contains(
        &answering(lab, "trickle", "--timeout 4")?.is("healthy")?.note("long-body")?.summary,
        &["had not ended"],
    )
}

fn large_replies(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    lab.serve(&pod.name, &pod.netns, "--http 0.0.0.0:8082")?;
    lab.node(2).sh("iptables-nft -I FORWARD -p tcp --sport 8082 ! --syn -m length --length 1000: -m \
                     comment --comment small -j DROP")?;
    let answer = lab.trace(&format!("request {JIRA} --from pod/shell-0 --timeout 8"))?;
    contains(&answer.only("firewall")?.text(), &["On nuc3", "replies from", "small"])
}

fn self_signed(lab: &mut Lab) -> Result<()> {
    let path = lab.master.directory.join("own").display().to_string();
    lab.netns("client").sh(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=own -addext \
         subjectAltName=DNS:{SHOP} -keyout {path}.key -out {path}.crt; cat {path}.key {path}.crt | sed \
         's/$/\\r/' >{path}.pem"
    ))?;
    lab.serve("far", &lab.netns("far"), &format!("--tcp 0.0.0.0:80 --tls 0.0.0.0:443 --certificate {path}"))?;
    let trace = |arguments: String| lab.trace(&format!("request {arguments} --from here"));
    trace(format!("https://{SHOP} --cacert {path}.pem"))?.is("healthy")?;
    for (arguments, words) in [
        (format!("https://{SHOP}"), "no trusted authority"),
        (format!("https://{} --cacert {path}.pem", lab.world.far()), "is for shop.example"),
        (format!("https://{SHOP}:80"), "not TLS"),
    ] {
        contains(&trace(arguments)?.only("tls")?.summary, &[words])?;
    }

    for (port, version) in [(8443, "-tls1_3"), (8444, "-tls1_2")] {
        let flags =
            format!("s_server -www -Verify 1 {version} -accept {port} -cert {path}.crt -key {path}.key");
        lab.start(version, lab.netns("far").command("openssl").args(flags.split(' ')))?;
        let url = format!("https://{}:{port} --insecure", lab.world.far());
        let with_certificate = format!("curl -sS --cert {path}.crt --key {path}.key {url}");
        eventually("a client with a certificate is served", || lab.netns("client").sh(&with_certificate))?;
        let answer = lab.trace(&format!("request {url} --from here"))?.is("inconclusive")?;
        contains(&answer.note("inconclusive")?.summary, &["asks for a client certificate"])?;
    }
    Ok(())
}

fn bad_input(lab: &mut Lab) -> Result<()> {
    for (arguments, words) in [
        ("redis://db:6379", "only http://"),
        ("a.example --expect ok", "not a status code"),
        ("a.example -H 'hunter2'", "header 1 is not of the form"),
        ("a.example --cacert /etc/hosts", "no certificate in PEM"),
        ("a.example --cacert /dev/zero", "larger than the limit"),
        ("a.example --payload", "keeps no body"),
    ] {
        let run = Run::of(&mut lab.nettrace_everywhere(&format!("request {arguments}"))?)?;
        run.refused(&[words])?;
        ensure!(!run.stderr.contains("hunter2"), "{}", run.stderr);
    }
    Ok(())
}
