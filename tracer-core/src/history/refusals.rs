//! Routes and routing rules that refuse a call in `connect()`. It has no packet then, so a monitor cannot see it fail.

use std::collections::BTreeSet;

use super::changes::routing_rule;
use crate::model::{Route, RouteKind, RoutingRule};

const MOST: usize = 8;

/// Each as a noun phrase.
pub fn standing(routes: &[Route], rules: &[RoutingRule]) -> Vec<String> {
    let routes = routes
        .iter()
        .filter(|route| route.kind.refusal().is_some() && takes_traffic(route, routes))
        .filter(|route| rules.iter().any(|rule| rule.table == route.table))
        .map(|route| format!("the route `{route}`"));
    let rules = rules
        .iter()
        .filter(|rule| rule.action.refusal().is_some() && !rule.conditional)
        .map(|rule| format!("the routing rule {}", routing_rule(rule)));
    routes.chain(rules).take(MOST).collect()
}

/// A refusal with no wider route over it changes nothing. One with routes of its own table under it only backs
/// those up, as a CNI's does for a node's range of pods.
fn takes_traffic(refusal: &Route, routes: &[Route]) -> bool {
    let usable = || routes.iter().filter(|route| matches!(route.kind, RouteKind::Unicast | RouteKind::Local));
    let is_under = |route: &Route| {
        route.table == refusal.table
            && refusal.prefix != route.prefix
            && refusal.prefix.contains(&route.prefix)
    };
    usable().any(|route| route.prefix.contains(&refusal.prefix)) && !usable().any(is_under)
}

pub fn add(known: &mut BTreeSet<String>, more: impl IntoIterator<Item = String>) {
    known.extend(more);
    while known.len() > MOST {
        known.pop_last();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture;

    fn route(kind: RouteKind, prefix: &str) -> Route {
        Route { kind, device: None, ..fixture::route(prefix, None, "") }
    }

    #[test]
    fn only_a_route_that_takes_traffic_from_another_is_a_refusal() {
        let routes = [
            route(RouteKind::Unicast, "0.0.0.0/0"),
            route(RouteKind::Blackhole, "10.244.1.0/26"),
            route(RouteKind::Unicast, "10.244.1.7/32"),
            route(RouteKind::Unreachable, "2002:a00::/24"),
            route(RouteKind::Prohibit, "10.244.2.9/32"),
            Route { table: 77, ..route(RouteKind::Prohibit, "10.244.3.9/32") },
        ];
        assert_eq!(standing(&routes, &[fixture::main_rule()]), ["the route `prohibit 10.244.2.9/32`"]);
    }
}
