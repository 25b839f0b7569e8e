use crate::{Status, sys};
use std::ffi::{CStr, c_char, c_int};
use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// A status, and a message that names the argument, its value and the rule it broke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub status: Status,
    pub message: String,
}

impl Error {
    pub(crate) fn new(status: Status, message: String) -> Self {
        Self { status, message }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(Status::InvalidArgument, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Status {
    /// The library's words for it, such as "invalid argument".
    pub fn name(self) -> Result<String> {
        // SAFETY: it gives a static string for any number.
        let name =
            unsafe { CStr::from_ptr((sys::functions()?.moekern_status_name)(self as c_int)) };
        Ok(name.to_string_lossy().into_owned())
    }
}

pub(crate) fn text(characters: &[c_char]) -> String {
    let bytes = characters.iter().map(|c| c.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into_owned()
}

pub(crate) fn checked(
    call: impl FnOnce(&sys::Functions, *mut sys::moekern_error) -> c_int,
) -> Result<()> {
    let mut error = sys::moekern_error::default();
    match call(sys::functions()?, &mut error) {
        sys::MOEKERN_STATUS_OK => Ok(()),
        code => {
            let status = Status::from_raw(code).unwrap_or(Status::Internal);
            Err(Error::new(status, text(&error.message)))
        }
    }
}

/// Calls a fallible function of the library, whose last argument it supplies.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::error::checked(|functions, error| (functions.$name)($($argument,)* error))
    };
}
