//! Traces on a node that has no BTF, and so no tracepoints.

use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    scenario::{Fault, Scenario},
    scenarios::founding_a,
};

use crate::{Test, test};

pub const TESTS: &[Test] =
    &[test("btf_from_a_file_is_used_only_if_it_fits", btf_file).shaped(founding_a::SCENARIO.shape)];

pub fn without_btf(lab: &Lab, arguments: &str) -> Result<Command> {
    let mut command = lab.nettrace(&lab.netns("client"), arguments)?;
    let hide = r#"unshare --mount sh -ec 'mount -t tmpfs empty /sys/kernel/btf; exec "$@"' sh"#;
    command.args(["--via", &format!("{} {hide}", lab.via())]);
    Ok(command)
}

/// A founding case must have all of its evidence.
pub fn founding(lab: &mut Lab, scenario: &Scenario) -> Result<()> {
    let fault = (scenario.break_it)(lab)?;
    fault.check(&trace(lab, scenario, &fault)?)
}

pub fn variant(lab: &mut Lab, scenario: &Scenario, fault: &Fault) -> Result<()> {
    scenario.reduced.check(lab, fault, &trace(lab, scenario, fault)?).context("without BTF")
}

fn trace(lab: &Lab, scenario: &Scenario, fault: &Fault) -> Result<Answer> {
    fault.prove()?;
    let answer = lab.answer(without_btf(lab, &fault.arguments(lab))?)?;
    lab.keep_recording(&format!("reduced-{}", scenario.name))?;
    contains(&answer.note("hook-unavailable")?.summary, &["is reduced", "no BTF"])?;
    Ok(answer)
}

fn btf_file(lab: &mut Lab) -> Result<()> {
    let fault = (founding_a::SCENARIO.break_it)(lab)?;
    let (path, own) = (lab.master.directory.join("kernel.btf"), std::fs::read("/sys/kernel/btf/vmlinux")?);
    let arguments = format!("svc jira --btf {}", path.display());
    std::fs::write(&path, &own)?;
    let answer = Answer::of(&mut without_btf(lab, &arguments)?)?;
    fault.check(&answer)?;
    ensure!(
        answer.note("hook-unavailable").is_err() && answer.hops().any(|hop| hop["function"].is_string()),
        "{}",
        answer.digest()
    );

    // Two of a packet's fields change places, as they might in another kernel.
    let name_at = |name: &[u8]| own.windows(name.len()).position(|window| window == name);
    let mut foreign = own.clone();
    for (name, other) in [(b"\0head\0", b"\0data\0"), (b"\0data\0", b"\0head\0")] {
        foreign[name_at(name).context("no such name")?..][..other.len()].copy_from_slice(other);
    }
    for (content, complaint) in [(&foreign[..], "describes another kernel"), (b"\x7fELF", "not raw BTF")] {
        std::fs::write(&path, content)?;
        let answer = Answer::of(&mut without_btf(lab, &arguments)?)?;
        fault.check(&answer)?;
        contains(&answer.note("hook-unavailable")?.summary, &[complaint])?;
    }
    std::fs::remove_file(&path)?;
    contains(
        &Run::of(&mut without_btf(lab, &format!("doctor --btf {}", path.display()))?)?.stdout,
        &["kernel.btf", "No such file"],
    )
}
