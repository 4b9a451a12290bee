//! Makes a data call's two C entry points, the plain and the traced, from one definition.

/// Each `fn` fills the slot of its name in the module's `OPS`, and comes after the name that the
/// trace gives it. C passes a `fid_ep` for its first parameter, which the module's `on` looks up.
/// The trace shows the other parameters under their names here, so those are the manual's.
///
/// The static is `OPS` for `FI_HOOK=trace`. After `or` comes the table of a datagram endpoint.
macro_rules! data_calls {
    (
        static $traced:ident: $table:ident = $ops:ident $(or $datagram:path)?;
        $($call:literal fn $slot:ident $(<$kind:ident: $bound:ident>)?
            ($own:ident: $owner:ty $(, $name:ident: $type:ty)*) $body:block)*
    ) => {
        $(unsafe extern "C" fn $slot $(<$kind: $bound>)? (
            ep: *mut fid_ep, $($name: $type),*
        ) -> ssize_t {
            // SAFETY: the program passes an open handle, and lends the memory until the operation
            // ends.
            unsafe { on(ep, |$own: $owner| $body) }
        })*

        #[allow(clippy::needless_update, reason = "only some tables have other slots")]
        pub static $traced: $table = {
            use super::traced::{self, Argument};

            #[allow(unused_variables, reason = "only messages have a second table")]
            fn own_table(ep: *mut fid_ep) -> &'static $table {
                // SAFETY: the program passes an open handle.
                $(if unsafe { Handle::<Context>::get_even_if_inherited(ep) }.is_err() {
                    return &$datagram;
                })?
                &$ops
            }
            $table {
                $($slot: Some({
                    unsafe extern "C" fn call(ep: *mut fid_ep, $($name: $type),*) -> ssize_t {
                        let describe = |event: &mut _| {
                            let flags = 0 $(| $name.as_flags(stringify!($name)))*;
                            // SAFETY: the program passes what the call takes.
                            $(unsafe { $name.note(stringify!($name), event, flags) };)*
                        };
                        // SAFETY: likewise.
                        let pass_on = || Some(unsafe { own_table(ep).$slot?(ep, $($name),*) });
                        traced::run($call, describe, pass_on)
                    }
                    call
                }),)*
                ..$ops
            }
        };
    };
}
pub(super) use data_calls;
