// Code generated from moekern.h by ./dev declarations. DO NOT EDIT.

package moekern

// #include "abi.h"
import "C"

// Version is the header's: major * 1000000 + minor * 1000 + patch. StackBytes is what
// a call may need of its thread's stack, not the goroutine's. The rest are limits.
const (
	Version            = C.MOEKERN_VERSION
	MaxExperts         = C.MOEKERN_MAX_EXPERTS
	MaxTopK            = C.MOEKERN_MAX_TOP_K
	MaxTokens          = C.MOEKERN_MAX_TOKENS
	MaxWidth           = C.MOEKERN_MAX_WIDTH
	WidthMultiple      = C.MOEKERN_WIDTH_MULTIPLE
	MaxBlockSize       = C.MOEKERN_MAX_BLOCK_SIZE
	MaxAlignmentLength = C.MOEKERN_MAX_ALIGNMENT_LENGTH
	MaxThreads         = C.MOEKERN_MAX_THREADS
	MaxBanks           = C.MOEKERN_MAX_BANKS
	MaxVocabulary      = C.MOEKERN_MAX_VOCABULARY
	MaxBalancedLayers  = C.MOEKERN_MAX_BALANCED_LAYERS
	MaxExchangeRanks   = C.MOEKERN_MAX_EXCHANGE_RANKS
	MaxExchangeRows    = C.MOEKERN_MAX_EXCHANGE_ROWS
	StackBytes         = C.MOEKERN_STACK_BYTES
	MaxRank            = C.MOEKERN_MAX_RANK
)

// Status is the kind of a failure.
type Status int32

const (
	StatusOK               Status = C.MOEKERN_STATUS_OK
	StatusInvalidArgument  Status = C.MOEKERN_STATUS_INVALID_ARGUMENT
	StatusInvalidHandle    Status = C.MOEKERN_STATUS_INVALID_HANDLE
	StatusUnsupported      Status = C.MOEKERN_STATUS_UNSUPPORTED
	StatusUnavailable      Status = C.MOEKERN_STATUS_UNAVAILABLE
	StatusOutOfMemory      Status = C.MOEKERN_STATUS_OUT_OF_MEMORY
	StatusDeviceError      Status = C.MOEKERN_STATUS_DEVICE_ERROR
	StatusInternal         Status = C.MOEKERN_STATUS_INTERNAL
	StatusCapacityExceeded Status = C.MOEKERN_STATUS_CAPACITY_EXCEEDED
	StatusPeerFailed       Status = C.MOEKERN_STATUS_PEER_FAILED
)

// DType is the type of a tensor's elements.
type DType int32

const (
	DTypeNone   DType = C.MOEKERN_DTYPE_NONE
	DTypeF32    DType = C.MOEKERN_DTYPE_F32
	DTypeBF16   DType = C.MOEKERN_DTYPE_BF16
	DTypeF16    DType = C.MOEKERN_DTYPE_F16
	DTypeF8E4M3 DType = C.MOEKERN_DTYPE_F8_E4M3
	DTypeI32    DType = C.MOEKERN_DTYPE_I32
	DTypeI64    DType = C.MOEKERN_DTYPE_I64
	DTypeU32    DType = C.MOEKERN_DTYPE_U32
	DTypeU8     DType = C.MOEKERN_DTYPE_U8
	DTypeF8E8M0 DType = C.MOEKERN_DTYPE_F8_E8M0
	DTypeI8     DType = C.MOEKERN_DTYPE_I8
)

// Encoding says how a matrix's tensors give its weights.
type Encoding int32

