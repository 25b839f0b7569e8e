use crate::lower::Space;
use crate::{Context, DType, Error, Result, Stream, Tensor, TensorMut, sys};
use std::{ffi::c_void, ptr};

mod sealed {
    use super::Space;

    /// Has no padding, and any bits are a value.
    pub trait Number: Copy {}

    pub trait Region {
        fn region(&self) -> (*const u8, usize, Space);
        fn region_mut(&mut self) -> (*mut u8, usize, Space);
    }
}
use sealed::{Number, Region};

/// What a tensor can borrow: a [`Buffer`], or a slice, array or `Vec` of `i8`, `u8`, `u16`,
/// `u32`, `i32`, `i64` or `f32`, and with the feature `half` of its `bf16` or `f16`. Other floats
/// go as their bits.
pub trait Memory: Region {}
impl<T: Region + ?Sized> Memory for T {}

impl Number for i8 {}
impl Number for u8 {}
impl Number for u16 {}
impl Number for u32 {}
impl Number for i32 {}
impl Number for i64 {}
impl Number for f32 {}
#[cfg(feature = "half")]
impl Number for half::bf16 {}
#[cfg(feature = "half")]
impl Number for half::f16 {}

macro_rules! host_memory {
    ($type:ty $(, $length:ident)?) => {
        impl<T: Number $(, const $length: usize)?> Region for $type {
            fn region(&self) -> (*const u8, usize, Space) {
                (self.as_ptr().cast(), size_of_val(&self[..]), Space::Host)
            }

            fn region_mut(&mut self) -> (*mut u8, usize, Space) {
                let bytes = size_of_val(&self[..]);
                (self.as_mut_ptr().cast(), bytes, Space::Host)
            }
        }
    };
}
host_memory!([T]);
host_memory!([T; N], N);
host_memory!(Vec<T>);

/// Memory of a context, aligned to 256 bytes.
#[derive(Debug)]
pub struct Buffer {
    context: Context,
    handle: sys::moekern_buffer,
    data: *mut c_void,
    bytes: usize,
}

// SAFETY: it owns its memory, which any thread may free.
unsafe impl Send for Buffer {}
// SAFETY: writing it takes `&mut`.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn uninitialised(context: &Context, bytes: usize) -> Result<Self> {
        let (mut handle, mut data) = (Default::default(), ptr::null_mut());
        let owner = context.as_raw();
        // SAFETY: the pointers are to locals.
        unsafe { call!(moekern_buffer_create(owner, bytes, &mut handle, &mut data)) }?;
        Ok(Self {
            context: context.clone(),
            handle,
            data,
            bytes,
        })
    }

    pub fn zeroed(context: &Context, bytes: usize) -> Result<Self> {
        const CHUNK: usize = 1 << 24;
        let mut buffer = Self::uninitialised(context, bytes)?;
        let zeros = vec![0u8; bytes.min(CHUNK)];
        for start in (0..bytes).step_by(CHUNK) {
            let shape = [CHUNK.min(bytes - start)];
            let part = all_of_mut(&mut buffer)?.view(start, &shape, &[])?;
            context.copy(
                part,
                Tensor::new(&zeros, DType::U8, &shape)?,
                Stream::BLOCKING,
            )?;
        }
        Ok(buffer)
    }

    pub fn from_slice(context: &Context, values: &[impl Number]) -> Result<Self> {
        let mut buffer = Self::uninitialised(context, size_of_val(values))?;
        buffer.write(values)?;
        Ok(buffer)
    }

    /// Overwrites its first bytes.
    pub fn write(&mut self, values: &[impl Number]) -> Result<()> {
        let context = self.context.clone();
        let first = TensorMut::new(self, DType::U8, &[size_of_val(values)])?;
        context.copy(first, all_of(values)?, Stream::BLOCKING)
    }

    /// Fills `values` from its first bytes.
    pub fn read(&self, values: &mut [impl Number]) -> Result<()> {
        let first = Tensor::new(self, DType::U8, &[size_of_val(values)])?;
        self.context
            .copy(all_of_mut(values)?, first, Stream::BLOCKING)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its `CUdeviceptr`, or on the CPU its address.
    pub fn address(&self) -> u64 {
        self.data as u64
    }
}

fn all_of(memory: &(impl Memory + ?Sized)) -> Result<Tensor<'_>> {
    Tensor::new(memory, DType::U8, &[memory.region().1])
}

