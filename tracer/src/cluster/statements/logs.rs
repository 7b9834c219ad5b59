//! Reads the end of a container's log, where `--logs` allows it.

use std::time::Duration;

use clap::ValueEnum;
use futures_util::future::OptionFuture;
use k8s_openapi::{
    api::core::v1::{Container, ContainerStatus},
    jiff::Timestamp,
};
use kube::api::LogParams;
use nettrace_core::{
    dataplane::infrastructure::is_infrastructure,
    model::{self, Log, SIDECARS, Topic},
    plan::owners::Question,
    quoting::{self, LogText},
};
use tokio::time::Instant;

use super::Interview;

/// The API server asks the kubelet, whose node may be what cannot be reached.
const WAIT: Duration = Duration::from_secs(1);
const RECENT_SECONDS: i64 = 600;
const MAX_LINES: i64 = 1000;
const MAX_BYTES: i64 = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Logs {
    None,
    Infrastructure,
    All,
}

impl Interview<'_> {
    /// Whether `--logs` lets this container's log and configuration be quoted. The error is a clause.
    pub(super) fn may_quote(
        &self,
        pod: &model::Pod,
        container: &str,
        question: &Question,
    ) -> Result<(), &'static str> {
        let is_infrastructure = question.is_infrastructure
            || matches!(question.topic, Topic::Speakers | Topic::NodeProxy(_))
            || is_infrastructure(pod)
            || SIDECARS.contains(&container);
        match self.logs {
            Logs::None => Err("--logs is none"),
            Logs::Infrastructure if !is_infrastructure => {
                Err("it is an application's, and may hold secrets. --logs all quotes it")
            }
            _ => Ok(()),
        }
    }

    /// `None` if its container has never run. The error is a clause.
    pub(super) async fn log(
        &self,
        summary: &model::Pod,
        (spec, status): (&Container, Option<&ContainerStatus>),
        question: &Question,
    ) -> Result<Option<Log>, String> {
        let container = spec.name.as_str();
        let is_waiting = status.and_then(|status| status.state.as_ref()?.waiting.as_ref()).is_some();
        let has_crashed = status.is_some_and(|status| has_crashed(status, is_waiting));
        let has_started = status.is_some() || !summary.addresses.is_empty();
        if !has_started || (is_waiting && !has_crashed) {
            return Ok(None);
        }
        self.may_quote(summary, container, question)?;
        let api = self.api.until(self.api.deadline().min(Instant::now() + WAIT));
        let read = async |name: &str, since_seconds: Option<i64>| {
            let part = LogParams {
                container: Some(container.to_owned()),
                previous: since_seconds.is_none(),
                since_seconds,
                tail_lines: Some(MAX_LINES),
                limit_bytes: Some(MAX_BYTES),
                ..LogParams::default()
            };
            api.log(&summary.namespace, name, &part).await.map_err(|why| self.mask.apply(&why))
        };
        let own = async |is_wanted: bool, since_seconds: Option<i64>| {
            if is_wanted { read(&summary.name, since_seconds).await } else { Ok(String::new()) }
        };
        let trace_seconds = i64::try_from(self.elapsed.as_secs()).unwrap_or(RECENT_SECONDS) + 1;
        let sibling = question.sibling.as_ref().filter(|_| !is_waiting);
        let (during_trace, recent, before_crash, of_sibling) = tokio::join!(
            own(!is_waiting && !question.clues.is_empty(), Some(trace_seconds)),
            own(!is_waiting, Some(RECENT_SECONDS)),
            own(has_crashed, None),
            OptionFuture::from(sibling.map(|name| read(name, Some(RECENT_SECONDS)))),
        );
        let of_sibling = of_sibling.and_then(Result::ok);
        let is_compared = of_sibling.is_some();
        let text = LogText {
            during_trace: during_trace?,
            recent: recent?,
            // The runtime may have removed the old container of one that runs again.
            before_crash: if is_waiting { before_crash? } else { before_crash.unwrap_or_default() },
            of_sibling: of_sibling.unwrap_or_default(),
        };
        let (choice, lines) = quoting::pick(&text, &question.clues, self.mask);
        Ok(Some(Log { container: container.to_owned(), choice, is_compared, lines }))
    }
}

/// Whether it waits to be restarted, or was restarted a short while ago.
fn has_crashed(status: &ContainerStatus, is_waiting: bool) -> bool {
    let ended = status.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    let is_recent = |time: Timestamp| Timestamp::now().as_second() - time.as_second() < RECENT_SECONDS;
    ended.is_some_and(|ended| is_waiting || ended.finished_at.as_ref().is_some_and(|time| is_recent(time.0)))
}
