//! Compiles tcpdump's filters into the instructions that the kernel programs call.
//!
//! libpcap would need a C library, flex and bison wherever nettrace is built. The crates that replace it lack
//! arithmetic, or rank `and` above `or`. So the language is read here, and tests hold it against tcpdump.

mod code;
mod constants;
mod expression;
mod headers;
mod ids;
mod link;
mod primitives;
mod syntax;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use anyhow::{Result, ensure};

pub use self::code::{padded, placeholder};
use self::{primitives::Lowering, syntax::Syntax};
use crate::model::Filter;

const MAX_BYTES: usize = 4096;
const MAX_PARENTHESES: usize = 32;

/// Looks up the names that a filter uses in place of numbers.
pub trait Names {
    fn host(&self, name: &str) -> Vec<IpAddr>;
    /// With the name of each one's protocol.
    fn ports(&self, name: &str) -> Vec<(String, u16)>;
}

pub fn compile(text: &str, names: &dyn Names) -> Result<Filter> {
    let mut lowering = Lowering::new(names);
    let test = lowering.test(&parse(text)?)?;
    Ok(Filter { code: code::of(&test)?, is_deep: lowering.is_deep, is_local: lowering.is_local })
}

/// Whether it reads as a filter, and is more than a lone name.
pub fn is_filter(text: &str) -> bool {
    parse(text).is_ok_and(|syntax| !matches!(syntax, Syntax::Id(_)))
}

fn parse(text: &str) -> Result<Syntax> {
    ensure!(text.len() <= MAX_BYTES, "it is longer than the limit of {MAX_BYTES} bytes");
    let mut depths = text.chars().scan(0_usize, |depth, c| {
        *depth = (*depth + usize::from("([".contains(c))).saturating_sub(")]".contains(c).into());
        Some(*depth)
    });
    ensure!(depths.all(|depth| depth <= MAX_PARENTHESES), "it nests more than {MAX_PARENTHESES} parentheses");
    syntax::parse(&text.to_lowercase())
}
