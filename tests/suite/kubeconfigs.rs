//! Certificates, tokens and plugins as kubectl takes them.

use std::fs;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    system::eventually,
};
use serde_json::{Value, json};

use crate::{Test, programs, test};

pub const TESTS: &[Test] = &[
    test("files_as_editors_leave_them", untidy),
    test("what_kubectl_takes_is_taken_and_what_it_refuses_is_refused", as_kubectl),
    test("a_self_signed_server_and_a_version_1_client", old_certificates),
    test("a_plugin_runs_once_and_is_ended_if_it_hangs", plugins),
];

/// The lab's own, with these fields added to its cluster and this as its user.
fn run(lab: &Lab, cluster: &Value, user: &Value, flags: &str) -> Result<Run> {
    let mut config: Value = serde_json::from_slice(&fs::read(lab.kubeconfig())?)?;
    for (key, value) in cluster.as_object().into_iter().flatten() {
        config["clusters"][0]["cluster"][key] = value.clone();
    }
    config["users"][0]["user"] = user.clone();
    let path = lab.master.directory.join("changed.kubeconfig");
    fs::write(&path, config.to_string())?;
    Run::of(lab.nettrace(&lab.node(0), &format!("svc jira -o json {flags}"))?.env("KUBECONFIG", path))
}

fn uses_the_api(run: &Run) -> Result<()> {
    let answer = Answer::from_run(run)?.is("healthy")?;
    ensure!(answer.note("no-api").is_err(), "{}", answer.digest());
    Ok(())
}

fn untidy(lab: &mut Lab) -> Result<()> {
    let (token, directory) = (lab.master.token_of("admin"), &lab.master.directory);
    fs::write(directory.join("token"), format!("{token}\n"))?;
    let wrapped = lab.node(0).sh(&format!("base64 {}/api.crt", directory.display()))?;
    let cluster = json!({"certificate-authority": null, "certificate-authority-data": wrapped});
    uses_the_api(&run(lab, &cluster, &json!({"tokenFile": "token"}), "")?)?;
    let oidc = json!({"auth-provider": {"name": "oidc", "config": {"id-token": token, "client-id": "lab"}}});
    uses_the_api(&run(lab, &json!({"tls-server-name": "", "insecure-skip-tls-verify": true}), &oidc, "")?)?;
    run(lab, &json!({"server": format!("{}:6443", lab.api_address)}), &oidc, "")?
        .refused(&["its server has no scheme"])
}

fn as_kubectl(lab: &mut Lab) -> Result<()> {
    let token = lab.master.token_of("admin");
    let server = format!("    server: https://{}:6443\n", lab.api_address);
    let plain = format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: lab\nclusters:\n- name: lab\n  cluster:\n{server}    \
         certificate-authority: api.crt\n    tls-server-name: kubernetes\n\
         contexts:\n- name: lab\n  context: {{cluster: lab, user: me}}\nusers:\n- \
         name: me\n  user:\n    token: {token}\n"
    );
    let elsewhere = plain.replace(":6443", ":1");
    let taken = [
        ("a repeated key", plain.replace(&server, &format!("    server: https://127.0.0.1:1\n{server}"))),
        ("two files joined by cat", format!("{elsewhere}{plain}")),
        ("a second document", format!("{plain}---\n{elsewhere}---\n[: x")),
        ("a BOM and CRLF", format!("\u{feff}{}", plain.replace('\n', "\r\n"))),
        (
            "empty values",
            format!("{plain}    tokenFile: ''\n    client-key: ''\n    exec: null\npreferences: ~\n"),
        ),
        ("a null entry", format!("{plain}- null\n")),
        ("empty entries", format!("{plain}- user: {{}}\nextensions:\n- name: bare\n")),
        (
            "a context without a cluster",
            plain.replace("contexts:\n", "contexts:\n- {name: new, context: {}}\n"),
        ),
        ("anchors", format!("shared: &shared\n{server}{}", plain.replace(&server, "    <<: *shared\n"))),
    ];
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let taken = taken.map(|(what, text)| (what, text.into_bytes())).into_iter().chain([("UTF-16", utf16)]);

    let (file, empty) = (lab.master.directory.join("edited"), lab.master.directory.join("empty"));
    fs::write(&empty, "# nothing yet\n")?;
    let list = format!("{}::/nonexistent:/dev/null:{}", empty.display(), file.display());
    let both = |text: &[u8]| {
        fs::write(&file, text)?;
        let client = lab.netns("client");
        let mut kubectl = client.command("kubectl");
        kubectl.args(["get", "--raw", "/api/v1/nodes"]).env("HOME", &lab.master.directory);
        let mut nettrace = lab.nettrace(&client, "svc jira --launch --dry-run")?;
        anyhow::Ok((Run::of(kubectl.env("KUBECONFIG", &list))?, Run::of(nettrace.env("KUBECONFIG", &list))?))
    };
    for (what, text) in taken {
        let (kubectl, nettrace) = both(&text)?;
        ensure!(kubectl.status == Some(0), "{what}: {}", kubectl.stderr);
        ensure!(nettrace.stdout.contains(&lab.cluster_ip().to_string()), "{what}: {}", nettrace.stderr);
    }
    for (text, words) in [
        (format!("{plain}- name: me\n"), "two of its users are named me"),
        (format!("{plain}    as-groups: {token}\n"), "where a sequence is expected"),
        (plain.replace("token: ", "token: \""), "not valid YAML at line"),
    ] {
        let (kubectl, nettrace) = both(text.as_bytes())?;
        ensure!(kubectl.status == Some(1) && !nettrace.stderr.contains(&token), "{}", nettrace.stderr);
        nettrace.refused(&[words])?;
    }
    Ok(())
}

