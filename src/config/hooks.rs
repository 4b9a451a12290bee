//! `FI_HOOK`, which lists libfabric's hook providers. Only `trace` exists here.

use super::alert::alert_once;
use super::settings::HOOK;

fn names(list: &Option<String>) -> impl Iterator<Item = &str> {
    list.iter().flat_map(|list| list.split([';', ','])).map(str::trim).filter(|it| !it.is_empty())
}

fn is_trace(hook: &str) -> bool {
    ["trace", "ofi_hook_trace"].iter().any(|name| hook.eq_ignore_ascii_case(name))
}

/// Whether to trace, from now on.
pub fn settle_trace() -> bool {
    names(&HOOK.settle()).any(is_trace)
}

pub(super) fn report_others() {
    for hook in names(&HOOK.get()).filter(|hook| !is_trace(hook)) {
        alert_once(&format!(
            "FI_HOOK has no effect for {hook}: Weft's own providers have only trace"
        ));
    }
}
