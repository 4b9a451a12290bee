//! When a poll may spin for a reply, instead of returning empty to a program that only polls again.
//!
//! A reply is then seen as it lands, not up to one turn of the program's loop later. Staying would
//! hold up a program that has more to send, or whose peer is slow or has no core. So the right to
//! spin is earned by exchanges in which the program waited anyway, and lost by one spin in vain.
#![forbid(unsafe_code)]

/// Spins until the program must show again that it waits.
const SPINS: u16 = 128;
/// The exchanges that earn them. The number doubles with each spin in vain.
const FEWEST_TO_EARN: u16 = 4;
const MOST_TO_EARN: u16 = 4096;
/// This many in a row that pay bring that number back down.
const SPINS_THAT_PAY: u16 = 16;

pub struct ReplySpin {
    /// The program has sent, and nothing has come since.
    is_waiting: bool,
    is_due: bool,
    spins_left: u16,
    earned: u16,
    to_earn: u16,
}

impl Default for ReplySpin {
    fn default() -> Self {
        Self { is_waiting: false, is_due: false, spins_left: 0, earned: 0, to_earn: FEWEST_TO_EARN }
    }
}

impl ReplySpin {
    /// The first poll after a send has found nothing. It returns: the program may only be passing.
    pub fn note_send(&mut self) {
        if std::mem::replace(&mut self.is_waiting, true) {
            (self.spins_left, self.earned) = (0, 0);
        }
        self.is_due = self.spins_left > 0;
    }

    /// A poll has found a frame.
    #[inline(always)]
    pub fn note_arrival(&mut self) {
        if self.is_waiting {
            (self.is_waiting, self.is_due) = (false, false);
            if self.spins_left == 0 {
                self.earn();
            }
        }
    }

    #[cold]
    fn earn(&mut self) {
        self.earned += 1;
        if self.earned >= self.to_earn {
            (self.spins_left, self.earned) = (SPINS, 0);
        }
    }

    /// Whether the next poll should spin.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    #[inline(always)]
    pub fn note_spin(&mut self, has_paid: bool) {
        (self.is_waiting, self.is_due) = (false, false);
        self.spins_left -= 1;
        if !has_paid {
            (self.spins_left, self.to_earn) = (0, (2 * self.to_earn).min(MOST_TO_EARN));
        } else if self.spins_left == SPINS - SPINS_THAT_PAY {
            self.to_earn = FEWEST_TO_EARN;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the spins in `rounds` of sends, each polled for twice, that end with a reply.
    fn stays(spin: &mut ReplySpin, rounds: usize, sends: usize, is_prompt: bool) -> usize {
        let mut stays = 0;
        for _ in 0..rounds {
            for _ in 0..sends {
                spin.note_send();
                if spin.is_due() {
                    stays += 1;
                    spin.note_spin(is_prompt);
                    if is_prompt {
                        break;
                    }
                }
            }
            spin.note_arrival();
        }
        stays
    }

    #[test]
    fn a_program_that_waits_for_prompt_replies_nearly_always_stays() {
        assert!(stays(&mut ReplySpin::default(), 10_000, 1, true) > 9600);
    }

    #[test]
    fn a_program_that_turns_to_sending_ahead_is_soon_left_alone() {
        let mut spin = ReplySpin::default();
        stays(&mut spin, 10, 1, true);
        assert!(stays(&mut spin, 10_000, 2, true) <= usize::from(SPINS));
    }

    #[test]
    fn a_slow_peer_is_seldom_stayed_for_until_it_is_prompt_again() {
        let mut spin = ReplySpin::default();
        assert!(stays(&mut spin, 100_000, 1, false) < 40);
        assert!(stays(&mut spin, 100_000, 1, true) > 90_000);
    }
}
