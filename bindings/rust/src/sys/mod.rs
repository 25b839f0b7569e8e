//! The whole C ABI under its own names. `moekern.h` is its manual.
//!
//! Call it through [`functions`], or with the feature `link` on Linux also directly.
#![allow(non_camel_case_types)]

use crate::{Error, Result};
use std::ffi::CStr;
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
        #[cfg(all(feature = "link", target_os = "linux"))]
        unsafe extern "C" {
            $(pub fn $name($($argument: $type),*) -> $result;)*
        }

        /// Every function of the library.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl Functions {
            #[cfg(all(feature = "link", target_os = "linux"))]
            pub(super) const LINKED: Self = Self { $($name),* };

            #[cfg(target_os = "linux")]
            pub(super) unsafe fn find(library: *mut c_void) -> crate::Result<Self> {
                use super::loader::symbol;
                // SAFETY: the caller vouches that these symbols are the header's.
                unsafe {
                    Ok(Self { $($name: symbol(library, concat!(stringify!($name), "\0"))?),* })
                }
            }
        }
    };
}

#[rustfmt::skip]
mod declarations;
pub use declarations::*;

#[cfg(target_os = "linux")]
mod loader;
#[cfg(target_os = "linux")]
use loader::open;

#[cfg(not(target_os = "linux"))]
unsafe fn open(_: &CStr) -> Result<Functions> {
    let message = "the moekern library runs only on Linux";
    Err(Error::new(crate::Status::Unavailable, message.into()))
}

// One library for the process, so that no handle can reach a copy that did not make it.
#[cfg(not(all(feature = "link", target_os = "linux")))]
static LIBRARY: OnceLock<Functions> = OnceLock::new();
#[cfg(all(feature = "link", target_os = "linux"))]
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
