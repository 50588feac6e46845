//! The exported functions. Each expects what its namesake in Windows expects: strings that end in a
//! NUL, and pointers that are valid or null.
#![allow(unsafe_code, reason = "this is the C interface")]

use std::ffi::c_void;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, ptr, slice};

use windows_sys::Win32::System::Com::CoTaskMemAlloc;
use windows_sys::core::{GUID, HRESULT, PCWSTR, PWSTR};

use crate::DIR_VARIABLE;
use crate::call::{Object, Verb};
use crate::library::{Library, Returned, Target};

// A panic here aborts the process. That is wanted: a broken stand-in must not pass for an HNS fault.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let dir = env::var_os(DIR_VARIABLE).unwrap_or_else(|| panic!("{DIR_VARIABLE} is not set"));
    Library::open(Path::new(&dir)).expect("the stand-in's journal opens")
});

macro_rules! export {
    ($object:expr, $enumerate:ident, $open:ident, $query:ident, $modify:ident, $close:ident, $delete:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $enumerate(query: PCWSTR, ids: *mut PWSTR, error: *mut PWSTR) -> HRESULT {
            // SAFETY: the caller keeps to the contract at the top of this file.
            unsafe {
                finish(
                    call(Verb::Enumerate, $object, Target::All, read(query)),
                    ids,
                    error,
                )
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "system" fn $open(
            id: *const GUID,
            handle: *mut *mut c_void,
            error: *mut PWSTR,
        ) -> HRESULT {
            // SAFETY: as above.
            unsafe {
                let target = id.as_ref().map_or(Target::All, |id| Target::Id(spell(id)));
                finish_with_handle(
                    call(Verb::Open, $object, target, String::new()),
                    handle,
                    error,
                )
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "system" fn $query(
            handle: *const c_void,
            query: PCWSTR,
            properties: *mut PWSTR,
            error: *mut PWSTR,
        ) -> HRESULT {
            let target = Target::Handle(handle.addr());
            // SAFETY: as above.
            unsafe {
                finish(
                    call(Verb::Query, $object, target, read(query)),
                    properties,
                    error,
                )
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "system" fn $modify(
            handle: *const c_void,
            request: PCWSTR,
            error: *mut PWSTR,
        ) -> HRESULT {
            let target = Target::Handle(handle.addr());
            // SAFETY: as above.
            unsafe {
                finish(
                    call(Verb::Modify, $object, target, read(request)),
                    ptr::null_mut(),
                    error,
                )
            }
        }

        #[unsafe(no_mangle)]
        extern "system" fn $close(handle: *const c_void) -> HRESULT {
            call(
                Verb::Close,
                $object,
                Target::Handle(handle.addr()),
                String::new(),
            )
            .hresult
            .cast_signed()
        }

        #[unsafe(no_mangle)]
        unsafe extern "system" fn $delete(id: *const GUID, error: *mut PWSTR) -> HRESULT {
            // SAFETY: as above.
            unsafe {
                let target = id.as_ref().map_or(Target::All, |id| Target::Id(spell(id)));
                finish(
                    call(Verb::Delete, $object, target, String::new()),
                    ptr::null_mut(),
                    error,
                )
            }
        }
    };
}

export!(
    Object::Endpoint,
    HcnEnumerateEndpoints,
    HcnOpenEndpoint,
    HcnQueryEndpointProperties,
    HcnModifyEndpoint,
    HcnCloseEndpoint,
    HcnDeleteEndpoint
);
export!(
    Object::Network,
    HcnEnumerateNetworks,
    HcnOpenNetwork,
    HcnQueryNetworkProperties,
    HcnModifyNetwork,
    HcnCloseNetwork,
    HcnDeleteNetwork
);
export!(
    Object::Namespace,
    HcnEnumerateNamespaces,
    HcnOpenNamespace,
    HcnQueryNamespaceProperties,
    HcnModifyNamespace,
    HcnCloseNamespace,
    HcnDeleteNamespace
);
export!(
    Object::LoadBalancer,
    HcnEnumerateLoadBalancers,
    HcnOpenLoadBalancer,
    HcnQueryLoadBalancerProperties,
    HcnModifyLoadBalancer,
    HcnCloseLoadBalancer,
    HcnDeleteLoadBalancer
);

#[unsafe(no_mangle)]
unsafe extern "system" fn HcnCreateNetwork(
    id: *const GUID,
    settings: PCWSTR,
    handle: *mut *mut c_void,
    error: *mut PWSTR,
) -> HRESULT {
    // SAFETY: the caller keeps to the contract at the top of this file.
    unsafe {
        finish_with_handle(
            create(Object::Network, Target::All, id.as_ref(), read(settings)),
            handle,
            error,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "system" fn HcnCreateEndpoint(
    network: *const c_void,
    id: *const GUID,
    settings: PCWSTR,
    handle: *mut *mut c_void,
    error: *mut PWSTR,
) -> HRESULT {
    let target = Target::Handle(network.addr());
    // SAFETY: as above.
    unsafe {
        finish_with_handle(
            create(Object::Endpoint, target, id.as_ref(), read(settings)),
            handle,
            error,
        )
    }
}

/// On Windows this is in `vmcompute.dll`, so a test gives the stand-in that name too.
#[unsafe(no_mangle)]
unsafe extern "system" fn HNSCall(method: PCWSTR, path: PCWSTR, _body: PCWSTR, reply: *mut PWSTR) -> HRESULT {
    let version = r#"{"Success":true,"Output":{"Major":15,"Minor":4}}"#;
    // SAFETY: as above.
    unsafe {
        assert_eq!(
            [read(method), read(path)],
            ["GET", "/globals/version"],
            "no other request is served"
        );
        finish(
            Returned {
                reply: Some(version.into()),
                ..Returned::default()
            },
            reply,
            ptr::null_mut(),
        )
    }
}

fn create(object: Object, target: Target, id: Option<&GUID>, settings: String) -> Returned {
    let is_nil = id.is_some_and(|id| spell(id).chars().all(|c| matches!(c, '0' | '-')));
    assert!(
        is_nil,
        "only the nil GUID is served, which leaves the choice to HNS"
    );
    call(Verb::Create, object, target, settings)
}

fn call(verb: Verb, object: Object, target: Target, input: String) -> Returned {
    LIBRARY
        .call(verb, object, target, input)
        .expect("the stand-in's journal can be read and written")
}

fn spell(guid: &GUID) -> String {
    let tail = u64::from_be_bytes(guid.data4);
    let high = tail >> 48;
    let low = tail & 0xffff_ffff_ffff;
    format!(
        "{:08x}-{:04x}-{:04x}-{high:04x}-{low:012x}",
        guid.data1, guid.data2, guid.data3
    )
}

/// # Safety
/// `text` is null, or ends in a NUL.
unsafe fn read(text: PCWSTR) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: nothing past the NUL is read.
    unsafe {
        let length = (0..).take_while(|&index| *text.add(index) != 0).count();
        String::from_utf16_lossy(slice::from_raw_parts(text, length))
    }
}

/// # Safety
/// `handle` and `error` are null, or can be written.
unsafe fn finish_with_handle(returned: Returned, handle: *mut *mut c_void, error: *mut PWSTR) -> HRESULT {
    // SAFETY: the caller vouches for both.
    unsafe {
        if let (Some(out), Some(number)) = (handle.as_mut(), returned.handle) {
            *out = ptr::without_provenance_mut(number);
        }
        finish(returned, ptr::null_mut(), error)
    }
}

/// An out-parameter with nothing to hold is left as it was, since Windows does not promise to clear it.
///
/// # Safety
/// `reply` and `error` are null, or can be written.
unsafe fn finish(returned: Returned, reply: *mut PWSTR, error: *mut PWSTR) -> HRESULT {
    for (text, out) in [(returned.reply, reply), (returned.error_record, error)] {
        let Some(text) = text.filter(|_| !out.is_null()) else {
            continue;
        };
        let units: Vec<u16> = text.encode_utf16().chain([0]).collect();
        // SAFETY: the allocation is checked and as long as `units`, and `out` is not null.
        unsafe {
            let copy = CoTaskMemAlloc(size_of_val(units.as_slice())).cast::<u16>();
            assert!(!copy.is_null(), "out of memory");
            copy.copy_from_nonoverlapping(units.as_ptr(), units.len());
            out.write(copy);
        }
    }
    returned.hresult.cast_signed()
}
