//! Reads the command line, also where its command is in capitals or is left to the target to imply. No error
//! repeats a word that may be a secret.

use std::ffi::OsString;

use clap::{
    CommandFactory as _, FromArgMatches as _,
    error::{ContextKind, ContextValue, ErrorKind},
};
use itertools::Itertools as _;
use nettrace_core::{filter, secret::MASK, target::Target, words::quote};

use super::{commands::Cli, help};
use crate::program;

pub fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    match Cli::command().bin_name(program()).try_get_matches_from(words) {
        Ok(matches) => Cli::from_arg_matches(&matches),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            ) =>
        {
            Err(help::for_terminal().try_get_matches_from(words).err().unwrap_or(error))
        }
        Err(error)
            if error.kind() == ErrorKind::InvalidSubcommand
                && let Some(advice) = misplaced_filter(words) =>
        {
            Err(clap::Error::raw(error.kind(), advice))
        }
        Err(error) => match respelt(words, &error) {
            Some(words) => parse(&words),
            None => Err(without_secrets(error)),
        },
    }
}

/// Masks what clap would quote, unless it is an option's name or a plain value. A stray argument is never shown,
/// since it may be the rest of a header or a connection string that lacked its quotes.
fn without_secrets(mut error: clap::Error) -> clap::Error {
    let kind = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    let Some(word) = error.get(kind).map(ToString::to_string) else { return error };
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./,%".contains(c));
    let is_stray = kind == ContextKind::InvalidArg && !word.starts_with('-');
    if is_plain && !is_stray {
        return error;
    }
    error.insert(kind, ContextValue::String(MASK.to_owned()));
    let mut tips = vec![format!("{MASK} stands for a word that is not shown, as it may be a secret").into()];
    tips.extend(is_stray.then(|| "a value with spaces needs quotes around it".into()));
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
    error
}

/// For a tcpdump filter where `watch` takes a target.
fn misplaced_filter(words: &[OsString]) -> Option<String> {
    let after = words
        .iter()
        .filter_map(|word| word.to_str())
        .skip_while(|&word| word != "watch")
        .skip(1)
        .collect_vec();
    let runs = (0..after.len())
        .map(|start| after[start..].iter().take_while(|word| !word.starts_with('-')).join(" "));
    let filter = runs.filter(|text| !text.is_empty()).find(|text| filter::is_filter(text))?;
    Some(format!(
        "watch takes svc, pod or addr. For a tcpdump filter, use `{} follow {}`\n",
        program(),
        quote(&filter)
    ))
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