/// haproxy stands before the API server, and demands the client's certificate.
fn old_certificates(lab: &mut Lab) -> Result<()> {
    let (directory, netns) = (lab.master.directory.clone(), lab.master.netns.clone());
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
    netns.sh(&format!(
        "cd {}; openssl req -x509 {key} -subj /CN=front -addext subjectAltName=DNS:kubernetes -keyout \
         front.crt.key -out front.crt
         openssl req {key} -subj /CN=old -keyout old.key | openssl x509 -req -CA front.crt -CAkey \
         front.crt.key -out old.crt",
        directory.display()
    ))?;
    let config = "defaults\n timeout client 9s\n timeout server 9s\n timeout connect 9s\nlisten api\n bind \
                  :7443 ssl crt front.crt ca-file front.crt verify required\n server api 127.0.0.1:6443 ssl \
                  verify none\n";
    fs::write(directory.join("front.cfg"), config)?;
    lab.start("front", netns.command("haproxy").arg("-C").arg(&directory).args(["-f", "front.cfg"]))?;
    eventually("haproxy listens", || netns.sh("ss -Hltn sport = 7443 | grep -q ."))?;
    let cluster =
        json!({"server": format!("https://{}:7443", lab.api_address), "certificate-authority": "front.crt"});
    let user = json!({"token": lab.master.token_of("admin"), "client-certificate": "old.crt", "client-key": "old.key"});
    uses_the_api(&run(lab, &cluster, &user, "")?)?;
    let stranger = Answer::from_run(&run(lab, &json!({"server": cluster["server"]}), &user, "")?)?;
    contains(&stranger.note("no-api")?.summary, &["UnknownIssuer"])
}

fn plugins(lab: &mut Lab) -> Result<()> {
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": lab.master.token_of("admin")}});
    let works = format!("echo \"$KUBERNETES_EXEC_INFO\" >>\"$0.runs\"; echo '{credential}'");
    let directory =
        programs(lab, "plugins", &[("works", &works), ("hangs", "sleep 600 & echo $! >\"$0.pid\"; wait")])?;
    let user = |name: &str| json!({"exec": {"apiVersion": version, "command": directory.join(name)}});
    uses_the_api(&run(lab, &json!({}), &user("works"), "")?)?;
    let runs = fs::read_to_string(directory.join("works.runs"))?;
    ensure!(runs.lines().count() == 1 && runs.contains(r#""interactive":false"#), "{runs}");

    contains(
        &run(lab, &json!({}), &user("hangs"), "--setup-timeout 3s")?.stdout,
        &["did not finish within --setup-timeout"],
    )?;
    let status = format!("/proc/{}/status", fs::read_to_string(directory.join("hangs.pid"))?.trim());
    eventually("the plugin's child has ended", || {
        ensure!(!fs::read_to_string(&status).is_ok_and(|status| !status.contains("zombie")));
        Ok(())
    })
}
