//! Takes queries, credentials and tokens out of a line, and bounds it.

use std::sync::LazyLock;

use itertools::Itertools as _;
use regex::{Captures, Regex};

use crate::{
    model::Private,
    secret::{MASK, Secret},
};

const MAX_CHARACTERS: usize = 300;
/// How many of those are from the end of a longer line.
const LAST_CHARACTERS: usize = 120;
/// Shorter values, such as `1`, are all over a line, and guard nothing.
const SHORTEST_SECRET: usize = 4;

/// In each, the first group stays and the rest is masked.
static SECRETS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    const NAMES: &str =
        "pass(?:word|wd|phrase)?|pwd|secret|token|key|credentials?|signature|session(?:_?id)?";
    [
        r"(://)[^\s/]+@".to_owned(),
        r#"(?i)((?:authorization|cookie)\\?"?\s*[:=]\s*\[?\\?"?)[^"]+"#.to_owned(),
        r"(?i)(\b(?:bearer|basic)\s+)\S{8,}".to_owned(),
        format!(r#"(?i)((?:{NAMES})\\?["']?\s*[:=]\s*)(?:\\?"[^"]*"?|'[^']*'?|[^\s,;&"]+)"#),
        r#"([^\s?]\?)[^\s"]+"#.to_owned(),
    ]
    .map(|pattern| Regex::new(&pattern).expect("it is valid"))
});

/// Keys, hashes and the parts of a JWT. The words of a pod's name are shorter.
static LONG_WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"eyJ[\w.-]+|[A-Za-z0-9+_]{20,}=*").expect("it is valid"));

#[derive(Clone, Debug, Default)]
pub struct Mask {
    /// Those that the user gave, which a server may log in any form.
    known: Vec<Secret>,
}

impl Mask {
    pub fn knowing(private: &Private) -> Self {
        let headers = private.headers.iter().filter(|(name, _)| name != "host").map(|(_, value)| value);
        let words = headers.flat_map(|value| value.expose().split([' ', ';', '=']));
        let parameters = private.query.iter().flat_map(|query| query.expose().split(['?', ';', '&']));
        let values = parameters.filter_map(|parameter| parameter.splitn(2, '=').last());
        Self { known: words.chain(values).filter(|each| each.len() >= SHORTEST_SECRET).map_into().collect() }
    }

    /// One line that is fit to record and to print.
    pub fn apply(&self, text: &str) -> String {
        let mut line = text.split_whitespace().join(" ");
        for secret in &self.known {
            line = line.replace(secret.expose(), MASK);
        }
        for pattern in SECRETS.iter() {
            line = pattern.replace_all(&line, masked).into_owned();
        }
        let line = LONG_WORD.replace_all(&line, |found: &Captures| {
            let word = &found[0];
            let is_random = word.contains(|c: char| c.is_ascii_digit()) || word.starts_with("eyJ");
            if is_random { MASK } else { word }.to_owned()
        });
        // A structured line has its error last.
        let starts = line.char_indices().map(|(start, _)| start).collect_vec();
        if starts.len() <= MAX_CHARACTERS {
            return line.into_owned();
        }
        let (head, tail) = (starts[MAX_CHARACTERS - LAST_CHARACTERS], starts[starts.len() - LAST_CHARACTERS]);
        format!("{}...{}", &line[..head], &line[tail..])
    }
}

fn masked(found: &Captures) -> String {
    format!("{}{MASK}{}", &found[1], if found[0].ends_with('@') { "@" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_usual_form_of_a_credential_gets_through() {
        let lines = [
            r#"request: "GET /login?code=hunter2&x=1 HTTP/1.1""#,
            "cannot reach postgres://app:hunter2@db:5432/shop",
            r#"{"level":"error","password":"say hunter2","user":"x"}"#,
            r#"{"msg":"bad body {\"api_key\":\"hunter2\"}"}"#,
            "Authorization: Digest response=hunter2",
            "sent Bearer hunter2hunter2 and got 401",
            "Cookie: a=1; b=hunter2",
            "DB_PASSWORD='hunter2' is wrong",
            "GET /cart;jsessionid=hunter2",
            "GET /reset/a81f0hunter2c9d77e01b2f3 failed",
            "rejected eyJhbGciOi.hunter2.c2ln",
        ];
        for line in lines {
            let masked = Mask::default().apply(line);
            assert!(!masked.contains("hunter2") && masked.contains(MASK), "{masked}");
        }
    }

    #[test]
    fn the_users_own_secrets_are_masked_in_any_form() {
        let private = Private {
            query: Some("?tenant=hunter2".into()),
            headers: vec![("x-tenant".to_owned(), "opensesame".into())],
            authorities: None,
        };
        assert_eq!(Mask::knowing(&private).apply("no hunter2, no opensesame"), "no SECRET, no SECRET");
    }

    #[test]
    fn names_and_addresses_stay_and_a_long_line_is_cut() {
        let line = "pod coredns-5d78c9869d-x7k2p: dial tcp 10.0.0.1:443: connect: connection refused";
        assert_eq!(Mask::default().apply(line), line);
        assert_eq!(Mask::default().apply(&"é ".repeat(900)).chars().count(), MAX_CHARACTERS + 3);
    }
}
