// Generated from moekern.h by ./dev declarations. Do not edit.
//! The header's constants, which it explains. Defaults are zero there.

enums! {
    /// Status is the kind of a failure.
    Status {
        InvalidArgument = MOEKERN_STATUS_INVALID_ARGUMENT,
        InvalidHandle = MOEKERN_STATUS_INVALID_HANDLE,
        Unsupported = MOEKERN_STATUS_UNSUPPORTED,
        Unavailable = MOEKERN_STATUS_UNAVAILABLE,
        OutOfMemory = MOEKERN_STATUS_OUT_OF_MEMORY,
        DeviceError = MOEKERN_STATUS_DEVICE_ERROR,
        Internal = MOEKERN_STATUS_INTERNAL,
        CapacityExceeded = MOEKERN_STATUS_CAPACITY_EXCEEDED,
        PeerFailed = MOEKERN_STATUS_PEER_FAILED,
    }
    /// DType is the type of a tensor's elements.
    DType {
        F32 = MOEKERN_DTYPE_F32,
        Bf16 = MOEKERN_DTYPE_BF16,
        F16 = MOEKERN_DTYPE_F16,
        F8E4M3 = MOEKERN_DTYPE_F8_E4M3,
        I32 = MOEKERN_DTYPE_I32,
        I64 = MOEKERN_DTYPE_I64,
        U32 = MOEKERN_DTYPE_U32,
        U8 = MOEKERN_DTYPE_U8,
        F8E8M0 = MOEKERN_DTYPE_F8_E8M0,
        I8 = MOEKERN_DTYPE_I8,
    }
    /// Encoding says how a matrix's tensors give its weights.
    #[derive(Default)]
    Encoding {
        #[default] Plain = MOEKERN_ENCODING_PLAIN,
        Scaled = MOEKERN_ENCODING_SCALED,
        Mxfp4 = MOEKERN_ENCODING_MXFP4,
        Nvfp4 = MOEKERN_ENCODING_NVFP4,
        Int4 = MOEKERN_ENCODING_INT4,
        Gptq = MOEKERN_ENCODING_GPTQ,
        GptqV2 = MOEKERN_ENCODING_GPTQ_V2,
        Awq = MOEKERN_ENCODING_AWQ,
        Lossless = MOEKERN_ENCODING_LOSSLESS,
        Int8 = MOEKERN_ENCODING_INT8,
        Mxfp8 = MOEKERN_ENCODING_MXFP8,
        GgufQ4_0 = MOEKERN_ENCODING_GGUF_Q4_0,
        GgufQ4_1 = MOEKERN_ENCODING_GGUF_Q4_1,
        GgufQ5_0 = MOEKERN_ENCODING_GGUF_Q5_0,
        GgufQ5_1 = MOEKERN_ENCODING_GGUF_Q5_1,
        GgufQ8_0 = MOEKERN_ENCODING_GGUF_Q8_0,
        GgufQ2K = MOEKERN_ENCODING_GGUF_Q2_K,
        GgufQ3K = MOEKERN_ENCODING_GGUF_Q3_K,
        GgufQ4K = MOEKERN_ENCODING_GGUF_Q4_K,
        GgufQ5K = MOEKERN_ENCODING_GGUF_Q5_K,
        GgufQ6K = MOEKERN_ENCODING_GGUF_Q6_K,
        GgufIq4Nl = MOEKERN_ENCODING_GGUF_IQ4_NL,
        GgufIq4Xs = MOEKERN_ENCODING_GGUF_IQ4_XS,
        GgufMxfp4 = MOEKERN_ENCODING_GGUF_MXFP4,
    }
    /// Contents says whether earlier work may still write a matrix.
    #[derive(Default)]
    Contents {
        #[default] InOrder = MOEKERN_CONTENTS_IN_ORDER,
        Settled = MOEKERN_CONTENTS_SETTLED,
    }
    /// Quantization says how activations meet scaled weights.
    #[derive(Default)]
    Quantization {
        #[default] Groups = MOEKERN_QUANTIZATION_GROUPS,
        PowerOfTwo = MOEKERN_QUANTIZATION_POWER_OF_TWO,
        Tokens = MOEKERN_QUANTIZATION_TOKENS,
        None = MOEKERN_QUANTIZATION_NONE,
    }
    /// ActivationFunction is the non-linearity of an activation.
    #[derive(Default)]
    ActivationFunction {
        #[default] Silu = MOEKERN_ACTIVATION_SILU,
        GeluTanh = MOEKERN_ACTIVATION_GELU_TANH,
        Gelu = MOEKERN_ACTIVATION_GELU,
        Relu = MOEKERN_ACTIVATION_RELU,
        Relu2 = MOEKERN_ACTIVATION_RELU2,
        CappedSilu = MOEKERN_ACTIVATION_CAPPED_SILU,
    }
    /// NormWeights is one of MOEKERN_NORM_WEIGHTS_*.
    #[derive(Default)]
    NormWeights {
        #[default] After = MOEKERN_NORM_WEIGHTS_AFTER,
        Before = MOEKERN_NORM_WEIGHTS_BEFORE,
    }
    /// Backend is the kind of device.
    #[derive(Default)]
    Backend {
        #[default] Auto = MOEKERN_BACKEND_AUTO,
        Cpu = MOEKERN_BACKEND_CPU,
        Cuda = MOEKERN_BACKEND_CUDA,
    }
    /// Kernels chooses among a back end's kernels.
    #[derive(Default)]
    Kernels {
        #[default] Best = MOEKERN_KERNELS_BEST,
        Portable = MOEKERN_KERNELS_PORTABLE,
        Avx2 = MOEKERN_KERNELS_AVX2,
        Avx512 = MOEKERN_KERNELS_AVX512,
    }
    /// PDL switches programmatic dependent launch.
    #[derive(Default)]
    Pdl {
        #[default] On = MOEKERN_PDL_ON,
        Off = MOEKERN_PDL_OFF,
    }
    /// Pinning says whether a CPU context's threads keep to one processor each.
    #[derive(Default)]
    Pinning {
        #[default] Off = MOEKERN_PINNING_OFF,
        On = MOEKERN_PINNING_ON,
    }
    /// Score turns logits into scores.
    #[derive(Default)]
    Score {
        #[default] Softmax = MOEKERN_SCORE_SOFTMAX,
        Sigmoid = MOEKERN_SCORE_SIGMOID,
        SqrtSoftplus = MOEKERN_SCORE_SQRT_SOFTPLUS,
        Sparsemixer = MOEKERN_SCORE_SPARSEMIXER,
        Given = MOEKERN_SCORE_GIVEN,
    }
    /// GroupRank says how groups of experts compete.
    #[derive(Default)]
    GroupRank {
        #[default] Top2Sum = MOEKERN_GROUP_RANK_TOP2_SUM,
        Max = MOEKERN_GROUP_RANK_MAX,
    }
    /// Renormalize says what divides the winners' scores.
    #[derive(Default)]
    Renormalize {
        #[default] Sum = MOEKERN_RENORMALIZE_SUM,
        Off = MOEKERN_RENORMALIZE_OFF,
        Floored = MOEKERN_RENORMALIZE_FLOORED,
    }
    /// RankBy is one of MOEKERN_RANK_BY_*.
    #[derive(Default)]
    RankBy {
        #[default] Score = MOEKERN_RANK_BY_SCORE,
        Logit = MOEKERN_RANK_BY_LOGIT,
    }
    /// Ties says which of two equal experts wins.
    #[derive(Default)]
    Ties {
        #[default] Lower = MOEKERN_TIES_LOWER,
        Higher = MOEKERN_TIES_HIGHER,
    }
    /// Weighting says where a route's weight applies.
    #[derive(Default)]
    Weighting {
        #[default] Output = MOEKERN_WEIGHTING_OUTPUT,
        Input = MOEKERN_WEIGHTING_INPUT,
    }
    /// Tail fills an alignment's unused blocks.
    #[derive(Default)]
    Tail {
        #[default] MinusOne = MOEKERN_TAIL_MINUS_ONE,
        Zero = MOEKERN_TAIL_ZERO,
    }
    /// MapMode says when an alignment applies its expert map.
    #[derive(Default)]
    MapMode {
        #[default] Blocks = MOEKERN_MAP_BLOCKS,
        Ids = MOEKERN_MAP_IDS,
    }
    /// WeightOrder says whether a GEMM's route weights multiply its bias too.
    #[derive(Default)]
    WeightOrder {
        #[default] BeforeBias = MOEKERN_WEIGHT_BEFORE_BIAS,
        AfterBias = MOEKERN_WEIGHT_AFTER_BIAS,
    }
    /// ExchangeMode says which rows come back from other ranks.
    #[derive(Default)]
    ExchangeMode {
        #[default] Exact = MOEKERN_EXCHANGE_EXACT,
        Lean = MOEKERN_EXCHANGE_LEAN,
    }
    /// Counts says whether an exchange's messages are padded.
    #[derive(Default)]
    Counts {
        #[default] Fixed = MOEKERN_COUNTS_FIXED,
        Exact = MOEKERN_COUNTS_EXACT,
    }
    /// Layout is that of a repack's source.
    #[derive(Default)]
    Layout {
        #[default] Transposed = MOEKERN_LAYOUT_TRANSPOSED,
    }
    /// BalancePolicy is the search that the load balancer makes.
    #[derive(Default)]
    BalancePolicy {
        #[default] Eplb = MOEKERN_BALANCE_EPLB,
        Refined = MOEKERN_BALANCE_REFINED,
    }
}
