//! Creates Windows objects that only SYSTEM and administrators can open.
#![allow(unsafe_code, reason = "these are system calls")]

use std::ffi::OsStr;
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, OWNER_SECURITY_INFORMATION, PROTECTED_DACL_SECURITY_INFORMATION,
    SECURITY_ATTRIBUTES, SetFileSecurityW,
};
use windows_sys::Win32::Storage::FileSystem::CreateDirectoryW;

/// The DACL inherits nothing, and passes itself on to what a directory holds.
const DESCRIPTOR: &str = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)";

/// Any user can create this directory before we do, and version 0.1.0 left it open to their files.
const DEFAULT_DIR: &str = r"C:\ProgramData\fairlead";

/// Creates a directory and its missing parents. Under `C:\ProgramData`, any user could otherwise add files to it.
/// Those that exist are left as they are, unless they are within [`DEFAULT_DIR`].
pub(crate) fn create_dir_all(path: &Path) -> io::Result<()> {
    let is_ours = path.starts_with(DEFAULT_DIR);
    if path.as_os_str().is_empty() || (path.is_dir() && !is_ours) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_dir_all)?;
    let name = wide(path.as_os_str());
    with_attributes(DESCRIPTOR, |attributes| {
        // SAFETY: the name is NUL-terminated, and the attributes are valid for the call.
        let created = unsafe { CreateDirectoryW(name.as_ptr(), attributes) };
        let error = io::Error::last_os_error();
        (created != 0 || path.is_dir()).then_some(()).ok_or(error)
    })?;
    if is_ours { take_over(&name) } else { Ok(()) }
}

/// The owner changes too, since an owner can always change the DACL.
fn take_over(name: &[u16]) -> io::Result<()> {
    let parts = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
    with_attributes(&format!("O:BA{DESCRIPTOR}"), |attributes| {
        // SAFETY: the name is NUL-terminated, and the attributes and their descriptor are valid for the call.
        let is_set = unsafe { SetFileSecurityW(name.as_ptr(), parts, (*attributes).lpSecurityDescriptor) };
        (is_set != 0).then_some(()).ok_or_else(io::Error::last_os_error)
    })
}

pub fn create_pipe(options: &ServerOptions, name: &str) -> io::Result<NamedPipeServer> {
    // SAFETY: the attributes are valid for the call.
    with_attributes(DESCRIPTOR, |attributes| unsafe {
        options.create_with_security_attributes_raw(name, attributes.cast())
    })
}

fn with_attributes<T>(
    descriptor: &str,
    create: impl FnOnce(*mut SECURITY_ATTRIBUTES) -> io::Result<T>,
) -> io::Result<T> {
    let text = wide(descriptor.as_ref());
    let mut attributes = SECURITY_ATTRIBUTES {
        nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
        ..SECURITY_ATTRIBUTES::default()
    };
    let descriptor = &raw mut attributes.lpSecurityDescriptor;
    // SAFETY: the text is NUL-terminated, the out-pointer is valid, and the size may be null.
    let parsed = unsafe {
        ConvertStringSecurityDescriptorToSecurityDescriptorW(
            text.as_ptr(),
            SDDL_REVISION_1,
            descriptor,
            null_mut(),
        )
    };
    if parsed == 0 {
        return Err(io::Error::last_os_error());
    }
    let created = create(&raw mut attributes);
    // SAFETY: the conversion allocated the descriptor, and the new object has a copy of its own.
    unsafe { LocalFree(attributes.lpSecurityDescriptor) };
    created
}

fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}
