//! The settings for Open MPI 4 and 5, and getting the environment to their ranks on other hosts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use crate::cards;
use crate::environment::Environment;

pub const AGENT_OPTION: &str = "--open-mpi-agent";
/// Open MPI 4 passes on every variable that starts with `OMPI_`, and only `OMPI_MCA_` ones by ssh's
/// command line.
const PACKED: &str = "OMPI_WEFT_";
/// The starts of the names of the variables that every rank needs.
const FORWARDED: [&str; 3] = ["FI_", "WEFT_RUN_", "CCL_OFI_LIBRARY_PATH"];

/// The spellings of the list of providers to pass over, and of the list that replaces it.
const PROVIDER_LISTS: [&str; 6] = [
    "OMPI_MCA_opal_common_ofi_provider_exclude",
    "OMPI_MCA_opal_common_ofi_provider_include",
    "OMPI_MCA_mtl_ofi_provider_exclude",
    "OMPI_MCA_mtl_ofi_provider_include",
    "OMPI_MCA_btl_ofi_provider_exclude",
    "OMPI_MCA_btl_ofi_provider_include",
];

type Settings = &'static [(&'static str, &'static str)];

const ON_THE_MTL: Settings = &[("pml", "cm"), ("mtl", "ofi")];
const ON_THE_BTL: Settings = &[
    ("pml", "ob1"),
    // The MTL's MPI_Mrecv does not unpack, so it must not win even where `pml` only excludes.
    ("mtl_ofi_priority", "1"),
    // Messages too, and long ones by one read rather than in pieces of 4 KiB.
    ("btl_ofi_mode", "2"),
];
const ONE_SIDED: Settings = &[
    // Debian leaves ofi out, and these would come before it.
    ("btl", "^uct,openib,usnic"),
    ("osc", "^ucx"),
    // With its cache of registrations, one-sided calls abort or use keys that it has closed.
    // Without hooks it has none. `mpi_leave_pinned=0` would hang messages of 4 to 8 KiB.
    ("memory", "^patcher"),
    // Version 4's osc rdma crashes or hangs on ofi. This has it take pt2pt.
    ("osc_rdma_priority", "1"),
    // pt2pt answers a compare-and-swap by a blocking send, and deadlocks if that takes in the next.
    ("osc_pt2pt_receive_count", "1"),
];

/// What the user has set: in their own file, in the environment, or with `--mca`.
fn chosen(environment: &Environment, arguments: &[OsString]) -> BTreeMap<String, String> {
    let file = environment.get("HOME").map(|home| Path::new(home).join(".openmpi/mca-params.conf"));
    let text = file.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    let in_file = text.lines().filter_map(|line| line.split_once('='));
    let in_file = in_file.map(|(name, value)| (name.trim().into(), value.trim().into()));
    let exported = environment.variables().into_iter().filter_map(|(name, value)| {
        Some((name.strip_prefix("OMPI_MCA_")?.into(), value.to_string_lossy().into()))
    });
    let words: Vec<String> = arguments.iter().map(|it| it.to_string_lossy().into()).collect();
    let is_option = |word: &str| matches!(word.trim_start_matches('-'), "mca" | "gmca" | "omca");
    let given = words.windows(3).filter(|it| is_option(&it[0]));
    in_file.chain(exported).chain(given.map(|it| (it[1].clone(), it[2].clone()))).collect()
}

pub fn choose_weft(environment: &mut Environment, arguments: &[OsString], is_local: bool) {
    let chosen = chosen(environment, arguments);
    // Open MPI passes over tcp and its other names, and would be left with nothing.
    if environment.get("FI_PROVIDER").is_some_and(|it| !it.as_encoded_bytes().starts_with(b"^"))
        && !chosen.keys().any(|name| name.contains("ofi_provider_"))
    {
        environment.suggest(&PROVIDER_LISTS, "shm");
    }
    let allows = |framework: &str, component: &str| {
        chosen.get(framework).is_none_or(|list| {
            list.starts_with('^')
                != list.trim_start_matches('^').split(',').any(|it| it == component)
        })
    };
    let names_cm =
        chosen.get("pml").is_some_and(|list| !list.starts_with('^')) && allows("pml", "cm");
    let tunes_mtl =
        chosen.iter().any(|(name, value)| name.starts_with("mtl") && !value.starts_with('^'));
    let may_use_mtl =
        ["pml", "mtl"].into_iter().zip(["cm", "ofi"]).all(|(it, own)| allows(it, own));
    let messages = if is_local && may_use_mtl && !chosen.contains_key("btl") {
        ON_THE_MTL
    } else if names_cm || tunes_mtl {
        return;
    } else {
        ON_THE_BTL
    };
    let one_sided = if allows("btl", "ofi") { ONE_SIDED } else { &[] };
    for (name, value) in messages.iter().chain(one_sided).filter(|it| !chosen.contains_key(it.0)) {
        environment.suggest(&[&format!("OMPI_MCA_{name}")], value);
    }
}

