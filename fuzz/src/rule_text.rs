//! What `iptables` and `nft` print, with comments that anyone with a pod may have written.

use itertools::Itertools as _;
use nettrace_core::{
    model::{Backend, Chain, ServiceSelector},
    ruleset::{Action, Terms, iptables, ipvs, nft, proxy::Reader},
};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let chains = iptables::chains(&text);
    let rules = |chains: &[Chain]| chains.iter().map(|chain| chain.rules.len()).sum::<usize>();
    assert_eq!(rules(&chains), text.lines().filter(|line| line.starts_with("-A ")).count());
    for rule in chains.iter().chain(&nft::chains(&text)).flat_map(|chain| &chain.rules) {
        let terms = Terms::of(&rule.text);
        assert!(terms.dnat_targets().is_empty() || terms.action() == Some(Action::Dnat));
        let _ = (terms.ranges().count(), terms.excluded_source());
    }
    let _ = text.lines().filter_map(ipvs::awaited_server).count();

    let selector = ServiceSelector::Name("jira".to_owned());
    let mut reader = Reader::new(&selector);
    reader.add_iptables(Backend::IptablesNft, false, &chains);
    reader.add_nftables(false, &text);
    for frontend in reader.finish().frontends {
        assert!(frontend.name == "jira" && frontend.backends.iter().all_unique(), "{frontend:?}");
    }

    // Escaped as iptables does it.
    let comment = text.replace('\\', r"\\").replace('"', r#"\""#);
    let commented = Terms::of(&format!(r#"-m comment --comment "{comment}" -j ACCEPT"#));
    assert!(commented.action() == Some(Action::Accept) && commented.ranges().next().is_none());
}
