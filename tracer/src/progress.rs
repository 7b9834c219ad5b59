//! Progress, on standard error.

use std::{borrow::Cow, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::flags::Flags;

/// A spinner, if standard error is a terminal. It leaves nothing behind.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(flags: &Flags) -> Self {
        let bar = if flags.debug { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        Self(bar.with_style(ProgressStyle::default_spinner()).with_finish(ProgressFinish::AndClear))
    }

    pub fn say(&self, step: impl Into<Cow<'static, str>>) {
        let step = step.into();
        if step != self.0.message() {
            log::debug!("{step}");
            self.0.set_message(step);
        }
    }

    pub fn count(&self, done: usize, total: usize) {
        self.0.set_style(
            ProgressStyle::with_template("{bar:30} {pos}/{len} Services, {msg}").expect("a fixed template"),
        );
        self.0.set_length(total as u64);
        self.0.set_position(done as u64);
    }

    /// Not from the start: the spinner would wipe out ssh's password prompt.
    pub fn keep_turning(&self) {
        self.0.enable_steady_tick(Duration::from_millis(100));
    }
}
