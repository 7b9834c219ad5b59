//! Asks the owners of a failing stage: their objects, Events and logs. Only what may be quoted leaves this module.

mod logs;
pub(super) mod objects;
mod pods;
mod settings;
mod workloads;

use futures_util::future::join_all;
use nettrace_core::{
    model::{Reading, Statement, Topic},
    plan::owners::Question,
    quoting::Mask,
};

pub use self::logs::Logs;
use super::{Api, Unavailable};

pub struct Interview<'a> {
    pub api: &'a Api,
    pub mask: &'a Mask,
    pub logs: Logs,
    /// For how long the command has run.
    pub elapsed: std::time::Duration,
}

impl Interview<'_> {
    pub async fn ask(&self, questions: Vec<Question>) -> Vec<(Topic, Reading)> {
        let ask = async |question: Question| {
            let reading = match self.statements(&question).await {
                Ok(statements) => Reading { statements, failure: None },
                Err(why) => Reading { statements: Vec::new(), failure: Some(why.to_string()) },
            };
            (question.topic, reading)
        };
        join_all(questions.into_iter().map(ask)).await
    }

    /// None if there is no such object.
    async fn statements(&self, question: &Question) -> Result<Vec<Statement>, Unavailable> {
        Ok(match &question.topic {
            Topic::Pod { namespace, name, .. } => {
                Vec::from_iter(self.pod_named(namespace, name, question).await?)
            }
            Topic::Field(object, key) => Vec::from_iter(self.field(object, key).await?),
            Topic::Annotations(object) => Vec::from_iter(self.annotated(object, question).await?),
            Topic::Status(object) => Vec::from_iter(self.status(object).await?),
            Topic::Workloads { namespace, selector } => self.workloads(namespace, selector).await?,
            Topic::Speakers => Vec::from_iter(self.speaker(question).await?),
            Topic::NodeProxy(node) => Vec::from_iter(self.node_proxy(node, question).await?),
            Topic::ControllerManager => Vec::from_iter(self.controller_manager().await?),
        })
    }
}
