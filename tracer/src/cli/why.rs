//! `why`: from an error message to the call that it is about.

use std::io::Read as _;

use anyhow::{Context as _, Result, ensure};
use nettrace_core::{
    secret::Secret,
    target::{Call, LoggedCall, LoggedKind, MAX_MESSAGE_BYTES, Origin, Target},
    words::{list, printable},
};

use super::output;
use crate::flags::{Flags, Format};

/// Says what it has taken, and returns that with the flags to trace it by.
pub fn read(message: &Secret, flags: &Flags) -> Result<(Call, Flags)> {
    let logged = if message.expose() == "-" {
        LoggedCall::find(&standard_input()?)
    } else {
        LoggedCall::find(message.expose())
    }?;
    ensure!(
        !logged.is_local || !flags.from.is_empty(),
        "the call went to {}, which is the client itself. Name the client with --from",
        logged.target
    );
    let mut flags = flags.clone();
    let (call, what) = match logged.kind {
        LoggedKind::Lookup => (Target::dns(&logged.target)?.into(), "the lookup of "),
        LoggedKind::Address => (Call::address(&logged.target, &flags.from)?, ""),
        LoggedKind::Webhook => {
            if flags.from.is_empty() {
                flags.from = vec![Origin::ApiServer];
            }
            (Call::address(&logged.target, &flags.from)?, "the API server's call to ")
        }
    };
    let others = if logged.others.is_empty() {
        String::new()
    } else {
        format!(" It also names {}.", list(logged.others))
    };
    let line = printable(&format!("From the message, took {what}{}.{others}", logged.target));
    if flags.output == Format::Text {
        output::print(&format!("{line}\n\n"))?;
    } else {
        anstream::eprintln!("{line}");
    }
    Ok((call, flags))
}

/// One byte past the limit, so that a longer message is refused.
fn standard_input() -> Result<String> {
    let mut bytes = Vec::new();
    let mut input = std::io::stdin().take(MAX_MESSAGE_BYTES as u64 + 1);
    input.read_to_end(&mut bytes).context("cannot read standard input")?;
    Ok(anstream::adapter::strip_str(&String::from_utf8_lossy(&bytes)).to_string())
}
