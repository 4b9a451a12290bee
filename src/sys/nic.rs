//! What sysfs says about a network card.

use std::fs;
use std::path::Path;

use super::kernel_file;
use crate::abi::fi_pci_attr;

#[derive(Clone)]
pub struct Nic {
    pub name: String,
    pub pci: fi_pci_attr,
    pub vendor_id: Option<String>,
    pub device_id: Option<String>,
    pub driver: Option<String>,
    pub link_address: Option<String>,
    pub network_type: &'static str,
    pub mtu: usize,
    /// In bits a second, or 0 if unknown.
    pub speed: usize,
    pub is_up: bool,
}

impl Nic {
    /// An RDMA device, described by one of its interfaces, or `None` if it is on no PCI bus.
    pub fn of_rdma_device(device: &str, interface: &str, is_up: bool) -> Option<Self> {
        let interface = Self::read("net", interface, is_up);
        let card = match (Self::read("infiniband", device, is_up), interface) {
            (Some(card), Some(interface)) => Self { pci: card.pci, ..interface },
            (card, interface) => card.or(interface)?,
        };
        Some(Self { name: device.into(), ..card })
    }

    /// `None` unless `/sys/class/CLASS/NAME` stands for a PCI device.
    pub fn read(class: &str, name: &str, is_up: bool) -> Option<Self> {
        let entry = Path::new("/sys/class").join(class).join(name);
        let target = entry.with_file_name(fs::read_link(&entry).ok()?);
        let (device, pci) = target.ancestors().find_map(|path| Some((path, pci_address(path)?)))?;
        let text = |path: &Path, file| Some(kernel_file::read(path.join(file))?.trim().into());
        let number = |file| text(&entry, file).and_then(|text: String| text.parse::<usize>().ok());
        let driver = fs::read_link(entry.join("device/driver")).unwrap_or_default();
        let is_ethernet = number("type") == Some(libc::ARPHRD_ETHER.into());
        Some(Self {
            name: name.into(),
            pci,
            vendor_id: text(device, "vendor"),
            device_id: text(device, "device"),
            driver: driver.file_name().map(|name| name.to_string_lossy().into()),
            link_address: text(&entry, "address"),
            network_type: if is_ethernet { "Ethernet" } else { "InfiniBand" },
            mtu: number("mtu").unwrap_or(0),
            speed: number("speed").unwrap_or(0).saturating_mul(1_000_000),
            is_up,
        })
    }
}

pub fn has_rdma_device() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

pub fn has_several_rdma_devices() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|devices| devices.count() > 1)
}

/// The speed that a network device states, in Mb/s.
pub fn speed_of(device: &str) -> Option<usize> {
    let text = kernel_file::read(Path::new("/sys/class/net").join(device).join("speed"))?;
    text.trim().parse().ok().filter(|&speed| speed > 0)
}

/// The subnet prefix of a port's first GID.
pub fn gid_prefix(device: &str, port: u8) -> Option<u64> {
    let gid = kernel_file::read(format!("/sys/class/infiniband/{device}/ports/{port}/gids/0"))?;
    Some((gid.trim().parse::<std::net::Ipv6Addr>().ok()?.to_bits() >> 64) as u64)
}

/// Reads a directory name such as `0000:3b:00.1`.
fn pci_address(path: &Path) -> Option<fi_pci_attr> {
    let fields: Vec<&str> = path.file_name()?.to_str()?.split([':', '.']).collect();
    let [domain, bus, device, function] = fields[..] else { return None };
    let byte = |text| u8::from_str_radix(text, 16).ok();
    Some(fi_pci_attr {
        domain_id: u16::from_str_radix(domain, 16).ok()?,
        bus_id: byte(bus)?,
        device_id: byte(device)?,
        function_id: byte(function)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_device_directory_has_a_pci_address() {
        let pci = pci_address(Path::new("/sys/devices/pci0001:3a/0001:3b:1f.2")).unwrap();
        assert_eq!((pci.domain_id, pci.bus_id, pci.device_id, pci.function_id), (1, 0x3b, 0x1f, 2));
        assert!(pci_address(Path::new("/sys/devices/pci0001:3a")).is_none());
    }
}
