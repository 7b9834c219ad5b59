//! Which rules of Ingresses and HTTPRoutes a request meets.

use itertools::Itertools as _;

use crate::model::{IngressKind, IngressRule, PathMatch};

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
        // Up to where a pattern would begin, every controller takes it literally.
        PathMatch::Specific(own) => {
            let literal = own.trim_start_matches('^').split(|c| r"(*[{?+$|\.".contains(c)).next()?;
            let literal = literal.trim_end_matches('/');
            path.starts_with(literal).then_some((false, literal.len() + 1))
        }
        PathMatch::Default => Some((false, 0)),
    }
}

/// The best matches among one controller's rules. Without a path, all of the best host's.
/// Rules that tie, such as a canary's, all count.
pub fn matching<'r>(rules: &[&'r IngressRule], host: &str, path: Option<&str>) -> Vec<&'r IngressRule> {
    let ranked = rules.iter().filter_map(|&rule| {
        let of_path = match path {
            Some(path) => path_rank(rule, path).filter(|_| !rule.is_conditional)?,
            None => (false, 0),
        };
        Some(((rule.path != PathMatch::Default || path.is_none(), host_rank(rule, host)?, of_path), rule))
    });
    ranked.max_set_by_key(|(rank, _)| *rank).into_iter().map(|(_, rule)| rule).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::IngressName;

    fn rule(name: &str, kind: IngressKind, host: &str, path: PathMatch) -> IngressRule {
        IngressRule {
            object: IngressName { kind, namespace: "shop".to_owned(), name: name.to_owned() },
            hosts: host.split_whitespace().map(str::to_owned).collect(),
            path,
            is_conditional: false,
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
        let rules = [
            rule("root", ingress, "a.example", prefix("/")),
            rule("api", ingress, "a.example", prefix("/api/")),
            rule("login", ingress, "a.example", PathMatch::Exact("/api".to_owned())),
            rule("pattern", ingress, "a.example", PathMatch::Specific("/v2(/|$)(.*)".to_owned())),
            IngressRule { is_conditional: true, ..rule("by-header", ingress, "a.example", prefix("/cart")) },
            rule("one-label", ingress, "*.example", prefix("/")),
            rule("any-labels", IngressKind::HttpRoute, "*.c.example", prefix("/")),
            rule("any-host", ingress, "", prefix("/status")),
            rule("default", ingress, "", PathMatch::Default),
        ];
        let rules = rules.iter().collect_vec();
        let names = |host, path| matching(&rules, host, path).iter().map(|rule| &rule.object.name).join(" ");
        for (host, path, expected) in [
            ("a.example", "/apis", "root"),
            ("a.example.", "/api/x", "api"),
            ("a.example", "/api", "login"),
            ("a.example", "/v2/x", "pattern"),
            ("a.example", "/cart", "root"),
            ("b.example", "/status", "one-label"),
            ("x.b.example", "/status", "any-host"),
            ("x.y.c.example", "/", "any-labels"),
            ("example", "/", "default"),
        ] {
            assert_eq!(names(host, Some(path)), expected, "{host}{path}");
        }
        assert_eq!(names("a.example", None), "root api login pattern by-header");
    }
}
