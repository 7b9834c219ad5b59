//! One node holds as many connections as the conntrack table takes.

use std::net::TcpStream;

use socket2::{Domain, Socket, Type};

use super::*;
use crate::system::patience;

const LIMIT: usize = 256;

pub const SCENARIO: Scenario = Scenario::new("conntrack-full", |lab| {
    let node = lab.draw(&NODES);
    let limit = MachineSetting::change("net/netfilter/nf_conntrack_max", LIMIT)?;
    lab.node(node).sh("conntrack --flush")?;
    let held = lab.node(node).run(|| {
        let (server, own) =
            (Socket::new(Domain::IPV4, Type::STREAM, None)?, SocketAddr::from(([127, 0, 0, 1], 9)));
        server.bind(&own.into())?;
        server.listen(1024)?;
        let connect = || TcpStream::connect_timeout(&own, patience(0.3)).ok();
        Ok((std::iter::from_fn(connect).collect::<Vec<_>>(), server))
    })?;
    let fault = Fault::new("conntrack-full", lab.client_across(node)).on(lab.name(node));
    Ok(fault.says(format!("entries, and net.netfilter.nf_conntrack_max is {LIMIT}")).holding((limit, held)))
});
