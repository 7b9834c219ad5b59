//! The arguments of `follow`, and the names in its filter.

use std::{
    net::{IpAddr, ToSocketAddrs as _},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use nettrace_core::filter::{self, Names};

use crate::{
    flags::{Flags, long_duration},
    run::observe::follow::Following,
};

#[derive(Args)]
pub struct FollowArguments {
    /// As for tcpdump, such as 'host 10.96.0.10 and port 53'. It is tried on the packets inside tunnels too
    filter: Vec<String>,
    /// End after this long. The default is at Ctrl-C, or after --count packets
    #[arg(long, value_name = "TIME", value_parser = long_duration)]
    duration: Option<Duration>,
    /// Also show the calls of these kernel functions, such as 'ip_*,vxlan*'. At most 100 that take a packet
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    functions: Vec<String>,
}

impl FollowArguments {
    pub fn read(&self, flags: &Flags) -> Result<Following> {
        ensure!(
            flags.from.is_empty() && !(flags.connect || flags.udp || flags.dry_run),
            "follow sends nothing, so --from, --connect, --udp and --dry-run do not apply"
        );
        ensure!(flags.namespace.is_none(), "follow takes addresses, not names in a namespace: leave out -n");
        ensure!(
            flags.record.is_none() && flags.html.is_none(),
            "follow writes no recording and no page: use --pcap, or -o json"
        );
        let text = self.filter.join(" ").trim().to_owned();
        let filter = filter::compile(&text, &ThisMachine).context("cannot compile the filter")?;
        let functions = self.functions.iter().map(|pattern| pattern.trim().to_owned()).collect();
        Ok(Following { text, filter, functions, count: flags.count, duration: self.duration })
    }
}

struct ThisMachine;

impl Names for ThisMachine {
    fn host(&self, name: &str) -> Vec<IpAddr> {
        (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
    }

    fn ports(&self, name: &str) -> Vec<(String, u16)> {
        let services = std::fs::read_to_string("/etc/services").unwrap_or_default();
        let entry = |line: &str| {
            let words: Vec<&str> = line.split('#').next()?.split_whitespace().collect();
            let (port, protocol) = words.get(1).filter(|_| words.contains(&name))?.split_once('/')?;
            Some((protocol.to_owned(), port.parse().ok()?))
        };
        services.lines().filter_map(entry).collect()
    }
}
