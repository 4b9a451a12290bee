//! Completion queues, with an operation table for each entry format.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::blocking::{Pause, weft_cq_sread, weft_cq_sreadfrom};
use super::endpoint::kind_of;
use super::error_entry::{Detail, strerror};
use super::handle::{Handle, counted, input, status};
use super::object::{check_flags, close_unused, invalid, object, open};
use super::unsupported::{Longer, fid_ops};
use super::wait::{self, ensure_may_block, wait_kind};
use crate::abi::*;
use crate::error::{Error, Result};
use crate::object::cq::{Completion, CompletionQueue, Deliver};
use crate::object::domain::Domain;
use crate::object::wait::{WaitKind, Waitable};
use crate::stats::trace::{self, Event, Phase};
use crate::sys::lock::unlikely;

type Queue = Handle<Arc<CompletionQueue>>;

object!(Arc<CompletionQueue>, fid_cq, fi_ops { control: Some(wait::control), ..fid_ops(close) });

/// By format, and then the same for `FI_HOOK=trace`.
static OPS: [[Longer<fi_ops_cq>; 4]; 2] = [formats::<false>(), formats::<true>()];

const fn formats<const TRACED: bool>() -> [Longer<fi_ops_cq>; 4] {
    [
        ops::<fi_cq_entry, TRACED>(),
        ops::<fi_cq_msg_entry, TRACED>(),
        ops::<fi_cq_data_entry, TRACED>(),
        ops::<fi_cq_tagged_entry, TRACED>(),
    ]
}

const fn ops<Entry, const TRACED: bool>() -> Longer<fi_ops_cq> {
    Longer::new(fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(read::<Entry, TRACED>),
        readfrom: Some(read_from::<Entry, TRACED>),
        readerr: Some(read_failure),
        sread: Some(weft_cq_sread),
        sreadfrom: Some(weft_cq_sreadfrom),
        signal: Some(signal),
        strerror: Some(strerror),
    })
}

pub unsafe extern "C" fn fi_cq_open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    queue: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(queue, || {
            let (domain, wanted) = (Handle::<Arc<Domain>>::get(domain)?, *input(attr)?);
            let provider = domain.provider();
            check_flags(provider, "fi_cq_open", wanted.flags, FI_AFFINITY)?;
            let [by_context, by_message, by_data, by_tag] = &OPS[usize::from(trace::is_on())];
            let ops = match wanted.format {
                FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => by_context,
                FI_CQ_FORMAT_MSG => by_message,
                FI_CQ_FORMAT_DATA => by_data,
                FI_CQ_FORMAT_TAGGED => by_tag,
                format => return Err(invalid!(provider, Cq, "there is no format {format}")),
            };
            if wanted.wait_obj != FI_WAIT_NONE && wanted.wait_cond > FI_CQ_COND_THRESHOLD {
                return Err(invalid!(provider, Cq, "there is no wait_cond {}", wanted.wait_cond));
            }
            let kind = wait_kind(provider, wanted.wait_obj, wanted.wait_set)?;
            let has_threshold = wanted.wait_cond == FI_CQ_COND_THRESHOLD;
            let queue = CompletionQueue::open(domain, wanted.size, kind, has_threshold)?;
            let fid = Queue::fid(FI_CLASS_CQ, context);
            Ok(Handle::publish(fid_cq { fid, ops: ops.table() }, queue))
        })
    }
}

/// Stores a completion as an `Entry`: every format is the first few words of a `Completion`.
#[inline(always)]
unsafe fn write_entry<Entry>(entry: *mut Entry, completion: &Completion, is_fresh: bool) {
    const { assert!(size_of::<Entry>() <= size_of::<Completion>()) };
    let words = std::ptr::from_ref(completion).cast::<u64>();
    if !is_fresh {
        // SAFETY: a `Completion` starts with an entry, and the caller passes room for one.
        return unsafe { entry.write_unaligned(words.cast::<Entry>().read()) };
    }
    for word in 0..size_of::<Entry>() / size_of::<u64>() {
        // Volatile keeps the loads one word wide. A wider one would stall on the fresh stores.
        // SAFETY: both structures have this word, and the caller passes room for an entry.
        unsafe { entry.cast::<u64>().add(word).write_unaligned(words.add(word).read_volatile()) };
    }
}

#[cold]
fn record(completion: &Completion, error: Option<Error>) {
    let kind = kind_of(|flag, _| completion.flags & flag != 0);
    let mut event = Event::now("completion");
    event.context = completion.context;
    event.add("of", kind);
    event.add("len", completion.len);
    if completion.flags & (FI_RECV | FI_TAGGED) == FI_RECV | FI_TAGGED {
        event.add("tag", format_args!("{:#x}", completion.tag));
    }
    error.into_iter().for_each(|error| event.add("error", error));
    event.record(kind, Phase::End);
}

