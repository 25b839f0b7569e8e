//! The layer's stages after routing, one by one.

use crate::{
    Activation, Context, MapMode, Matrix, Quantization, Result, Stream, Tail, Tensor, TensorMut,
    WeightOrder, Workspace, sys,
};

mirror! {
    /// Routes sorted by expert: of [`TensorMut`] to be written, of [`Tensor`] to be read.
    #[derive(Clone, Copy)]
    Alignment<T> where T: crate::lower::Lower<sys::moekern_tensor> => moekern_alignment {
        sorted_ids: T,
        block_experts: T,
        padded_count: T,
        block_size: usize,
    }
}

mirror! {
    AlignArgs<'a> => moekern_align_args {
        ids: Tensor<'a>,
        experts: usize,
        alignment: Alignment<TensorMut<'a>>,
        expert_map: Tensor<'a>,
        map_mode: MapMode,
        tail: Tail,
        counts: Tensor<'a>,
        capacity: usize,
    }
}

mirror! {
    QuantizeArgs<'a> => moekern_quantize_args {
        input: Tensor<'a>,
        output: TensorMut<'a>,
        scales: TensorMut<'a>,
        scale: Tensor<'a>,
        quantization: Quantization,
    }
    with |_| { reserved: 0 }
}

mirror! {
    GemmArgs<'a> => moekern_gemm_args {
        matrix: Matrix<'a>,
        up: Option<Matrix<'a>>,
        alignment: Alignment<Tensor<'a>>,
        input: Tensor<'a>,
        input_scales: Tensor<'a>,
        output: TensorMut<'a>,
        output_scales: TensorMut<'a>,
        routes_per_row: usize,
        activation: Option<Activation>,
        input_scale: Tensor<'a>,
        output_scale: Tensor<'a>,
        route_weights: Tensor<'a>,
        quantization: Quantization,
        weight_order: WeightOrder,
    }
}

mirror! {
    CombineArgs<'a> => moekern_combine_args {
        input: Tensor<'a>,
        weights: Tensor<'a>,
        ids: Tensor<'a>,
        experts: usize,
        output: TensorMut<'a>,
        identity_experts: usize,
        identity_input: Tensor<'a>,
        shared: Tensor<'a>,
        shared_weights: Tensor<'a>,
    }
}

mirror! {
    LinearArgs<'a> => moekern_linear_args {
        matrix: Matrix<'a>,
        up: Option<Matrix<'a>>,
        activation: Option<Activation>,
        input: Tensor<'a>,
        input_scale: Tensor<'a>,
        output: TensorMut<'a>,
        output_scale: Tensor<'a>,
        positions: Tensor<'a>,
        scaled_columns: usize,
        position_period: usize,
        position_scale: f32,
    }
    with |_| { reserved: 0 }
}

impl Context {
    /// The shortest `sorted_ids` and `block_experts` that [`Workspace::align`] accepts.
    pub fn align_lengths(&self, args: &AlignArgs) -> Result<(usize, usize)> {
        // SAFETY: see `ask`.
        self.ask(args, |raw, (sorted, blocks): &mut (usize, usize)| unsafe {
            call!(moekern_align_lengths(raw, sorted, blocks))
        })
    }

    pub fn align_scratch_size(&self, args: &AlignArgs) -> Result<usize> {
        // SAFETY: see `ask`.
        self.ask(args, |raw, bytes| unsafe {
            call!(moekern_align_scratch_size(self.as_raw(), raw, bytes))
        })
    }

    pub fn gemm_scratch_size(&self, args: &GemmArgs) -> Result<usize> {
        // SAFETY: see `ask`.
        self.ask(args, |raw, bytes| unsafe {
            call!(moekern_gemm_scratch_size(self.as_raw(), raw, bytes))
        })
    }

    /// Turns rows into e4m3.
    pub fn quantize(&self, args: QuantizeArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_quantize(self.as_raw(), raw, stream))
        })
    }

    /// The weighted sum of each token's routes.
    pub fn combine(&self, args: CombineArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_combine(self.as_raw(), raw, stream))
        })
    }

    /// A dense GEMM, for routers and for few tokens.
    pub fn linear(&self, args: LinearArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_linear(self.as_raw(), raw, stream))
        })
    }
}

impl Workspace {
    /// Sorts routes by expert.
    pub fn align(&mut self, args: AlignArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.context.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_align(self.handle, raw, stream))
        })
    }

    /// Multiplies each route's row by its expert's matrix.
    pub fn gemm(&mut self, args: GemmArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.context.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_gemm(self.handle, raw, stream))
        })
    }
}
