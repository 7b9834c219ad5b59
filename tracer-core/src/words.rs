//! Small pieces of wording that findings and messages share.

use std::{
    fmt::Display,
    time::{Duration, UNIX_EPOCH},
};

use itertools::Itertools as _;

const MOST_LISTED: usize = 6;

/// "a", "a and b", "a, b and c", or the first few and a count of the rest.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter().map(|item| item.to_string()).unique().collect_vec();
    if items.len() > MOST_LISTED {
        let rest = items.split_off(MOST_LISTED - 1).len();
        items.push(format!("{rest} more"));
    }
    match items.split_last() {
        None => "none".to_owned(),
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
    }
}

/// "1 probe", "2 probes".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// In RFC 3339, from Unix milliseconds.
pub fn instant(unix_ms: u64) -> String {
    /// The end of the year 9999.
    const LATEST_MS: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LATEST_MS))).to_string()
}

/// "41 us", "2.5 ms".
pub fn time(duration: Duration) -> String {
    match duration.as_micros() {
        micros @ ..1000 => format!("{micros} us"),
        1_000_000.. => format!("{:.1} s", duration.as_secs_f64()),
        _ => format!("{:.1} ms", duration.as_secs_f64() * 1000.0),
    }
}

/// "5.5%", of a fraction.
pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

/// "1 packet", "about 2048 packets".
pub fn packets(number: u64, is_estimate: bool) -> String {
    format!(
        "{}{number} packet{}",
        if is_estimate { "about " } else { "" },
        if number == 1 { "" } else { "s" }
    )
}

/// The name under which JSON has this variant.
pub fn code(variant: &impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|code| Some(code.as_str()?.to_owned())).unwrap_or_default()
}

/// One label of a Prometheus metric.
pub fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", printable(value).replace('\\', r"\\").replace('"', "\\\""))
}

/// "40 s", "12 min", "3 h 5 min".
pub fn length(duration: Duration) -> String {
    match duration.as_secs() {
        0 => "less than 1 s".to_owned(),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min", seconds / 60),
        seconds if seconds % 3600 < 60 => format!("{} h", seconds / 3600),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

/// One word of a printed command, whatever the cluster put in it.
pub fn quote(word: &str) -> String {
    let word = printable(word);
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=@,".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word;
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Whether a terminal would obey it instead of showing it: controls, line separators and what reorders text.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_as_prose_and_stay_short() {
        assert_eq!(list(["a"]), "a");
        assert_eq!(list(["a", "b", "a", "c"]), "a, b and c");
        assert_eq!(list(1..=9), "1, 2, 3, 4, 5 and 4 more");
    }

    #[test]
    fn a_quoted_word_is_one_word_to_a_shell() {
        for word in ["eth0", "a b", "$(reboot)", "it's", "", r#"{"a":"b"}"#] {
            assert_eq!(shlex::split(&quote(word)), Some(vec![word.to_owned()]));
        }
    }

    #[test]
    fn escape_sequences_are_shown_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
    }
}
