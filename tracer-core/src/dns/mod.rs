//! Names, resolved as each client resolves them.
//!
//! [`lookup`] walks a client's search list as its C library would, and [`survey`] follows the questions
//! that matter to each server and on to its upstream. Both read the recording alone. Where they need an
//! answer that it lacks they name the query, so the planner and the diagnosis share one walk.

pub mod clients;
pub mod corefile;
pub mod exchange;
pub mod files;
pub mod interception;
pub mod lookup;
pub mod message;
pub mod servers;
pub mod survey;

/// Whether a name is the domain or lies below it. The root is the empty domain.
pub fn is_within(name: &str, domain: &str) -> bool {
    domain.is_empty() || name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// In lower case, without a last dot.
pub fn canonical(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

/// Whether it fits into a query.
pub fn is_valid(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len()))
}
