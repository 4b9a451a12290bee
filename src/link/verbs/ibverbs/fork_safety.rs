//! After `ibv_fork_init`, or with `RDMAV_FORK_SAFE`, rdma-core keeps registered pages from a forked child.

use ibverbs_sys::ibv_pd;

use super::{Functions, Owned};
use crate::sys::{mappings, memory};

/// It is tried on a page of our own: `ibv_is_fork_initialized` only says that the kernel has no need of it.
/// The first registration settles it for good.
pub(super) fn is_on(domain: &Owned<ibv_pd>, calls: &Functions) -> bool {
    let page = rustix::param::page_size();
    let Ok(start) = memory::map(3 * page, None) else { return true };
    let (start, all) = (start.as_ptr(), start.addr().get()..start.addr().get() + 3 * page);
    memory::let_children_inherit(&all);
    // SAFETY: the domain is alive, and the mapping is ours and outlasts the registration.
    unsafe {
        let region = (calls.ibv_reg_mr)(domain.raw(), start.add(page).cast(), page, 0);
        let is_whole = Owned::new(region, calls.ibv_dereg_mr)
            .is_ok_and(|_region| mappings::anonymous_over(&all).is_ok_and(|it| it.len() == 1));
        libc::munmap(start.cast(), all.len());
        !is_whole
    }
}
