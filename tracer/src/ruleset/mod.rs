//! Reads firewall rules from the text that `iptables` and `nft` print.

pub mod iptables;
pub mod nft;
pub mod proxy;
mod terms;

pub use self::terms::{Action, Terms};