/// Open MPI's launchers pass on only what they are asked to. `-x` and `mca_base_env_list` exclude
/// each other, so both are left to the user.
pub fn forward(environment: &mut Environment, own_path: &Path) {
    let has_space = own_path.as_os_str().as_encoded_bytes().contains(&b' ');
    let loader = if has_space { "LD_PRELOAD,LD_LIBRARY_PATH" } else { "LD_PRELOAD" };

    // Version 5 takes patterns.
    const PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";
    let usual = environment.get(PATTERNS).map_or("OMPI_*,OPAL_*".into(), |it| it.to_string_lossy());
    let own = format!("{loader},{}*", FORWARDED.join("*,"));
    if !usual.contains(&own) {
        environment.set(PATTERNS, format!("{usual},{own}"));
    }

    // Each rank starts through an agent, which is this program again.
    let mut needed = environment.variables();
    needed.retain(|(name, _)| FORWARDED.iter().any(|start| name.starts_with(start)));
    if has_space {
        // It splits the agent's path at spaces. This is the list that `-x` in a file of settings fills.
        let names = loader.split(',').chain(needed.iter().map(|(name, _)| &**name));
        let names = names.collect::<Vec<_>>().join(";");
        return environment.set("OMPI_MCA_mca_base_env_list_internal", names);
    }
    needed.iter().for_each(|(name, value)| environment.set(&format!("{PACKED}{name}"), value));
    for name in ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"] {
        let theirs = environment.get(name).unwrap_or_default().to_string_lossy();
        if !theirs.contains(AGENT_OPTION) {
            let agent = format!("{} {AGENT_OPTION} {theirs}", own_path.display());
            environment.set(name, agent.trim_end());
        }
    }
}

/// In the agent. A value that the user has passed with `-x` stays.
pub fn prepare_rank(environment: &mut Environment) {
    const MODE: &str = "OMPI_MCA_btl_ofi_mode";
    for (name, value) in environment.variables() {
        if let Some(name) = name.strip_prefix(PACKED).filter(|name| environment.get(name).is_none())
        {
            environment.set(name, value);
        }
    }
    if wants_vendor_card(environment)
        && environment.withdraw(|it| it == "OMPI_MCA_mtl_ofi_priority")
    {
        // Open MPI's own choice there is the MTL, on the back end. It must still not take `hybrid`.
        environment.withdraw(|name| name.starts_with("OMPI_MCA_"));
        environment.suggest(&PROVIDER_LISTS, "shm,sockets,tcp,udp,rstream,usnic,net,hybrid");
    } else if environment.get("OMPI_COMM_WORLD_SIZE")
        == environment.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    {
        // pt2pt refuses MPI_THREAD_MULTIPLE, and a job on one host has no need of it.
        environment.withdraw(|name| name == "OMPI_MCA_osc_rdma_priority");
        // There, ranks read a dynamic window's keys while they change. Messages alone need none.
        if environment.withdraw(|name| name == MODE) {
            environment.set(MODE, "1");
        }
    }
}

/// Whether this host has a card that needs the back end, and the settings leave it in play.
fn wants_vendor_card(environment: &Environment) -> bool {
    let setting = |name| environment.get(name).map(|it| it.to_string_lossy().to_lowercase());
    let is_admitted = |name: &&str| {
        setting("FI_PROVIDER").is_none_or(|list| list.starts_with('^') != list.contains(name))
    };
    setting("FI_BACKEND").is_none_or(|choice| choice != "none")
        && cards::find(true).iter().any(|cards| cards.providers.iter().any(is_admitted))
}
