//! Small safe wrappers over the operating system.
//!
//! System calls go through `rustix` where it makes them safe. Those that map memory stay on libc,
//! where sanitizers and the registration caches of MPI libraries watch them.

pub mod barrier;
pub mod bytes;
pub mod cache;
pub mod cancel;
pub mod clock;
pub mod copier;
pub mod environment;
pub mod exit;
pub mod fd;
pub mod fork;
pub mod fork_gate;
pub mod host_memory;
pub mod interfaces;
pub mod kernel_file;
pub mod last_thread;
pub mod lasting;
pub mod loader;
pub mod lock;
pub mod mappings;
pub mod memory;
pub mod nic;
pub mod once;
pub mod pipe;
pub mod poll;
pub mod pthread_mutex;
pub mod random;
pub mod resolve;
pub mod rlimit;
pub mod robust_mutex;
pub mod shared;
pub mod signals;
pub mod socket;
pub mod span;
pub mod sync;
pub mod thread;
pub mod userfault;
pub mod watchlist;
pub mod window;
