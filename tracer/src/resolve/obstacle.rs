//! What keeps any agent from being started.

use std::fmt;

use nettrace_core::recording::{AgentPods, NoAgents, Setup};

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

impl Obstacle {
    /// What to record if the API is read in the agents' place. `None` with no API, and for real traffic, of which it
    /// knows nothing.
    pub fn reading_alone(&self, setup: &Setup, clients: Vec<String>) -> Option<NoAgents> {
        let may_launch = setup.agent_pods == AgentPods::Allowed;
        let next = self.commands.iter().find(|command| may_launch || !command.ends_with("--launch")).cloned();
        let can_tell = setup.subject.cluster.context.is_some() && !setup.mode.observes();
        can_tell.then(|| NoAgents { why: self.why.clone(), next, clients })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}. {}:", self.why, self.lead)?;
        self.commands.iter().try_for_each(|command| write!(out, "{LINE_BREAK}  {command}"))
    }
}

impl std::error::Error for Obstacle {}
