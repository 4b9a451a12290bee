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
}

impl Shares {
    pub fn new(capacity: usize, has_one_peer: bool) -> Self {
        Self { capacity, has_one_peer, promised: 0 }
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
        let window = self.fair();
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
