//! `policy`: proposed policies against the connections that were seen.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_lab::{
    answer::{Run, contains},
    client::Client,
    lab::Lab,
    monitors::{Monitors, Past},
    traffic::during,
};
use serde_json::json;

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("the_calls_that_it_lists_are_those_that_fail_once_it_is_applied", monitored),
    test("without_monitors_it_observes", unmonitored),
    test("a_file_is_read_as_people_save_it", files),
];

/// It admits the pods of this app to the Service's.
fn admitting(app: &str) -> String {
    format!(
        "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {{name: guard, namespace: wittlesouth}}\n\
         spec:\n  podSelector: {{matchLabels: {{app: jira}}}}\n  \
         ingress:\n  - from:\n    - podSelector: {{matchLabels: {{app: {app}}}}}\n"
    )
}

fn saved(lab: &Lab, text: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = lab.master.directory.join("policy.yaml");
    Ok(std::fs::write(&path, text).map(|()| path)?)
}

fn preview(lab: &Lab, monitors: &Monitors, text: impl AsRef<[u8]>, flags: &str) -> Result<Past> {
    let arguments = format!("policy -f {} {flags}", saved(lab, text)?.display());
    Past::of(&mut lab.recorded(monitors.command(lab, &arguments)?))
}

fn has_cuts(past: &Past, expected: &[&str]) -> Result<()> {
    let cuts = past.list("cuts").iter().map(|cut| format!("{} {}:{}", cut["from"], cut["to"], cut["port"]));
    ensure!(cuts.map(|cut| cut.replace('"', "")).sorted().eq(expected.iter().copied()), "{:#}", past.fields);
    Ok(())
}

const OF_SHELL: &str = "pod/wittlesouth/shell-0 pod/wittlesouth/jira-0:8082";

fn monitored(lab: &mut Lab) -> Result<()> {
    let friend = lab.add_pod("friend-0", 1, 60, "friend")?;
    let monitors = Monitors::everywhere(lab, "")?;
    let [stranger, friend] = [lab.shell_pod(0), friend].map(|pod| Client::new(&pod.netns, lab.cluster_ip()));
    stranger.check().and(friend.check())?;
    monitors.settle();
    let past = preview(lab, &monitors, admitting("friend"), "")?;
    has_cuts(&past, &[OF_SHELL])?;
    ensure!(past.fields["kept"] == 1 && past.fields["cuts"][0]["connections"] == 16, "{:#}", past.fields);
    past.answer.only("network-policy")?;
    let both = admitting("friend") + "    - podSelector: {matchLabels: {app: shell}}\n";
    contains(&preview(lab, &monitors, both, "")?.answer.is("healthy")?.digest(), &["The record covers"])?;
    let in_force = lab.master.request("GET", &lab.policies_path(), None)?;
    ensure!(in_force["items"] == json!([]), "it has applied {in_force}");

    lab.guard_service(&json!([{"from": [{"podSelector": {"matchLabels": {"app": "friend"}}}]}]))?;
    ensure!(stranger.once().check().is_err(), "the call that it listed works");
    friend.check()
}

fn unmonitored(lab: &mut Lab) -> Result<()> {
    let (none, client) = (Monitors::of(lab), Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once());
    let quiet = preview(lab, &none, admitting("friend"), "--duration 1")?.answer.is("inconclusive")?;
    contains(&quiet.digest(), &["No connection was seen"])?;
    let past = during(|| drop(client.check()), || preview(lab, &none, admitting("friend"), "--duration 2"))?;
    has_cuts(&past, &[OF_SHELL])
}

fn files(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "")?;
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).check()?;
    monitors.settle();
    let others = "kind: ConfigMap\nmetadata: {name: settings}\n---\n# nothing\n---\n";
    let from_windows = format!("\u{feff}{others}{}", admitting("friend")).replace('\n', "\r\n");
    has_cuts(&preview(lab, &monitors, &from_windows, "")?, &[OF_SHELL])?;
    let from_powershell: Vec<u8> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    has_cuts(&preview(lab, &monitors, from_powershell, "")?, &[OF_SHELL])?;

    let cilium = "---\napiVersion: cilium.io/v2\nkind: CiliumNetworkPolicy\nmetadata: {name: more}\n";
    let partly = preview(lab, &monitors, admitting("shell") + cilium, "")?.answer.is("inconclusive")?;
    contains(&partly.digest(), &["Not evaluated", "CiliumNetworkPolicy more"])?;

    for (text, words) in [
        (
            admitting("shell").replace("- podSelector", "- podselector"),
            "no field spec.ingress[0].from[0].podselector",
        ),
        (admitting("shell") + "    ports: [{port: '8082'}]\n", "must be written without quotes"),
        (others.to_owned(), "it has no NetworkPolicy"),
        ("kind: Secret\ndata: [hunter2\n".to_owned(), "line "),
    ] {
        let run =
            Run::of(&mut monitors.command(lab, &format!("policy -f {}", saved(lab, text)?.display()))?)?;
        run.refused(&[words])?;
        ensure!(!run.stderr.contains("hunter2"), "{}", run.stderr);
    }
    Ok(())
}
