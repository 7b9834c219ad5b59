//! Reads resolv.conf and the hosts file.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use itertools::Itertools as _;

use super::canonical;
use crate::model::{Libc, Resolver, ResolverOption};

/// Both C libraries ignore any more.
const MAX_NAMESERVERS: usize = 3;
const MAX_NDOTS: u32 = 15;
/// musl ignores a longer line. The line feed counts.
const MAX_MUSL_LINE: usize = 255;
const MAX_ENTRIES: usize = 64;
const MAX_IGNORED_LINES: usize = 8;
const KEYWORDS: [&str; 4] = ["nameserver", "search", "domain", "options"];

/// Reads a resolv.conf as that C library does, mistakes included.
///
/// - Both ignore an indented line.
/// - glibc takes a carriage return for a part of the word before it.
/// - musl ignores a long line, and every option but `ndots`.
pub fn resolver(text: &str, libc: Libc) -> Resolver {
    let mut resolver = Resolver { ndots: 1, libc, ..Resolver::default() };
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        let is_setting = line.split_whitespace().next().is_some_and(|word| KEYWORDS.contains(&word));
        if is_setting && apply(line, &mut resolver).is_none() {
            resolver.ignored_lines.push(number);
        }
    }
    resolver.ignored_lines.truncate(MAX_IGNORED_LINES);
    resolver.nameservers.truncate(MAX_NAMESERVERS);
    resolver.lacks_nameserver = resolver.nameservers.is_empty();
    if resolver.lacks_nameserver {
        resolver.nameservers.push(Ipv4Addr::LOCALHOST.into());
    }
    resolver
}

/// Reads a resolv.conf as a Go program does, which minds neither indentation nor carriage returns, and always
/// offers EDNS.
pub fn go_resolver(text: &str) -> Resolver {
    resolver(&text.lines().map(str::trim).chain(["options edns0"]).join("\n"), Libc::Glibc)
}

/// Applies one line of a resolv.conf. Returns `None` if the library ignores it.
fn apply(line: &str, resolver: &mut Resolver) -> Option<()> {
    let is_glibc = resolver.libc == Libc::Glibc;
    if !is_glibc && line.len() > MAX_MUSL_LINE {
        return None;
    }
    let separators: &[char] = if is_glibc { &[' ', '\t', '\n'] } else { &[' ', '\t', '\n', '\r'] };
    let (keyword, rest) = line.split_once(separators)?;
    let values: Vec<&str> = rest.split(separators).filter(|word| !word.is_empty()).collect();
    match keyword {
        "nameserver" => resolver.nameservers.push(nameserver(values.first()?)?),
        "search" if is_glibc && values.is_empty() => {}
        "domain" if is_glibc => resolver.search = vec![canonical(values.first()?)],
        "search" | "domain" => resolver.search = values.into_iter().map(canonical).collect(),
        "options" => apply_options(&values, resolver),
        _ => return None,
    }
    Some(())
}

/// Takes the short and octal forms of an IPv4 address too, as `inet_aton` does.
fn nameserver(word: &str) -> Option<IpAddr> {
    let without_scope = word.split('%').next()?;
    match url::Host::parse(word) {
        Ok(url::Host::Ipv4(address)) if !word.ends_with('.') => Some(address.into()),
        _ => without_scope.parse::<Ipv6Addr>().ok().map(IpAddr::from),
    }
}

fn apply_options(words: &[&str], resolver: &mut Resolver) {
    const OF_GLIBC: [(&str, ResolverOption); 5] = [
        ("edns0", ResolverOption::Edns0),
        ("no-aaaa", ResolverOption::NoAaaa),
        ("no-tld-query", ResolverOption::NoTldQuery),
        ("no_tld_query", ResolverOption::NoTldQuery),
        ("use-vc", ResolverOption::UseVc),
    ];
    let mut ndots = words.iter().filter_map(|word| {
        word.strip_prefix("ndots:")?.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok()
    });
    let chosen = if resolver.libc == Libc::Glibc { ndots.next_back() } else { ndots.next() };
    resolver.ndots = chosen.unwrap_or(resolver.ndots).min(MAX_NDOTS);
    for (name, option) in OF_GLIBC {
        let is_set = resolver.libc == Libc::Glibc && words.iter().any(|word| word.starts_with(name));
        if is_set && !resolver.options.contains(&option) {
            resolver.options.push(option);
        }
    }
}

