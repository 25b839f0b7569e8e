use crate::error::text;
use crate::{
    Bank, Context, Error, Exchange, Matrix, Norm, Result, Routing, Stream, Tensor, TensorMut,
    TokenRouting, Weighting, Workspace, sys,
};
use std::{panic::RefUnwindSafe, ptr::NonNull};

mirror! {
    /// Projections around the routed experts.
    #[derive(Clone, Copy)]
    Latent<'w> => moekern_latent {
        input: Matrix<'w>,
        output: Matrix<'w>,
        input_norm: Option<Norm<'w>>,
        output_norm: Option<Norm<'w>>,
    }
}

mirror! {
    LayerOptions<'w> => moekern_layer_options {
        banks: Vec<Bank<'w>>,
        routing: Option<Routing<'w>>,
        router: Option<Matrix<'w>>,
        shared: Option<Bank<'w>>,
        shared_gate: Tensor<'w>,
        expert_map: Tensor<'w>,
        identity_experts: usize,
        weighting: Weighting,
        ranks: usize,
        latent: Option<Latent<'w>>,
    }
    with |options| { reserved: 0, bank_count: options.banks.len() }
}

mirror! {
    BatchLimits<'a> => moekern_batch_limits {
        tokens: usize,
        top_k: usize,
        exchange: Option<&'a Exchange>,
    }
}

mirror! {
    /// Give `logits`, or `ids` with `weights`, or neither if the layer has a router.
    LayerArgs<'a> => moekern_layer_args {
        input: Tensor<'a>,
        output: TensorMut<'a>,
        logits: Tensor<'a>,
        ids: Tensor<'a>,
        weights: Tensor<'a>,
        router_input: Tensor<'a>,
        input_scales: Tensor<'a>,
        token_routing: Option<TokenRouting<'a>>,
        exchange: Option<&'a mut Exchange>,
        chosen_ids: TensorMut<'a>,
        chosen_weights: TensorMut<'a>,
    }
}

/// A `Box` that may move while its contents are borrowed.
#[derive(Debug)]
struct Owned(NonNull<dyn Send + Sync>);

// SAFETY: so are its contents.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}
impl RefUnwindSafe for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and what borrowed it is gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A planned layer, which borrows its weights for `'w` or [owns](Layer::owning) them.
/// Threads may share it.
#[derive(Debug)]
pub struct Layer<'w> {
    context: Context,
    handle: sys::moekern_layer,
    load: TensorMut<'w>,
    weights: Option<Owned>,
}

impl Layer<'static> {
    /// A layer that keeps `weights`, such as buffers or a mapped file, and drops them with itself.
    /// `describe` makes its options from them. Layers share weights through an `Arc`.
    pub fn owning<W: Send + Sync + 'static>(
        context: &Context,
        weights: W,
        describe: impl for<'w> FnOnce(&'w mut W) -> Result<LayerOptions<'w>>,
    ) -> Result<Self> {
        let mut place = NonNull::from(Box::leak(Box::new(weights)));
        let owned = Owned(place);
        // SAFETY: `describe` cannot keep the borrow, so only the layer has it, and `owned` is
        // dropped after the layer's handle is destroyed.
        let mut layer = Self::new(context, describe(unsafe { place.as_mut() })?)?;
        layer.weights = Some(owned);
        Ok(layer)
    }
}

impl<'w> Layer<'w> {
    pub fn new(context: &Context, options: LayerOptions<'w>) -> Result<Self> {
        // SAFETY: see `ask`. The tensors that it keeps stay borrowed for 'w.
        let handle = context.ask(&options, |raw, handle| unsafe {
            call!(moekern_layer_create(context.as_raw(), raw, handle))
        })?;
        let load = options.routing.unwrap_or_default().load;
        Ok(Self {
            context: context.clone(),
            handle,
            load,
            weights: None,
        })
    }

    /// Fails as `new` would for these shapes and options. Tensors may be [`Tensor::shape_only`].
    pub fn check(context: &Context, options: &LayerOptions) -> Result<()> {
        // SAFETY: see `ask`.
        context.ask(options, |raw, ()| unsafe {
            call!(moekern_layer_check(context.as_raw(), raw))
        })
    }

    /// Scratch bytes that suffice for every run within `limits`.
    pub fn scratch_size(&self, limits: BatchLimits) -> Result<usize> {
        // SAFETY: see `ask`.
        self.context.ask(&limits, |raw, bytes| unsafe {
            call!(moekern_layer_scratch_size(self.handle, raw, bytes))
        })
    }

    /// The kernels that `run` would run for `args`, in order, as text for people.
    pub fn plan(&self, args: LayerArgs) -> Result<String> {
        let plan = self
            .context
            .ask(&args, |raw, plan: &mut sys::moekern_plan| {
                plan.struct_size = size_of_val(plan);
                // SAFETY: see `ask`.
                unsafe { call!(moekern_layer_plan(self.handle, raw, plan)) }
            })?;
        Ok(text(&plan.kernels))
    }

    pub fn run(&self, workspace: &mut Workspace, args: LayerArgs, stream: Stream) -> Result<()> {
        self.start(workspace, args, stream, |_| {})
    }

    /// Reads the input from `args.output`, and overwrites it. `args.input` must be absent.
    pub fn run_in_place(
        &self,
        workspace: &mut Workspace,
        args: LayerArgs,
        stream: Stream,
    ) -> Result<()> {
        if args.input.0.raw.dtype != sys::MOEKERN_DTYPE_NONE {
            return Err(Error::invalid(
                "args.input is given, but must be absent to run in place".into(),
            ));
        }
        self.start(workspace, args, stream, |raw| raw.input = raw.output)
    }

    /// The routing's `load`, to be read, summed or cleared between runs.
    pub fn load(&mut self) -> TensorMut<'_> {
        self.load.reborrow()
    }

    fn start(
        &self,
        workspace: &mut Workspace,
        mut args: LayerArgs,
        stream: Stream,
        adjust: fn(&mut sys::moekern_layer_args),
    ) -> Result<()> {
        let exchange = args.exchange.take();
        let blocks = stream.is_blocking();
        self.context.submit(args, stream, |raw, stream| {
            adjust(raw);
            raw.exchange = exchange.as_ref().map(|it| it.handle).unwrap_or_default();
            // SAFETY: see `submit`. The workspace and the exchange are ours alone, and runs add
            // to the load atomically.
            unsafe {
                call!(moekern_layer_run(
                    self.handle,
                    workspace.handle,
                    raw,
                    stream
                ))
            }
        })?;
        exchange.filter(|_| blocks).map_or(Ok(()), |it| it.status())
    }
}

impl Drop for Layer<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { call!(moekern_layer_destroy(self.handle)) };
    }
}
