//! Offers to follow a packet that left this node, where a person is there to answer.

use std::io::{IsTerminal as _, stderr, stdin, stdout};

use anyhow::Result;
use nettrace_core::{
    explain::{Diagnosis, Verdict},
    recording::{AgentPods, Recording},
};

use crate::flags::{Flags, Format};

/// Whether the user wants agents launched, and the trace run again.
pub async fn launch(recording: &Recording, flags: &Flags) -> Result<bool> {
    let diagnosis = Diagnosis::of(recording)?;
    let would_help = diagnosis.verdict == Verdict::Inconclusive
        && diagnosis.case().setup.agent_pods == AgentPods::Allowed
        && diagnosis.suggests_launch();
    let is_attended = stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal();
    if !would_help || !is_attended || flags.output != Format::Text {
        return Ok(false);
    }
    eprint!("\nStart temporary privileged pods on the other nodes, and trace again? [y/N] ");
    let answer =
        tokio::task::spawn_blocking(|| stdin().lines().next()).await?.transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
