//! computenetwork.dll. All of the crate's unsafe code is here.
#![allow(unsafe_code, reason = "HCN is a C API")]

use std::ffi::c_void;
use std::ptr::null_mut;

use uuid::Uuid;
use windows_sys::Win32::System::Com::CoTaskMemFree;
use windows_sys::Win32::System::HostComputeNetwork as api;
use windows_sys::core::{GUID, HRESULT, PWSTR};

use super::{Hcn, HcnError, ObjectKind};

pub(super) struct ComputeNetwork;

impl Hcn for ComputeNetwork {
    fn enumerate(&self, kind: ObjectKind, query: &str) -> Result<String, HcnError> {
        let enumerate = match kind {
            ObjectKind::Endpoint => api::HcnEnumerateEndpoints,
            ObjectKind::Network => api::HcnEnumerateNetworks,
        };
        let (query, mut ids) = (wide(query), Returned::null());
        // SAFETY: the query is NUL-terminated, and both out-pointers are valid for the call.
        checked(|record| unsafe { enumerate(query.as_ptr(), &raw mut ids.0, record) })?;
        Ok(ids.text().unwrap_or_default())
    }

    fn query(&self, kind: ObjectKind, id: Uuid, query: &str) -> Result<String, HcnError> {
        let properties_of = match kind {
            ObjectKind::Endpoint => api::HcnQueryEndpointProperties,
            ObjectKind::Network => api::HcnQueryNetworkProperties,
        };
        let (handle, query, mut properties) = (Handle::open(kind, id)?, wide(query), Returned::null());
        // SAFETY: the handle is open and of this kind; the rest is as in `enumerate`.
        checked(|record| unsafe {
            properties_of(handle.raw, query.as_ptr(), &raw mut properties.0, record)
        })?;
        Ok(properties.text().unwrap_or_default())
    }

    fn modify(&self, kind: ObjectKind, id: Uuid, request: &str) -> Result<(), HcnError> {
        let modify = match kind {
            ObjectKind::Endpoint => api::HcnModifyEndpoint,
            ObjectKind::Network => api::HcnModifyNetwork,
        };
        let (handle, request) = (Handle::open(kind, id)?, wide(request));
        // SAFETY: the handle is open and of this kind, and the request is NUL-terminated.
        checked(|record| unsafe { modify(handle.raw, request.as_ptr(), record) })
    }
}

struct Handle {
    kind: ObjectKind,
    raw: *mut c_void,
}

impl Handle {
    fn open(kind: ObjectKind, id: Uuid) -> Result<Self, HcnError> {
        let open = match kind {
            ObjectKind::Endpoint => api::HcnOpenEndpoint,
            ObjectKind::Network => api::HcnOpenNetwork,
        };
        let (guid, mut handle) = (GUID::from_u128(id.as_u128()), Self { kind, raw: null_mut() });
        // SAFETY: the GUID and both out-pointers are valid for the call.
        checked(|record| unsafe { open(&raw const guid, &raw mut handle.raw, record) })?;
        if handle.raw.is_null() {
            return Err(HcnError::unreadable_reply("it holds no handle"));
        }
        Ok(handle)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let close = match self.kind {
            ObjectKind::Endpoint => api::HcnCloseEndpoint,
            ObjectKind::Network => api::HcnCloseNetwork,
        };
        if !self.raw.is_null() {
            // SAFETY: the handle came from the matching open call, and is closed only here.
            unsafe { close(self.raw) };
        }
    }
}

/// A string that HCN allocates and we must free, whether or not the call succeeded.
struct Returned(PWSTR);

impl Returned {
    fn null() -> Self {
        Self(null_mut())
    }

    fn text(&self) -> Option<String> {
        if self.0.is_null() {
            return None;
        }
        // SAFETY: HCN returns NUL-terminated strings, and reading stops at the NUL.
        let units = (0..).map(|index| unsafe { *self.0.add(index) }).take_while(|unit| *unit != 0);
        Some(char::decode_utf16(units).map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
    }
}

impl Drop for Returned {
    fn drop(&mut self) {
        // SAFETY: the pointer is null, which is allowed, or came from `CoTaskMemAlloc` and is ours.
        unsafe { CoTaskMemFree(self.0.cast()) };
    }
}

/// Makes a call, giving it the place for its error record.
fn checked(call: impl FnOnce(*mut PWSTR) -> HRESULT) -> Result<(), HcnError> {
    let mut record = Returned::null();
    let result = call(&raw mut record.0);
    HcnError::check(result, record.text().as_deref())
}

fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
