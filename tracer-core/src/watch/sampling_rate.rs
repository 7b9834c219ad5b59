//! Sets the sampling rates so that the agents report about as much in a flood as in a trickle.

use crate::model::{PacketKind, Poll, Rates};

/// Sightings in one poll, for each class: from one node, and from all.
const BUDGETS: [(u64, u64); 2] = [(800, 6400), (400, 3200)];
/// Safe for a flood that is under way before the first poll.
const FIRST_RATE: u8 = 12;
const RAREST: u8 = 24;
/// Each change costs a second in which a loss between nodes cannot be told.
const CALM_POLLS: u32 = 8;
/// Until then, the rates follow the traffic at once.
const FIRST_POLLS: u32 = 3;

pub struct SamplingRate {
    pub rates: Rates,
    calm: [(u32, u64); 2],
    polls: u32,
}

impl Default for SamplingRate {
    fn default() -> Self {
        Self { rates: [FIRST_RATE; 2], calm: [(0, 0); 2], polls: 0 }
    }
}

impl SamplingRate {
    pub const fn is_starting(&self) -> bool {
        self.polls < FIRST_POLLS
    }

    /// `sampled_at` are the rates that were in force. Those in `self` came into force with these polls.
    pub fn adjust(&mut self, polls: &[(String, Poll)], sampled_at: Rates) {
        for (class, (each, all)) in BUDGETS.into_iter().enumerate() {
            let seen = polls.iter().map(|(_, poll)| {
                let samples = poll.sightings.iter().filter_map(|sighting| sighting.sample);
                let own = samples
                    .filter(|sample| sample.tally.is_none() && PacketKind::class(sample.kind) == class);
                own.count() as u64 + poll.skipped[class]
            });
            let load = seen.clone().max().unwrap_or(0).max(seen.sum::<u64>() * each / all);
            // As it would be with no sampling. Seeing none may only mean that the sample was thin.
            let full = load.max(1) << sampled_at[class];
            let fitting = |full: u64| {
                u8::try_from((2 * full).div_ceil(each).next_power_of_two().ilog2())
                    .map_or(RAREST, |rate| rate.min(RAREST))
            };
            let (rate, (calm, busiest)) = (&mut self.rates[class], &mut self.calm[class]);
            (*calm, *busiest) = (*calm + 1, full.max(*busiest));
            if full >> *rate > each || self.polls < FIRST_POLLS {
                (*rate, *calm, *busiest) = (fitting(full), 0, 0);
            } else if *calm >= CALM_POLLS {
                *rate = if fitting(*busiest) + 1 < *rate || fitting(*busiest) == 0 {
                    fitting(*busiest)
                } else {
                    *rate
                };
                (*calm, *busiest) = (0, 0);
            }
        }
        self.polls = self.polls.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rates after each poll, under this many sightings a poll.
    fn rates_under(sampling_rate: &mut SamplingRate, load: u64, polls: usize) -> Vec<u8> {
        let mut in_force = sampling_rate.rates;
        let step = |_| {
            let poll = Poll { skipped: [load >> in_force[0], 0], ..Poll::default() };
            let sampled_at = std::mem::replace(&mut in_force, sampling_rate.rates);
            sampling_rate.adjust(&[("node".to_owned(), poll)], sampled_at);
            sampling_rate.rates[0]
        };
        (0..polls).map(step).collect()
    }

    #[test]
    fn a_trickle_is_followed_whole_and_a_flood_at_a_steady_rate() {
        let sampling_rate = &mut SamplingRate::default();
        assert_eq!(rates_under(sampling_rate, 50, 3).last(), Some(&0));
        let flood = rates_under(sampling_rate, 5_000_000, 100);
        assert!(
            flood.iter().all(|&rate| rate == flood[0] && (200..=800).contains(&(5_000_000 >> rate))),
            "{flood:?}"
        );
        assert_eq!(rates_under(sampling_rate, 50, 40).last(), Some(&0));
    }
}
