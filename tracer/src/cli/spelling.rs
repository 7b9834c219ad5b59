//! Reads the command line, also where its command is in capitals or is left to the target to imply.

use std::ffi::OsString;

use clap::{
    CommandFactory as _, FromArgMatches as _,
    error::{ContextKind, ErrorKind},
};
use nettrace_core::target::Target;

use super::commands::Cli;
use crate::program;

pub fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    match Cli::command().bin_name(program()).try_get_matches_from(words) {
        Ok(matches) => Cli::from_arg_matches(&matches),
        Err(error) => respelt(words, &error).map_or(Err(error), |words| parse(&words)),
    }
}

fn respelt(words: &[OsString], error: &clap::Error) -> Option<Vec<OsString>> {
    let unknown = error
        .get(ContextKind::InvalidSubcommand)
        .filter(|_| error.kind() == ErrorKind::InvalidSubcommand)?
        .to_string();
    let position = words.iter().rposition(|word| *word == *unknown)?;
    let spelt: Vec<OsString> = match Target::command_for(&unknown) {
        Some(command) if words[position - 1] != command => vec![command.into(), unknown.into()],
        _ => vec![Some(unknown.to_lowercase()).filter(|lower| *lower != unknown)?.into()],
    };
    Some([&words[..position], &spelt, &words[position + 1..]].concat())
}
