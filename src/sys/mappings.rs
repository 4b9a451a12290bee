//! What kind of memory lies at an address.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

pub struct Mapping {
    pub pages: Range<usize>,
    /// And private. Any other memory can lose its pages to another process, as by a hole in its file.
    pub is_anonymous: bool,
}

/// The process's, from the lowest. There are none if they cannot be read.
pub fn all() -> impl Iterator<Item = Mapping> {
    let lines = |maps| BufReader::new(maps).split(b'\n').map_while(Result::ok);
    File::open("/proc/self/maps").into_iter().flat_map(lines).map_while(|line| parse(&line))
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let line = String::from_utf8_lossy(line);
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
    let is_private = fields.next()?.ends_with('p');
    let is_anonymous = is_private && fields.nth(1)? == "00:00" && fields.next()? == "0";
    Some(Mapping { pages: start?..end?, is_anonymous })
}

/// The anonymous mappings that hold all of `pages`, or else the first mapping or hole that is not one.
pub fn anonymous_over(pages: &Range<usize>) -> Result<Vec<Range<usize>>, Range<usize>> {
    anonymous_among(all(), pages)
}

fn anonymous_among(
    mappings: impl Iterator<Item = Mapping>,
    pages: &Range<usize>,
) -> Result<Vec<Range<usize>>, Range<usize>> {
    let (mut found, mut next) = (Vec::new(), pages.start);
    for mapping in mappings.filter(|it| it.pages.end > pages.start) {
        if mapping.pages.start > next {
            break;
        }
        if !mapping.is_anonymous {
            return Err(mapping.pages);
        }
        next = mapping.pages.end;
        found.push(mapping.pages);
        if next >= pages.end {
            return Ok(found);
        }
    }
    Err(next..pages.end)
}

/// Whether pinning the pages would bring at most `most` bytes into memory.
pub fn lacks_at_most(pages: &Range<usize>, most: usize) -> bool {
    const PAGES_AT_ONCE: usize = 1 << 16;
    if pages.len() <= most {
        return true;
    }
    let (page, mut states, mut lacking) = (rustix::param::page_size(), vec![0; PAGES_AT_ONCE], 0);
    pages.clone().step_by(PAGES_AT_ONCE * page).all(|start| {
        let len = (pages.end - start).min(PAGES_AT_ONCE * page);
        let start = std::ptr::without_provenance_mut(start);
        // SAFETY: there is a byte for each page, and the pages are not touched.
        let is_mapped = unsafe { libc::mincore(start, len, states.as_mut_ptr()) } == 0;
        lacking += states[..len / page].iter().filter(|&state| state & 1 == 0).count() * page;
        is_mapped && lacking <= most
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_holes_and_shared_memory_are_not_anonymous() {
        let maps = "1000-2000 rw-p 00001000 fe:00 77 /bin/a b\n\
                    2000-3000 rw-p 00000000 00:00 0 \n\
                    3000-5000 rw-p 00000000 00:00 0    [heap]\n\
                    6000-7000 rw-p 00000000 00:00 0 \n\
                    7000-8000 rw-s 00000000 00:01 9 /dev/zero (deleted)";
        let all = || maps.lines().filter_map(|line| parse(line.as_bytes()));
        let is = |pages| anonymous_among(all(), &pages).is_ok();
        assert_eq!(anonymous_among(all(), &(0x2000..0x4000)).unwrap()[1], 0x3000..0x5000);
        assert!(is(0x2000..0x5000) && is(0x4000..0x5000) && is(0x6000..0x7000));
        assert!(
            ![0x1000..0x3000, 0x4000..0x7000, 0x6000..0x8000, 0x8000..0x9000].into_iter().any(is)
        );
    }

    #[test]
    fn untouched_pages_are_lacking() {
        let start = crate::sys::memory::map(1 << 20, None).unwrap().addr().get();
        let pages = start..start + (1 << 20);
        assert!(anonymous_over(&pages).is_ok() && !lacks_at_most(&pages, 1 << 19));
    }
}
