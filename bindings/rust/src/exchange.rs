use crate::lower::{Frame, Lower};
use crate::sys::{self, moekern_exchange_card};
use crate::{CombineArgs, Context, Counts, DType, ExchangeMode, Result, Stream, Tensor, TensorMut};
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ops::Deref, ptr};

/// An all-to-all, under the rules of `moekern_all_to_all`: it returns 0 for success. A panic in
/// it fails the exchange.
pub type AllToAll = Box<dyn FnMut(&sys::moekern_transfer) -> c_int + Send>;

/// See `MOEKERN_TRANSPORT_*` in the header.
#[non_exhaustive]
pub enum Transport {
    PeerMemory,
    /// With an `ncclComm_t`, or null for the exchange to make its own.
    Nccl(*mut c_void),
    Callback(AllToAll),
}

mirror! {
    #[derive(Clone, Copy)]
    ExchangeOptions => moekern_exchange_options {
        rank: usize,
        ranks: usize,
        experts: usize,
        top_k: usize,
        hidden: usize,
        capacity: usize,
        route_capacity: usize,
        payload_scales: usize,
        /// Must be given.
        dtype: Option<DType>,
        payload: Option<DType>,
        mode: ExchangeMode,
        counts: Counts,
        timeout_ms: usize,
    }
    with |_| {
        transport: sys::MOEKERN_TRANSPORT_PEER_MEMORY,
        reserved: 0,
        nccl_comm: ptr::null_mut(),
        all_to_all: None,
        user: ptr::null_mut()
    }
}

impl Lower<c_int> for Option<DType> {
    fn lower(&self, _: &mut Frame, _: &str) -> Result<c_int> {
        Ok(self.map_or(sys::MOEKERN_DTYPE_NONE, |dtype| dtype as c_int))
    }
}

mirror! {
    DispatchArgs<'a> => moekern_dispatch_args {
        input: Tensor<'a>,
        input_scales: Tensor<'a>,
        ids: Tensor<'a>,
        weights: Tensor<'a>,
        received: TensorMut<'a>,
        received_scales: TensorMut<'a>,
        received_ids: TensorMut<'a>,
        received_weights: TensorMut<'a>,
        received_counts: TensorMut<'a>,
    }
}

mirror! {
    SumArgs<'a> => moekern_sum_args {
        input: Tensor<'a>,
        output: TensorMut<'a>,
    }
}

/// What the other ranks must know of one. Carry it to them by any means.
pub type Card = [u8; size_of::<moekern_exchange_card>()];

/// One rank's end of the traffic between experts on several devices. A blocking step also reports
/// the exchange's [`status`](Self::status).
#[derive(Debug)]
pub struct Exchange {
    context: Context,
    pub(crate) handle: sys::moekern_exchange,
    callback: *mut AllToAll, // owned, or null
}

// SAFETY: any thread may use the handle, and the callback is Send.
unsafe impl Send for Exchange {}
// SAFETY: only steps run the callback, and they take `&mut`.
unsafe impl Sync for Exchange {}

unsafe extern "C" fn relay(user: *mut c_void, transfer: *const sys::moekern_transfer) -> c_int {
    // SAFETY: `user` is the callback of the exchange that this thread is making a step of.
    let (callback, transfer) = unsafe { (&mut *user.cast::<AllToAll>(), &*transfer) };
    catch_unwind(AssertUnwindSafe(|| callback(transfer))).unwrap_or(-1)
}

