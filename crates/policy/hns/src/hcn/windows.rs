//! Calls to `computenetwork.dll`. The crate's unsafe code is here and in `machine`.
#![allow(unsafe_code, reason = "HCN is a C API")]

use std::ffi::c_void;
use std::ptr::null_mut;

use uuid::Uuid;
use windows_sys::Win32::System::Com::CoTaskMemFree;
use windows_sys::Win32::System::HostComputeNetwork as api;
use windows_sys::core::{GUID, HRESULT, PWSTR};

use super::{Hcn, HcnError, Lifecycle, ObjectKind};

/// Given as a new object's GUID, this leaves the choice to HNS.
const NIL: &GUID = &GUID::from_u128(0);

pub(super) struct ComputeNetwork;

impl Hcn for ComputeNetwork {
    fn enumerate(&self, kind: ObjectKind, query: &str) -> Result<String, HcnError> {
        let enumerate = match kind {
            ObjectKind::Endpoint => api::HcnEnumerateEndpoints,
            ObjectKind::Network => api::HcnEnumerateNetworks,
            ObjectKind::Namespace => api::HcnEnumerateNamespaces,
            ObjectKind::LoadBalancer => api::HcnEnumerateLoadBalancers,
        };
        let query = wide(query);
        let mut ids = Returned::null();
        // SAFETY: the query is NUL-terminated, and both out-pointers are valid for the call.
        checked(|record| unsafe { enumerate(query.as_ptr(), &raw mut ids.0, record) })?;
        Ok(ids.text().unwrap_or_default())
    }

    fn query(&self, kind: ObjectKind, id: Uuid, query: &str) -> Result<String, HcnError> {
        Handle::open(kind, id)?.properties(query)
    }

    fn modify(&self, kind: ObjectKind, id: Uuid, request: &str) -> Result<(), HcnError> {
        let modify = match kind {
            ObjectKind::Endpoint => api::HcnModifyEndpoint,
            ObjectKind::Network => api::HcnModifyNetwork,
            ObjectKind::Namespace => api::HcnModifyNamespace,
            ObjectKind::LoadBalancer => api::HcnModifyLoadBalancer,
        };
        let handle = Handle::open(kind, id)?;
        let request = wide(request);
        // SAFETY: the handle is open and of this kind, and the request is NUL-terminated.
        checked(|record| unsafe { modify(handle.raw, request.as_ptr(), record) })
    }
}

impl Lifecycle for ComputeNetwork {
    fn create_network(&self, settings: &str, query: &str) -> Result<String, HcnError> {
        let settings = wide(settings);
        // SAFETY: the settings are NUL-terminated, and the GUID and both out-pointers are valid for the call.
        let create = |raw, record| unsafe { api::HcnCreateNetwork(NIL, settings.as_ptr(), raw, record) };
        Handle::from_call(ObjectKind::Network, create)?.properties(query)
    }

    fn create_endpoint(&self, network: Uuid, settings: &str, query: &str) -> Result<String, HcnError> {
        let network = Handle::open(ObjectKind::Network, network)?;
        let settings = wide(settings);
        // SAFETY: the network's handle is open; the rest is as in `create_network`.
        let create =
            |raw, record| unsafe { api::HcnCreateEndpoint(network.raw, NIL, settings.as_ptr(), raw, record) };
        Handle::from_call(ObjectKind::Endpoint, create)?.properties(query)
    }

    fn delete(&self, kind: ObjectKind, id: Uuid) -> Result<(), HcnError> {
        let delete = match kind {
            ObjectKind::Endpoint => api::HcnDeleteEndpoint,
            ObjectKind::Network => api::HcnDeleteNetwork,
            ObjectKind::Namespace => api::HcnDeleteNamespace,
            ObjectKind::LoadBalancer => api::HcnDeleteLoadBalancer,
        };
        let guid = GUID::from_u128(id.as_u128());
        // SAFETY: the GUID and the out-pointer are valid for the call.
        checked(|record| unsafe { delete(&raw const guid, record) })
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
            ObjectKind::Namespace => api::HcnOpenNamespace,
            ObjectKind::LoadBalancer => api::HcnOpenLoadBalancer,
        };
        let guid = GUID::from_u128(id.as_u128());
        // SAFETY: the GUID and both out-pointers are valid for the call.
        Self::from_call(kind, |raw, record| unsafe { open(&raw const guid, raw, record) })
    }

    /// Makes a call, giving it the places for a handle of this kind and for its error record.
    fn from_call(
        kind: ObjectKind,
        call: impl FnOnce(*mut *mut c_void, *mut PWSTR) -> HRESULT,
    ) -> Result<Self, HcnError> {
        let mut handle = Self {
            kind,
            raw: null_mut(),
        };
        checked(|record| call(&raw mut handle.raw, record))?;
        if handle.raw.is_null() {
            return Err(HcnError::unreadable_reply("it holds no handle"));
        }
        Ok(handle)
    }

    fn properties(&self, query: &str) -> Result<String, HcnError> {
        let properties_of = match self.kind {
            ObjectKind::Endpoint => api::HcnQueryEndpointProperties,
            ObjectKind::Network => api::HcnQueryNetworkProperties,
            ObjectKind::Namespace => api::HcnQueryNamespaceProperties,
            ObjectKind::LoadBalancer => api::HcnQueryLoadBalancerProperties,
        };
        let query = wide(query);
        let mut properties = Returned::null();
        // SAFETY: the handle is open and of this kind; the rest is as in `enumerate`.
        checked(|record| unsafe { properties_of(self.raw, query.as_ptr(), &raw mut properties.0, record) })?;
        Ok(properties.text().unwrap_or_default())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let close = match self.kind {
            ObjectKind::Endpoint => api::HcnCloseEndpoint,
            ObjectKind::Network => api::HcnCloseNetwork,
            ObjectKind::Namespace => api::HcnCloseNamespace,
            ObjectKind::LoadBalancer => api::HcnCloseLoadBalancer,
        };
        if !self.raw.is_null() {
            // SAFETY: the handle came from the matching open or create call, and is closed only here.
            unsafe { close(self.raw) };
        }
    }
}

/// A string that HCN allocates and we must free, whether or not the call succeeded.
pub(super) struct Returned(pub PWSTR);

impl Returned {
    pub fn null() -> Self {
        Self(null_mut())
    }

    pub fn text(&self) -> Option<String> {
        if self.0.is_null() {
            return None;
        }
        // SAFETY: HCN returns NUL-terminated strings, and reading stops at the NUL.
        let units = (0..)
            .map(|index| unsafe { *self.0.add(index) })
            .take_while(|unit| *unit != 0);
        Some(
            char::decode_utf16(units)
                .map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER))
                .collect(),
        )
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

pub(super) fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
