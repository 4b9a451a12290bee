//! Gathers the pieces of a transfer, which a link cuts anywhere, into whole lines. NCCL's kernels
//! watch a flag in each line of 8 or 128 bytes, and take it to mean that all of the line has come.
#![forbid(unsafe_code)]

use super::failure::Outcome;
use crate::sys::bytes::SharedBytes;

const LINE: usize = 128;
/// Less than this waits for more, so that a small message takes one write.
const BATCH: usize = 8 << 10;

#[derive(Default)]
pub struct Lines {
    address: usize,
    bytes: Vec<u8>,
}

impl Lines {
    /// Passes on whole lines, counted from the start of each run of adjacent pieces.
    pub fn add(
        &mut self,
        address: usize,
        data: SharedBytes<'_>,
        mut write: impl FnMut(usize, &[u8]) -> Outcome<()>,
    ) -> Outcome<()> {
        if self.address + self.bytes.len() != address {
            self.flush(&mut write)?;
            self.address = address;
        }
        let held = self.bytes.len();
        self.bytes.resize(held + data.len(), 0);
        data.copy_plainly(&mut self.bytes[held..]);
        let len = self.bytes.len();
        if len < BATCH { Ok(()) } else { self.pass_on(len - len % LINE, write) }
    }

    pub fn flush(&mut self, write: impl FnMut(usize, &[u8]) -> Outcome<()>) -> Outcome<()> {
        if self.bytes.is_empty() { Ok(()) } else { self.pass_on(self.bytes.len(), write) }
    }

    fn pass_on(
        &mut self,
        len: usize,
        mut write: impl FnMut(usize, &[u8]) -> Outcome<()>,
    ) -> Outcome<()> {
        let outcome = write(self.address, &self.bytes[..len]);
        self.bytes.drain(..len);
        self.address += len;
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_run_is_inside_a_line() {
        let (mut lines, mut writes) = (Lines::default(), Vec::new());
        let mut note = |address, bytes: &[u8]| {
            writes.push((address, bytes.len()));
            Ok(())
        };
        for (address, len) in [(1024, 8164), (9188, 8164), (17352, 5), (64, 3)] {
            lines.add(address, vec![0; len][..].into(), &mut note).ok();
        }
        lines.flush(&mut note).ok();
        assert_eq!(writes, [(1024, 16256), (17280, 77), (64, 3)]);
    }
}