impl Exchange {
    /// Allocates this rank's buffers. It waits for nobody.
    ///
    /// # Safety
    /// A communicator must be live and outlive the exchange. A callback that returns 0 must have
    /// delivered, or on CUDA enqueued, exactly what the peers sent.
    pub unsafe fn new(
        context: &Context,
        options: ExchangeOptions,
        transport: Transport,
    ) -> Result<(Self, Card)> {
        let mut raw: sys::moekern_exchange_options = Frame::new(context.space()).lower(&options)?;
        match transport {
            Transport::PeerMemory => {}
            Transport::Nccl(communicator) => {
                raw.transport = sys::MOEKERN_TRANSPORT_NCCL;
                raw.nccl_comm = communicator;
            }
            Transport::Callback(callback) => {
                raw.transport = sys::MOEKERN_TRANSPORT_CALLBACK;
                raw.all_to_all = Some(relay);
                raw.user = Box::into_raw(Box::new(callback)).cast();
            }
        }
        let mut exchange = Self {
            context: context.clone(),
            handle: Default::default(),
            callback: raw.user.cast(),
        };
        let mut card = moekern_exchange_card::default();
        // SAFETY: the caller's promise. A card is plain words.
        unsafe {
            call!(moekern_exchange_create(
                context.as_raw(),
                &raw,
                &mut exchange.handle,
                &mut card
            ))?;
            Ok((
                exchange,
                std::mem::transmute::<moekern_exchange_card, Card>(card),
            ))
        }
    }

    /// Connects all the ranks that this thread drives. `cards` has one for each rank, in order.
    ///
    /// # Safety
    /// The cards must be, unchanged, those of this set of ranks: they name memory to write to.
    pub unsafe fn connect(exchanges: &mut [&mut Self], cards: &[Card]) -> Result<()> {
        let own: Vec<_> = exchanges.iter().map(|exchange| exchange.handle).collect();
        // SAFETY: a card is plain words, and the caller vouches for them.
        unsafe {
            let aligned = |&card| std::mem::transmute::<Card, moekern_exchange_card>(card);
            let all: Vec<_> = cards.iter().map(aligned).collect();
            call!(moekern_exchange_connect(
                own.as_ptr(),
                own.len(),
                all.as_ptr(),
                all.len()
            ))
        }
    }

    /// The failure that the work done so far has met, if any. It never waits.
    pub fn status(&self) -> Result<()> {
        // SAFETY: it takes only the handle.
        unsafe { call!(moekern_exchange_status(self.handle)) }
    }

    /// Takes each token to the ranks that have its experts.
    pub fn dispatch(&mut self, args: DispatchArgs, stream: Stream) -> Result<()> {
        self.step(args, stream, sys::functions()?.moekern_exchange_dispatch)
    }

    /// Brings back and sums the results for the tokens of the last dispatch.
    pub fn combine(&mut self, args: CombineArgs, stream: Stream) -> Result<()> {
        self.step(args, stream, sys::functions()?.moekern_exchange_combine)
    }

    /// Gives every rank the sum of all ranks' counts.
    pub fn sum(&mut self, args: SumArgs, stream: Stream) -> Result<()> {
        self.step(args, stream, sys::functions()?.moekern_exchange_sum)
    }

    fn step<Raw>(&mut self, args: impl Lower<Raw>, stream: Stream, step: Step<Raw>) -> Result<()> {
        let blocks = stream.is_blocking();
        self.context.submit(args, stream, |raw, stream| {
            // SAFETY: see `submit`.
            crate::error::checked(|_, error| unsafe { step(self.handle, raw, stream, error) })
        })?;
        if blocks { self.status() } else { Ok(()) }
    }
}

type Step<Raw> = unsafe extern "C" fn(
    sys::moekern_exchange,
    *const Raw,
    *mut c_void,
    *mut sys::moekern_error,
) -> c_int;

impl<T: Deref<Target = Exchange>> Lower<sys::moekern_exchange> for Option<T> {
    fn lower(&self, _: &mut Frame, _: &str) -> Result<sys::moekern_exchange> {
        Ok(self.as_ref().map(|it| it.handle).unwrap_or_default())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of both, and no step runs once the handle is gone.
        unsafe {
            let _ = call!(moekern_exchange_destroy(self.handle));
            if !self.callback.is_null() {
                drop(Box::from_raw(self.callback));
            }
        }
    }
}
