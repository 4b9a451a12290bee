//! Warnings about settings that have no effect: bad values, bad lines and misspelt names.

use std::collections::BTreeSet;

use super::foreign;
use super::log::{Core, LEVELS, SUBSYSTEMS, WARNING, log};
use super::parameters::{self, Parameter};
use super::settings::{self, LOG_LEVEL, LOG_SUBSYS};
use super::sources::with_store;
use super::value::NameFilter;
use crate::sys::pthread_mutex::PthreadMutex;

/// Any unknown name in these families was meant for this library.
const OUR_FAMILIES: [&str; 6] =
    ["FI_HMEM", "FI_HYBRID_", "FI_LOG", "FI_PROV", "FI_SHM_", "FI_TCP_"];

/// Logs each fault in the configuration, once. External providers should be loaded by now.
pub fn report() {
    let parameters = parameters::all();
    let is_known = |name: &str| parameters.iter().any(|parameter| parameter.variable == name);
    foreign::report(is_known);
    super::hooks::report_others();
    if !WARNING.is_wanted() {
        return;
    }
    let mut faults: Vec<String> = parameters.iter().flat_map(Parameter::faults).collect();
    with_store(|store| {
        faults
            .extend(store.file.faults.iter().map(|fault| format!("{}: {fault}", store.file_path)));
        for name in store.variables().into_iter().filter(|name| !is_known(name)) {
            if let (Some(meant), Some(entry)) = (intended(name), store.entries(name).first()) {
                let setter = &entry.setter;
                faults.push(format!("{name}, set by {setter}, is unknown: did you mean {meant}?"));
            }
        }
    });
    let level = LOG_LEVEL.get();
    faults.extend(unknown_words(LOG_LEVEL.variable, level.as_slice(), &LEVELS.map(|row| row.1)));
    let subsystems = NameFilter::new(LOG_SUBSYS.get().as_deref());
    let known = SUBSYSTEMS.map(|row| row.1);
    faults.extend(unknown_words(LOG_SUBSYS.variable, subsystems.names(), &known));
    warn_once(faults);
}

/// A sentence for each word in a variable's value that is not among the `known` ones.
pub fn unknown_words(variable: &str, words: &[String], known: &[&str]) -> Vec<String> {
    let is_unknown = |word: &&String| !known.iter().any(|known| known.eq_ignore_ascii_case(word));
    let fault = |word| format!("{variable} holds {word:?}: it accepts {}", known.join(", "));
    words.iter().filter(is_unknown).map(fault).collect()
}

/// Logs those of the warnings that have not been logged before.
pub fn warn_once(warnings: Vec<String>) {
    static TOLD: PthreadMutex<BTreeSet<String>> = PthreadMutex::new(BTreeSet::new());
    for warning in warnings {
        if WARNING.is_wanted() && TOLD.with(|told| told.insert(warning.clone())) {
            log!(Warn, Core, Core, "{warning}");
        }
    }
}

/// The variable of ours that an unknown name was probably meant to be.
fn intended(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    let rest = name.strip_prefix("FI_")?;
    if foreign::is_known(rest) {
        return None;
    }
    let scored = |ours| (strsim::damerau_levenshtein(&name, ours), ours);
    let (distance, nearest) = settings::ALL.iter().map(|spec| scored(spec.variable)).min()?;
    let is_close = distance <= (rest.len() / 3).min(2);
    (is_close || OUR_FAMILIES.iter().any(|family| name.starts_with(family))).then_some(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_name_leads_to_the_nearest_one() {
        for (name, meant) in [
            ("FI_TCP_IFAEC", "FI_TCP_IFACE"),
            ("FI_TCP_INTERFACE", "FI_TCP_IFACE"),
            ("fi_provider", "FI_PROVIDER"),
            ("FI_PORVIDER", "FI_PROVIDER"),
            ("FI_HMEM_CUDA_API_PERMITED", "FI_HMEM_CUDA_API_PERMITTED"),
        ] {
            assert_eq!(intended(name), Some(meant));
        }
    }

    #[test]
    fn other_software_s_variables_are_left_alone() {
        for name in
            ["FI_TCP_NODELAY", "FI_FORK_UNSAFE", "FI_EFA_IFACE", "FI_HMEM_ZE_USE_DMABUF", "FI_X"]
        {
            assert_eq!(intended(name), None, "{name}");
        }
    }
}