fn all_of_mut(memory: &mut (impl Memory + ?Sized)) -> Result<TensorMut<'_>> {
    TensorMut::new(memory, DType::U8, &[memory.region().1])
}

impl Region for Buffer {
    fn region(&self) -> (*const u8, usize, Space) {
        (self.data.cast(), self.bytes, self.context.space())
    }

    fn region_mut(&mut self) -> (*mut u8, usize, Space) {
        (self.data.cast(), self.bytes, self.context.space())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more.
        let _ = unsafe { call!(moekern_buffer_destroy(self.handle)) };
    }
}

impl Context {
    /// Copies between dense tensors of equal bytes, each in host memory or this context's.
    /// It comes after the work in `stream`, and always blocks.
    pub fn copy(&self, destination: TensorMut, source: Tensor, stream: Stream) -> Result<()> {
        let (to, from) = (destination.0, source.0);
        for (name, view) in [("destination", to), ("source", from)] {
            let strides = view.raw.strides;
            let fault = match view.space {
                Some(space) if ![Space::Host, self.space()].contains(&space) => {
                    format!("is in {space}, but must be in host memory or the context's")
                }
                _ if strides.iter().any(|&stride| stride != 0) => {
                    format!("has strides {strides:?}, but must have none")
                }
                _ if view.bytes != to.bytes => {
                    format!(
                        "has {} bytes, but must have the destination's {}",
                        view.bytes, to.bytes
                    )
                }
                _ => continue,
            };
            return Err(Error::invalid(format!("{name} {fault}")));
        }
        let (context, stream) = (self.as_raw(), self.raw_stream(&stream));
        // SAFETY: both are borrowed, of that size and within this context's reach.
        unsafe {
            call!(moekern_context_copy(
                context,
                to.raw.data,
                from.raw.data,
                to.bytes,
                stream
            ))
        }
    }
}

/// Scratch memory for one call at a time. Layers and stages of its context may share it.
#[derive(Debug)]
pub struct Workspace {
    pub(crate) context: Context,
    pub(crate) handle: sys::moekern_workspace,
    scratch: Option<Buffer>,
}

fn workspace_options(address: u64, bytes: usize) -> sys::moekern_workspace_options {
    sys::moekern_workspace_options {
        struct_size: size_of::<sys::moekern_workspace_options>(),
        scratch: address as *mut c_void,
        scratch_bytes: bytes,
    }
}

impl Workspace {
    /// Allocates `bytes`: the largest `*scratch_size` of the work to be done.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let scratch = Buffer::uninitialised(context, bytes)?;
        // SAFETY: the workspace keeps the buffer, and shows it to nobody.
        let mut workspace = unsafe { Self::from_raw(context, scratch.address(), bytes) }?;
        workspace.scratch = Some(scratch);
        Ok(workspace)
    }

    /// Wraps the caller's memory, at a `CUdeviceptr` or on the CPU an address.
    ///
    /// # Safety
    /// It must be the context's memory, last until the workspace is dropped or given other
    /// memory, and be left alone until the work of each call is done.
    pub unsafe fn from_raw(context: &Context, address: u64, bytes: usize) -> Result<Self> {
        let options = workspace_options(address, bytes);
        let mut handle = Default::default();
        // SAFETY: the caller's promise.
        unsafe {
            call!(moekern_workspace_create(
                context.as_raw(),
                &options,
                &mut handle
            ))
        }?;
        Ok(Self {
            context: context.clone(),
            handle,
            scratch: None,
        })
    }

    /// Allocates `bytes` for later calls, and then frees what it had allocated before.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let scratch = Buffer::uninitialised(&self.context, bytes)?;
        // SAFETY: as in `new`.
        unsafe { self.rebind(scratch.address(), bytes) }?;
        self.scratch = Some(scratch);
        Ok(())
    }

    /// Gives later calls the caller's memory. It frees nothing, so enqueued work is undisturbed.
    ///
    /// # Safety
    /// As for [`Workspace::from_raw`].
    pub unsafe fn rebind(&mut self, address: u64, bytes: usize) -> Result<()> {
        let options = workspace_options(address, bytes);
        // SAFETY: the caller's promise.
        unsafe { call!(moekern_workspace_rebind(self.handle, &options)) }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { call!(moekern_workspace_destroy(self.handle)) };
    }
}
