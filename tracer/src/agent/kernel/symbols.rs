//! Kernel function names by address. The addresses themselves never leave the agent.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead as _, BufReader},
};

/// Packets are dropped in few places, so each is looked for when it first comes up. The whole
/// table would be most of an agent's memory.
#[derive(Default)]
pub struct Symbols(HashMap<u64, Option<String>>);

impl Symbols {
    /// Without the compiler's suffixes, such as `.constprop.0`. `None` where `kernel.kptr_restrict`
    /// hides addresses even from root.
    pub fn function_at(&mut self, return_address: u64) -> Option<String> {
        self.0.entry(return_address).or_insert_with(|| search(return_address)).clone()
    }
}

/// The kernel's own symbols come first and in order, and the modules' in none.
fn search(return_address: u64) -> Option<String> {
    let mut table = BufReader::with_capacity(64 << 10, File::open("/proc/kallsyms").ok()?);
    let (mut line, mut nearest) = (String::new(), (0, String::new()));
    while table.read_line(&mut line).ok()? > 0 {
        let mut fields = line.split_ascii_whitespace();
        let address = u64::from_str_radix(fields.next()?, 16).ok()?;
        let (kind, name, module) = (fields.next()?, fields.next()?, fields.next());
        if address < return_address && address >= nearest.0 {
            nearest.0 = address;
            name.clone_into(&mut nearest.1);
        } else if nearest.0 != 0 && module.is_none() && kind.eq_ignore_ascii_case("t") {
            break;
        }
        line.clear();
    }
    nearest.1.split('.').next().filter(|_| nearest.0 != 0).map(str::to_owned)
}
