//! What PostgreSQL exports and `pg_sys` lacks. A call that can fail needs [`guarded`].

pub use bulkheap_sys::*;
/// Calls a server function through a pointer or one of these bindings, turning its error into a
/// panic. The closure must hold nothing to drop, and must not panic.
pub use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
/// Runs the body of a function that the server calls, turning a panic into its error.
pub use pgrx::pg_sys::panic::pgrx_extern_c_guard as called_by_server;

/// Defines functions that each read one of the server's variables, or call a function that only does.
macro_rules! getters {
    ($($(#[$doc:meta])* $scope:vis fn $name:ident() -> $type:ty = $value:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        $scope fn $name() -> $type {
            // SAFETY: a backend has one thread that uses the server's variables.
            unsafe { $value }
        }
    )*};
}
pub(in crate::pg) use getters;