const (
	EncodingPlain     Encoding = C.MOEKERN_ENCODING_PLAIN
	EncodingScaled    Encoding = C.MOEKERN_ENCODING_SCALED
	EncodingMXFP4     Encoding = C.MOEKERN_ENCODING_MXFP4
	EncodingNVFP4     Encoding = C.MOEKERN_ENCODING_NVFP4
	EncodingInt4      Encoding = C.MOEKERN_ENCODING_INT4
	EncodingGPTQ      Encoding = C.MOEKERN_ENCODING_GPTQ
	EncodingGPTQV2    Encoding = C.MOEKERN_ENCODING_GPTQ_V2
	EncodingAWQ       Encoding = C.MOEKERN_ENCODING_AWQ
	EncodingLossless  Encoding = C.MOEKERN_ENCODING_LOSSLESS
	EncodingInt8      Encoding = C.MOEKERN_ENCODING_INT8
	EncodingMXFP8     Encoding = C.MOEKERN_ENCODING_MXFP8
	EncodingGGUFQ4_0  Encoding = C.MOEKERN_ENCODING_GGUF_Q4_0
	EncodingGGUFQ4_1  Encoding = C.MOEKERN_ENCODING_GGUF_Q4_1
	EncodingGGUFQ5_0  Encoding = C.MOEKERN_ENCODING_GGUF_Q5_0
	EncodingGGUFQ5_1  Encoding = C.MOEKERN_ENCODING_GGUF_Q5_1
	EncodingGGUFQ8_0  Encoding = C.MOEKERN_ENCODING_GGUF_Q8_0
	EncodingGGUFQ2K   Encoding = C.MOEKERN_ENCODING_GGUF_Q2_K
	EncodingGGUFQ3K   Encoding = C.MOEKERN_ENCODING_GGUF_Q3_K
	EncodingGGUFQ4K   Encoding = C.MOEKERN_ENCODING_GGUF_Q4_K
	EncodingGGUFQ5K   Encoding = C.MOEKERN_ENCODING_GGUF_Q5_K
	EncodingGGUFQ6K   Encoding = C.MOEKERN_ENCODING_GGUF_Q6_K
	EncodingGGUFIQ4NL Encoding = C.MOEKERN_ENCODING_GGUF_IQ4_NL
	EncodingGGUFIQ4XS Encoding = C.MOEKERN_ENCODING_GGUF_IQ4_XS
	EncodingGGUFMXFP4 Encoding = C.MOEKERN_ENCODING_GGUF_MXFP4
)

// Contents says whether earlier work may still write a matrix.
type Contents int32

const (
	ContentsInOrder Contents = C.MOEKERN_CONTENTS_IN_ORDER
	ContentsSettled Contents = C.MOEKERN_CONTENTS_SETTLED
)

// Quantization says how activations meet scaled weights.
type Quantization int32

const (
	QuantizationGroups     Quantization = C.MOEKERN_QUANTIZATION_GROUPS
	QuantizationPowerOfTwo Quantization = C.MOEKERN_QUANTIZATION_POWER_OF_TWO
	QuantizationTokens     Quantization = C.MOEKERN_QUANTIZATION_TOKENS
	QuantizationNone       Quantization = C.MOEKERN_QUANTIZATION_NONE
)

// ActivationFunction is the non-linearity of an activation.
type ActivationFunction int32

const (
	ActivationSiLU       ActivationFunction = C.MOEKERN_ACTIVATION_SILU
	ActivationGELUTanh   ActivationFunction = C.MOEKERN_ACTIVATION_GELU_TANH
	ActivationGELU       ActivationFunction = C.MOEKERN_ACTIVATION_GELU
	ActivationReLU       ActivationFunction = C.MOEKERN_ACTIVATION_RELU
	ActivationReLU2      ActivationFunction = C.MOEKERN_ACTIVATION_RELU2
	ActivationCappedSiLU ActivationFunction = C.MOEKERN_ACTIVATION_CAPPED_SILU
)

// NormWeights is one of MOEKERN_NORM_WEIGHTS_*.
type NormWeights int32

const (
	NormWeightsAfter  NormWeights = C.MOEKERN_NORM_WEIGHTS_AFTER
	NormWeightsBefore NormWeights = C.MOEKERN_NORM_WEIGHTS_BEFORE
)

// Backend is the kind of device.
type Backend int32

const (
	BackendAuto Backend = C.MOEKERN_BACKEND_AUTO
	BackendCPU  Backend = C.MOEKERN_BACKEND_CPU
	BackendCUDA Backend = C.MOEKERN_BACKEND_CUDA
)

// Kernels chooses among a back end's kernels.
type Kernels int32

const (
	KernelsBest     Kernels = C.MOEKERN_KERNELS_BEST
	KernelsPortable Kernels = C.MOEKERN_KERNELS_PORTABLE
	KernelsAVX2     Kernels = C.MOEKERN_KERNELS_AVX2
	KernelsAVX512   Kernels = C.MOEKERN_KERNELS_AVX512
)

// PDL switches programmatic dependent launch.
type PDL int32

