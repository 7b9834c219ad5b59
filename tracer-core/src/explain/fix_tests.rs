//! What the commands of a fix edit, and whom they let in.

use itertools::Itertools as _;
use serde_json::{Value, json};

use super::{Diagnosis, Finding};
use crate::{
    fixture::{CLUSTER_IP, Fixture, WEB, namespace},
    model::{AttachedProgram, DeviceHooks, Fact, Policy, ProgramAttachment, Query},
    recording,
    report::Answer,
};

const TO_WEB: &str = "-d 10.1.2.2/32 -p tcp --dport 8080";

fn only_finding(fixture: &Fixture) -> Finding {
    Diagnosis::of(&fixture.recording).unwrap().findings.into_iter().exactly_one().unwrap()
}

fn commands(finding: &Finding) -> Vec<&str> {
    finding.commands.iter().map(super::fix_command::FixCommand::run).collect()
}

#[track_caller]
fn assert_withheld(finding: &Finding, reason: &str) {
    assert!(finding.commands.is_empty() && finding.advice.contains(reason), "{finding:#?}");
}

/// The finding for a rule on b that drops the named pod's call.
fn dropping_named_pod(chain: &str, rule: &str) -> Finding {
    let mut fixture = Fixture::with_networks();
    fixture.probe("client", WEB).requested().crosses_to_b().dropped_by("filter", chain, rule).times_out();
    only_finding(&fixture)
}

#[test]
fn a_named_client_is_the_only_one_admitted() {
    let finding = dropping_named_pod("FORWARD", &format!("{TO_WEB} -j DROP"));
    assert_eq!(
        json!(finding.commands),
        json!([{
            "node": "b",
            "run": format!("iptables -I FORWARD 1 -s 10.1.1.2/32 {TO_WEB} -j ACCEPT"),
            "opens": "TCP port 8080 of 10.1.2.2 to pod/default/client (10.1.1.2)",
        }])
    );
}

#[test]
fn a_masqueraded_client_gets_no_command() {
    let mut fixture = Fixture::with_networks();
    let on_a = fixture.probe("client", WEB).requested().leaves("eth0").enters("a", "veth0");
    let on_b = on_a.snat("10.0.0.1:50000").leaves("eth0").enters("b", "eth0");
    on_b.dropped_by("filter", "FORWARD", "-j DROP").times_out();
    assert_withheld(&only_finding(&fixture), "masquerades it");
}

#[test]
fn a_named_node_gets_no_command_if_outside_clients_share_its_address() {
    let mut fixture = Fixture::with_networks();
    fixture.probe("a", WEB).requested().crosses_to_b().dropped_by("filter", "FORWARD", "-j DROP").times_out();
    assert_withheld(&only_finding(&fixture), "outside clients");
    fixture.service().ports[0].node_port = None;
    assert!(
        only_finding(&fixture).advice.ends_with("to node/a (10.0.0.1) and any client that a masquerades.")
    );
}

#[test]
fn a_deliberate_rule_is_not_opened_to_the_whole_cluster() {
    for rule in ["-m comment --comment quarantine -j DROP", "! -s 10.1.1.7/32 -j DROP"] {
        let mut fixture = Fixture::with_networks();
        fixture
            .probe("a", CLUSTER_IP)
            .dnat(WEB)
            .crosses_to_b()
            .dropped_by("filter", "FORWARD", rule)
            .times_out();
        assert_withheld(&only_finding(&fixture), "Name a client with --from");
    }
}

#[test]
fn the_chain_of_a_program_that_is_no_data_plane_is_not_edited() {
    assert_withheld(&dropping_named_pod("f2b-sshd", "-j DROP"), "fail2ban owns it");
}

#[test]
fn only_a_program_that_nobody_owns_is_removed() {
    let redirected_by = |name: &str| {
        let mut fixture = Fixture::with_networks();
        let attachment = ProgramAttachment::Filter { priority: 1, handle: 1 };
        let program = AttachedProgram { id: None, name: name.to_owned(), egress: false, attachment };
        let hooks = DeviceHooks { programs: vec![program], ..DeviceHooks::default() };
        fixture.fact(
            "b",
            Query::Device { netns: namespace("b").1, name: "eth0".to_owned() },
            Fact::Device(hooks),
        );
        fixture.probe("a", WEB).crosses_to_b().freed_in("skb_do_redirect").times_out();
        only_finding(&fixture)
    };
    assert_eq!(commands(&redirected_by("steer")), ["tc filter del dev eth0 ingress pref 1 handle 1 bpf"]);
    for (name, owner) in
        [("cil_from_netdev", "Cilium"), ("bpf_overlay.o", "Cilium"), ("calico_tc_main", "Calico")]
    {
        let finding = redirected_by(name);
        assert_withheld(&finding, &format!("{owner} owns it"));
        assert!(!finding.advice.contains("remove it"), "{}", finding.advice);
    }
}

