//! Calls to the registry and the console, and the one call that only HNS's older interface has.
#![allow(unsafe_code, reason = "these are system calls")]

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem, thread};

use windows_registry::{LOCAL_MACHINE, Type};
use windows_sys::Win32::Foundation::ERROR_ALREADY_EXISTS;
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::LibraryLoader::{GetProcAddress, LoadLibraryExW};
use windows_sys::Win32::System::Threading::CreateMutexW;
use windows_sys::core::{BOOL, HRESULT, PCWSTR, PWSTR};

use super::Machine;
use super::windows::{Returned, wide};
use crate::json;

/// The arguments are the method, the path, the body and the reply.
type HnsCall = unsafe extern "system" fn(PCWSTR, PCWSTR, PCWSTR, *mut PWSTR) -> HRESULT;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub(super) struct Windows;

impl Machine for Windows {
    fn windows(&self) -> Option<String> {
        let key = LOCAL_MACHINE
            .open(r"SOFTWARE\Microsoft\Windows NT\CurrentVersion")
            .ok()?;
        let edition = key.get_string("ProductName").ok()?;
        let build = key.get_string("CurrentBuildNumber").ok()?;
        let revision = key
            .get_u32("UBR")
            .map(|revision| format!(".{revision}"))
            .unwrap_or_default();
        Some(format!("{edition}, build {build}{revision}"))
    }

    /// The library is loaded only here, so that no other command depends on it.
    fn hns_version(&self) -> Option<String> {
        let [library, method, path, body] = ["vmcompute.dll", "GET", "/globals/version", ""].map(wide);
        // SAFETY: the name is NUL-terminated. The library is never unloaded.
        let library = unsafe { LoadLibraryExW(library.as_ptr(), null_mut(), 0) };
        if library.is_null() {
            return None;
        }
        // SAFETY: the library is loaded, and the name is NUL-terminated.
        let address = unsafe { GetProcAddress(library, c"HNSCall".as_ptr().cast()) }?;
        // SAFETY: this is the signature with which Microsoft's hcsshim calls it.
        let call = unsafe { mem::transmute::<unsafe extern "system" fn() -> isize, HnsCall>(address) };
        let mut reply = Returned::null();
        // SAFETY: the strings are NUL-terminated, and the out-pointer is valid for the call.
        unsafe { call(method.as_ptr(), path.as_ptr(), body.as_ptr(), &raw mut reply.0) };
        let reply = serde_json::from_str(&reply.text()?).ok()?;
        let part = |key| json::number(json::get(&reply, "Output"), key);
        Some(format!("{}.{}", part("Major")?, part("Minor")?))
    }

    fn registry_numbers(&self, key: &str) -> Option<BTreeMap<String, u32>> {
        let key = LOCAL_MACHINE.open(key).ok()?;
        let numbers = key.values().ok()?.filter(|(_, value)| value.ty() == Type::U32);
        Some(
            numbers
                .filter_map(|(name, value)| Some((name, value.try_into().ok()?)))
                .collect(),
        )
    }

    fn claim(&self, name: &str) -> io::Result<bool> {
        let name = wide(&format!(r"Global\{name}"));
        // SAFETY: the name is NUL-terminated. The handle is left for Windows to close.
        let mutex = unsafe { CreateMutexW(null(), false.into(), name.as_ptr()) };
        let error = io::Error::last_os_error();
        if mutex.is_null() {
            return Err(error);
        }
        Ok(error.raw_os_error() != Some(ERROR_ALREADY_EXISTS.cast_signed()))
    }

    fn catch_interrupts(&self) -> io::Result<&'static AtomicBool> {
        // SAFETY: the handler is a plain function, which lasts as long as the process.
        match unsafe { SetConsoleCtrlHandler(Some(on_interrupt), true.into()) } {
            0 => Err(io::Error::last_os_error()),
            _ => Ok(&INTERRUPTED),
        }
    }
}

/// Windows runs it on a thread of its own.
extern "system" fn on_interrupt(event: u32) -> BOOL {
    INTERRUPTED.store(true, Ordering::Relaxed);
    if matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT) {
        return true.into();
    }
    // When the console closes or the machine shuts down, returning would end the process at once.
    loop {
        thread::park();
    }
}
