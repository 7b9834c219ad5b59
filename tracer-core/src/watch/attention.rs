//! When a watch follows packets. That costs every packet on the node, whereas drops and connections are counted only
//! when they happen.

/// At the start, and after each failure.
const ALERT_POLLS: u64 = 40;
/// No socket on a node shows the loss of a datagram or of a forwarded packet, so it takes a look now and then.
const LOOK_POLLS: u64 = 12;
const POLLS_BETWEEN_LOOKS: u64 = 480;
/// Until a packet that fails has been seen on its whole way.
const WAKING_POLLS: u64 = 8;

pub struct Attention {
    polls: u64,
    alert_until: u64,
    awake_since: Option<u64>,
    failures: u64,
}

impl Default for Attention {
    fn default() -> Self {
        Self { polls: 0, alert_until: ALERT_POLLS, awake_since: None, failures: 0 }
    }
}

impl Attention {
    /// Call it after each poll, with all failures so far. Returns whether to follow packets, if that has changed.
    pub fn after_poll(&mut self, failures: u64) -> Option<bool> {
        let was_following = self.follows_packets();
        self.polls += 1;
        if std::mem::replace(&mut self.failures, failures) < failures {
            self.alert_until = self.polls + ALERT_POLLS;
        } else if self.polls >= self.alert_until + POLLS_BETWEEN_LOOKS - LOOK_POLLS {
            self.alert_until = self.polls + LOOK_POLLS;
        }
        if self.follows_packets() && !was_following {
            self.awake_since = Some(self.polls);
        }
        (self.follows_packets() != was_following).then_some(!was_following)
    }

    pub const fn follows_packets(&self) -> bool {
        self.polls < self.alert_until
    }

    /// A drop that was counted during a rest has no path, so its diagnosis waits for one that has.
    pub fn is_waking(&self) -> bool {
        self.awake_since.is_some_and(|since| self.polls < since + WAKING_POLLS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_are_followed_a_fortieth_of_the_time_and_from_each_failure_on() {
        let mut attention = Attention::default();
        let mut following = |polls: u64, failures: u64| {
            (0..polls).filter(|_| (attention.after_poll(failures), attention.follows_packets()).1).count()
        };
        assert_eq!(following(ALERT_POLLS, 0), 39);
        assert_eq!(following(4800, 0), 120);
        assert_eq!(following(100, 1), 40);
    }
}
