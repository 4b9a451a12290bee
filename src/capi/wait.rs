//! Wait objects as C names them, and `fi_trywait`.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;

use super::handle::{Handle, array, input, output, status};
use super::object::{in_out, invalid};
use crate::abi::*;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::object::Held;
use crate::object::counter::Counter;
use crate::object::cq::CompletionQueue;
use crate::object::event_queue::EventQueue;
use crate::object::fabric::Fabric;
use crate::object::wait::{Wait, WaitKind, WaitSet, Waitable};
use crate::provider::Provider;

/// `set` is looked at only for `FI_WAIT_SET`.
pub unsafe fn wait_kind(
    provider: Provider,
    wait_obj: fi_wait_obj,
    set: *mut fid_wait,
) -> Result<WaitKind> {
    match wait_obj {
        FI_WAIT_NONE => Ok(WaitKind::None),
        FI_WAIT_UNSPEC => Ok(WaitKind::Unspecified),
        FI_WAIT_FD => Ok(WaitKind::Fd),
        FI_WAIT_POLLFD => Ok(WaitKind::PollFd),
        FI_WAIT_YIELD => Ok(WaitKind::Yield),
        // SAFETY: the caller passes the program's handle.
        FI_WAIT_SET => match unsafe { Handle::<Arc<WaitSet>>::get(set) } {
            Ok(set) => Ok(WaitKind::Set(Held::new(set))),
            Err(_) => Err(invalid!(provider, Core, "FI_WAIT_SET needs an open wait set")),
        },
        FI_WAIT_MUTEX_COND => {
            log!(Warn, provider, Core, "FI_WAIT_MUTEX_COND is not supported: use FI_WAIT_FD");
            Err(Error::NOSYS)
        }
        _ => Err(invalid!(provider, Core, "there is no wait object {wait_obj}")),
    }
}

/// `FI_ENOSYS` unless the queue was opened with a wait object of its own.
pub fn ensure_may_block(provider: Provider, call: &str, wait: &Wait) -> Result<()> {
    if !wait.may_block() {
        log!(Warn, provider, Core, "{call} needs a queue with a wait object of its own");
        return Err(Error::NOSYS);
    }
    Ok(())
}

/// The `control` slot of a queue, and the commands that a counter has in common with one.
pub unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let object = waitable(fid)?;
        describe(object.wait().kind(), || object.wait().fd(), command, argument)
    })
}

/// `FI_GETWAIT` and `FI_GETWAITOBJ`; `FI_ENOSYS` for any other command.
pub unsafe fn describe(
    kind: &WaitKind,
    fd: impl FnOnce() -> Result<RawFd>,
    command: c_int,
    argument: *mut c_void,
) -> Result<()> {
    let own_kind = if let WaitKind::Set(set) = kind { set.kind() } else { kind };
    // SAFETY: the program passes the argument that the command takes.
    unsafe {
        match (command, own_kind) {
            (FI_GETWAITOBJ, _) => _ = output(argument.cast())?.write(wait_obj(kind)),
            (FI_GETWAIT, WaitKind::None | WaitKind::Yield) => return Err(Error::NODATA),
            (FI_GETWAIT, WaitKind::PollFd) => {
                let list = in_out(argument.cast::<fi_wait_pollfd>())?;
                list.change_index = 1;
                if std::mem::replace(&mut list.nfds, 1) == 0 {
                    return Err(Error::TOOSMALL);
                }
                output(list.fd)?.write(pollfd { fd: fd()?, events: libc::POLLIN, revents: 0 });
            }
            (FI_GETWAIT, _) => _ = output(argument.cast())?.write(fd()?),
            _ => return Err(Error::NOSYS),
        }
    }
    Ok(())
}

fn wait_obj(kind: &WaitKind) -> fi_wait_obj {
    match kind {
        WaitKind::None => FI_WAIT_NONE,
        WaitKind::Unspecified | WaitKind::Fd => FI_WAIT_FD,
        WaitKind::PollFd => FI_WAIT_POLLFD,
        WaitKind::Yield => FI_WAIT_YIELD,
        WaitKind::Set(_) => FI_WAIT_SET,
    }
}

/// The queue or counter behind a handle.
pub unsafe fn waitable(fid: *mut fid) -> Result<Arc<dyn Waitable>> {
    // SAFETY: the caller passes an open handle or NULL.
    unsafe {
        match input(fid)?.fclass as u32 {
            FI_CLASS_CQ => Ok(Arc::<CompletionQueue>::clone(Handle::get(fid)?)),
            FI_CLASS_CNTR => Ok(Arc::<Counter>::clone(Handle::get(fid)?)),
            _ => Ok(Arc::<EventQueue>::clone(Handle::get(fid)?)),
        }
    }
}

pub unsafe extern "C" fn fi_trywait(
    fabric: *mut fid_fabric,
    fids: *mut *mut fid,
    count: c_int,
) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        Handle::<Arc<Fabric>>::get(fabric)?;
        let fids = array(fids, usize::try_from(count).or(Err(Error::INVAL))?)?;
        fids.iter().try_for_each(|&fid| match Handle::<Arc<WaitSet>>::get(fid) {
            Ok(set) => set.try_wait(),
            Err(Error::INVAL) => waitable(fid)?.try_wait(),
            Err(error) => Err(error),
        })
    })
}
