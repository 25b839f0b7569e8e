use crate::lower::{Frame, Lower};
use crate::{
    ActivationFunction, Contents, Context, DType, Encoding, Layout, NormWeights, Quantization,
    Result, Stream, Tensor, TensorMut, sys,
};

mirror! {
    /// One weight matrix per expert.
    #[derive(Clone, Copy)]
    Matrix<'a> => moekern_matrix {
        values: Tensor<'a>,
        scales: Tensor<'a>,
        block_rows: usize,
        block_cols: usize,
        encoding: Encoding,
        contents: Contents,
        bias: Tensor<'a>,
        first_row: usize,
        first_col: usize,
        zero_points: Tensor<'a>,
        global_scales: Tensor<'a>,
        packed: Tensor<'a>,
        input_dtype: Option<DType>,
    }
    with |_| { reserved: 0 }
}

impl<'a> From<Tensor<'a>> for Matrix<'a> {
    /// Plain weights.
    fn from(values: Tensor<'a>) -> Self {
        Self {
            values,
            ..Self::default()
        }
    }
}

mirror! {
    /// The default is SwiGLU.
    #[derive(Clone, Copy)]
    Activation => moekern_activation {
        function: ActivationFunction,
        limit: f32,
        alpha: f32,
        up_offset: f32,
        softcap: f32,
        up_softcap: f32,
    }
}

mirror! {
    /// An RMS norm.
    #[derive(Clone, Copy)]
    Norm<'a> => moekern_norm {
        weights: Tensor<'a>,
        epsilon: f32,
        order: NormWeights,
    }
}

mirror! {
    /// Experts of one width and format.
    #[derive(Clone, Copy)]
    Bank<'a> => moekern_bank {
        gate: Option<Matrix<'a>>,
        up: Matrix<'a>,
        down: Matrix<'a>,
        activation: Activation,
        input_scale: Tensor<'a>,
        down_input_scale: Tensor<'a>,
        quantization: Quantization,
        norm: Option<Norm<'a>>,
    }
    with |_| { reserved: 0 }
}

impl Lower<*const *const sys::moekern_bank> for Vec<Bank<'_>> {
    fn lower(&self, frame: &mut Frame, _: &str) -> Result<*const *const sys::moekern_bank> {
        let banks = self.iter().map(|bank| frame.lower(bank));
        let banks = banks.collect::<Result<_>>()?;
        Ok(frame.keep(banks))
    }
}

mirror! {
    RepackArgs<'a> => moekern_repack_args {
        source: Tensor<'a>,
        destination: TensorMut<'a>,
        layout: Layout,
    }
    with |_| { reserved: 0 }
}

impl Context {
    /// The bytes that [`Context::pack`] writes for one expert; for lossless weights, the least.
    pub fn pack_size(&self, matrix: &Matrix) -> Result<usize> {
        // SAFETY: see `ask`.
        self.ask(matrix, |raw, bytes| unsafe {
            call!(moekern_pack_size(self.as_raw(), raw, bytes))
        })
    }

    /// Writes the bytes that each expert needs to `bytes`, i64 `[E]`.
    pub fn pack_measure(&self, matrix: &Matrix, bytes: TensorMut, stream: Stream) -> Result<()> {
        let bytes: sys::moekern_tensor = bytes.lower(&mut Frame::new(self.space()), "bytes")?;
        // SAFETY: see `submit`. `bytes` is borrowed as long as `matrix` is, and is ours alone.
        self.submit(*matrix, stream, |raw, stream| unsafe {
            call!(moekern_pack_measure(self.as_raw(), raw, &bytes, stream))
        })
    }

    /// Writes a matrix to `packed`, which is then that field for other calls.
    pub fn pack(&self, matrix: &Matrix, packed: TensorMut, stream: Stream) -> Result<()> {
        let matrix = Matrix {
            packed: packed.as_tensor(),
            ..*matrix
        };
        // SAFETY: see `submit`. What it writes is ours alone.
        self.submit(matrix, stream, |raw, stream| unsafe {
            call!(moekern_pack(self.as_raw(), raw, stream))
        })
    }

    /// Copies weights into the layout of a [`Matrix`].
    pub fn repack(&self, args: RepackArgs, stream: Stream) -> Result<()> {
        // SAFETY: see `submit`.
        self.submit(args, stream, |raw, stream| unsafe {
            call!(moekern_repack(self.as_raw(), raw, stream))
        })
    }
}
