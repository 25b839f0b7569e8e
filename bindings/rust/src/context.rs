use crate::error::text;
use crate::lower::{Frame, Lower, Space};
use crate::{Backend, Error, Kernels, Pdl, Pinning, Result, Status, sys};
use std::{ffi::c_void, ptr, sync::Arc, thread};

/// Where one call's work goes, and whether the call waits for it.
#[derive(Debug)]
pub struct Stream(Option<*mut c_void>);

impl Stream {
    /// The call returns when its work is done. On CUDA that runs in the per-thread default stream.
    pub const BLOCKING: Self = Self(None);

    /// The one call that takes this only enqueues, in a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// It must be a live stream of the call's CUDA context, or null. The call's borrows end when
    /// it returns, so the caller must uphold them until the work, and every replay of a graph that
    /// captured it, is done. Until then its tensors, weights and handles must not be dropped, nor
    /// its workspace resized, and conflicting uses of them, its workspace's and exchange's
    /// included, must be ordered after it.
    pub unsafe fn from_raw<T>(stream: *mut T) -> Self {
        Self(Some(stream.cast()))
    }

    pub(crate) fn is_blocking(&self) -> bool {
        self.0.is_none()
    }
}

mirror! {
    #[derive(Clone, Copy)]
    ContextOptions => moekern_context_options {
        backend: Backend,
        kernels: Kernels,
        threads: usize,
        device: usize,
        pdl: Pdl,
        max_sms: usize,
        pinning: Pinning,
    }
    with |_| { reserved: 0 }
}

/// See `moekern_library_info` in the header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// Those that this crate knows.
    pub backends: Vec<Backend>,
    pub cuda_version: usize,
    pub driver_version: usize,
    pub gpus: usize,
    pub gpu_architectures: Vec<String>,
}

/// What the library holds, and what it finds on this machine. It makes no context.
pub fn describe_library() -> Result<LibraryInfo> {
    let mut info = sys::moekern_library_info {
        struct_size: size_of::<sys::moekern_library_info>(),
        ..Default::default()
    };
    // SAFETY: the pointer is to a local.
    unsafe { call!(moekern_library_describe(&mut info)) }?;
    let built = (0..31).filter(|bit| info.backends >> bit & 1 != 0);
    let architectures = text(&info.gpu_architectures);
    Ok(LibraryInfo {
        backends: built.filter_map(Backend::from_raw).collect(),
        cuda_version: info.cuda_version as usize,
        driver_version: info.driver_version as usize,
        gpus: info.gpus as usize,
        gpu_architectures: architectures.split_whitespace().map(Into::into).collect(),
    })
}

/// See `moekern_context_info` in the header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContextInfo {
    pub backend: Backend,
    pub device: usize,
    pub sm_version: usize,
    pub workers: usize,
    pub name: String,
    pub kernels: String,
}

#[derive(Debug)]
struct Handle(sys::moekern_context);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { call!(moekern_context_destroy(self.0)) };
    }
}

/// The CPU, or one GPU. Clones share it, and so does all that is made from it.
#[derive(Clone, Debug)]
pub struct Context(Arc<(Handle, ContextInfo)>);

impl Context {
    /// On CUDA it binds the device's primary context, which is cudarc's by default.
    pub fn new(options: ContextOptions) -> Result<Self> {
        // SAFETY: it runs where no GPU is used, or on a new thread, which has no CUDA context.
        let create = move || unsafe { Self::in_current_cuda_context(options) };
        if options.backend == Backend::Cpu || describe_library()?.gpus == 0 {
            return create();
        }
        let thread = thread::Builder::new().spawn(create).map_err(|reason| {
            Error::new(
                Status::OutOfMemory,
                format!("cannot start a thread: {reason}"),
            )
        })?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Binds this thread's current CUDA context, if it has one on that device.
    ///
    /// # Safety
    /// That CUDA context must outlive this one, and all that is made from it.
    pub unsafe fn in_current_cuda_context(options: ContextOptions) -> Result<Self> {
        let options = Frame::new(Space::Host).lower(&options)?;
        let mut handle = Handle(Default::default());
        let mut info = sys::moekern_context_info {
            struct_size: size_of::<sys::moekern_context_info>(),
            ..Default::default()
        };
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(moekern_context_create(&options, &mut handle.0))?;
            call!(moekern_context_describe(handle.0, &mut info))?;
        }
        let backend = Backend::from_raw(info.backend).ok_or_else(|| {
            let message = format!("the back end is {}, unknown to this crate", info.backend);
            Error::new(Status::Unsupported, message)
        })?;
        let info = ContextInfo {
            backend,
            device: info.device as usize,
            sm_version: info.sm_version as usize,
            workers: info.workers as usize,
            name: text(&info.name),
            kernels: text(&info.kernels),
        };
        Ok(Self(Arc::new((handle, info))))
    }

    pub fn info(&self) -> &ContextInfo {
        &self.0.1
    }

    /// The handle, which stays this context's to destroy.
    pub fn as_raw(&self) -> sys::moekern_context {
        self.0.0.0
    }

    /// Blocks until the work in `stream` is done.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        let stream = self.raw_stream(&stream);
        // SAFETY: the stream is ours, or vouched for.
        unsafe { call!(moekern_context_synchronize(self.as_raw(), stream)) }
    }

    pub(crate) fn space(&self) -> Space {
        match self.info().backend {
            Backend::Cpu => Space::Host,
            _ => Space::Gpu(self.info().device),
        }
    }

    pub(crate) fn raw_stream(&self, stream: &Stream) -> *mut c_void {
        const CU_STREAM_PER_THREAD: usize = 2;
        stream.0.unwrap_or(match self.space() {
            Space::Host => ptr::null_mut(),
            Space::Gpu(_) => ptr::without_provenance_mut(CU_STREAM_PER_THREAD),
        })
    }

    /// The one way to start work. What `enqueue` gets lies in this context's memory, and stays
    /// borrowed until the work is done or the maker of `stream` has taken that duty over.
    pub(crate) fn submit<Raw>(
        &self,
        args: impl Lower<Raw>,
        stream: Stream,
        enqueue: impl FnOnce(&mut Raw, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        let mut frame = Frame::new(self.space());
        let enqueued = enqueue(&mut frame.lower(&args)?, self.raw_stream(&stream));
        if stream.is_blocking() {
            // Even after a failure, which may have come between two launches.
            return enqueued.and(self.synchronize(stream));
        }
        enqueued
    }

    /// Asks a question that touches no tensor's memory.
    pub(crate) fn ask<Raw, Answer: Default>(
        &self,
        args: &impl Lower<Raw>,
        question: impl FnOnce(&Raw, &mut Answer) -> Result<()>,
    ) -> Result<Answer> {
        let (mut frame, mut answer) = (Frame::new(self.space()), Answer::default());
        question(&frame.lower(args)?, &mut answer)?;
        Ok(answer)
    }
}
