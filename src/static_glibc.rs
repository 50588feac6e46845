//! Keeps the static binary to the name lookups that glibc has built in.
//!
//! Otherwise it loads the modules that `nsswitch.conf` names, such as `mdns4_minimal`. They need the
//! machine's own glibc, and may crash the one that is linked in.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code, reason = "glibc offers this only as a C function")]

use std::ffi::{CStr, c_char, c_int};

/// `passwd` is asked for the home directory, where `HOME` is not set.
const SOURCES: [(&CStr, &CStr); 2] = [(c"hosts", c"files dns"), (c"passwd", c"files")];

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = use_built_in_sources;

extern "C" fn use_built_in_sources() {
    if cfg!(target_feature = "crt-static") {
        for (database, sources) in SOURCES {
            // SAFETY: both strings are static, and before `main` no other thread can be in a lookup.
            unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
        }
    }
}
