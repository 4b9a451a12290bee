//! An endpoint's options, and `fi_cancel`.

use std::ffi::{c_int, c_void};

use super::context::Role;
use super::{Context, scalable};
use crate::abi::*;
use crate::capi::domain_option::OptionValue;
use crate::capi::handle::{Handle, array, counted, posted, status};
use crate::capi::hmem_options;
use crate::capi::object::{copy_out, in_out, need_room};
use crate::capi::unsupported::Longer;
use crate::error::{Error, Result};
use crate::limits::{ATOMIC_SIZE, CONNECTION_DATA_SIZE, INJECT_SIZE, MAX_MESSAGE_SIZE, QUEUE_SIZE};
use crate::proto::engine::Engine;

pub static OPS: Longer<fi_ops_ep> = Longer::new(fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: Some(scalable::transmit_context),
    rx_ctx: Some(scalable::receive_context),
    rx_size_left: Some(receives_left),
    tx_size_left: Some(transmits_left),
});

/// The options that state a size, and the most that each can be.
pub const SIZE_OPTIONS: [(c_int, usize); 8] = [
    (FI_OPT_MAX_MSG_SIZE, MAX_MESSAGE_SIZE),
    (FI_OPT_MAX_TAGGED_SIZE, MAX_MESSAGE_SIZE),
    (FI_OPT_MAX_RMA_SIZE, MAX_MESSAGE_SIZE),
    (FI_OPT_MAX_ATOMIC_SIZE, ATOMIC_SIZE),
    (FI_OPT_INJECT_MSG_SIZE, INJECT_SIZE),
    (FI_OPT_INJECT_TAGGED_SIZE, INJECT_SIZE),
    (FI_OPT_INJECT_RMA_SIZE, INJECT_SIZE),
    (FI_OPT_INJECT_ATOMIC_SIZE, INJECT_SIZE),
];

enum Value {
    Size(usize),
    Bool(bool),
}

fn size_option(name: c_int) -> Result<usize> {
    SIZE_OPTIONS.iter().position(|&(option, _)| option == name).ok_or(Error::NOPROTOOPT)
}

fn get(own: &Context, name: c_int) -> Result<Value> {
    Ok(match name {
        FI_OPT_MIN_MULTI_RECV => {
            Value::Size(own.endpoint.min_multi_recv(own.rx_context.ok_or(Error::NOPROTOOPT)?)?)
        }
        FI_OPT_SHARED_MEMORY_PERMITTED => Value::Bool(own.endpoint.uses_shared_memory()?),
        FI_OPT_CM_DATA_SIZE if matches!(own.role, Role::Connected { .. }) => {
            Value::Size(CONNECTION_DATA_SIZE)
        }
        // Answers go back on the connection that the peer made, which only one pair of shards has.
        FI_OPT_FIREWALL_ADDR => Value::Bool(own.shards().len() == 1),
        // Each trigger has a variable of its own.
        FI_OPT_XPU_TRIGGER_ANY_ORDER if own.caps & FI_XPU_TRIGGER != 0 => Value::Bool(true),
        _ => Value::Size(own.sizes.lock()[size_option(name)?]),
    })
}

fn set(own: &Context, name: c_int, value: &[u8]) -> Result<()> {
    let size = || value.try_into().map(usize::from_ne_bytes).or(Err(Error::INVAL));
    match (name, value) {
        (FI_OPT_MIN_MULTI_RECV, _) => {
            own.endpoint.set_min_multi_recv(own.rx_context.ok_or(Error::NOPROTOOPT)?, size()?)
        }
        (FI_OPT_SHARED_MEMORY_PERMITTED, [permitted]) => {
            own.shards().iter().try_for_each(|shard| shard.permit_shared_memory(*permitted != 0))
        }
        (FI_OPT_SHARED_MEMORY_PERMITTED, _) => Err(Error::INVAL),
        _ => {
            // A smaller size is the program's promise. Nothing is gained by holding it to that.
            let (index, size) = (size_option(name)?, size()?);
            if size > SIZE_OPTIONS[index].1 {
                return Err(Error::INVAL);
            }
            own.sizes.lock()[index] = size;
            Ok(())
        }
    }
}

unsafe extern "C" fn get_option(
    fid: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: the program passes valid pointers or NULL.
        let (own, len) = unsafe { (Handle::<Context>::get(fid)?, in_out(len)?) };
        if level != FI_OPT_ENDPOINT {
            return Err(Error::NOPROTOOPT);
        }
        if hmem_options::setting_of(name).is_some() {
            let option = OptionValue { level, name, value, len: Some(len) };
            // SAFETY: the program's buffer has room for `len` bytes.
            return unsafe { get_gpu_option(own, option) };
        }
        if name == FI_OPT_XPU_TRIGGER {
            // SAFETY: the program passes the option's structure.
            return unsafe { own.describe_variables(value, len) };
        }
        let bytes: &[u8] = match get(own, name)? {
            Value::Size(size) => &size.to_ne_bytes(),
            // Some programs read a boolean option into an int.
            Value::Bool(value) if *len == size_of::<c_int>() => &c_int::from(value).to_ne_bytes(),
            Value::Bool(value) => &[value.into()],
        };
        // SAFETY: the program's buffer has room for `len` bytes.
        unsafe { copy_value_out(bytes, value, len) }
    })
}

