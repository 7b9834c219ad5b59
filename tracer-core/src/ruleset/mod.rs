//! Reads firewall rules from the text that `iptables` and `nft` print, and Services from those and from IPVS.

pub mod data_rules;
pub mod iptables;
pub mod ipvs;
pub mod limits;
pub mod nft;
pub mod proxy;
mod terms;

pub use self::terms::{Action, Rewrite, Terms};
