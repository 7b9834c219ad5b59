//! Picks the few lines of a log that bear on a failure.

use std::{collections::HashSet, net::SocketAddr, sync::LazyLock};

use itertools::Itertools as _;
use regex::Regex;

use super::Mask;
use crate::model::LogChoice;

const MAX_LINES: usize = 3;

/// A level of warning or worse, as klog and most others write it, or a word that says so.
static TROUBLE: LazyLock<Regex> = LazyLock::new(|| {
    let words =
        "err|error|fatal|ftl|panic|alert|crit|emerg|warn|warning|wrn|failed|exception|denied|refused|cannot";
    Regex::new(&format!(r"^[EFW]\d{{4}} |(?i:(?:^|[^\w/.-])(?:{words})\b)")).expect("it is valid")
});

/// Kubernetes' components log harmless errors at this level.
static KLOG_INFO: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^I\d{4} ").expect("it is valid"));

/// Such a line may be about our call, and still not say why it failed, unless it has a field for that.
static WARNING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^W\d{4} |(?i:\b(?:warn|warning|wrn|info|inf)\b)").expect("it is valid"));

/// What was read of one container's log.
#[derive(Default)]
pub struct LogText {
    pub during_trace: String,
    pub recent: String,
    /// The same minutes of a sound sibling's.
    pub of_sibling: String,
    pub before_crash: String,
}

/// `clues` are the path, the name or the addresses by which our own call would be logged. A line must have
/// all words of one clue.
pub fn pick(text: &LogText, clues: &[String], mask: &Mask) -> (LogChoice, Vec<String>) {
    let is_trouble = |line: &&str| TROUBLE.is_match(line) && !KLOG_INFO.is_match(line);
    let ours = || {
        text.during_trace
            .lines()
            .filter(|line| clues.iter().any(|clue| clue.split(' ').all(|word| has_word(line, word))))
    };
    let usual: HashSet<String> = text.of_sibling.lines().map(shape).collect();
    let unusual = text.recent.lines().filter(is_trouble).filter(|line| !usual.contains(&shape(line)));
    let choices = [
        (
            LogChoice::ErrorsOfOurCall,
            latest(
                ours()
                    .filter(is_trouble)
                    .filter(|line| !WARNING.is_match(line) || line.contains(" error=\"")),
                MAX_LINES,
            ),
        ),
        (LogChoice::BeforeCrash, latest(text.before_crash.lines().filter(is_trouble), MAX_LINES)),
        (LogChoice::BeforeCrash, latest(text.before_crash.lines(), MAX_LINES)),
        (LogChoice::Errors, latest(unusual, MAX_LINES)),
        (LogChoice::OurCall, latest(ours(), 1)),
    ];
    let (choice, lines) =
        choices.into_iter().find(|(_, lines)| !lines.is_empty()).unwrap_or((LogChoice::Errors, Vec::new()));
    (choice, lines.into_iter().map(|line| mask.apply(line)).collect())
}

/// The last few that differ in more than their numbers, in their own order.
fn latest<'t>(lines: impl DoubleEndedIterator<Item = &'t str>, most: usize) -> Vec<&'t str> {
    let filled = lines.rev().filter(|line| !line.trim().is_empty());
    let mut latest = filled.unique_by(|line| shape(line)).take(most).collect_vec();
    latest.reverse();
    latest
}

/// Without the words that hold a digit: times, addresses, counts and generated names.
fn shape(line: &str) -> String {
    line.split(|c: char| !c.is_alphanumeric()).filter(|word| word.chars().all(char::is_alphabetic)).collect()
}

/// 10.0.0.1 is not in 10.0.0.12, nor /api in /api/v2.
fn has_word(line: &str, word: &str) -> bool {
    line.match_indices(word).any(|(start, _)| {
        let (before, after) = (&line[..start], &line[start + word.len()..]);
        let goes_on = |c: char| c.is_alphanumeric() || "/-_".contains(c);
        (word.starts_with('/') || !before.ends_with(char::is_alphanumeric)) && !after.starts_with(goes_on)
    })
}

/// The TCP address that this line says could not be reached. Where it names both ends, the server is the last.
pub fn failed_call(line: &str) -> Option<SocketAddr> {
    const FAILURES: [&str; 6] =
        ["refused", "timeout", "timed out", "unreachable", "no route", "deadline exceeded"];
    let line = line.to_lowercase();
    let has_failed = FAILURES.iter().any(|words| line.contains(words)) && !line.contains("udp");
    let words = line.split(|c: char| !c.is_ascii_hexdigit() && !".:[]".contains(c));
    words.rev().find_map(|word| word.trim_end_matches([':', '.']).parse().ok()).filter(|_| has_failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(text: &LogText, clue: &str) -> (LogChoice, Vec<String>) {
        pick(text, &[clue.to_owned()], &Mask::default())
    }

    #[test]
    fn only_an_error_that_names_our_own_call_explains_it() {
        let during_trace = "[error] no upstream for GET /api/v2\nGET /api 502\nGET /error 200".to_owned();
        let text = LogText { during_trace, ..LogText::default() };
        assert_eq!(picked(&text, "/api"), (LogChoice::OurCall, vec!["GET /api 502".to_owned()]));
        let warning = LogText { during_trace: "[warn] slow GET /api".to_owned(), ..LogText::default() };
        assert_eq!(picked(&warning, "/api").0, LogChoice::OurCall);
        assert_eq!(picked(&text, "/error").0, LogChoice::OurCall);
        assert_eq!(picked(&text, "/api/v2").0, LogChoice::ErrorsOfOurCall);
    }

    #[test]
    fn what_a_sound_sibling_logs_too_is_passed_over_and_a_repeat_is_quoted_once() {
        let text = LogText {
            recent: "E0102 10:00 cannot sync\nE0102 10:01 cannot sync\nW0102 10:02 old flag".to_owned(),
            of_sibling: "W0101 09:00 old flag".to_owned(),
            ..LogText::default()
        };
        assert_eq!(picked(&text, "/x"), (LogChoice::Errors, vec!["E0102 10:01 cannot sync".to_owned()]));
    }

    #[test]
    fn a_failed_call_is_read_from_the_usual_wordings() {
        let cases = [
            ("Get \"https://10.96.0.1:443/api\": dial tcp 10.96.0.1:443: i/o timeout", Some("10.96.0.1:443")),
            ("read tcp 10.0.0.5:4321->10.0.0.6:80: i/o timeout", Some("10.0.0.6:80")),
            ("dial tcp [fd00::1]:5432: connect: connection refused", Some("[fd00::1]:5432")),
            ("read udp 10.0.0.5:4321->10.0.0.6:53: i/o timeout", None),
            ("listening on 10.0.0.5:80", None),
        ];
        for (line, expected) in cases {
            assert_eq!(failed_call(line), expected.map(|address| address.parse().unwrap()), "{line}");
        }
    }
}
