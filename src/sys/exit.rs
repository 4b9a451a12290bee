//! Work that must be done when the process exits, after the program's own exit handlers.

/// `at_exit!(function)` runs it in a destructor. Those marked `last` follow the others.
macro_rules! at_exit {
    ($function:path) => {
        $crate::sys::exit::at_exit!($function, ".fini_array");
    };
    (last $function:path) => {
        $crate::sys::exit::at_exit!($function, ".fini_array.00200");
    };
    ($function:path, $section:literal) => {
        const _: () = {
            extern "C" fn run() {
                let _ = std::panic::catch_unwind($function);
            }

            #[used]
            #[unsafe(link_section = $section)]
            static DESTRUCTOR: extern "C" fn() = run;
        };
    };
}
pub(crate) use at_exit;
