//! `fi_profile`: an endpoint's counts, as variables.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Context;
use crate::abi::*;
use crate::capi::handle::{Handle, counted, input, or_else, output, posted, status, table};
use crate::capi::object::{check_flags, close_freely, in_out, need_room, object};
use crate::capi::text::text;
use crate::capi::unsupported::fid_ops;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::link::caps::LinkKind;
use crate::stats::{self, ByLink, Protocol, Way};
use crate::sys::once::Once;

/// Where the ids of a provider's own variables start.
const FIRST_OWN_ID: u32 = 1 << 16;

#[derive(Clone, Copy)]
enum Reading {
    Unexpected,
    Connections,
    Operations(LinkKind, Protocol, Way),
    Bytes(LinkKind, Protocol, Way),
}

struct Variable {
    id: u32,
    name: CString,
    meaning: &'static CStr,
    reading: Reading,
}

fn variables() -> &'static [Variable] {
    static ALL: Once<Vec<Variable>> = Once::new();
    ALL.get_or_init(|| {
        let mut all = vec![
            Variable {
                id: FI_VAR_UNEXP_MSG_CNT,
                name: c"pvar_unexp_msg_cnt".into(),
                meaning: c"Messages that no receive has matched",
                reading: Reading::Unexpected,
            },
            Variable {
                id: FI_VAR_CONNECTION_CNT,
                name: c"pvar_connection_cnt".into(),
                meaning: c"Connections to peers",
                reading: Reading::Connections,
            },
        ];
        let mut add = |name: String, meaning, reading| {
            let name = CString::new(name).expect("no name holds a NUL");
            all.push(Variable { id: FIRST_OWN_ID + all.len() as u32, name, meaning, reading });
        };
        for link in LinkKind::ALL {
            for (protocol, by) in Protocol::ALL {
                for (way, verb) in Way::ALL {
                    let name = format!("{}_{by}_{verb}", link.name());
                    add(name.clone(), c"Operations", Reading::Operations(link, protocol, way));
                    let bytes = Reading::Bytes(link, protocol, way);
                    add(name + "_bytes", c"The program's bytes", bytes);
                }
            }
        }
        all
    })
}

#[derive(Default)]
struct Snapshot {
    unexpected: usize,
    connections: usize,
    links: Box<ByLink>,
}

impl Snapshot {
    fn of(shards: &[Weak<Endpoint>]) -> Result<Self> {
        let mut sum = Self::default();
        for shard in shards {
            shard.upgrade().ok_or(Error::OPBADSTATE)?.configure(|engine| {
                let (unexpected, connections) = engine.core.census();
                sum.unexpected += unexpected;
                sum.connections += connections;
                stats::add_all(&mut sum.links, &engine.core.totals());
                Ok(())
            })?;
        }
        Ok(sum)
    }

    /// Counts start again at `reset`.
    fn read(&self, reading: Reading, reset: &Self) -> u64 {
        let since = |link: LinkKind, protocol, way| {
            let [now, then] =
                [self, reset].map(|it| it.links[link as usize].counts.get(protocol, way));
            now.since(then)
        };
        match reading {
            Reading::Unexpected => self.unexpected as u64,
            Reading::Connections => self.connections as u64,
            Reading::Operations(link, protocol, way) => since(link, protocol, way).operations,
            Reading::Bytes(link, protocol, way) => since(link, protocol, way).bytes,
        }
    }
}

pub struct Profile {
    shards: Vec<Weak<Endpoint>>,
    reset: Mutex<Snapshot>,
    /// Between `fi_profile_start_reads` and `fi_profile_end_reads`.
    frozen: Mutex<Option<Snapshot>>,
}

object!(Profile, fid_profile, fid_ops(close_freely::<Profile>));

static OPS: fi_profile_ops = fi_profile_ops {
    size: size_of::<fi_profile_ops>(),
    reset: Some(reset),
    query_vars: Some(query_variables),
    query_events: Some(query_events),
    read_var: Some(read_variable),
    reg_callback: Some(register_callback),
    start_reads: Some(start_reads),
    end_reads: Some(end_reads),
};

