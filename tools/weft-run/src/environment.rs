//! The environment that the command is going to have.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;

/// Names the variables that an outer weft-run chose, which an inner one must not take for the user's.
const SUGGESTED: &str = "WEFT_RUN_SUGGESTED";

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn inherited() -> Self {
        Self(env::vars_os().collect())
    }

    /// Unsets those of the chosen variables that still hold what an outer weft-run suggested, and
    /// returns whether there were any.
    pub fn withdraw(&mut self, is_chosen: impl Fn(&str) -> bool) -> bool {
        let before = self.0.len();
        let suggestions = self.get(SUGGESTED).unwrap_or_default().to_string_lossy().into_owned();
        for suggestion in suggestions.split(' ') {
            if let Some((name, value)) = suggestion.split_once('=')
                && is_chosen(name)
                && self.get(name).is_some_and(|present| present == value)
            {
                self.0.remove(OsStr::new(name));
            }
        }
        self.0.len() < before
    }

    /// An empty value counts as unset.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.0.insert(name.into(), value.as_ref().into());
    }

    /// Sets the first name, unless the user has set any of them.
    pub fn suggest(&mut self, names: &[&str], value: impl AsRef<OsStr>) {
        if names.iter().all(|name| self.get(name).is_none()) {
            self.set(names[0], &value);
            let earlier = self.get(SUGGESTED).unwrap_or_default().display();
            self.set(SUGGESTED, format!("{}={} {earlier}", names[0], value.as_ref().display()));
        }
    }

    /// Puts an item first in a list that colons separate.
    pub fn prepend(&mut self, name: &str, item: impl AsRef<OsStr>) {
        let items = self.get(name).iter().flat_map(env::split_paths).collect::<Vec<_>>();
        let others = items.iter().map(|it| it.as_os_str()).filter(|it| *it != item.as_ref());
        let list: Vec<_> = [item.as_ref()].into_iter().chain(others).collect();
        self.set(name, list.join(OsStr::new(":")));
    }

    /// The variables whose names are text.
    pub fn variables(&self) -> Vec<(String, OsString)> {
        let as_text =
            |(name, value): (&OsString, &OsString)| Some((name.to_str()?.into(), value.clone()));
        self.0.iter().filter_map(as_text).collect()
    }

    /// Which rank this process is, if a launcher has started it as one.
    pub fn rank(&self) -> Option<u64> {
        // A batch script has a SLURM_PROCID too, but no step.
        let slurm = self.get("SLURM_STEP_ID").and(self.get("SLURM_PROCID"));
        let launched = ["PMI_RANK", "PMIX_RANK"].into_iter().find_map(|name| self.get(name));
        launched.or(slurm)?.to_str()?.parse().ok()
    }

    pub fn apply(&self, command: &mut Command) {
        command.env_clear().envs(&self.0);
    }
}
