//! The agent without the rest of nettrace, which is much less to send to a node and to keep in its memory.

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Lets nettrace tell which release this file is of, without running it.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".nettrace"))]
#[used]
static RELEASE: [u8; VERSION.len()] = *VERSION.as_bytes().first_chunk().expect("it has that length");

fn main() -> std::process::ExitCode {
    nettrace::cli::run_agent()
}
