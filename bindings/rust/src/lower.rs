//! Turns the safe structs into the ABI's.

use crate::{Error, Result};
use std::{any::Any, ffi::c_int, fmt, rc::Rc};

/// Whose memory a tensor is in, or a call works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Host,
    Gpu(usize),
}

impl fmt::Display for Space {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(formatter, "host memory"),
            Self::Gpu(device) => write!(formatter, "the memory of GPU {device}"),
        }
    }
}

/// Owns the structs that lowered ones point to, so it must outlive the call that takes those.
pub struct Frame {
    pub space: Space,
    kept: Vec<Rc<dyn Any>>, // moving a Box would invalidate the pointers to its contents
}

impl Frame {
    pub fn new(space: Space) -> Self {
        let kept = Vec::new();
        Self { space, kept }
    }

    pub fn lower<Raw>(&mut self, args: &impl Lower<Raw>) -> Result<Raw> {
        args.lower(self, "args")
    }

    pub fn keep<T: 'static>(&mut self, values: Vec<T>) -> *const T {
        if values.is_empty() {
            return std::ptr::null();
        }
        let first = values.as_ptr();
        self.kept.push(Rc::new(values));
        first
    }
}

pub trait Lower<Raw> {
    fn lower(&self, frame: &mut Frame, name: &str) -> Result<Raw>;
}

impl Lower<usize> for usize {
    fn lower(&self, _: &mut Frame, _: &str) -> Result<usize> {
        Ok(*self)
    }
}

impl Lower<f32> for f32 {
    fn lower(&self, _: &mut Frame, _: &str) -> Result<f32> {
        Ok(*self)
    }
}

impl Lower<c_int> for usize {
    fn lower(&self, _: &mut Frame, name: &str) -> Result<c_int> {
        let refusal = |_| Error::invalid(format!("{name} is {self}, but must be below 2^31"));
        c_int::try_from(*self).map_err(refusal)
    }
}

impl<Raw, T: Lower<*const Raw>> Lower<*const Raw> for Option<T> {
    fn lower(&self, frame: &mut Frame, name: &str) -> Result<*const Raw> {
        self.as_ref()
            .map_or(Ok(std::ptr::null()), |given| given.lower(frame, name))
    }
}

/// Declares the safe form of an ABI struct. `with` gives the raw fields that it lacks, so a field
/// that the header gains does not compile until it is handled.
macro_rules! mirror {
    (
        $(#[$attribute:meta])*
        $name:ident $(<$parameter:tt>)? $(where $lowered:ident: $bound:path)? => $raw:ident {
            $($(#[$note:meta])* $field:ident: $type:ty,)*
        }
        $(with |$this:pat_param| { $($extra:ident: $value:expr),* })?
    ) => {
        $(#[$attribute])*
        #[doc = concat!("\n\nSee `", stringify!($raw), "` in the header.")]
        #[derive(Debug, Default)]
        pub struct $name $(<$parameter>)? {
            $($(#[$note])* pub $field: $type,)*
        }

        const _: () = {
            use $crate::{Result, lower::{Frame, Lower}, sys::$raw as Raw};

            impl $(<$parameter>)? Lower<Raw> for $name $(<$parameter>)? $(where $lowered: $bound)? {
                fn lower(&self, frame: &mut Frame, _: &str) -> Result<Raw> {
                    $(let $this = self;)?
                    Ok(Raw {
                        struct_size: size_of::<Raw>(),
                        $($field: self.$field.lower(
                            frame,
                            concat!(stringify!($name), ".", stringify!($field)),
                        )?,)*
                        $($($extra: $value,)*)?
                    })
                }
            }

            impl $(<$parameter>)? Lower<*const Raw> for $name $(<$parameter>)?
            $(where $lowered: $bound)? {
                fn lower(&self, frame: &mut Frame, _: &str) -> Result<*const Raw> {
                    let raw: Raw = frame.lower(self)?;
                    Ok(frame.keep(vec![raw]))
                }
            }
        };
    };
}

/// Enums with the values of the header's constants.
macro_rules! enums {
    ($(
        $(#[$attribute:meta])*
        $name:ident { $($(#[$default:meta])? $variant:ident = $constant:ident,)* }
    )*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $(#[$attribute])*
        #[non_exhaustive]
        #[repr(i32)]
        pub enum $name {
            $(
                #[doc = concat!("`", stringify!($constant), "`")]
                $(#[$default])?
                $variant = $crate::sys::$constant,
            )*
        }

        impl $name {
            pub fn from_raw(value: std::ffi::c_int) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|&variant| variant as i32 == value)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            /// From the header's name for it, which `moekern inspect --json` gives.
            fn from_str(name: &str) -> $crate::Result<Self> {
                match name {
                    $(stringify!($constant) => Ok(Self::$variant),)*
                    _ => Err($crate::Error::invalid(format!(
                        "the name is {name:?}, but must be one of {}",
                        [$(stringify!($constant)),*].join(", ")
                    ))),
                }
            }
        }

        impl $crate::lower::Lower<i32> for $name {
            fn lower(&self, _: &mut $crate::lower::Frame, _: &str) -> $crate::Result<i32> {
                Ok(*self as i32)
            }
        }
    )*};
}
