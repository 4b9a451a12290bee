//! A typed view of one of the library's own variables.

use std::marker::PhantomData;
use std::ops::Deref;

use super::sources::with_store;
use super::store::Origin;
use super::value::{Kind, Value};

/// A row of the table in `settings`.
pub struct Spec {
    pub variable: &'static str,
    pub kind: Kind,
    /// Written as a user would write it. Empty when there is none.
    pub default: &'static str,
    pub help: &'static str,
}

impl Spec {
    /// Stops following the environment and the file. The program can still change its own setting.
    pub fn fix_admin(&self) {
        with_store(|store| store.fix_admin(self.variable));
    }
}

/// The Rust type of a setting's value.
pub trait FromValue: Default {
    fn from_value(value: Value) -> Self;
}

impl FromValue for bool {
    fn from_value(value: Value) -> Self {
        value == Value::Number(1)
    }
}

impl FromValue for usize {
    fn from_value(value: Value) -> Self {
        match value {
            Value::Number(number) => number as usize,
            Value::Text(_) => unreachable!("the table gives a numeric setting a numeric kind"),
        }
    }
}

impl FromValue for Option<String> {
    fn from_value(value: Value) -> Self {
        match value {
            Value::Text(text) => Some(text).filter(|text| !text.is_empty()),
            Value::Number(number) => Some(number.to_string()),
        }
    }
}

pub struct Setting<T> {
    pub(super) spec: Spec,
    pub(super) value: PhantomData<fn() -> T>,
}

impl<T> Deref for Setting<T> {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl<T: FromValue> Setting<T> {
    /// The value in force. It takes a process-wide lock, so read it at setup, not for each message.
    pub fn get(&self) -> T {
        self.get_with_origin().0
    }

    pub fn get_with_origin(&self) -> (T, Origin) {
        match with_store(|store| store.in_force(self.variable, self.kind)) {
            Some((value, entry)) => (T::from_value(value), entry.origin),
            None => (self.parse(self.default).unwrap_or_default(), Origin::Default),
        }
    }

    /// The value in force, for a caller that acts on it for good: a later change is `FI_EBUSY`.
    pub fn settle(&self) -> T {
        with_store(|store| store.settle(self.variable));
        self.get()
    }

    /// Where the file has an ignored line that was meant to set it.
    pub fn ignored_line(&self) -> Option<String> {
        with_store(|store| Some(store.file_line(*store.file.ignored.get(self.variable)?)))
    }

    pub fn parse(&self, text: &str) -> Option<T> {
        self.kind.parse(text).map(T::from_value)
    }
}
