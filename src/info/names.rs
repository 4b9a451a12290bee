//! Choosing providers by name. A name such as `tcp;ofi_rxm` has a part for each layer.

use super::Refusal;
use crate::config::value::NameFilter;
use crate::provider::is_layer;

pub struct Selection<'a> {
    /// `FI_PROVIDER`.
    pub filter: &'a NameFilter,
    /// `prov_name` in the hints: parts that must be there and, after a `^`, parts that must not.
    pub hint: &'a str,
    /// A layered provider is asking what it can stand on, and its own part is no requirement.
    pub core_only: bool,
}

pub fn has_part(name: &str, part: &str) -> bool {
    name.split(';').any(|own| own.eq_ignore_ascii_case(part))
}

impl Selection<'_> {
    fn hinted(&self) -> impl Iterator<Item = &str> {
        let parts = self.hint.split(';').map(str::trim).filter(|part| !part.is_empty());
        parts.filter(|part| !(self.core_only && is_layer(part)))
    }

    /// Whether the program or the user has asked for this part by name.
    pub fn asks_for(&self, part: &str) -> bool {
        self.filter.selects(|listed| has_part(listed, part)) || has_part(self.hint, part)
    }

    pub fn has_name_in_hints(&self) -> bool {
        self.hinted().any(|part| !part.starts_with('^'))
    }

    /// Whether an answer that has this layer on top could be wanted.
    pub fn may_want_layer(&self, layer: &str) -> bool {
        let rules_out = |part: &str| match part.strip_prefix('^') {
            Some(excluded) => excluded.eq_ignore_ascii_case(layer),
            None => is_layer(part) && !part.eq_ignore_ascii_case(layer),
        };
        !self.core_only && !self.hinted().any(rules_out)
    }

    pub fn admits(&self, name: &str) -> Result<(), Refusal> {
        let fits = |part: &str| match part.strip_prefix('^') {
            Some(excluded) => !has_part(name, excluded),
            None => has_part(name, part),
        };
        if !self.hinted().all(fits) {
            return Err(Refusal::differs("fabric_attr.prov_name", self.hint, name));
        }
        let is_it = |listed: &str| listed.eq_ignore_ascii_case(name) || has_part(name, listed);
        let carries_layer = self.core_only && self.filter.selects(|listed| has_part(listed, name));
        if carries_layer || self.filter.admits_by(is_it) {
            return Ok(());
        }
        Err(Refusal::left_out(self.filter))
    }
}
