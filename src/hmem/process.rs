//! The process-wide settings: `fi_param_set` and `fi_open("hmem")` both end here.
#![forbid(unsafe_code)]

use super::policy::{self, Origin, Setting};
use super::scope::{self, PROCESS};
use crate::abi::{FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED};
use crate::config::log::{Core, log};
use crate::config::setting::Spec;
use crate::config::value::Value;
use crate::config::{self, parameters, settings};
use crate::error::{Error, Result};
use crate::sys::pthread_mutex::PthreadMutex;

/// Makes the check of a change, the change and its publication one step.
static CHANGES: PthreadMutex<()> = PthreadMutex::new(());

/// The variables that bear on a setting, its own first.
fn variables(setting: Setting) -> Vec<&'static Spec> {
    match setting {
        Setting::ApiPermitted => vec![&settings::HMEM_CUDA_API_PERMITTED],
        Setting::P2p => vec![&settings::HMEM_P2P, &settings::HMEM_DISABLE_P2P],
        Setting::MappedCopy => vec![&settings::HMEM_CUDA_USE_GDRCOPY],
        Setting::Dmabuf => vec![&settings::HMEM_CUDA_USE_DMABUF],
        Setting::SyncMemops => vec![&settings::HMEM_CUDA_SYNC_MEMOPS],
        Setting::RocrApiPermitted => vec![&settings::HMEM_ROCR_API_PERMITTED],
        Setting::RocrDmabuf => vec![&settings::HMEM_ROCR_USE_DMABUF],
    }
}

fn is_disable_p2p(spec: &Spec) -> bool {
    spec.variable == settings::HMEM_DISABLE_P2P.variable
}

/// The value of the setting that a variable's text stands for.
fn meaning(spec: &Spec, text: &str) -> Option<i32> {
    let Value::Number(number) = spec.kind.parse(text)? else { return None };
    Some(match number {
        0 if is_disable_p2p(spec) => FI_HMEM_P2P_ENABLED,
        _ if is_disable_p2p(spec) => FI_HMEM_P2P_DISABLED,
        _ => number as i32,
    })
}

/// What is in force in each of a setting's variables, with a phrase that says so.
fn written(setting: Setting) -> Vec<((i32, Origin), String)> {
    let in_force = |spec: &Spec| {
        let entry = parameters::find(spec.variable, 0)?.in_force()?;
        let value = meaning(spec, &entry.text)?;
        // A false FI_HMEM_DISABLE_P2P chooses none of the three other values.
        if is_disable_p2p(spec) && value != FI_HMEM_P2P_DISABLED {
            return None;
        }
        let by_program = entry.origin == config::Origin::Program;
        let origin = if by_program { Origin::Program } else { Origin::Admin };
        let phrase = format!("{}={}, set by {}", spec.variable, entry.text, entry.setter);
        Some(((value, origin), phrase))
    };
    variables(setting).into_iter().filter_map(in_force).collect()
}

/// The value in force.
pub fn get(setting: Setting) -> (i32, Origin) {
    let values: Vec<_> = written(setting).into_iter().map(|(value, _)| value).collect();
    policy::process_value(setting, &values)
}

/// "VARIABLE=value, set by ..." for the value in force.
pub(super) fn explain(setting: Setting) -> String {
    let winner = get(setting);
    let phrase = written(setting).into_iter().find(|(value, _)| *value == winner);
    phrase.map_or_else(|| format!("{}, by default", variables(setting)[0].variable), |it| it.1)
}

/// Reads the administrator's settings for the last time, and brings the copy that the data path
/// reads up to date with the store. Every domain calls it as it opens.
pub(super) fn fix() {
    Setting::ALL.into_iter().flat_map(variables).for_each(Spec::fix_admin);
    CHANGES.with(|()| {
        Setting::ALL.into_iter().for_each(|setting| PROCESS.store(setting, get(setting).0));
    });
}

pub fn set(setting: Setting, value: i32) -> Result<()> {
    let variable = variables(setting)[0].variable;
    let Some(text) = setting.text(value) else {
        log!(Warn, Core, Core, "{value} is not a value of {variable}");
        return Err(Error::INVAL);
    };
    set_variable(variable, Some(text))
}

/// Records or withdraws the program's setting of any variable, GPU setting or not.
pub fn set_variable(variable: &str, text: Option<&str>) -> Result<()> {
    let named = |setting| {
        let spec = variables(setting).into_iter().find(|spec| spec.variable == variable)?;
        Some((setting, spec))
    };
    let Some((setting, spec)) = Setting::ALL.into_iter().find_map(named) else {
        return parameters::set(variable, text);
    };
    let wanted = text.and_then(|text| meaning(spec, text));
    if text.is_some() && wanted.is_none() {
        // The store refuses it, and says what is accepted.
        return parameters::set(variable, text);
    }

    config::refresh();
    if wanted.is_some_and(|wanted| setting.bans_calls(wanted)) {
        scope::export_ahead_in_all_domains();
    }
    let changed = CHANGES.with(|()| -> Result<_> {
        policy::check_process_change(setting, get(setting), wanted)?;
        parameters::set(variable, text)?;
        let now = get(setting);
        PROCESS.store(setting, now.0);
        Ok(now)
    });
    let (value, origin) = changed.inspect_err(|_| {
        log!(Warn, Core, Core, "a process-wide ban is never lifted: {}", explain(setting));
    })?;
    if origin == Origin::Admin && wanted.is_some_and(|wanted| wanted != value) {
        let winner = explain(setting);
        // The store warns of the same variable, but knows nothing of the other one.
        if !winner.starts_with(variable) {
            log!(Warn, Core, Core, "the program's {variable} is overridden by {winner}");
        }
    }
    if wanted == Some(value) { PROCESS.await_calls(setting) } else { Ok(()) }
}
