//! What keeps any agent from being started.

use std::fmt;

use crate::LINE_BREAK;

#[derive(Debug)]
pub struct Obstacle {
    /// As a clause.
    pub why: String,
    /// The words that lead up to the commands.
    pub lead: String,
    /// Any one of them gets past it.
    pub commands: Vec<String>,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}. {}:", self.why, self.lead)?;
        self.commands.iter().try_for_each(|command| write!(out, "{LINE_BREAK}  {command}"))
    }
}

impl std::error::Error for Obstacle {}
