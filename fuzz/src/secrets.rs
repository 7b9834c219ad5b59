//! Whatever surrounds a secret, valid or not, no parser lets it into a target, a URL or an error.

use nettrace_core::{
    model::UrlCall,
    target::{Call, Origin, Pasted, ProxySetting, Target},
    via::Via,
};
use proptest::{prelude::*, sample::select};

use crate::tests::seeded;

const MARK: &str = "zqmark";

/// Each `$` is a place for a secret.
fn target() -> impl Strategy<Value = String> {
    let scheme = select(
        &["", "http://", "HTTPS://", "postgres://", "jdbc:mysql://", "odd://", "http:/", "dns:///"][..],
    );
    let login = select(&["ann:$@", ":$@", "$@"][..]);
    let place = select(
        &["shop.example", "db:80", "db:web", "db:99999", "[fd00::1]:80", "bücher.example", "a b", ""][..],
    );
    let with_login = (scheme.clone(), login, place.clone(), select(&["", "/", "/a?t=$", "#$"][..]));
    let with_query = (scheme, place, select(&["?$", "/a?t=$", "/a?b=c&t=$", "/a#$"][..]));
    let others = select(
        &[
            "host=db password=$",
            "password=$ host=db",
            "Server=db,1433;Password=$;",
            "db:6379,password=$",
            "app:$@tcp(db:3306)/shop",
            "app:$@unix(/run/db)/shop",
            "jdbc:sqlserver://db:1433;password=$",
            "jdbc:oracle:thin:app/$@//db:1521/shop",
            "http://shop.example/a;jsessionid=$",
            "URL=redis://:$@db",
        ][..],
    );
    let form = prop_oneof![
        with_login.prop_map(|(scheme, login, place, rest)| [scheme, login, place, rest].concat()),
        with_query.prop_map(|(scheme, place, rest)| [scheme, place, rest].concat()),
        others.prop_map(str::to_owned),
    ];
    (form, secret(), select(&["", "\"", "'", " "][..]))
        .prop_map(|(form, secret, quote)| format!("{quote}{}{quote}", form.replace('$', &secret)))
}

/// The mark is on both sides of each awkward character, so that any part of it shows.
fn secret() -> impl Strategy<Value = String> {
    ("(12)?", "[-/?#@:;,&=% ^{ä\"'\\[(]{0,2}").prop_map(|(digits, awkward)| {
        let first = if digits.is_empty() { "ZqMark".to_owned() } else { digits };
        awkward.chars().fold(first, |secret, c| format!("{secret}{c}ZqMark")) + "ZqMark"
    })
}

/// All that the parsers make of it, as it would be printed, logged or recorded.
fn readings(text: &str) -> String {
    let pod: [Origin; 1] = ["pod/app".parse().unwrap()];
    let calls = [
        Call::request(text),
        Call::address(text, &[]),
        Call::address(text, &pod),
        Call::service(text, Some("prod"), &pod),
    ];
    let targets =
        [Target::pod(text, None), Target::node(text), Target::dns(text), Target::ingress(text, None)];
    let urls = calls.iter().flatten().filter_map(|call| call.url.as_ref());
    let recorded: Vec<String> = urls
        .map(|typed| {
            serde_json::to_string(&UrlCall { url: typed.url.clone(), expected: None, proxy: None }).unwrap()
        })
        .collect();
    let is_accepted = calls.iter().any(Result::is_ok);
    let repeated = Pasted::read(text).ok().filter(|_| is_accepted).map(|pasted| pasted.to_string());
    let calls = calls.map(|call| call.map_err(|error| format!("{error:#}")));
    let targets = targets.map(|target| target.map_err(|error| format!("{error:#}")));
    format!("{calls:?} {targets:?} {recorded:?} {repeated:?}")
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn of_a_target(text in target()) {
        let shown = readings(&text);
        prop_assert!(!shown.to_lowercase().contains(MARK), "{shown}");
    }

    #[test]
    fn of_a_proxy(scheme in "(http://|socks5://|)", user in secret(), password in secret(), place in "(squid:3128|squid/|:x|)") {
        let setting = ProxySetting::read(format!("{scheme}{user}:{password}@{place}").as_bytes());
        let shown = format!("{:?}", setting.map_err(|error| format!("{error:#}")));
        prop_assert!(!shown.to_lowercase().contains(MARK), "{shown}");
    }

    #[test]
    fn of_a_prefix(before in "(sshpass -p ?|env PW=|jump --auth=|jump -pw |jump )", password in secret()) {
        let text = format!("{before}{} ssh {{node}}", shlex::try_quote(&password).unwrap());
        let via: Via = text.parse().unwrap();
        let shown = format!("{via} {via:?} {}", via.to("n1", None).unwrap().shown);
        prop_assert!(!shown.to_lowercase().contains(MARK), "{shown}");
    }
}
