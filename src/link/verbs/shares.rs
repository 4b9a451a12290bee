//! Dividing the shared receive queue among peers, so that each frame finds a buffer.
//!
//! A lane's window is the frames that its peer may have on their way. It cannot be taken back, only
//! left ungranted, so a lane never gets more than a quarter of what the others have left.
#![forbid(unsafe_code)]

const WIDEST: usize = 256;
/// The buffers that go to peers unasked. Each that is posted costs cache, as they are used in turn.
pub const POOL: usize = 4 * WIDEST;
/// For the link's own frames, which are outside the window.
const SPARE: usize = 2;
/// What one lane can use.
pub const FOR_ONE_LANE: usize = WIDEST + SPARE;

pub struct Shares {
    /// The most buffers that the queue can have.
    pub capacity: usize,
    has_one_peer: bool,
    promised: usize,
    /// Every lane's window, where there is no queue to share.
    fixed: Option<usize>,
}

impl Shares {
    pub fn new(capacity: usize, has_one_peer: bool) -> Self {
        Self { capacity, has_one_peer, promised: 0, fixed: None }
    }

    /// For a card whose pairs each have that many buffers of their own, unless it is 0.
    pub fn with_own_queues(self, buffers: usize) -> Self {
        Self { fixed: (buffers > 0).then(|| buffers.saturating_sub(SPARE).max(1)), ..self }
    }

    /// The buffers that must be posted. With very many peers, it is beyond the capacity.
    pub fn promised(&self) -> usize {
        self.promised
    }

    /// The window of a further lane that has not asked for more.
    fn fair(&self) -> usize {
        let left = self.capacity.min(POOL).saturating_sub(self.promised);
        let narrowest = (self.capacity / WIDEST).clamp(4, 16);
        (left / if self.has_one_peer { 2 } else { 4 }).clamp(narrowest, WIDEST)
    }

    pub fn open(&mut self) -> usize {
        let window = self.fixed.unwrap_or_else(|| self.fair());
        self.promise(window);
        window
    }

    pub fn promise(&mut self, window: usize) {
        self.promised += window + SPARE;
    }

    pub fn close(&mut self, window: usize) {
        self.promised -= window + SPARE;
    }

    /// The next window of a lane that is to be granted for `taken` frames. One whose peer has run
    /// short is lent more, and any other gives a loan back bit by bit.
    pub fn review(&mut self, window: usize, taken: usize, is_short: bool) -> usize {
        let loan = window.min(self.capacity.saturating_sub(self.promised) / 4);
        self.close(window);
        let next = if is_short { window + loan } else { window - taken.min(window) / 2 };
        // Even its fair share may have been lent to others.
        let next = next.max(self.fair().min(window + loan)).min(WIDEST);
        // One that has come from another card shrinks as fast as it can.
        let next = self.fixed.map_or(next, |fixed| fixed.max(window.saturating_sub(taken)));
        self.promise(next);
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_promised_once() {
        for (capacity, peers) in [(125, 8), (4096, 170)] {
            let mut shares = Shares::new(capacity, false);
            let mut windows: Vec<_> = (0..peers).map(|_| shares.open()).collect();
            for turn in 0..100 * peers {
                assert!(shares.promised() <= capacity);
                let window = &mut windows[turn % peers];
                *window = shares.review(*window, *window / 2 + 1, turn % 3 != 0);
            }
            windows.into_iter().for_each(|window| shares.close(window));
            assert_eq!(shares.promised(), 0);
        }
    }

    #[test]
    fn a_window_settles_at_what_a_pair_of_its_own_holds() {
        let mut shares = Shares::new(0, false).with_own_queues(66);
        assert_eq!(shares.open(), 64);
        for (window, taken, next) in [(64, 33, 64), (16, 9, 64), (256, 129, 127), (127, 64, 64)] {
            shares.promise(window);
            assert_eq!(shares.review(window, taken, true), next);
        }
    }

    #[test]
    fn a_late_peer_is_lent_what_it_needs_and_gives_it_back() {
        let mut shares = Shares::new(4096, false);
        assert_eq!(shares.open(), WIDEST);
        let mut window = (0..40).map(|_| shares.open()).last().unwrap();
        assert_eq!(window, 16);
        for (is_short, expected) in [(true, WIDEST), (false, 16)] {
            (0..12).for_each(|_| window = shares.review(window, window / 2 + 1, is_short));
            assert_eq!(window, expected);
        }
    }
}