const (
	PDLOn  PDL = C.MOEKERN_PDL_ON
	PDLOff PDL = C.MOEKERN_PDL_OFF
)

// Pinning says whether a CPU context's threads keep to one processor each.
type Pinning int32

const (
	PinningOff Pinning = C.MOEKERN_PINNING_OFF
	PinningOn  Pinning = C.MOEKERN_PINNING_ON
)

// Score turns logits into scores.
type Score int32

const (
	ScoreSoftmax      Score = C.MOEKERN_SCORE_SOFTMAX
	ScoreSigmoid      Score = C.MOEKERN_SCORE_SIGMOID
	ScoreSqrtSoftplus Score = C.MOEKERN_SCORE_SQRT_SOFTPLUS
	ScoreSparseMixer  Score = C.MOEKERN_SCORE_SPARSEMIXER
	ScoreGiven        Score = C.MOEKERN_SCORE_GIVEN
)

// GroupRank says how groups of experts compete.
type GroupRank int32

const (
	GroupRankTop2Sum GroupRank = C.MOEKERN_GROUP_RANK_TOP2_SUM
	GroupRankMax     GroupRank = C.MOEKERN_GROUP_RANK_MAX
)

// Renormalize says what divides the winners' scores.
type Renormalize int32

const (
	RenormalizeSum     Renormalize = C.MOEKERN_RENORMALIZE_SUM
	RenormalizeOff     Renormalize = C.MOEKERN_RENORMALIZE_OFF
	RenormalizeFloored Renormalize = C.MOEKERN_RENORMALIZE_FLOORED
)

// RankBy is one of MOEKERN_RANK_BY_*.
type RankBy int32

const (
	RankByScore RankBy = C.MOEKERN_RANK_BY_SCORE
	RankByLogit RankBy = C.MOEKERN_RANK_BY_LOGIT
)

// Ties says which of two equal experts wins.
type Ties int32

const (
	TiesLower  Ties = C.MOEKERN_TIES_LOWER
	TiesHigher Ties = C.MOEKERN_TIES_HIGHER
)

// Weighting says where a route's weight applies.
type Weighting int32

const (
	WeightingOutput Weighting = C.MOEKERN_WEIGHTING_OUTPUT
	WeightingInput  Weighting = C.MOEKERN_WEIGHTING_INPUT
)

// Tail fills an alignment's unused blocks.
type Tail int32

const (
	TailMinusOne Tail = C.MOEKERN_TAIL_MINUS_ONE
	TailZero     Tail = C.MOEKERN_TAIL_ZERO
)

// MapMode says when an alignment applies its expert map.
type MapMode int32

const (
	MapBlocks MapMode = C.MOEKERN_MAP_BLOCKS
	MapIDs    MapMode = C.MOEKERN_MAP_IDS
)

// WeightOrder says whether a GEMM's route weights multiply its bias too.
type WeightOrder int32

const (
	WeightBeforeBias WeightOrder = C.MOEKERN_WEIGHT_BEFORE_BIAS
	WeightAfterBias  WeightOrder = C.MOEKERN_WEIGHT_AFTER_BIAS
)

// Transport carries an exchange's messages.
type Transport int32

const (
	TransportPeerMemory Transport = C.MOEKERN_TRANSPORT_PEER_MEMORY
	TransportNCCL       Transport = C.MOEKERN_TRANSPORT_NCCL
	TransportCallback   Transport = C.MOEKERN_TRANSPORT_CALLBACK
)

// ExchangeMode says which rows come back from other ranks.
type ExchangeMode int32

const (
	ExchangeExact ExchangeMode = C.MOEKERN_EXCHANGE_EXACT
	ExchangeLean  ExchangeMode = C.MOEKERN_EXCHANGE_LEAN
)

// Counts says whether an exchange's messages are padded.
type Counts int32

const (
	CountsFixed Counts = C.MOEKERN_COUNTS_FIXED
	CountsExact Counts = C.MOEKERN_COUNTS_EXACT
)

// Layout is that of a repack's source.
type Layout int32

const (
	LayoutTransposed Layout = C.MOEKERN_LAYOUT_TRANSPOSED
)

// BalancePolicy is the search that the load balancer makes.
type BalancePolicy int32

const (
	BalanceEPLB    BalancePolicy = C.MOEKERN_BALANCE_EPLB
	BalanceRefined BalancePolicy = C.MOEKERN_BALANCE_REFINED
)
