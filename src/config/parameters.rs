//! Parameters as the C interface sees them: the library's own, and those that others define.

use super::log::{self, Core, log};
use super::settings;
use super::sources::{reread, with_store};
use super::store::{Entry, Origin};
use super::value::{Kind, Value};
use crate::error::{Error, Result};
use crate::sys::pthread_mutex::PthreadMutex;

#[derive(Clone, Debug)]
pub struct Parameter {
    pub variable: String,
    pub kind: Kind,
    pub help: String,
    /// Known for the library's own parameters only.
    pub default: Option<&'static str>,
    /// The address of the `struct fi_provider` that defined it, or 0.
    pub owner: usize,
}

static DEFINED: PthreadMutex<Vec<Parameter>> = PthreadMutex::new(Vec::new());

pub fn define(parameter: Parameter) {
    DEFINED.with(|defined| {
        defined.retain(|old| (old.owner, &old.variable) != (parameter.owner, &parameter.variable));
        defined.push(parameter);
    });
}

/// Forgets the parameters of a provider that was unloaded.
pub fn undefine(owner: usize) {
    DEFINED.with(|defined| defined.retain(|parameter| parameter.owner != owner));
}

/// The library's own parameters, then the others in the order of their definition.
pub fn all() -> Vec<Parameter> {
    chosen(|_| true)
}

fn chosen(is_chosen: impl Fn(&str) -> bool) -> Vec<Parameter> {
    let own = settings::ALL.iter().filter(|spec| is_chosen(spec.variable)).map(|spec| Parameter {
        variable: spec.variable.into(),
        kind: spec.kind,
        help: spec.help.into(),
        default: Some(spec.default),
        owner: 0,
    });
    DEFINED.with(|defined| {
        own.chain(defined.iter().filter(|it| is_chosen(&it.variable)).cloned()).collect()
    })
}

/// An owner's own definition comes first, as it decides the size of what `fi_param_get` writes.
pub fn find(variable: &str, owner: usize) -> Option<Parameter> {
    chosen(|name| name == variable).into_iter().max_by_key(|parameter| parameter.owner == owner)
}

pub fn is_built_in(variable: &str) -> bool {
    settings::ALL.iter().any(|spec| spec.variable == variable)
}

/// What wins for a variable whose kind is not known.
pub fn strongest(variable: &str) -> Option<Entry> {
    let mut entries = with_store(|store| store.entries(variable));
    let first_written = entries.iter().position(|entry| !entry.is_blank()).unwrap_or(0);
    (!entries.is_empty()).then(|| entries.swap_remove(first_written))
}

/// Another library has acted on it for good, so a change by the program is `FI_EBUSY`.
pub fn refuse_changes(variable: &str) {
    with_store(|store| store.refuse_changes(variable));
}

impl Parameter {
    /// Everything written for this parameter, strongest first.
    pub fn entries(&self) -> Vec<Entry> {
        with_store(|store| store.entries(&self.variable))
    }

    pub fn in_force(&self) -> Option<Entry> {
        self.entries().into_iter().find(|entry| entry.value(self.kind).is_some())
    }

    /// The value as C reads it: `FI_ENODATA` if unset, and `FI_EINVAL` if there is only a bad one.
    pub fn value(&self) -> Result<Value> {
        let entries = self.entries();
        // Another provider's text is its own to interpret, blank or quoted.
        if let (Kind::Text, None, Some(entry)) = (self.kind, self.default, entries.first()) {
            return Ok(Value::Text(entry.text.clone()));
        }
        let faults = self.faults();
        let missing = if faults.is_empty() { Error::NODATA } else { Error::INVAL };
        super::audit::warn_once(faults);
        match (entries.iter().find_map(|entry| entry.value(self.kind)).ok_or(missing)?, self.kind) {
            (Value::Number(at), Kind::Choice(words)) => Ok(Value::Text(words[at as usize].into())),
            (value, _) => Ok(value),
        }
    }

    /// A sentence for each entry that is ignored because it is no value of this kind.
    pub fn faults(&self) -> Vec<String> {
        let mut entries = self.entries();
        entries.retain(|entry| !entry.is_blank() && entry.value(self.kind).is_none());
        let (variable, accepted) = (&self.variable, self.kind.accepted());
        let fault = |Entry { text, setter, .. }| {
            format!("{variable}={text:?}, set by {setter}, is ignored: it accepts {accepted}")
        };
        entries.into_iter().map(fault).collect()
    }
}

/// Records or withdraws the program's setting of a variable, defined or not.
pub fn set(variable: &str, text: Option<&str>) -> Result<()> {
    let kind = find(variable, 0).map_or(Kind::Text, |parameter| parameter.kind);
    let (outcome, in_force) = with_store(|store| {
        let outcome = store.set(variable, kind, text);
        reread(store);
        (outcome, store.in_force(variable, kind))
    });
    log::configure();
    let shown = kind.shown(text.unwrap_or_default());
    match (outcome, in_force) {
        (Err(Error::BUSY), _) => {
            log!(Warn, Core, Core, "{variable} cannot change: the library has already acted on it");
        }
        (Err(_), _) => {
            let accepted = kind.accepted();
            log!(Warn, Core, Core, "{variable}={shown:?} is refused: it accepts {accepted}");
        }
        (Ok(()), Some((value, entry))) if entry.origin != Origin::Program => {
            if text.is_some_and(|text| kind == Kind::Secret || kind.parse(text) != Some(value)) {
                let winner = format!("{:?}, set by {}", kind.shown(&entry.text), entry.setter);
                let loser = format!("the program's {variable}={shown:?}");
                log!(Warn, Core, Core, "{loser} is overridden by {winner}");
            }
        }
        (Ok(()), _) => {}
    }
    outcome
}
