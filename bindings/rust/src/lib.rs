//! The mixture-of-experts layer of LLM inference, on a CPU or an NVIDIA GPU.
//!
//! Structs and their fields have the names and meanings of those in `moekern.h`, which gives every
//! shape and rule. Their `Default` is the header's: zero, or an absent tensor.
//!
//! Safe calls return when their work is done. Work that is only enqueued, and memory that is not
//! a slice or a [`Buffer`], need `unsafe`: see [`Stream::from_raw`] and [`Tensor::from_raw`].
//!
//! The crate compiles on every platform. Where the library is missing or cannot run, calls give
//! [`Status::Unavailable`].

pub mod sys;

#[macro_use]
mod lower;
#[macro_use]
mod error;

mod balance;
mod context;
mod enums;
mod exchange;
mod layer;
mod memory;
mod routing;
mod stages;
mod tensor;
mod weights;

pub use {
    balance::*, context::*, enums::*, error::*, exchange::*, layer::*, memory::*, routing::*,
    stages::*, tensor::*, weights::*,
};

use std::{ffi::CString, path::Path};

/// Uses the library at `path`, in place of the one that the system's loader would find.
/// It is refused once a library is in use, which with the feature `link` or `vendored` is always.
///
/// # Safety
/// If the file exists it must be a build of libmoekern: loading runs its code.
pub unsafe fn load(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let text = CString::new(path.as_os_str().as_encoded_bytes())
        .map_err(|_| Error::invalid(format!("path is {path:?}, but must hold no NUL")))?;
    // SAFETY: the caller's promise.
    unsafe { sys::load(&text) }
}

/// The library's major, minor and patch numbers.
pub fn version() -> Result<(i32, i32, i32)> {
    // SAFETY: it takes no arguments.
    let number = unsafe { (sys::functions()?.moekern_version)() };
    Ok((number / 1_000_000, number / 1000 % 1000, number % 1000))
}

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
struct Misuse;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/ggml.md")]
struct GgmlManual;