/// Gives an option's length, and its value if that fits.
///
/// # Safety
/// `value` is NULL or valid for writes of `*len` bytes.
pub unsafe fn copy_value_out(bytes: &[u8], value: *mut c_void, len: &mut usize) -> Result<()> {
    need_room(len, bytes.len())?;
    // SAFETY: the buffer has room, as just checked.
    if unsafe { copy_out(bytes, value, bytes.len()) } == 0 { Err(Error::INVAL) } else { Ok(()) }
}

unsafe extern "C" fn set_option(
    fid: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle and `len` bytes.
        let (own, value) =
            unsafe { (Handle::<Context>::get(fid)?, array(value.cast::<u8>(), len)?) };
        if level != FI_OPT_ENDPOINT {
            return Err(Error::NOPROTOOPT);
        }
        if hmem_options::setting_of(name).is_none() {
            return set(own, name, value);
        }
        let value = value.as_ptr().cast_mut().cast();
        // SAFETY: as above.
        unsafe { set_gpu_option(own, OptionValue { level, name, value, len: Some(len) }) }
    })
}

/// # Safety
/// As for `hmem_options::get`.
unsafe fn get_gpu_option(own: &Context, option: OptionValue<&mut usize>) -> Result<()> {
    let setting = hmem_options::setting_of(option.name).ok_or(Error::NOPROTOOPT)?;
    // SAFETY: the caller's promise.
    unsafe { hmem_options::get(own.endpoint.scope(), setting, option) }
}

/// # Safety
/// As for `hmem_options::get`.
unsafe fn set_gpu_option(own: &Context, option: OptionValue<usize>) -> Result<()> {
    let setting = hmem_options::setting_of(option.name).ok_or(Error::NOPROTOOPT)?;
    let (endpoint, is_local) = (&own.endpoint, || own.endpoint.uses_shared_memory() == Ok(true));
    // SAFETY: the caller's promise.
    unsafe { hmem_options::set(endpoint.scope(), endpoint.domain(), is_local, setting, option) }
}

/// `fi_get_val` and `fi_set_val`, which reach the GPU options.
///
/// # Safety
/// The variable's value is NULL or of the option's type.
pub unsafe fn control(own: &Context, command: c_int, variable: &fi_fid_var) -> Result<()> {
    let (level, name, value) = (FI_OPT_ENDPOINT, variable.name, variable.val);
    // SAFETY: the caller's promise.
    unsafe {
        match command {
            FI_GET_VAL => get_gpu_option(own, OptionValue { level, name, value, len: None }),
            _ => set_gpu_option(own, OptionValue { level, name, value, len: None }),
        }
    }
}

/// An operation that has begun, or has ended already, ends as it would have: that is no error.
unsafe extern "C" fn cancel(fid: *mut fid, context: *mut c_void) -> ssize_t {
    posted(|| {
        // SAFETY: the program passes an open handle.
        let own = unsafe { Handle::<Context>::get(fid) }?;
        // A context keeps to its own shard, as another's lock may be biased to its thread.
        let is_whole = matches!(own.role, Role::Scalable(_));
        let further = if is_whole { &own.shards()[1..] } else { &[] };
        let triggers = own.endpoint.domain().triggers();
        if own.caps & FI_TRIGGER != 0
            && own.endpoint.is_enabled()
            && further
                .iter()
                .chain([&own.endpoint])
                .any(|it| triggers.cancel(&**it, context.addr()))
        {
            return Ok(());
        }
        let cancel = |engine: &mut Engine| {
            engine.cancel(context.addr());
            Ok(())
        };
        own.on_receives(cancel)?;
        further.iter().try_for_each(|shard| shard.post(cancel))
    })
}

unsafe extern "C" fn transmits_left(ep: *mut fid_ep) -> ssize_t {
    counted(|| {
        // SAFETY: the program passes an open handle.
        let own = unsafe { Handle::<Context>::get(ep) }?;
        own.endpoint.post(|engine| Ok(QUEUE_SIZE - engine.transmits_under_way()))
    })
}

unsafe extern "C" fn receives_left(ep: *mut fid_ep) -> ssize_t {
    counted(|| {
        // SAFETY: the program passes an open handle.
        let own = unsafe { Handle::<Context>::get(ep) }?;
        let port = own.rx_context.ok_or(Error::OPNOTSUPP)?;
        own.on_receives(|engine| Ok(QUEUE_SIZE.saturating_sub(engine.receives_posted(port))))
    })
}
