//! The words of our own command line, as they may be printed back.

use itertools::Itertools as _;
use nettrace_core::{secret::MASK, target::Pasted, via::Via, words::quote};

/// Their values are names or files, in which `@` and `#` mark no secret.
const NAME_FLAGS: [&str; 7] =
    ["--context", "--image", "--kubeconfig", "--record", "--pcap", "--html", "--cacert"];

fn words() -> impl Iterator<Item = String> {
    std::env::args_os().map(|word| word.to_string_lossy().into_owned())
}

/// The arguments of a command line that has been accepted, quoted for a shell and with their secrets masked.
pub fn arguments() -> String {
    let takes_message = words().any(|word| word.eq_ignore_ascii_case("why"));
    let shown = words().tuple_windows().map(|(before, word)| {
        let is_message = takes_message && word.contains(char::is_whitespace) && before != "--via";
        quote(&if is_message { "LOG LINE".to_owned() } else { without_secrets(&before, &word) })
    });
    shown.format(" ").to_string()
}

/// Masks the secrets of a URL that was typed where none belongs, such as in place of a file or a filter.
pub fn hide_urls(message: String) -> String {
    words().filter(|word| word.contains("://")).fold(message, |message, word| {
        let url =
            word.strip_prefix("--").and_then(|flag| flag.split_once('=')).map_or(&*word, |(_, url)| url);
        match Pasted::read(url) {
            Ok(pasted) if !pasted.has_secrets() => message,
            _ => message.replace(url, MASK),
        }
    })
}

fn without_secrets(before: &str, word: &str) -> String {
    if before == "--header" || split_header_flag(before).is_some_and(|(_, value)| value.is_empty()) {
        return format!("NAME: {MASK}");
    }
    if before == "--via" {
        return word.parse::<Via>().map_or(MASK.to_owned(), |via| via.to_string());
    }
    if let Some((flag, value)) = word.split_once('=').filter(|_| word.starts_with("--")) {
        return format!("{flag}={}", without_secrets(flag, value));
    }
    if let Some((flags, _)) = split_header_flag(word).filter(|(_, value)| !value.is_empty()) {
        return format!("{flags}NAME: {MASK}");
    }
    let readings = [Pasted::read(word), Pasted::url(word)];
    let target = readings.into_iter().flatten().find(Pasted::has_secrets);
    target.filter(|_| !NAME_FLAGS.contains(&before)).map_or(word.to_owned(), |target| target.to_string())
}

/// Splits `-H`, or a cluster such as `-kH`, from the value that is joined to it.
fn split_header_flag(word: &str) -> Option<(&str, &str)> {
    let value = word.strip_prefix('-')?.trim_start_matches(['k', 'I', 'v']).strip_prefix('H')?;
    Some(word.split_at(word.len() - value.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_is_repeated_holds_no_secret() {
        for (before, word, shown) in [
            ("-H", "Authorization: Bearer x", "NAME: SECRET"),
            ("-kH", "Cookie: x", "NAME: SECRET"),
            ("request", "-vHCookie:x", "-vHNAME: SECRET"),
            ("request", "--header=Cookie:x", "--header=NAME: SECRET"),
            ("request", "https://ann:x@shop.example/a?token=x#y", "https://SECRET@shop.example/a?SECRET"),
            ("-k", "ann:x@shop.example", "SECRET@shop.example"),
            ("request", "shop.example/a;session=x", "http://shop.example/a?SECRET"),
            ("addr", "app:x@tcp(db:3306)/shop", "mysql://SECRET@db:3306"),
            ("jira", "--via=sshpass -p x ssh {node}", "--via=sshpass -p SECRET ssh {node}"),
            ("--context", "admin@prod", "admin@prod"),
            ("follow", "tcp[13] & 2 = 2", "tcp[13] & 2 = 2"),
        ] {
            assert_eq!(without_secrets(before, word), shown);
        }
    }
}
