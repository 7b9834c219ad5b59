//! Each command, healthy and broken, against a healthy `svc` and against the baseline.

use std::path::Path;

use anyhow::Result;

use super::{Target, baseline, installed, ratios, report, time_to_answer::seconds};
use crate::{
    lab::{Lab, SHOP},
    sandbox::with_large_lab,
    scenarios::ingress::URL,
    system::built,
    world::{Mode, World},
};

const HEALTHY: &str = "Healthy";
const SERVICE: &str = "svc jira";

/// A change to the lab.
type Change = fn(&mut Lab) -> Result<()>;

struct Case {
    name: &'static str,
    /// For each round.
    arguments: fn(&Lab, u8) -> String,
    expected: &'static str,
    break_it: Change,
    mend: Change,
    against_service: Target,
    against_baseline: Target,
}

const fn healthy(name: &'static str, arguments: fn(&Lab, u8) -> String, against_service: Target) -> Case {
    Case {
        name,
        arguments,
        expected: HEALTHY,
        break_it: |_| Ok(()),
        mend: |_| Ok(()),
        against_service,
        against_baseline: Target::None,
    }
}

const fn silent(name: &'static str, arguments: fn(&Lab, u8) -> String, expected: &'static str) -> Case {
    Case { expected, ..healthy(name, arguments, Target::AtMost(2.5)) }
}

const CASES: [Case; 13] = [
    healthy("svc", |_, _| SERVICE.to_owned(), Target::None),
    healthy("pod", |_, _| "pod jira-0:8082".to_owned(), Target::None),
    healthy("addr", |lab, _| format!("addr {}:80", lab.world.far()), Target::None),
    healthy("dns", |_, _| format!("dns {SHOP}"), Target::AtMost(1.3)),
    healthy("request", |_, _| format!("request {URL}"), Target::AtMost(1.3)),
    healthy("check", |_, _| "check".to_owned(), Target::AtMost(1.3)),
    Case {
        against_baseline: Target::AtMost(0.35),
        ..healthy("--count 200", |_, _| format!("{SERVICE} --from pod/shell-0 --count 200"), Target::None)
    },
    Case {
        expected: "[firewall]",
        break_it: |lab| lab.node(2).sh("iptables-nft -I FORWARD -p tcp -j DROP").map(drop),
        mend: |lab| lab.node(2).sh("iptables-nft -D FORWARD -p tcp -j DROP").map(drop),
        ..healthy("a firewall drop", |_, _| SERVICE.to_owned(), Target::None)
    },
    Case {
        break_it: block_overlay,
        mend: Lab::clear_lan_rules,
        ..silent("lost between nodes", |_, _| SERVICE.to_owned(), "[lost-between-nodes]")
    },
    Case {
        break_it: block_overlay,
        mend: Lab::clear_lan_rules,
        against_service: Target::None,
        ..silent("the same, by check", |_, _| "check".to_owned(), "[lost-between-nodes]")
    },
    Case {
        break_it: |lab| lab.rule_in_gateway(&format!("ip daddr {} drop", lab.world.far())),
        mend: Lab::clear_gateway_rules,
        ..silent("blocked outside", |lab, _| format!("addr {}:80", lab.world.far()), "[blocked-outside]")
    },
    // The kernel remembers an address that has failed.
    silent(
        "unanswered ARP",
        |lab, run| format!("addr {}:443", lab.world.on_lan(120 + run % 70)),
        "[neighbour-unreachable]",
    ),
    Case {
        break_it: |lab| lab.rule_in_gateway("meta l4proto { tcp, udp } th dport 53 drop"),
        mend: Lab::clear_gateway_rules,
        // CoreDNS remembers a name that it has resolved.
        ..silent(
            "a silent DNS upstream",
            |_, run| format!("dns {run}.{SHOP} --from pod/app-0"),
            "[dns-upstream]",
        )
    },
];

fn block_overlay(lab: &mut Lab) -> Result<()> {
    lab.rule_in_lan(&format!("ip daddr {} {} drop", lab.world.node_address(2), lab.world.outer_packets().0))
}

pub fn run(nodes: u8, rounds: u16) -> Result<()> {
    let world = World::jira(Mode::IptablesNft).with_dns();
    with_large_lab(if nodes > 3 { world.grown_to(nodes) } else { world }, |lab| {
        lab.add_working_ingress()?;
        lab.serve_kubelets()?;
        println!("On {nodes} nodes, until the answer:");
        CASES.iter().try_for_each(|case| case.measure(lab, rounds))
    })
}

impl Case {
    /// In each round: a healthy `svc`, this case, and the baseline in this case.
    fn measure(&self, lab: &mut Lab, rounds: u16) -> Result<()> {
        let (program, old) = (built("nettrace")?, baseline()?);
        let (mut service, mut now, mut before) = (Vec::new(), Vec::new(), Vec::new());
        for round in 0..rounds {
            service.push(seconds(installed(lab, &program, SERVICE), HEALTHY)?);
            (self.break_it)(lab)?;
            let time = |program: &Path, run: u16| {
                seconds(installed(lab, program, &(self.arguments)(lab, run.to_le_bytes()[0])), self.expected)
            };
            now.push(time(&program, 2 * round)?);
            before.push(time(&old, 2 * round + 1)?);
            (self.mend)(lab)?;
        }
        report(self.name, &now, " s", &Target::None);
        report("  against a healthy svc", &ratios(&now, &service), " times", &self.against_service);
        report("  against the baseline", &ratios(&now, &before), " times", &self.against_baseline);
        Ok(())
    }
}
