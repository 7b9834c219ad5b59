//! Kernel function names by address. The addresses themselves never leave the agent.

use std::{
    fs::File,
    io::{BufRead as _, BufReader},
};

/// Read at the first question, since the kernel takes a twentieth of a second to list them.
#[derive(Default)]
pub struct Symbols(Option<SymbolTable>);

/// One string for all names keeps it to a few MiB. Empty where `kernel.kptr_restrict` hides addresses even from root.
#[derive(Default)]
struct SymbolTable {
    names: String,
    /// Each function's address and where its name starts, by address.
    starts: Vec<(u64, usize)>,
}

impl Symbols {
    /// Without the compiler's suffixes, such as `.constprop.0`.
    pub fn function_at(&mut self, return_address: u64) -> Option<String> {
        let SymbolTable { names, starts } = self.0.get_or_insert_with(|| read().unwrap_or_default());
        let (_, start) =
            starts[starts.partition_point(|&(address, _)| address < return_address).checked_sub(1)?];
        names[start..].split(['.', ' ']).next().map(str::to_owned)
    }
}

pub fn are_hidden() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/kptr_restrict").is_ok_and(|level| level.trim() == "2")
}

fn read() -> Option<SymbolTable> {
    let mut file = BufReader::with_capacity(64 << 10, File::open("/proc/kallsyms").ok()?);
    let (mut line, mut table) = (String::new(), SymbolTable::default());
    while file.read_line(&mut line).ok()? > 0 {
        let mut fields = line.split_ascii_whitespace();
        let (address, kind, name) =
            (u64::from_str_radix(fields.next()?, 16).ok()?, fields.next()?, fields.next()?);
        // Each function has a twin for the padding before it.
        if address != 0 && kind.eq_ignore_ascii_case("t") && !name.starts_with("__pfx_") {
            table.starts.push((address, table.names.len()));
            table.names.extend([name, " "]);
        }
        line.clear();
    }
    table.starts.sort_unstable();
    Some(table)
}