/// `fi_open_ops` on an endpoint. `fi_profile_open` expects the address of the handle's table.
pub unsafe extern "C" fn open(
    fid: *mut fid,
    name: *const c_char,
    flags: u64,
    ops: *mut *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an open handle, a string, and room for a pointer.
    status(|| unsafe {
        let own = Handle::<Context>::get(fid)?;
        text(name).filter(|name| name == "fi_profile_ops").ok_or(Error::NOSYS)?;
        check_flags(own.provider(), "fi_profile_open", flags, 0)?;
        let (ops, shards) = (output(ops)?, own.shards().iter().map(Arc::downgrade).collect());
        let fid = Handle::<Profile>::fid(FI_CLASS_PROFILE, context);
        let profile = Profile { shards, reset: Mutex::default(), frozen: Mutex::default() };
        let handle = Handle::publish(fid_profile { fid, ops: table(&OPS) }, profile);
        ops.write((&raw mut (*handle).ops).cast());
        Ok(())
    })
}

/// Runs a call that has no way to report an error.
unsafe fn change(profile: *mut fid_profile, change: impl FnOnce(&Profile) -> Result<()>) {
    // SAFETY: the program passes an open handle.
    or_else((), || change(unsafe { Handle::<Profile>::get(profile) }?));
}

unsafe extern "C" fn reset(profile: *mut fid_profile, _flags: u64) {
    // SAFETY: the program passes an open handle.
    unsafe { change(profile, |own| Snapshot::of(&own.shards).map(|now| *own.reset.lock() = now)) }
}

unsafe extern "C" fn start_reads(profile: *mut fid_profile, _flags: u64) {
    let freeze =
        |own: &Profile| Snapshot::of(&own.shards).map(|now| *own.frozen.lock() = Some(now));
    // SAFETY: the program passes an open handle.
    unsafe { change(profile, freeze) }
}

unsafe extern "C" fn end_reads(profile: *mut fid_profile, _flags: u64) {
    let thaw = |own: &Profile| {
        *own.frozen.lock() = None;
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    unsafe { change(profile, thaw) }
}

unsafe fn list(all: &[Variable], list: *mut fi_profile_desc, count: *mut usize) -> isize {
    // SAFETY: the program passes a count, and NULL or room for that many.
    counted(|| unsafe {
        let room = if list.is_null() { 0 } else { *input(count)? };
        output(count)?.write(all.len());
        for (place, variable) in all.iter().take(room).enumerate() {
            list.add(place).write(fi_profile_desc {
                id: variable.id,
                datatype_sel: fi_primitive_type,
                datatype: fi_profile_desc_datatype { primitive: FI_UINT64 },
                flags: 0,
                size: size_of::<u64>(),
                name: variable.name.as_ptr(),
                desc: variable.meaning.as_ptr(),
            });
        }
        Ok(room.min(all.len()))
    })
}

unsafe extern "C" fn query_variables(
    _: *mut fid_profile,
    into: *mut fi_profile_desc,
    count: *mut usize,
) -> isize {
    // SAFETY: the C contract.
    unsafe { list(variables(), into, count) }
}

/// There are none: a callback would run under the endpoint's lock.
unsafe extern "C" fn query_events(
    _: *mut fid_profile,
    into: *mut fi_profile_desc,
    count: *mut usize,
) -> isize {
    // SAFETY: the C contract.
    unsafe { list(&[], into, count) }
}

unsafe extern "C" fn register_callback<Callback>(
    _: *mut fid_profile,
    _event: u32,
    _: Callback,
    _context: *mut c_void,
) -> c_int {
    status(|| Err(Error::INVAL))
}

unsafe extern "C" fn read_variable(
    profile: *mut fid_profile,
    id: u32,
    data: *mut c_void,
    size: *mut usize,
) -> isize {
    // SAFETY: the program passes an open handle, and room for `size` bytes.
    posted(|| unsafe {
        let own = Handle::<Profile>::get(profile)?;
        let variable = variables().iter().find(|it| it.id == id).ok_or(Error::INVAL)?;
        need_room(in_out(size)?, size_of::<u64>())?;
        let read = |snapshot: &Snapshot| snapshot.read(variable.reading, &own.reset.lock());
        let value = match &*own.frozen.lock() {
            Some(frozen) => read(frozen),
            None => read(&Snapshot::of(&own.shards)?),
        };
        output(data.cast::<[u8; 8]>())?.write(value.to_ne_bytes());
        Ok(())
    })
}
