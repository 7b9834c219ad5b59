//! Kernel function names by address. The addresses themselves never leave the agent.

use std::collections::BTreeMap;

/// Empty where `kernel.kptr_restrict` hides addresses even from root.
pub struct Symbols(BTreeMap<u64, String>);

impl Symbols {
    pub fn read() -> Self {
        let mut symbols = aya::util::kernel_symbols().unwrap_or_default();
        symbols.remove(&0);
        Self(symbols)
    }

    /// Without the compiler's suffixes, such as `.constprop.0`.
    pub fn function_at(&self, return_address: u64) -> Option<&str> {
        self.0.range(..return_address).next_back()?.1.split('.').next()
    }
}
