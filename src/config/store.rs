//! Who has set each variable, and who wins. Nothing here does I/O or logs.

use std::collections::{BTreeMap, BTreeSet};

use super::file::File;
use super::value::{Kind, Value, unquoted};
use crate::error::{Error, Result};

pub const PREFER_FILE: &str = "FI_PREFER_SYSCONFIG";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    Program,
    Environment,
    File,
}

/// What one party wrote for a variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub text: String,
    pub origin: Origin,
    /// Completes the phrase "set by ...".
    pub setter: String,
}

impl Entry {
    fn new(text: &str, origin: Origin, setter: &str) -> Self {
        Self { text: text.into(), origin, setter: setter.into() }
    }

    /// `FI_NAME=` with nothing after it is how scripts unset a variable.
    pub fn is_blank(&self) -> bool {
        unquoted(&self.text).is_empty()
    }

    pub fn value(&self, kind: Kind) -> Option<Value> {
        kind.parse(&self.text).filter(|_| !self.is_blank())
    }
}

#[derive(Default)]
pub struct Store {
    pub environment: BTreeMap<String, String>,
    pub file: File,
    pub file_path: String,
    program: BTreeMap<String, String>,
    /// The administrator's entries as they stood when they were fixed.
    fixed: BTreeMap<String, Vec<Entry>>,
    /// Variables that the library has acted on for good.
    settled: BTreeSet<String>,
}

impl Store {
    /// Everything written for a variable, strongest first.
    pub fn entries(&self, variable: &str) -> Vec<Entry> {
        let mut entries = self.admin_entries(variable);
        let program = self.program.get(variable);
        entries.extend(program.map(|text| Entry::new(text, Origin::Program, "the program")));
        entries
    }

    /// The strongest entry that holds a value of this kind.
    pub fn in_force(&self, variable: &str, kind: Kind) -> Option<(Value, Entry)> {
        self.entries(variable).into_iter().find_map(|entry| Some((entry.value(kind)?, entry)))
    }

    fn admin_entries(&self, variable: &str) -> Vec<Entry> {
        if let Some(entries) = self.fixed.get(variable) {
            return entries.clone();
        }
        let mut entries = Vec::new();
        if let Some(text) = self.environment.get(variable) {
            entries.push(Entry::new(text, Origin::Environment, "the environment"));
        }
        if let Some((text, line)) = self.file.values.get(variable) {
            entries.push(Entry::new(text, Origin::File, &self.file_line(*line)));
        }
        if entries.len() == 2 && variable != PREFER_FILE && self.prefers_file() {
            entries.reverse();
        }
        entries
    }

    pub fn file_line(&self, number: usize) -> String {
        format!("{}, line {number}", self.file_path)
    }

    fn prefers_file(&self) -> bool {
        matches!(self.in_force(PREFER_FILE, Kind::Bool), Some((Value::Number(1), _)))
    }

    /// Every variable that somebody has set.
    pub fn variables(&self) -> BTreeSet<&str> {
        let admin = self.environment.keys().chain(self.file.values.keys());
        admin.chain(self.program.keys()).map(String::as_str).collect()
    }

    /// Stops following the environment and the file for this variable.
    pub fn fix_admin(&mut self, variable: &str) {
        if !self.fixed.contains_key(variable) {
            self.fixed.insert(variable.into(), self.admin_entries(variable));
        }
    }

    /// Fixes the value for good: the program can no longer change it either.
    pub fn settle(&mut self, variable: &str) {
        self.fix_admin(variable);
        self.refuse_changes(variable);
    }

    pub fn refuse_changes(&mut self, variable: &str) {
        self.settled.insert(variable.into());
    }

    /// Records or withdraws the program's setting.
    pub fn set(&mut self, variable: &str, kind: Kind, text: Option<&str>) -> Result<()> {
        let value = text.map(|text| kind.parse(text).ok_or(Error::INVAL)).transpose()?;
        if self.settled.contains(variable) {
            let earlier = self.program.get(variable).and_then(|text| kind.parse(text));
            let in_force = self.in_force(variable, kind).map(|(value, _)| value);
            return if value == earlier || value == in_force { Ok(()) } else { Err(Error::BUSY) };
        }
        match text {
            Some(text) => self.program.insert(variable.into(), text.into()),
            None => self.program.remove(variable),
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(store: &Store) -> Option<(Value, Origin)> {
        store.in_force("FI_A", Kind::Size).map(|(value, entry)| (value, entry.origin))
    }

    #[test]
    fn the_environment_beats_the_file_which_beats_the_program() {
        let mut store = Store::default();
        assert_eq!(winner(&store), None);
        store.set("FI_A", Kind::Size, Some("1")).unwrap();
        assert_eq!(winner(&store), Some((Value::Number(1), Origin::Program)));
        store.file = File::parse(b"FI_A=2");
        assert_eq!(winner(&store), Some((Value::Number(2), Origin::File)));
        store.environment.insert("FI_A".into(), "3".into());
        assert_eq!(winner(&store), Some((Value::Number(3), Origin::Environment)));
        store.file = File::parse(b"FI_A=2\nFI_PREFER_SYSCONFIG=yes");
        assert_eq!(winner(&store), Some((Value::Number(2), Origin::File)));
    }

    #[test]
    fn a_bad_or_blank_value_gives_way_to_the_next() {
        let mut store = Store { file: File::parse(b"FI_A="), ..Store::default() };
        store.environment.insert("FI_A".into(), "lots".into());
        assert_eq!(store.set("FI_A", Kind::Size, Some("many")), Err(Error::INVAL));
        store.set("FI_A", Kind::Size, Some("1k")).unwrap();
        assert_eq!(winner(&store), Some((Value::Number(1024), Origin::Program)));
    }

    #[test]
    fn a_settled_value_can_be_repeated_but_not_changed() {
        let mut store = Store::default();
        store.set("FI_A", Kind::Size, Some("1k")).unwrap();
        store.settle("FI_A");
        store.environment.insert("FI_A".into(), "3".into());
        assert_eq!(store.set("FI_A", Kind::Size, Some("1024")), Ok(()));
        assert_eq!(store.set("FI_A", Kind::Size, Some("2")), Err(Error::BUSY));
        assert_eq!(store.set("FI_A", Kind::Size, None), Err(Error::BUSY));
        assert_eq!(winner(&store), Some((Value::Number(1024), Origin::Program)));
    }
}
