//! This machine's network interfaces, as the calling thread's network namespace sees them.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::{io, ptr};

use glob::Pattern;
use ipnet::IpNet;

use super::kernel_file;
use super::resolve::socket_address;

/// One address of an interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    /// With port 0.
    pub address: SocketAddr,
    pub prefix_length: u32,
    pub is_loopback: bool,
    pub is_point_to_point: bool,
    pub has_carrier: bool,
    /// Empty where the kernel does not say.
    pub driver: String,
}

impl Interface {
    /// Whether a setting that says `name` means this: by its address, a network that holds that
    /// address, or a shell pattern for its name.
    pub fn goes_by(&self, name: &str) -> bool {
        let ip = self.address.ip();
        name.parse() == Ok(ip)
            || name.parse::<IpNet>().is_ok_and(|network| network.contains(&ip))
            || Pattern::new(name).is_ok_and(|pattern| pattern.matches(&self.name))
    }

    /// Its name without the label of a second address, as in `eth0:1`.
    pub fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    /// The network in CIDR form, such as `10.1.0.0/16`.
    pub fn subnet(&self) -> String {
        self.network().to_string()
    }

    /// Whether an address is in its network.
    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.network().contains(&address)
    }

    fn network(&self) -> IpNet {
        IpNet::new_assert(self.address.ip(), self.prefix_length as u8).trunc()
    }
}

/// Names and addresses, for a message.
pub fn listing<'a>(interfaces: impl Iterator<Item = &'a Interface>) -> String {
    let names: Vec<_> = interfaces.map(|at| format!("{} ({})", at.name, at.address.ip())).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

pub fn list() -> io::Result<Vec<Interface>> {
    let probe = UnixDatagram::unbound()?;
    let mut head = ptr::null_mut();
    // SAFETY: `head` receives a list that is ours until `freeifaddrs`.
    if unsafe { libc::getifaddrs(&mut head) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: every entry, its name and its addresses are valid until the list is freed.
    unsafe {
        let entries = std::iter::successors(head.as_ref(), |entry| entry.ifa_next.as_ref());
        let interfaces = entries.filter_map(|entry| describe(entry, &probe)).collect();
        libc::freeifaddrs(head);
        Ok(interfaces)
    }
}

/// # Safety
/// `entry` is part of a live list from `getifaddrs`.
unsafe fn describe(entry: &libc::ifaddrs, probe: &UnixDatagram) -> Option<Interface> {
    let has = |flags: i32| entry.ifa_flags & flags as u32 != 0;
    // SAFETY: the caller's promise.
    let (name, address, mask) = unsafe {
        let name = CStr::from_ptr(entry.ifa_name);
        (name, socket_address(entry.ifa_addr)?, socket_address(entry.ifa_netmask)?)
    };
    has(libc::IFF_UP).then(|| Interface {
        name: name.to_string_lossy().into(),
        address,
        prefix_length: match mask.ip() {
            IpAddr::V4(mask) => mask.to_bits().leading_ones(),
            IpAddr::V6(mask) => mask.to_bits().leading_ones(),
        },
        is_loopback: has(libc::IFF_LOOPBACK),
        is_point_to_point: has(libc::IFF_POINTOPOINT),
        // IFF_RUNNING alone lags by up to a second behind a link that has just come up.
        has_carrier: has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
        driver: if has(libc::IFF_LOOPBACK) { String::new() } else { driver(name, probe) },
    })
}

/// Asks the kernel, as `/sys` may show another namespace's interfaces.
fn driver(name: &CStr, probe: &UnixDatagram) -> String {
    const ETHTOOL_GDRVINFO: u32 = 3;
    /// `struct ethtool_drvinfo`.
    #[repr(C)]
    struct DriverInfo {
        command: u32,
        driver: [u8; 32],
        rest: [u8; 160],
    }
    let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, driver: [0; 32], rest: [0; 160] };
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_data = (&raw mut info).cast();
    for (to, &from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.to_bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: the kernel writes one `ethtool_drvinfo`, or fails and leaves the name empty.
    unsafe { libc::ioctl(probe.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    CStr::from_bytes_until_nul(&info.driver).unwrap_or_default().to_string_lossy().into()
}

/// The interfaces that hold a default route: IPv4 before IPv6, and the lowest metric first.
pub fn default_routes() -> Vec<String> {
    let table = |name| kernel_file::read(format!("/proc/thread-self/net/{name}"));
    let (four, six) = (table("route").unwrap_or_default(), table("ipv6_route").unwrap_or_default());
    let mut routes = Vec::new();
    for line in four.lines().chain(six.lines()) {
        match *line.split_whitespace().collect::<Vec<_>>() {
            [name, "00000000", _, _, _, _, metric, "00000000", _, _, _] => {
                routes.push((4, metric.parse::<u32>().ok(), name));
            }
            [_, "00", _, _, _, metric, _, _, _, name] => {
                routes.push((6, u32::from_str_radix(metric, 16).ok(), name));
            }
            _ => {}
        }
    }
    routes.sort();
    routes.into_iter().map(|(_, _, name)| name.into()).collect()
}

/// The address that the kernel would send from. No packet is sent.
pub fn source_for(mut destination: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match destination {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    destination.set_port(destination.port().max(1));
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip())
}
