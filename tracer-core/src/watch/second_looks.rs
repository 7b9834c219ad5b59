//! When a failure that goes on is diagnosed again, since another cause may have taken the first one's place.

/// After a change of the node's rules, and without one: iptables-legacy and programs tell of none. Each doubles with
/// every diagnosis.
const POLLS_AFTER_A_CHANGE: u64 = 4;
const POLLS_WITHOUT_A_CHANGE: u64 = 120;
const MOST_DOUBLINGS: u32 = 6;
/// A rule is named by the next packets that meet it, so some must be coming: in two of the last twenty polls.
const RECENT_POLLS: u32 = 20;
const FEWEST_BUSY_POLLS: u32 = 2;

#[derive(Clone, Copy, Default)]
pub struct History {
    /// The part that was about this failure last.
    pub earlier_part: Option<u32>,
    diagnoses: u32,
    polls_since_diagnosis: u64,
    has_new_rules: bool,
    /// A bit for each poll in which it happened, the latest lowest.
    busy_polls: u32,
}

impl History {
    pub const fn note_failure(&mut self) {
        self.busy_polls |= 1;
    }

    pub const fn note_new_rules(&mut self) {
        self.has_new_rules = true;
    }

    pub const fn note_diagnosis(&mut self) {
        (self.polls_since_diagnosis, self.has_new_rules) = (0, false);
        self.diagnoses += 1;
    }

    pub const fn next_poll(&mut self) {
        self.polls_since_diagnosis += 1;
        self.busy_polls = (self.busy_polls << 1) & ((1 << RECENT_POLLS) - 1);
    }

    pub fn is_due(&self) -> bool {
        let pause = if self.has_new_rules { POLLS_AFTER_A_CHANGE } else { POLLS_WITHOUT_A_CHANGE };
        self.busy_polls.count_ones() >= FEWEST_BUSY_POLLS
            && self.polls_since_diagnosis >= pause << self.diagnoses.saturating_sub(1).min(MOST_DOUBLINGS)
    }
}
