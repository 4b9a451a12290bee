//! A process ends with its last thread, which a thread of ours that runs on would prevent.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::fork::{self, PerProcess};
use super::{kernel_file, thread};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The number of the `ExitWatch` in force, or 0.
static CURRENT: PerProcess<AtomicUsize> = PerProcess::new();

/// While it lives, the process exits once only bystanders are left. Nothing looks for that until the
/// thread that made it has ended.
pub struct ExitWatch(usize);

impl ExitWatch {
    pub fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        static KEY: PerProcess<OnceLock<Option<libc::pthread_key_t>>> = PerProcess::new();
        let (number, mut key) = (MADE.fetch_add(1, SeqCst) + 1, 0);
        CURRENT.get().store(number, SeqCst);
        // SAFETY: the destructor is a plain function of a library that is never unloaded. A thread-local's
        // would not run when `main` calls `pthread_exit`.
        unsafe {
            let create =
                || (libc::pthread_key_create(&mut key, Some(on_thread_exit)) == 0).then_some(key);
            if let Some(key) = *KEY.get().get_or_init(create) {
                libc::pthread_setspecific(key, std::ptr::without_provenance(number));
            }
        }
        Self(number)
    }
}

impl Drop for ExitWatch {
    fn drop(&mut self) {
        let _ = CURRENT.get().compare_exchange(self.0, 0, SeqCst, SeqCst);
    }
}

fn is_in_force(number: usize) -> bool {
    CURRENT.existing().is_some_and(|it| it.load(SeqCst) == number)
}

extern "C" fn on_thread_exit(number: *mut c_void) {
    let number = number.addr();
    if is_in_force(number) {
        let spawn = || thread::spawn("weft-exit", move || await_the_end(number)).map(drop);
        let _ = std::panic::catch_unwind(spawn);
    }
}

/// The exit handlers run here, as they may need the other bystanders.
fn await_the_end(number: usize) {
    let (_bystander, mut pause) = (fork::Bystander::new(), FIRST_PAUSE);
    // The main thread is listed until the process ends.
    while !(has_main_ended() && fork::is_only_thread()) {
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
        if !is_in_force(number) {
            return;
        }
    }
    std::process::exit(0)
}

fn has_main_ended() -> bool {
    let stat = kernel_file::read("/proc/self/stat").unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
}
