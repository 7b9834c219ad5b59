//! What a watch, or a trace without BTF, must make of a fault. Both see less than a full trace.

use anyhow::{Context as _, Result, ensure};

use crate::{
    answer::{Answer, contains},
    lab::{Lab, NODES},
    scenario::Fault,
};

#[derive(Clone, Copy)]
pub enum Outcome {
    /// The fault's cause alone, on all of its nodes.
    Solved,
    /// The same on the client's node alone, since no packet meets the fault on the others.
    SolvedAtClient,
    /// The fault's cause on all of its nodes, and these words in the notes on the probes that it leaves unexplained.
    Partly(&'static [&'static str]),
    /// No finding, and these words in the notes that say why.
    Unsure(&'static [&'static str]),
}

impl Outcome {
    pub const fn has_finding(self) -> bool {
        !matches!(self, Self::Unsure(_))
    }

    pub fn check(self, lab: &Lab, fault: &Fault, answer: &Answer) -> Result<()> {
        let notes = answer.notes.iter().filter(|note| note.code == "inconclusive");
        let doubts = itertools::join(notes.map(|note| &note.summary), "\n");
        match self {
            Self::Partly(words) => {
                let causes = answer.findings.iter().map(|finding| &finding.cause);
                ensure!(causes.eq([fault.cause]), "expected {}, got {}", fault.cause, answer.digest());
                fault.check_nodes(&answer.findings[0]).and(contains(&doubts, words))
            }
            Self::Solved => fault.check_nodes(answer.only(fault.cause)?),
            Self::SolvedAtClient => {
                let node = NODES.into_iter().find(|&node| lab.node(node) == fault.client.from);
                let name = lab.name(node.context("the client is not a node")?);
                ensure!(
                    answer.only(fault.cause)?.nodes == [name.as_str()],
                    "expected {name}, got {}",
                    answer.digest()
                );
                Ok(())
            }
            Self::Unsure(words) => {
                ensure!(answer.verdict == "inconclusive", "expected inconclusive, got {}", answer.digest());
                contains(&doubts, words)
            }
        }
    }
}
