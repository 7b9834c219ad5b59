//! What may be quoted of logs, Events and objects. Each can hold secrets, so nothing else of them is recorded.

mod differences;
mod log_lines;
mod mask;
mod settings;

pub use self::{
    differences::{differences, edits},
    log_lines::{LogText, failed_call, pick},
    mask::Mask,
    settings::{Configuration, name_of, pick_settings},
};