/// A policy with this selector shuts the named pod out.
fn isolated_by(selector: &Value, manager: Option<&str>) -> Fixture {
    let mut fixture = Fixture::with_networks();
    fixture.setup().subject.cluster.policies.push(Policy {
        namespace: "default".to_owned(),
        name: "deny".to_owned(),
        spec: serde_json::from_value(json!({"podSelector": selector, "policyTypes": ["Ingress"]})).unwrap(),
        manager: manager.map(str::to_owned),
    });
    let walk = fixture.probe("client", WEB).requested().crosses_to_b();
    walk.dropped_by("filter", "cali-tw-veth0", "-j DROP").times_out();
    fixture
}

#[test]
fn a_policy_is_patched_only_if_it_is_unowned_and_selects_just_that_workload() {
    let web = json!({"matchLabels": {"app": "web"}});
    let patched = only_finding(&isolated_by(&web, None));
    assert!(commands(&patched)[0].contains("patch networkpolicy deny"));
    for fixture in [isolated_by(&json!({}), None), isolated_by(&web, Some("Tenant shop"))] {
        let finding = only_finding(&fixture);
        let words = shlex::split(commands(&finding)[0]).unwrap();
        assert_eq!(words[3..], ["|", "kubectl", "-n", "default", "create", "-f", "-"]);
        let created: Value = serde_json::from_str(&words[2]).unwrap();
        assert_eq!(created["spec"]["podSelector"], web);
        assert_eq!(finding.commands[0].opens(), patched.commands[0].opens());
    }
}

#[test]
fn a_pod_without_labels_does_not_get_its_namespace_admitted() {
    let mut fixture = isolated_by(&json!({"matchLabels": {"app": "web"}}), None);
    fixture.setup().subject.cluster.pods[0].labels.clear();
    assert_withheld(&only_finding(&fixture), "whole namespace");
}

#[test]
fn an_object_with_a_controller_is_not_patched() {
    let (_, text) = crate::samples::all().find(|(name, _)| name == "no-endpoints-selector").unwrap();
    let mut fixture = Fixture { recording: recording::format::read(text.as_bytes()).unwrap() };
    assert!(commands(&only_finding(&fixture))[0].contains("patch service"));
    fixture.service().manager = Some("Database shop".to_owned());
    assert_withheld(&only_finding(&fixture), "Database shop owns it");
}

/// Parts of the names that controllers give their chains, tables and programs.
const OWNED: [&str; 9] = [
    "KUBE-",
    "kube-proxy ",
    "cali-",
    "CILIUM_",
    "cil_",
    "FLANNEL-",
    "ufw-",
    "inet firewalld",
    "DOCKER-ISOLATION",
];
/// Words of the commands that let someone in.
const ADMITTING: [&str; 7] =
    ["ACCEPT", " accept", " allow ", "networkpolic", "NetworkPolicy", "tc filter del", "xdp off"];
/// Words of the commands that change something.
const CHANGING: [&str; 13] =
    ["-A", "-D", "-F", "-I", "-w", "add", "allow", "apply", "del", "insert", "patch", "replace", "set"];

/// This reads the commands' text, and so does not rely on what the causes declare.
#[test]
fn no_command_of_any_sample_edits_what_is_owned_or_admits_unannounced() {
    let mut openings = 0;
    for (name, text) in crate::samples::all() {
        let recording = recording::format::read(text.as_bytes()).unwrap();
        for finding in Answer::of(&recording).unwrap().findings() {
            for command in &finding.commands {
                let run = command.run();
                let is_restart = run.contains(" delete pod ") || run.starts_with("pkill");
                assert!(is_restart || !OWNED.iter().any(|owned| run.contains(owned)), "{name}: {run}");
                if ADMITTING.iter().any(|word| run.contains(word)) {
                    assert!(
                        !command.opens().is_empty() && finding.advice.contains("This opens"),
                        "{name}: {run}"
                    );
                    openings += 1;
                }
                if run.ends_with("-j ACCEPT") {
                    let client = if run.contains("--sport") { " -d " } else { " -s " };
                    assert!(run.contains(client) || run.contains("--ctorig"), "{name} admits anyone: {run}");
                    assert!(run.contains(" -p "), "{name} opens every port: {run}");
                }
            }
            for quoted in finding.advice.split('`').skip(1).step_by(2) {
                let changes = quoted.split(' ').any(|word| CHANGING.contains(&word));
                assert!(
                    !changes || quoted.contains(" get "),
                    "{name} hides a command in its prose: {quoted}"
                );
            }
        }
    }
    assert!(openings > 20, "only {openings} commands let anyone in");
}
