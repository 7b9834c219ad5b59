//! How long a probe is waited for. What is slow is never called dead, and what is known is not waited out.

use std::{fs, os::unix::process::CommandExt as _, process::Stdio, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run},
    lab::{Lab, SHOP},
    world::World,
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("a_node_behind_a_slow_link_is_healthy", slow_node),
    test("a_slow_outside_host_and_a_slow_upstream_are_healthy", slow_outside).with_dns(),
    test("a_starved_machine_calls_no_slow_link_dead", starved),
    test("a_control_follows_the_probes_that_a_tunnel_loses", blocked_tunnel),
    test("a_blocked_tunnel_behind_a_slow_link_is_still_named", blocked_and_slow),
];

/// Each way.
const DELAY_MS: u64 = 300;
/// Each round of probes takes a round trip.
const SERVICE: &str = "svc jira --timeout 60";

fn slow_down_server(lab: &mut Lab) -> Result<()> {
    lab.slow_down(("switch", &format!("port{}", World::node_host(2))), DELAY_MS)
}

fn block_tunnel(lab: &Lab) -> Result<()> {
    lab.rule_in_lan(&format!("ip daddr {} {} drop", lab.world.node_address(2), lab.world.outer_packets().0))
}

fn slow_node(lab: &mut Lab) -> Result<()> {
    slow_down_server(lab)?;
    lab.trace(SERVICE)?.is("healthy")?;
    // ARP then takes a round trip too.
    lab.node(0).sh("ip neigh flush dev eth0")?;
    lab.trace(&format!("{SERVICE} --from pod/shell-0"))?.is("healthy").map(drop)
}

fn slow_outside(lab: &mut Lab) -> Result<()> {
    ["far", "upstream"].into_iter().try_for_each(|port| lab.slow_down(("outside", port), DELAY_MS))?;
    // The gateway learns their MACs.
    lab.netns("lan").sh(&format!("ping -c 1 {}; ping -c 1 {}", lab.world.far(), lab.world.upstream))?;
    for target in [format!("addr {}:80", lab.world.far()), format!("dns {SHOP}")] {
        lab.trace(&format!("{target} --from pod/app-0 --timeout 60"))?.is("healthy")?;
    }
    Ok(())
}

/// The collector and its agents get a processor for a sixth of the time.
fn starved(lab: &mut Lab) -> Result<()> {
    slow_down_server(lab)?;
    let printed = lab.master.directory.join("printed");
    let mut command =
        lab.nettrace_everywhere("svc jira --from pod/shell-0 --timeout 120 --setup-timeout 120 -o json")?;
    let mut trace =
        command.process_group(0).stdout(fs::File::create(&printed)?).stderr(Stdio::null()).spawn()?;
    let group = Pid::from_raw(trace.id().cast_signed());
    let status = loop {
        for (signal, milliseconds) in [(Signal::SIGSTOP, 250), (Signal::SIGCONT, 50)] {
            killpg(group, signal)?;
            sleep(Duration::from_millis(milliseconds));
        }
        if let Some(status) = trace.try_wait()? {
            break status.code();
        }
    };
    let run = Run { status, stdout: fs::read_to_string(printed)?, stderr: String::new() };
    Answer::from_run(&run)?.is("healthy").map(drop)
}

fn blocked_tunnel(lab: &mut Lab) -> Result<()> {
    block_tunnel(lab)?;
    let file = lab.master.directory.join("blocked.ntr");
    lab.trace(&format!("{SERVICE} --record {}", file.display()))?.only("lost-between-nodes")?;
    ensure!(fs::read_to_string(file)?.contains(r#""aim":"control""#), "no control followed the lost probes");
    Ok(())
}

fn blocked_and_slow(lab: &mut Lab) -> Result<()> {
    slow_down_server(lab)?;
    block_tunnel(lab)?;
    lab.trace(SERVICE)?.only("lost-between-nodes").map(drop)
}
