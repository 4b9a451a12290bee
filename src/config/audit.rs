//! Warnings about settings that have no effect: bad values, bad lines and misspelt names.

use std::collections::BTreeSet;

use super::log::{Core, LEVELS, Level, SUBSYSTEMS, Source, Subsystem, Topic, log};
use super::parameters::{self, Parameter};
use super::settings::{self, LOG_LEVEL, LOG_SUBSYS};
use super::sources::with_store;
use super::value::NameFilter;
use crate::sys::pthread_mutex::PthreadMutex;

/// Variables of libfabric's that mean nothing here. They are no misspellings. A name that ends
/// in an underscore stands for a whole family.
const LIBFABRIC_ONLY: &str = "
    AV_REMOVE_CLEANUP FORK_UNSAFE HOOK OFFLOAD_COLL_PROVIDER PERF_CNTR POLL_FAIRNESS UNIVERSE_SIZE
    CXI_ EFA_ GNI_ LNX_ LPP_ MR_ NET_ OFI_ OPX_ PSM2_ PSM3_ ROCR_ SM2_ SOCKETS_ UCX_ USNIC_
    HMEM_CUDA_ENABLE_XFER HMEM_NEURON_ HMEM_ROCR_ HMEM_SYNAPSEAI_ HMEM_ZE_
    SHM_BUFFER_THRESHOLD SHM_MAX_GDRCOPY_SIZE SHM_RX_SIZE SHM_SAR_THRESHOLD SHM_TX_SIZE
    SHM_USE_DSA_SAR SHM_USE_XPMEM
    TCP_DISABLE_AUTO_PROGRESS TCP_FIREWALL_ADDR TCP_IO_URING TCP_MAX_INJECT TCP_MAX_RX_SIZE
    TCP_MAX_SAVED TCP_MAX_SAVED_SIZE TCP_NODELAY TCP_PREFETCH_RBUF_SIZE TCP_PROV_NAME TCP_RX_SIZE
    TCP_STAGING_SBUF_SIZE TCP_TRACE_MSG TCP_TX_SIZE TCP_ZEROCOPY_SIZE UDP_IFACE
    VERBS_AFFINITY_DEVICE VERBS_CQREAD_BUNCH_SIZE VERBS_DGRAM_ VERBS_GID_IDX
    VERBS_INLINE_SIZE VERBS_MIN_RNR_TIMER VERBS_NAME_SERVER_PORT VERBS_NIC_AFFINITY_
    VERBS_PREFER_XRC VERBS_RX_IOV_LIMIT VERBS_RX_SIZE VERBS_TX_IOV_LIMIT VERBS_TX_SIZE
    VERBS_USE_DMABUF VERBS_USE_ODP VERBS_XRCD_FILENAME";

/// Any unknown name in these families was meant for this library.
const OUR_FAMILIES: [&str; 6] =
    ["FI_HMEM", "FI_HYBRID_", "FI_LOG", "FI_PROV", "FI_SHM_", "FI_TCP_"];

/// Logs each fault in the configuration, once. External providers should be loaded by now.
pub fn report() {
    if !is_anyone_listening() {
        return;
    }
    let parameters = parameters::all();
    let mut faults: Vec<String> = parameters.iter().flat_map(Parameter::faults).collect();
    with_store(|store| {
        faults
            .extend(store.file.faults.iter().map(|fault| format!("{}: {fault}", store.file_path)));
        let is_known = |name: &str| parameters.iter().any(|parameter| parameter.variable == name);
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
        if is_anyone_listening() && TOLD.with(|told| told.insert(warning.clone())) {
            log!(Warn, Core, Core, "{warning}");
        }
    }
}

fn is_anyone_listening() -> bool {
    Topic { source: Source::Core, level: Level::Warn, subsystem: Subsystem::Core }.is_wanted()
}

/// The variable of ours that an unknown name was probably meant to be.
fn intended(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    let rest = name.strip_prefix("FI_")?;
    let covers = |known: &str| known == rest || known.ends_with('_') && rest.starts_with(known);
    if LIBFABRIC_ONLY.split_whitespace().any(covers) {
        return None;
    }
    let scored = |spec: &&super::setting::Spec| {
        (strsim::damerau_levenshtein(&name, spec.variable), spec.variable)
    };
    let (distance, nearest) = settings::ALL.iter().map(scored).min()?;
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
        for name in ["FI_TCP_NODELAY", "FI_HOOK", "FI_EFA_IFACE", "FI_HMEM_ROCR_USE_DMABUF", "FI_X"]
        {
            assert_eq!(intended(name), None, "{name}");
        }
    }
}
