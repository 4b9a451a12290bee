//! A process ends with its last thread, which a thread of ours that never ends would prevent.

use std::ffi::c_void;
use std::time::Duration;

use super::{fork, kernel_file, thread};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Has the process exit once only bystanders are left. Nothing looks for that while this thread lives.
pub fn exit_after_the_programs() {
    let (mut key, generation) = (0, std::ptr::without_provenance(fork::generation() as usize));
    // SAFETY: the destructor is a plain function of a library that is never unloaded. A thread-local's
    // would not run when `main` calls `pthread_exit`.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(on_thread_exit)) == 0 {
            libc::pthread_setspecific(key, generation);
        }
    }
}

extern "C" fn on_thread_exit(generation: *mut c_void) {
    if generation.addr() == fork::generation() as usize {
        let _ = std::panic::catch_unwind(|| thread::spawn("weft-exit", await_the_end).map(drop));
    }
}

/// The exit handlers run here, as they may need the other bystanders.
fn await_the_end() {
    let (_bystander, mut pause) = (fork::Bystander::new(), FIRST_PAUSE);
    // The main thread is listed until the process ends.
    while !(has_main_ended() && fork::is_only_thread()) {
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    std::process::exit(0)
}

fn has_main_ended() -> bool {
    let stat = kernel_file::read("/proc/self/stat").unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
}
