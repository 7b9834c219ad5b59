//! From typed conclusions to an answer: wording, fixes, hints and notes.
//!
//! Nothing here can change a finding's cause, node or certainty. A well-known story only adds to its words.

mod account;
mod comparison;
mod diagnosis;
mod digest;
mod egress_proxy;
mod finding;
mod fix_command;
#[cfg(test)]
mod fix_tests;
mod gaps;
mod inconclusive;
mod merge;
mod notes;
mod past;
mod proxies;
mod quotes;
mod requests;
#[cfg(test)]
mod sample_tests;
mod slowness;
mod stages;
#[cfg(test)]
mod tests;
mod words;

use self::{account::Account, fix_command::FixCommand, words::Words};

pub(crate) use self::digest::PairState;
pub use self::{
    diagnosis::Diagnosis,
    digest::{Digest, PartResult},
    finding::{Candidate, Finding, Identity, Note, Untested},
    notes::limits_of_view,
    requests::{ClientRequest, RequestStep, StepKind, StepOutcome, Tested},
};
pub use crate::diagnose::Verdict;