/// The entries for these names.
pub fn hosts(text: &str, names: &[String]) -> Vec<(String, IpAddr)> {
    let entry = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address: IpAddr = words.next()?.parse().ok()?;
        let aliases: Vec<&str> = words.collect();
        let listed = names.iter().filter(|name| aliases.iter().any(|alias| alias.eq_ignore_ascii_case(name)));
        Some(listed.map(|name| (name.clone(), address)).collect::<Vec<(String, IpAddr)>>())
    };
    text.lines().filter_map(entry).flatten().take(MAX_ENTRIES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolv_conf_is_read_as_the_c_library_reads_it() {
        let text = "# by hand\nsearch old.example\nsearch Shop.svc.cluster.local. corp\nnameserver \
                    10.0.0.1\nnonsense\nnameserver 10.0.0.2\nnameserver fd00::3\nnameserver \
                    10.0.0.4\noptions ndots:99 use-vc\n";
        let read = resolver(text, Libc::Glibc);
        assert_eq!(itertools::join(&read.nameservers, " "), "10.0.0.1 10.0.0.2 fd00::3");
        assert_eq!((read.search.join(" ").as_str(), read.ndots), ("shop.svc.cluster.local corp", 15));
        assert_eq!(read.options, [ResolverOption::UseVc]);
        assert_eq!(resolver(text, Libc::Musl).options, []);
        assert_eq!(resolver("", Libc::Glibc).nameservers, [IpAddr::from([127, 0, 0, 1])]);
    }

    #[test]
    fn each_reader_has_its_own_idea_of_a_line() {
        let summary = |read: Resolver| {
            format!("{:?} {:?} {} {:?}", read.nameservers, read.search, read.ndots, read.ignored_lines)
        };
        let crlf = "search a b\r\nnameserver 10.0.0.1\r\noptions ndots:5\r\n";
        assert_eq!(summary(resolver(crlf, Libc::Glibc)), r#"[127.0.0.1] ["a", "b\r"] 5 [2]"#);
        assert_eq!(summary(resolver(crlf, Libc::Musl)), r#"[10.0.0.1] ["a", "b"] 5 []"#);
        assert_eq!(summary(go_resolver(crlf)), r#"[10.0.0.1] ["a", "b"] 5 []"#);

        let indented = " nameserver 10.0.0.1\nnameserver 10.2 # short\n\tsearch a\nnameserver fe80::1%eth0";
        assert_eq!(summary(resolver(indented, Libc::Glibc)), "[10.0.0.2, fe80::1] [] 1 [1, 3]");
        assert_eq!(summary(go_resolver(indented)), r#"[10.0.0.1, 10.0.0.2, fe80::1] ["a"] 1 []"#);

        let long = format!("search {}\n", ["corp.example"; 40].join(" "));
        assert_eq!(resolver(&long, Libc::Glibc).search.len(), 40);
        assert_eq!(summary(resolver(&long, Libc::Musl)), "[127.0.0.1] [] 1 [1]");
    }

    #[test]
    fn only_the_traced_names_are_taken_from_a_hosts_file() {
        let text = "127.0.0.1 localhost\r\n10.0.0.9\tsecret DB # db2\r\n# 10.0.0.8 db\n";
        let names = ["db".to_owned(), "db2".to_owned()];
        assert_eq!(hosts(text, &names), [("db".to_owned(), IpAddr::from([10, 0, 0, 9]))]);
    }
}
