//! Opens the library with the system's loader.

use super::Functions;
use crate::{Error, Result, Status};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

#[link(name = "dl")]
unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *mut c_char;
}
const RTLD_NOW: c_int = 2;

pub unsafe fn open(path: &CStr) -> Result<Functions> {
    // SAFETY: the caller vouches for the file, which is never closed.
    unsafe { Functions::find(or_loader_error(dlopen(path.as_ptr(), RTLD_NOW))?) }
}

pub unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Result<F> {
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
