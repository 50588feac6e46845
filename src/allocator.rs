//! Has glibc's allocator reuse and return memory. Under its defaults, the agent keeps each relist's pages.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "glibc offers this only as a C function")]
pub fn configure() {
    use std::ffi::c_int;

    const M_MMAP_THRESHOLD: c_int = -3;
    const M_ARENA_MAX: c_int = -8;
    unsafe extern "C" {
        fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    // SAFETY: it takes only numbers, and no other thread exists yet.
    unsafe {
        // Tasks move between threads, and each thread's arena would grow to the largest task's needs.
        mallopt(M_ARENA_MAX, 1);
        // The threshold would otherwise rise with a list's first page, and later pages would stay in the heap.
        mallopt(M_MMAP_THRESHOLD, 128 * 1024);
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn configure() {}
