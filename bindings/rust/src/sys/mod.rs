//! The whole C ABI under its own names. `moekern.h` is its manual.
//!
//! Call it through [`functions`], or with the feature `link` also directly.
#![allow(non_camel_case_types)]

use crate::{Error, Result, Status};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

macro_rules! structure {
    ($name:ident { $($fields:tt)* }) => {
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        pub struct $name { $($fields)* }

        impl Default for $name {
            /// All zeros, `struct_size` included.
            fn default() -> Self {
                // SAFETY: it holds only numbers, raw pointers and optional functions.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[cfg(feature = "link")]
        #[link(name = "moekern")]
        unsafe extern "C" {
            $(pub fn $name($($argument: $type),*) -> $result;)*
        }

        /// Every function of the library.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl Functions {
            #[cfg(feature = "link")]
            pub(super) const LINKED: Self = Self { $($name),* };

            pub(super) unsafe fn find(library: *mut c_void) -> crate::Result<Self> {
                // SAFETY: the caller vouches that these symbols are the header's.
                unsafe {
                    Ok(Self { $($name: super::symbol(library, concat!(stringify!($name), "\0"))?),* })
                }
            }
        }
    };
}

#[rustfmt::skip]
mod declarations;
pub use declarations::*;

#[link(name = "dl")]
unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *mut c_char;
}
const RTLD_NOW: c_int = 2;

// One library for the process, so that no handle can reach a copy that did not make it.
#[cfg(not(feature = "link"))]
static LIBRARY: OnceLock<Functions> = OnceLock::new();
#[cfg(feature = "link")]
static LIBRARY: std::sync::LazyLock<OnceLock<Functions>> =
    std::sync::LazyLock::new(|| Functions::LINKED.into());

/// The library in use. If there is none yet, asks the system's loader for `libmoekern.so.0`.
pub fn functions() -> Result<&'static Functions> {
    match LIBRARY.get() {
        Some(functions) => Ok(functions),
        // SAFETY: this trusts the soname exactly as linking does.
        None => unsafe { open(c"libmoekern.so.0") }.map(|found| LIBRARY.get_or_init(|| found)),
    }
}

pub(crate) unsafe fn load(path: &CStr) -> Result<()> {
    // SAFETY: the caller vouches for the file.
    if LIBRARY.get().is_some() || LIBRARY.set(unsafe { open(path) }?).is_err() {
        return Err(Error::invalid(format!(
            "path is {path:?}, but a moekern library is in use already and cannot be replaced"
        )));
    }
    Ok(())
}

unsafe fn open(path: &CStr) -> Result<Functions> {
    // SAFETY: the caller vouches for the file, which is never closed.
    unsafe { Functions::find(or_loader_error(dlopen(path.as_ptr(), RTLD_NOW))?) }
}

unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Result<F> {
    // SAFETY: `name` ends with a NUL, and `F` is the type of that function.
    unsafe {
        let address = or_loader_error(dlsym(library, name.as_ptr().cast()))?;
        Ok(std::mem::transmute_copy(&address))
    }
}

fn or_loader_error(found: *mut c_void) -> Result<*mut c_void> {
    if !found.is_null() {
        return Ok(found);
    }
    // SAFETY: dlerror gives NULL, or a string that lasts until this thread calls the loader again.
    let reason = unsafe { NonNull::new(dlerror()).map(|text| CStr::from_ptr(text.as_ptr())) };
    let reason = reason.unwrap_or_default().to_string_lossy();
    let message = format!("cannot load the moekern library: {reason}");
    Err(Error::new(Status::Unavailable, message))
}
