//! Which rules of Ingresses and HTTPRoutes a request meets.

use itertools::Itertools as _;
use regex::Regex;

use crate::{
    model::{IngressKind, IngressRule, NamedValue, PathMatch, RouteCondition},
    target::TypedUrl,
};

/// How well a rule's hosts match. A name beats a wildcard, a longer wildcard a shorter, and any of them no host.
pub fn host_rank(rule: &IngressRule, host: &str) -> Option<usize> {
    let host = host.trim_end_matches('.');
    let rank = |pattern: &String| match pattern.strip_prefix('*') {
        None => (pattern == host).then_some(usize::MAX),
        // An Ingress's star is one label, and an HTTPRoute's any number.
        Some(suffix) => host
            .strip_suffix(suffix)
            .filter(|head| {
                !head.is_empty() && (rule.object.kind == IngressKind::HttpRoute || !head.contains('.'))
            })
            .map(|_| suffix.len()),
    };
    if rule.hosts.is_empty() { Some(0) } else { rule.hosts.iter().filter_map(rank).max() }
}

fn path_rank(rule: &IngressRule, path: &str) -> Option<(bool, usize)> {
    match &rule.path {
        PathMatch::Exact(own) => (own == path).then_some((true, own.len())),
        PathMatch::Prefix(own) => {
            let own = own.trim_end_matches('/');
            let rest = path.strip_prefix(own)?;
            (rest.is_empty() || rest.starts_with('/')).then_some((false, own.len() + 1))
        }
        // Up to where a pattern would begin, every controller takes it literally. Some take all of it so.
        PathMatch::Specific(own) => {
            let literal = own.trim_start_matches('^').split(|c| r"(*[{?+$|\.".contains(c)).next()?;
            let literal = literal.trim_end_matches('/');
            let fits_pattern =
                || Regex::new(&format!("(?i)^(?:{own})")).map_or(true, |each| each.is_match(path));
            let is_match = path.starts_with(literal) && (path.starts_with(own) || fits_pattern());
            is_match.then_some((false, literal.len() + 1))
        }
        PathMatch::Default => Some((false, 0)),
    }
}

fn holds(condition: &RouteCondition, request: &TypedUrl) -> bool {
    let fits = |wanted: &NamedValue, given: &str| {
        if wanted.is_pattern {
            Regex::new(&format!("^(?:{})$", wanted.value.expose())).is_ok_and(|each| each.is_match(given))
        } else {
            wanted.value.expose() == given
        }
    };
    match condition {
        RouteCondition::Method(method) => method == if request.is_head { "HEAD" } else { "GET" },
        RouteCondition::Header(wanted) => (request.private.headers.iter())
            .any(|(name, value)| name.eq_ignore_ascii_case(&wanted.name) && fits(wanted, value.expose())),
        RouteCondition::Query(wanted) => {
            let query = request.private.query.as_ref().and_then(|query| query.expose().split_once('?'));
            url::form_urlencoded::parse(query.unwrap_or_default().1.as_bytes())
                .find(|(name, _)| *name == wanted.name)
                .is_some_and(|(_, value)| fits(wanted, &value))
        }
    }
}

/// `None` unless all hold. The Gateway API puts a method first, then the most headers, then the most of the query.
fn conditions_rank(rule: &IngressRule, request: &TypedUrl) -> Option<[usize; 3]> {
    let mut counts = [0; 3];
    for condition in &rule.conditions {
        holds(condition, request).then_some(())?;
        match condition {
            RouteCondition::Method(_) => counts[0] += 1,
            RouteCondition::Header(_) => counts[1] += 1,
            RouteCondition::Query(_) => counts[2] += 1,
        }
    }
    Some(counts)
}

/// The best matches among one controller's rules. Without a request, all of the best host's.
/// Rules that tie, such as a canary's, all count.
pub fn matching<'r>(
    rules: &[&'r IngressRule],
    host: &str,
    request: Option<&TypedUrl>,
) -> Vec<&'r IngressRule> {
    let ranked = rules.iter().filter_map(|&rule| {
        let of_request = match request {
            Some(request) => Some((path_rank(rule, &request.url.path)?, conditions_rank(rule, request)?)),
            None => None,
        };
        let is_default = rule.path == PathMatch::Default && request.is_some();
        Some(((!is_default, host_rank(rule, host)?, of_request), rule))
    });
    ranked.max_set_by_key(|(rank, _)| *rank).into_iter().map(|(_, rule)| rule).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::IngressName, target::Call};

    fn rule(name: &str, kind: IngressKind, host: &str, path: PathMatch) -> IngressRule {
        IngressRule {
            object: IngressName { kind, namespace: "shop".to_owned(), name: name.to_owned() },
            hosts: host.split_whitespace().map(str::to_owned).collect(),
            path,
            conditions: Vec::new(),
            backends: Vec::new(),
            addresses: Vec::new(),
            refusal: None,
            controller: None,
            manager: None,
        }
    }

    #[test]
    fn the_most_specific_host_and_then_the_longest_path_wins() {
        let (ingress, prefix) = (IngressKind::Ingress, |path: &str| PathMatch::Prefix(path.to_owned()));
        let beta =
            RouteCondition::Query(NamedValue { name: "v".to_owned(), value: "b.*".into(), is_pattern: true });
        let rules = [
            rule("root", ingress, "a.example", prefix("/")),
            rule("api", ingress, "a.example", prefix("/api/")),
            rule("login", ingress, "a.example", PathMatch::Exact("/api".to_owned())),
            rule("pattern", ingress, "a.example", PathMatch::Specific("/v2(/|$)(.*)".to_owned())),
            IngressRule { conditions: vec![beta], ..rule("by-query", ingress, "a.example", prefix("/")) },
            rule("one-label", ingress, "*.example", prefix("/")),
            rule("any-labels", IngressKind::HttpRoute, "*.c.example", prefix("/")),
            rule("any-host", ingress, "", prefix("/status")),
            rule("default", ingress, "", PathMatch::Default),
        ];
        let rules = rules.iter().collect_vec();
        let names = |host: &str, path: Option<&str>| {
            let request = path.and_then(|path| Call::request(&format!("http://any{path}")).unwrap().url);
            matching(&rules, host, request.as_ref()).iter().map(|rule| &rule.object.name).join(" ")
        };
        for (host, path, expected) in [
            ("a.example", "/apis", "root"),
            ("a.example.", "/api/x", "api"),
            ("a.example", "/api", "login"),
            ("a.example", "/v2/x", "pattern"),
            ("a.example", "/v20", "root"),
            ("a.example", "/cart?x=1&v=bet%61", "by-query"),
            ("a.example", "/cart?v=alpha", "root"),
            ("b.example", "/status", "one-label"),
            ("x.b.example", "/status", "any-host"),
            ("x.y.c.example", "/", "any-labels"),
            ("example", "/", "default"),
        ] {
            assert_eq!(names(host, Some(path)), expected, "{host}{path}");
        }
        assert_eq!(names("a.example", None), "root api login pattern by-query");
    }
}
