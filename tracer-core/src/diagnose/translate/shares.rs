//! Holds the backends that a node chose for the repeats against the equal shares that its rules promise.

use std::{collections::BTreeMap, net::SocketAddr};

use itertools::Itertools as _;

use crate::{
    case::Case,
    diagnose::{Blame, Cause, Standing},
    journey::measurement::{Frontend, Measurement},
};

/// Equal shares are taken for uneven ones less often than this.
const BY_CHANCE: f64 = 1e-7;
/// Proxies that choose by hash are a little uneven.
const LEAST_EXCESS: f64 = 1.5;

/// One backend gets far more than its share of the calls.
pub struct UnevenShares<'a> {
    pub frontend: Frontend<'a>,
    pub favoured: SocketAddr,
    /// With the backends that the node's rules list, and that were never chosen.
    pub calls: BTreeMap<SocketAddr, u32>,
    /// It was so while all backends were getting calls, so none that came or went accounts for it.
    pub is_steady: bool,
}

pub fn uneven<'a>(case: &Case, measurement: &Measurement<'a>) -> Vec<UnevenShares<'a>> {
    let of_frontend = |(&frontend, chosen): (&Frontend<'a>, &Vec<SocketAddr>)| {
        let mut listed = case.recording.proxy_rules(frontend.node)?.frontends.iter();
        let rules =
            listed.find(|each| (each.protocol, each.address) == (frontend.protocol, frontend.address))?;
        // Session affinity and the schedulers of IPVS are uneven on purpose.
        if rules.sticky
            || rules.ipvs.is_some()
            || chosen.iter().any(|backend| !rules.backends.contains(backend))
        {
            return None;
        }
        let calls = count(&rules.backends, chosen);
        let (&favoured, _) = calls.iter().max_by_key(|&(_, count)| count)?;
        let is_steady = while_all_are_chosen(&rules.backends, chosen)
            .is_some_and(|chosen| is_uneven(count(&rules.backends, chosen).into_values()));
        is_uneven(calls.values().copied()).then_some(UnevenShares { frontend, favoured, calls, is_steady })
    };
    measurement.choices.iter().filter_map(of_frontend).collect()
}

fn count(backends: &[SocketAddr], chosen: &[SocketAddr]) -> BTreeMap<SocketAddr, u32> {
    let calls_to = |backend: SocketAddr| chosen.iter().map(|&each| u32::from(each == backend)).sum();
    backends.iter().map(|&backend| (backend, calls_to(backend))).collect()
}

/// From when each backend has had its first call, until one has had its last.
fn while_all_are_chosen<'c, T: PartialEq>(backends: &[T], chosen: &'c [T]) -> Option<&'c [T]> {
    let (mut start, mut end) = (0, chosen.len());
    for backend in backends {
        start = start.max(chosen.iter().position(|each| each == backend)?);
        end = end.min(chosen.iter().rposition(|each| each == backend)?);
    }
    chosen.get(start..=end)
}

/// By Hoeffding's bound on the largest share.
fn is_uneven(calls: impl IntoIterator<Item = u32>) -> bool {
    let calls = calls.into_iter().map(f64::from).collect_vec();
    let backends: f64 = calls.iter().map(|_| 1.0).sum();
    let total: f64 = calls.iter().sum();
    let largest = calls.into_iter().fold(0.0, f64::max) / total;
    let excess = largest - 1.0 / backends;
    largest * backends >= LEAST_EXCESS && backends * (-2.0 * total * excess * excess).exp() < BY_CHANCE
}

impl<'a> UnevenShares<'a> {
    pub fn blame(&self) -> Blame<'a> {
        let blame = Blame::on(self.frontend.node, Cause::UnevenShares).key(self.frontend.address);
        if self.is_steady { blame.located() } else { blame.standing(Standing::Unclear) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_uneven_only_beyond_chance_and_by_a_wide_margin() {
        assert!(is_uneven([180, 20]) && is_uneven([180, 10, 10]) && is_uneven([100, 0]));
        assert!(!is_uneven([10, 0]), "too few calls to tell");
        assert!(!is_uneven([600, 400]), "no chance, and no harm");
        assert!(!is_uneven([1000]) && !is_uneven([0, 0]));
    }

    #[test]
    fn calls_before_a_backend_came_and_after_one_went_are_left_out() {
        assert_eq!(while_all_are_chosen(b"ab", b"aaababaaa"), Some(&b"bab"[..]));
        assert_eq!(while_all_are_chosen(b"ab", b"aaaa"), None);
    }
}
