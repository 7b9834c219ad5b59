//! What a monitor keeps, and what `history` makes of it.
//!
//! On a node, [`counts`] and [`changes`] keep each interval within bounds, [`cases`] picks the failures that are worth a
//! recording, and [`segment`] is the form on disk. [`reading`] adds a node's intervals up for a collector. There, a
//! [`Timeline`] diagnoses the recordings, joins all nodes' failures into episodes, and finds the changes behind them.
//! [`preview`] holds the same traffic against policies that have not been applied.

mod bearing;
pub mod cases;
pub mod changes;
pub mod counts;
mod doubts;
pub mod episodes;
mod evidence;
mod loss;
pub mod metrics;
pub mod parties;
pub mod preview;
pub mod reading;
pub mod refusals;
pub mod segment;
#[cfg(test)]
mod tests;
mod timeline;
pub mod window;

pub use self::{
    loss::UNREPLIED_KEPT_MS,
    timeline::{ChangeAt, Gap, Timeline},
};
