//! Every variable that the library reads. `docs/configuration.md` lists the same ones.

use std::marker::PhantomData;

use super::setting::{Setting, Spec};
use super::sources::DEFAULT_FILE;
use super::value::Kind::{self, Bool, Choice, Int, Secret, Size, Text, Time};
use crate::limits::SHARDS;

type Words = Option<String>;

const PORT: Kind = Int(0, 65535);
const SECONDS: Kind = Time("seconds");
const MILLISECONDS: Kind = Time("milliseconds");

macro_rules! settings {
    ($($name:ident: $type:ty = $kind:expr, $default:expr, $help:literal;)*) => {
        $(pub static $name: Setting<$type> = Setting {
            spec: Spec {
                variable: concat!("FI_", stringify!($name)),
                kind: $kind,
                default: $default,
                help: $help,
            },
            value: PhantomData,
        };)*

        pub static ALL: &[&Spec] = &[$(&$name.spec),*];
    };
}

settings! {
    PROVIDER: Words = Text, "",
        "Providers to use, separated by commas. A leading ^ lists those to leave out.";
    PROVIDER_PATH: Words = Text, "",
        "Directories to search for external providers, separated by colons.";
    BACKEND: Words = Text, "auto",
        "The stock libfabric.so.1 that serves the providers which Weft lacks: a path, auto or none.";
    BACKEND_PROVIDERS: Words = Text, "",
        "Providers that the back end serves although Weft has them, separated by commas.";
    ADDR_FORMAT: Words = Text, "",
        "The only address format that built-in providers offer, such as FI_SOCKADDR_IN6.";
    CONFIG_FILE: Words = Text, DEFAULT_FILE, "The file of NAME=value lines to read.";
    PREFER_SYSCONFIG: bool = Bool, "0", "Let the configuration file override the environment.";

    LOG_LEVEL: Words = Text, "", "What to log: warn, trace, info or debug. Unset logs nothing.";
    LOG_PROV: Words = Text, "",
        "Providers to log, separated by commas. A leading ^ lists those to leave out.";
    LOG_SUBSYS: Words = Text, "",
        "Subsystems to log, written like FI_LOG_PROV: core, fabric, domain, ep_ctrl, ep_data, av, \
         cq, eq, mr, cntr.";
    LOG_INTERVAL: usize = MILLISECONDS, "2000",
        "Milliseconds between messages paced by fi_log_ready.";
    LOG_LOCATION: Words = Text, "stderr",
        "Where to log: stderr, stdout, a new file, or a directory to hold ofi_PID.log.";
    LOG_LOCATION_MODE: usize = Int(0, 0o777), "0600", "Permissions of a new log file.";
    STATS: bool = Bool, "0", "Print each endpoint's traffic counters when it closes.";
    HOOK: Words = Text, "", "trace logs each operation and completion. There is no other hook.";
    TRACE_DIR: Words = Text, "",
        "A directory in which FI_HOOK=trace writes a timeline for Perfetto, in place of its lines.";

    PEER_TIMEOUT: usize = SECONDS, "0",
        "Seconds that a peer which owes an answer may stay silent. 0 waits for ever.";
    LINGER: usize = MILLISECONDS, "5000",
        "Milliseconds that closing or exiting may wait to deliver finished sends.";
    CONNECT_TIMEOUT: usize = SECONDS, "10",
        "Seconds that a peer which was never heard from has to start listening.";
    SEP_SHARDS: usize = Int(1, SHARDS as _), "1",
        "Engines among which a scalable endpoint's contexts are divided. Peers must have the same.";
    UNEXPECTED_LIMIT: usize = Size, "768M",
        "Memory that an endpoint gives to messages that no receive has matched. Past it, senders \
         wait. -1 is no limit.";
    ORPHAN_LIMIT: usize = Size, "-1",
        "The part of FI_UNEXPECTED_LIMIT for messages whose senders have gone. -1 is all of it.";

    TCP_IFACE: Words = Text, "",
        "Network interfaces for hybrid and tcp, best first, separated by commas: names, patterns such \
         as ib*, addresses or networks. A leading ^ lists those to leave out.";
    NET_IFACE: Words = Text, "", "Replaces FI_TCP_IFACE for net.";
    SOCKETS_IFACE: Words = Text, "", "Replaces FI_TCP_IFACE for sockets.";
    UDP_IFACE: Words = Text, "", "Replaces FI_TCP_IFACE for udp and udp;ofi_rxd.";
    TCP_PORT_LOW_RANGE: usize = PORT, "0", "Lowest port to listen on. 0 lets the kernel choose.";
    TCP_PORT_HIGH_RANGE: usize = PORT, "0", "Highest port to listen on. 0 lets the kernel choose.";
    TCP_SHM: bool = Bool, "0", "Let the tcp provider use shared memory for peers on this host.";
    TCP_SECRET: Words = Secret, "", "A secret that peers must prove they share before they connect.";
    TCP_KEEPALIVE: usize = SECONDS, "0",
        "Seconds until an unreachable host is declared lost. 0 leaves that to the kernel.";
    TCP_KEEP_BBR: bool = Bool, "0",
        "Where the host's congestion control is BBR, use it for nearby peers too.";
    TCP_RESUME: bool = Bool, "1",
        "Keep what was sent until the peer has it, so that a broken connection can be resumed.";
    TCP_STREAMS: usize = Int(1, 16), "1",
        "Connections on each interface over which large transfers to one peer are striped.";
    MAX_RAILS: usize = Int(1, 8), "2",
        "Interfaces or cards that an endpoint stripes large transfers over and fails over to.";
    OFI_RXM_DATA_AUTO_PROGRESS: bool = Bool, "0",
        "Give tcp;ofi_rxm and verbs;ofi_rxm automatic progress, whatever the program asks for.";

    VERBS_IFACE: Words = Text, "",
        "Network interfaces whose RDMA devices hybrid and verbs may use, written like FI_TCP_IFACE.";
    VERBS_DEVICE_NAME: Words = Text, "",
        "RDMA devices that hybrid and verbs may use, written like FI_TCP_IFACE.";
    VERBS_TOS: usize = Int(-1, 255), "-1",
        "The RoCE traffic class, which is four times the DSCP. -1 leaves it to tclass or the port.";
    VERBS_RELAXED_ORDERING: bool = Bool, "1",
        "Let the card reorder its accesses to host memory within a large transfer.";

    VERBS_KEEP_REGIONS: usize = Choice(&["never", "watched", "always"]), "watched",
        "Which regions stay registered with the card: never, watched or always. always promises \
         that the pages under an open region do not change.";
    MR_CACHE_MAX_COUNT: usize = Int(-1, i32::MAX), "1024",
        "Buffers outside any region that may stay registered with a card. 0 turns that off, and -1 is \
         no limit.";
    MR_CACHE_MAX_SIZE: usize = Size, "0",
        "Memory that those buffers may lock, within a quarter of ulimit -l. 0 is 4 GiB.";

    SHM_ALLOW_PTRACE: bool = Bool, "0",
        "Let the user's other processes trace this one, which copying between them needs under Yama.";
    SHM_DIR: Words = Text, "",
        "A directory for the sockets by which local peers meet, for containers that share a volume \
         but no network namespace.";
    SHM_DISABLE_CMA: bool = Bool, "0", "Never copy straight between the memory of two processes.";

    HMEM: Words = Text, "",
        "Memory interfaces to use, separated by semicolons: system, cuda, rocr. Unset means all.";
    HMEM_CUDA_API_PERMITTED: bool = Bool, "1", "Allow CUDA calls that could wait on a kernel.";
    HMEM_P2P: usize = Choice(&["enabled", "required", "preferred", "disabled"]), "enabled",
        "Peer-to-peer transfers of device memory: enabled, required, preferred or disabled.";
    HMEM_DISABLE_P2P: bool = Bool, "0", "When true, the same as FI_HMEM_P2P=disabled.";
    HMEM_BAN_WITHOUT_RDMA: bool = Bool, "0",
        "Accept an endpoint's ban on driver calls though its own RDMA device cannot reach device \
         memory. NCCL then needs NCCL_PROTO=simple.";
    HMEM_CUDA_USE_GDRCOPY: bool = Bool, "1", "Allow copies through a GDRCopy mapping.";
    HMEM_CUDA_USE_DMABUF: bool = Bool, "1", "Allow registration of CUDA memory through dmabuf.";
    HMEM_CUDA_SYNC_MEMOPS: bool = Bool, "1",
        "Set SYNC_MEMOPS on registered CUDA memory. 0 says that the program orders its own copies.";
    HMEM_ROCR_API_PERMITTED: bool = Bool, "1", "Allow HSA calls that could wait on a kernel.";
    HMEM_ROCR_USE_DMABUF: bool = Bool, "1", "Allow registration of ROCR memory through dmabuf.";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_is_in_the_manual() {
        let manual = include_str!("../../docs/configuration.md");
        for spec in ALL {
            assert!(manual.contains(&format!("| `{}` |", spec.variable)), "{}", spec.variable);
        }
    }

    #[test]
    fn every_default_is_a_value_of_its_kind() {
        for spec in ALL {
            assert!(spec.kind.parse(spec.default).is_some(), "{}", spec.variable);
        }
    }
}
