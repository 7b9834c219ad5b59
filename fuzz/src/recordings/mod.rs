//! Any recording gives an error or an answer, in every form, and the same goes for an agent's reports.

mod damage;

use nettrace_core::{
    explain::Verdict,
    plan,
    recording::format,
    report::{Answer, html, json, pcap, terminal},
    words::is_unprintable,
};

/// Input that does not begin like a recording is a recipe for damaging a sample. Changed bytes seldom
/// get past the JSON parser, and changed values do.
pub fn check(input: &[u8]) {
    let bytes = if input.starts_with(b"{") { input.to_vec() } else { damage::sample(input) };
    let Ok(recording) = format::read(&bytes[..]) else { return };
    plan::rounds::next(&recording, true);
    let Ok(answer) = Answer::of(&recording) else { return };
    assert!(recording.finished || answer.verdict() != Verdict::Healthy);
    let page = answer.page(true);
    let text = anstream::adapter::strip_str(&terminal::render(&page, 80)).to_string();
    for form in [text, html::render(&page), json::document(&answer.json(true))] {
        assert!(!form.contains(|c| is_unprintable(c) && c != '\n'), "{form:?}");
    }
    let _ = pcap::write(&answer, |_| Ok(()));
}