/// What stores completions in the program's arrays. `sources` may be NULL.
#[inline(always)]
unsafe fn deliverer<Entry>(
    is_traced: bool,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> Result<impl Deliver> {
    if entries.is_null() {
        unlikely();
        if count > 0 {
            return Err(Error::INVAL);
        }
    }
    // SAFETY: the caller passes room for `count` of each, and the queue delivers no more.
    Ok(move |place: usize, completion: &Completion, is_fresh: bool| unsafe {
        if is_traced {
            record(completion, None);
        }
        write_entry(entries.cast::<Entry>().add(place), completion, is_fresh);
        if !sources.is_null() {
            sources.add(place).write(completion.source);
        }
    })
}

unsafe extern "C" fn read<Entry, const TRACED: bool>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
) -> isize {
    let no_sources = std::ptr::null_mut();
    // SAFETY: the program passes an open handle, and room for `count` entries.
    counted(|| unsafe {
        Queue::get(queue)?.read(count, deliverer::<Entry>(TRACED, entries, count, no_sources)?)
    })
}

unsafe extern "C" fn read_from<Entry, const TRACED: bool>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the program passes an open handle, and room for `count` entries and sources.
    counted(|| unsafe {
        Queue::get(queue)?.read(count, deliverer::<Entry>(TRACED, entries, count, sources)?)
    })
}

/// One step of `fi_cq_sreadfrom`. The threshold is the pointer's own value.
pub unsafe extern "C" fn read_blocking(
    pause: &mut Pause,
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    threshold: *const c_void,
    milliseconds: c_int,
) -> isize {
    pause.step(milliseconds, |waiting| {
        // SAFETY: the program passes an open handle.
        let queue = unsafe { Queue::get(queue) }?;
        let is_traced = trace::is_on();
        macro_rules! read_as {
            ($entry:ty) => {{
                // SAFETY: the program passes room for `count` entries of its format, and sources.
                let deliver = unsafe { deliverer::<$entry>(is_traced, entries, count, sources) }?;
                ensure_may_block(queue.domain().provider(), "fi_cq_sread", queue.wait())?;
                queue.read_blocking(count, threshold.addr(), waiting, deliver)
            }};
        }
        let [_, by_message, by_data, by_tag] = &OPS[usize::from(is_traced)];
        match queue.c().ops {
            ops if ops == by_message.table() => read_as!(fi_cq_msg_entry),
            ops if ops == by_data.table() => read_as!(fi_cq_data_entry),
            ops if ops == by_tag.table() => read_as!(fi_cq_tagged_entry),
            _ => read_as!(fi_cq_entry),
        }
    })
}

unsafe extern "C" fn read_failure(
    queue: *mut fid_cq,
    entry: *mut fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the program passes an open handle, and an entry as long as its API version says.
    counted(|| unsafe {
        let queue = Queue::get(queue)?;
        let domain = queue.domain();
        check_flags(domain.provider(), "fi_cq_readerr", flags, 0)?;
        if entry.is_null() {
            return Err(Error::INVAL);
        }
        let failure = queue.read_failure().ok_or(Error::AGAIN)?;
        if trace::is_on() {
            record(&failure.completion, Some(failure.error));
        }
        write_entry(entry.cast::<fi_cq_tagged_entry>(), &failure.completion, true);
        (*entry).olen = failure.overflow;
        (*entry).err = failure.error.code();
        let sender = failure.sender.map(|sender| domain.address_bytes(&sender));
        (*entry).prov_errno = if sender.is_some() { 0 } else { failure.error.code() };
        let detail = sender.as_deref().map_or(Detail::Text(&failure.text), Detail::Bytes);
        let (data, size) = (&raw mut (*entry).err_data, &raw mut (*entry).err_data_size);
        detail.write(queue.error_data(), domain.api_version(), data, size);
        if domain.api_version() >= version(1, 20) {
            (*entry).src_addr = failure.completion.source;
        }
        Ok(1)
    })
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let queue = unsafe { Queue::get(queue) }?;
        if let WaitKind::None = queue.wait().kind() {
            return Err(Error::NOSYS);
        }
        queue.signal();
        Ok(())
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let describe = |queue: &CompletionQueue| (queue.domain().provider(), "completion queue");
    // SAFETY: the program passes an open handle.
    unsafe { close_unused(fid, describe) }
}
