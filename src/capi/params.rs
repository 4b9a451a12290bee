//! `fi_param_define`, `fi_param_get`, `fi_param_set` and `fi_getparams`.

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;

use super::getinfo;
use super::handle::{output, status};
use super::text::{c_string, text};
use crate::abi::*;
use crate::config::parameters::{self, Parameter};
use crate::config::value::{self, Kind, Value};
use crate::config::{self, audit};
use crate::error::{Error, Result};
use crate::sys::lasting;

/// The provider's name, and the parameter's variable.
///
/// # Safety
/// Each argument is NULL or valid.
unsafe fn names<'a>(
    provider: *const fi_provider,
    name: *const c_char,
) -> Result<(Option<Cow<'a, str>>, String)> {
    // SAFETY: the caller's promise.
    let (owner, name) = unsafe {
        let owner = provider.as_ref().map(|provider| text(provider.name).ok_or(Error::INVAL));
        (owner.transpose()?, text(name).ok_or(Error::INVAL)?)
    };
    if name.is_empty() || name.contains('=') {
        return Err(Error::INVAL);
    }
    let variable = value::variable(owner.as_deref(), &name);
    Ok((owner, variable))
}

/// `fi_param_define`, after the shim has formatted the help.
pub unsafe extern "C" fn define_text(
    provider: *const fi_provider,
    name: *const c_char,
    r#type: fi_param_type,
    help: *const c_char,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let ((owner, variable), help) = unsafe { (names(provider, name)?, text(help)) };
        let help = help.filter(|help| !help.is_empty()).ok_or(Error::INVAL)?;
        let help = owner.map_or_else(|| help.to_string(), |owner| format!("{owner}: {help}"));
        let kind = Kind::of_c_type(r#type).ok_or(Error::INVAL)?;
        let owner = provider as usize;
        parameters::define(Parameter { variable, kind, help, default: None, owner });
        Ok(())
    })
}

fn c_type(kind: Kind) -> fi_param_type {
    match kind {
        Kind::Text | Kind::Secret | Kind::Choice(_) => FI_PARAM_STRING,
        Kind::Int(..) | Kind::Time(_) => FI_PARAM_INT,
        Kind::Bool => FI_PARAM_BOOL,
        Kind::Size => FI_PARAM_SIZE_T,
    }
}

pub unsafe extern "C" fn fi_param_get(
    provider: *const fi_provider,
    name: *const c_char,
    place: *mut c_void,
) -> c_int {
    // SAFETY: the C contract: `place` has room for the type that the parameter was defined with.
    status(|| unsafe {
        let (_, variable) = names(provider, name)?;
        output(place.cast::<u8>())?;
        let parameter = parameters::find(&variable, provider as usize).ok_or(Error::NOENT)?;
        config::refresh();
        match (parameter.value()?, c_type(parameter.kind)) {
            (Value::Text(text), _) => {
                place.cast::<*const c_char>().write(lasting::c_str(&text).as_ptr())
            }
            (Value::Number(size), FI_PARAM_SIZE_T) => place.cast::<usize>().write(size as usize),
            (Value::Number(number), _) => place.cast::<c_int>().write(number as c_int),
        }
        Ok(())
    })
}

pub unsafe extern "C" fn fi_param_set(
    provider: *const fi_provider,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let ((_, variable), value) = unsafe { (names(provider, name)?, text(value)) };
        let outcome = crate::hmem::process::set_variable(&variable, value.as_deref());
        super::external::apply_settings();
        outcome
    })
}

pub unsafe extern "C" fn fi_getparams(list: *mut *mut fi_param, count: *mut c_int) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let (list, count) = unsafe { (output(list)?, output(count)?) };
        config::refresh();
        getinfo::load_for_survey();
        audit::report();
        let mut entries: Vec<fi_param> = parameters::all().iter().map(describe).collect();
        count.write(entries.len() as c_int);
        entries.push(fi_param::default());
        list.write(Box::into_raw(entries.into_boxed_slice()).cast());
        Ok(())
    })
}

/// `struct fi_param` has no field for a value's origin, so the help's last line gives it.
fn describe(parameter: &Parameter) -> fi_param {
    let owned = |text: &str| c_string(text).into_raw().cast_const();
    let entry = parameter.in_force();
    let value = entry.as_ref().map(|entry| parameter.kind.shown(value::unquoted(&entry.text)));
    let default = parameter.default.filter(|default| !default.is_empty());
    let state = match (&entry, value, default) {
        (Some(entry), Some(value), _) => format!("{value}, set by {}", entry.setter),
        (_, _, Some(default)) => format!("{default}, by default"),
        _ => "not set".into(),
    };
    fi_param {
        name: owned(&parameter.variable),
        r#type: c_type(parameter.kind),
        help_string: owned(&format!("{}\nIn force: {state}", parameter.help)),
        value: value.map_or(null(), owned),
    }
}

pub unsafe extern "C" fn fi_freeparams(list: *mut fi_param) {
    if list.is_null() {
        return;
    }
    // SAFETY: `fi_getparams` made the list and its strings, and ended it with a nameless entry.
    unsafe {
        let count = (0..).take_while(|&at| !(*list.add(at)).name.is_null()).count();
        for entry in Box::from_raw(std::ptr::slice_from_raw_parts_mut(list, count + 1)) {
            for text in [entry.name, entry.help_string, entry.value] {
                if !text.is_null() {
                    drop(std::ffi::CString::from_raw(text.cast_mut()));
                }
            }
        }
    }
}
