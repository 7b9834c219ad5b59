//! Sums up real connections and lookups in bounded memory. An agent feeds the ledgers, and reports their sums.
//!
//! A [`Socket`] is one connection as the kernel has it, whether it was polled or has just ended. Nothing is kept of a
//! connection that works.

mod ledger;
mod lookups;
mod socket;
#[cfg(test)]
mod tests;

pub use self::{
    ledger::Ledger,
    lookups::{Datagram, LookupLedger},
    socket::{Closer, Phase, Socket, TcpInfo},
};
