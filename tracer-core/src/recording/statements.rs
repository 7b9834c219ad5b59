//! Finding what the owners of a failing stage have said.

use std::sync::Arc;

use super::{Mode, Recording};
use crate::model::{Log, Reading, Statement, Topic};

impl Recording {
    /// The steps of one trace are asked about together, once all are done.
    pub(super) fn add_statements(&mut self, readings: Vec<(Topic, Reading)>) {
        Arc::make_mut(&mut self.statements).extend(readings);
        if self.mode() == Mode::Trace {
            self.sealed.iter_mut().for_each(|step| step.statements = self.statements.clone());
        }
    }

    /// `None` if it was not asked.
    pub fn reading(&self, topic: &Topic) -> Option<&Reading> {
        self.statements.iter().find(|(asked, _)| asked == topic).map(|(_, reading)| reading)
    }

    /// `None` unless the objects were read.
    pub fn statements_on(&self, topic: &Topic) -> Option<&[Statement]> {
        Some(&self.reading(topic).filter(|reading| reading.failure.is_none())?.statements)
    }

    /// For a topic that is one object.
    pub fn statement(&self, topic: &Topic) -> Option<&Statement> {
        self.statements_on(topic)?.first()
    }

    pub fn log(&self, topic: &Topic) -> Option<&Log> {
        self.statement(topic)?.log.as_ref()
    }
}
