//! The cards of this host that need their vendor's provider. `weft-run` compiles this file too.
#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

/// The host's cards of one kind.
pub struct Cards {
    pub kind: &'static str,
    /// Any of these drives them.
    pub providers: &'static [&'static str],
    /// Sorted, and never empty.
    pub devices: Vec<String>,
}

/// A kind, its kernel driver, and its providers.
type Row = (&'static str, &'static str, &'static [&'static str]);

const VENDORS: [Row; 4] = [
    ("EFA", "efa", &["efa"]),
    ("Slingshot", "cxi", &["cxi"]),
    ("Omni-Path", "hfi1", &["opx", "psm2"]),
    ("usNIC", "usnic", &["usnic"]),
];
const ANY_RDMA: Row = ("RDMA", "", &["verbs"]);

/// `has_verbs` says that ordinary RDMA cards need no help.
pub fn find(has_verbs: bool) -> Vec<Cards> {
    let classes = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter();
    let entries = classes.flat_map(fs::read_dir).flatten().flatten();
    let mut devices: Vec<_> = entries.map(|entry| entry.path()).collect();
    devices.sort();
    let mut found: Vec<Cards> = Vec::new();
    for device in devices {
        let row = row_of(&device).filter(|&row| !(has_verbs && row == ANY_RDMA));
        let Some((kind, _, providers)) = row else { continue };
        match found.iter_mut().find(|cards| cards.kind == kind) {
            Some(cards) => cards.devices.push(name_of(&device)),
            None => found.push(Cards { kind, providers, devices: vec![name_of(&device)] }),
        }
    }
    found
}

#[allow(dead_code, reason = "weft-run does not ask")]
pub fn needs_one(provider: &str) -> bool {
    VENDORS.iter().any(|(.., providers)| providers.contains(&provider))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// udev renames devices, as in `rdmap16s27`, so the driver counts too. Soft-RoCE has none.
fn row_of(device: &Path) -> Option<Row> {
    let driver = fs::read_link(device.join("device/driver")).ok().map(|link| name_of(&link));
    let names = [Some(name_of(device)), driver.clone()];
    let is_it = |row: &Row| names.iter().flatten().any(|name| name.starts_with(row.1));
    VENDORS.into_iter().find(is_it).or(driver.and(Some(ANY_RDMA)))
}
