/* moekern: the mixture-of-experts layer of LLM inference.
 * SPDX-License-Identifier: Apache-2.0
 *
 * This header is the whole public surface and its reference manual. It is
 * strict C89, valid C++, and needs no CUDA header.
 *
 *   T tokens    E experts    k experts per token    H hidden size
 *   I expert width           route t*k + j: the j-th choice of token t
 *
 * These rules hold for every call.
 *
 * Statuses. A fallible call returns a moekern_status. If `error` is not NULL
 * it receives that status and a message naming the argument, its value and the
 * rule it broke (on success, an empty one). Arguments are checked before
 * anything is written or enqueued, and handles stay usable after a refusal.
 * Nothing throws, prints or aborts. Any call can give INVALID_ARGUMENT,
 * INVALID_HANDLE and OUT_OF_MEMORY; any call on a CUDA context, DEVICE_ERROR.
 * Each call lists the others.
 *
 * Structs. One that begins with `struct_size` only ever grows at its end. Fill
 * it with zero bytes, then set `struct_size` to its sizeof: zero is the default
 * of every other field. A shorter struct from an older header works. A longer
 * one from a newer header works if the bytes unknown to this library are zero,
 * and is otherwise refused as UNSUPPORTED. `struct_size` is at most 4096 and
 * does not end inside a field. Structs live in host memory and are not kept
 * after the call.
 *
 * Memory. The `data` of every tensor, and scratch memory, is in the context's
 * memory space: host memory for the CPU; for CUDA, memory that the context's
 * device can address. The caller owns it, and answers for its place and size: a
 * call may refuse other memory, but cannot always tell. What a call writes must
 * not overlap anything else it reads or writes, unless the call says so.
 *
 * Streams. On the CPU, `stream` must be NULL and a call returns when its work
 * is done. On CUDA it is a cudaStream_t or CUstream of the bound CUDA context
 * (NULL, 0x1 and the per-thread 0x2 included). Calls marked "enqueues" do no
 * allocation, synchronisation or lazy set-up, so even the first can be captured
 * in a CUDA graph. Their memory and handles must outlive the enqueued work.
 *
 * Threads. Any thread may make any call, and threads may share every handle.
 * Work that can run at the same time needs one workspace each.
 *
 * The host. A call needs at most MOEKERN_STACK_BYTES of its thread's stack,
 * beside what a callback takes. It is no cancellation point. The library's
 * threads block every signal but those of faults. Any thread may fork or exit
 * during another's call. CUDA does not survive a fork. A CPU context does, but
 * in the child it works on the calling thread alone. Only destroying an exchange
 * disturbs another thread's capture of a CUDA graph. That, and destroying a
 * buffer or the last handle of a context, wait for the device.
 *
 * Bits. A token's results depend on that token alone: never on the size of the
 * batch, its position in it, its neighbours, the thread or SM count, or the
 * run. This holds within one release and one set of kernels (see
 * moekern_context_info). Only the choice among an expert's replicas goes by
 * position; equal replicas give equal bits, except through a lean exchange.
 */
#ifndef MOEKERN_H
#define MOEKERN_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version and limits ------------------------------------------------- */

/* major * 1000000 + minor * 1000 + patch. The major number is the soname's.
 *
 * A program built with this header works, without a rebuild, with every later
 * library of the same major number, 0 included. Functions, fields and constants
 * keep their names, places, values and meanings. A minor release may add to them,
 * give a `reserved` field a name and a use, raise a limit, and accept what was
 * refused; a patch release leaves the declarations as they are. So take a status
 * that you do not know for a failure. An older library refuses an enum value that
 * it does not know as INVALID_ARGUMENT.
 *
 * Any release may change the last bits of results, scratch and packed sizes,
 * packed weights, cards, the names of kernels and the words of messages. */
#define MOEKERN_VERSION 2000

/* The MOEKERN_VERSION that the library was built with. */
int moekern_version(void);

/* Input past a limit is refused as INVALID_ARGUMENT. Zero tokens are valid,
 * with NULL data too. H, I and both sides of a weight matrix are positive
 * multiples of MOEKERN_WIDTH_MULTIPLE, except in a router and in moekern_linear.
 * MOEKERN_MAX_EXPERTS also bounds slots, token types and expert maps. */
#define MOEKERN_MAX_EXPERTS 4096
#define MOEKERN_MAX_TOP_K 32
#define MOEKERN_MAX_TOKENS 131072
#define MOEKERN_MAX_WIDTH 65536
#define MOEKERN_WIDTH_MULTIPLE 16
#define MOEKERN_MAX_BLOCK_SIZE 65536
/* Of each tensor of an alignment: above what moekern_align_lengths ever gives. */
#define MOEKERN_MAX_ALIGNMENT_LENGTH 272629760
#define MOEKERN_MAX_THREADS 1024
#define MOEKERN_MAX_BANKS 3
#define MOEKERN_MAX_VOCABULARY 16777216
#define MOEKERN_MAX_BALANCED_LAYERS 1024
#define MOEKERN_MAX_EXCHANGE_RANKS 1024
#define MOEKERN_MAX_EXCHANGE_ROWS 4194304 /* ranks * capacity */

#define MOEKERN_STACK_BYTES 32768

/* ---- Statuses ----------------------------------------------------------- */

typedef int moekern_status;
enum {
  MOEKERN_STATUS_OK = 0,
  /* An argument breaks a rule of this header. */
  MOEKERN_STATUS_INVALID_ARGUMENT = 1,
  /* A handle is null, destroyed, or of another kind. */
  MOEKERN_STATUS_INVALID_HANDLE = 2,
  /* The request is well formed, but this release or back end cannot run it. */
  MOEKERN_STATUS_UNSUPPORTED = 3,
  /* The back end is not in this build, or has no driver or no usable GPU. */
  MOEKERN_STATUS_UNAVAILABLE = 4,
  MOEKERN_STATUS_OUT_OF_MEMORY = 5,
  /* The driver reported a failure, possibly one left by earlier work. */
  MOEKERN_STATUS_DEVICE_ERROR = 6,
  /* A fault of the library's own. */
  MOEKERN_STATUS_INTERNAL = 7,
  /* An exchange was given more rows or routes than it has room for. */
  MOEKERN_STATUS_CAPACITY_EXCEEDED = 8,
  /* Another rank died, stayed silent or made another call, or the transport failed. */
  MOEKERN_STATUS_PEER_FAILED = 9
};

/* Owned by the caller. Its layout is fixed. */
typedef struct moekern_error {
  moekern_status status;
  char message[508]; /* always terminated */
} moekern_error;

/* A static string such as "invalid argument"; never NULL. */
const char *moekern_status_name(moekern_status status);

/* ---- Handles ------------------------------------------------------------ */

/* Handles are opaque values, passed by copy; all-zero is the null handle. Each
 * keeps alive what it was made from, so they may be destroyed in any order. A
 * destroyed handle is refused from then on. Destroying the null handle does
 * nothing and succeeds. A failed create leaves its outputs untouched. */
typedef struct moekern_context {
  size_t opaque;
} moekern_context;

typedef struct moekern_buffer {
  size_t opaque;
} moekern_buffer;

typedef struct moekern_workspace {
  size_t opaque;
} moekern_workspace;

typedef struct moekern_layer {
  size_t opaque;
} moekern_layer;

typedef struct moekern_exchange {
  size_t opaque;
} moekern_exchange;

/* ---- Tensors ------------------------------------------------------------ */

enum {
  MOEKERN_DTYPE_NONE = 0, /* marks an absent tensor */
  MOEKERN_DTYPE_F32 = 1,
  MOEKERN_DTYPE_BF16 = 2,
  MOEKERN_DTYPE_F16 = 3,
  MOEKERN_DTYPE_F8_E4M3 = 4, /* the OCP "fn" form: no infinities, largest 448 */
  MOEKERN_DTYPE_I32 = 5,
  MOEKERN_DTYPE_I64 = 6,
  MOEKERN_DTYPE_U32 = 7,
  MOEKERN_DTYPE_U8 = 8,
  MOEKERN_DTYPE_F8_E8M0 = 9, /* 2^(byte - 127), and 255 is NaN; also called ue8m0 */
  MOEKERN_DTYPE_I8 = 10
};

#define MOEKERN_MAX_RANK 4 /* part of a layout, so it never rises */

/* A view of memory. Its layout is fixed; a zeroed one is absent.
 *
 * Strides count elements. If all are zero the tensor is dense and row-major.
 * Otherwise the last dimension has stride 1 and each other stride is at least
 * the span of the dimensions after it, so rows may be padded or interleaved
 * with another tensor's. The stride of a dimension of size 1 is ignored.
 *
 * `data` is aligned to its element. On CUDA, a tensor marked "wide" also needs
 * `data` and every stride but the last to be multiples of 16 bytes, with rows
 * less than 2^31 bytes apart and experts less than 2^40.
 *
 * A tensor marked "index" is i32, u32 or i64. u32 is read and written as the
 * bits of an i32, so its values from 2^31 on count as negative. One marked
 * "half" is bf16 or f16, and all such tensors of one call have the same dtype.
 * One marked "float" is f32, bf16 or f16. */
typedef struct moekern_tensor {
  void *data;
  int dtype; /* MOEKERN_DTYPE_* */
  int rank;
  size_t shape[MOEKERN_MAX_RANK];
  size_t strides[MOEKERN_MAX_RANK];
} moekern_tensor;

/* How a matrix's tensors give the weight of output n and input c. Each shape
 * below follows the expert's dimension. G = ceil((first_col + K) / block_cols)
 * is the number of groups along K, and c is in group (first_col + c) /
 * block_cols. Four-bit values fill their bytes and words from the low end, and a
 * scale of theirs whose magnitude is 2^34 or more counts as NaN. */
enum {
  /* `values` [N, K] are the weights: bf16, f16, or on the CPU f32. */
  MOEKERN_ENCODING_PLAIN = 0,
  /* values[n][c] * scales[(first_row + n) / block_rows][group], with e4m3 values
   * [N, K], and float or e8m0 scales, of which f32 are the fastest. (Checkpoints
   * name them weight_scale_inv or weight_scale.) Each side of a block is 128,
   * which 0 also means, or at least the matrix's: MOEKERN_MAX_WIDTH always is.
   * For a scale per channel, block_rows is 1 and block_cols at least K. */
  MOEKERN_ENCODING_SCALED = 1,
  /* value * scales[n][group], with e2m1 values in u8 [N, K/2], and e8m0 or u8
   * scales [N, G]. block_cols is 32 or 0. */
  MOEKERN_ENCODING_MXFP4 = 2,
  /* The same with e4m3 scales, times global_scales. block_cols is 16 or 0. */
  MOEKERN_ENCODING_NVFP4 = 3,
  /* (value - zero point) * scale, where values and zero points are from 0 to 15
   * in i32 or u32 words, and scales are bf16 or f16. Absent zero points are 8.
   * block_cols is a multiple of 32 or at least first_col + K; 0 means 128. This one
   * is compressed-tensors': values [N, K/8], scales [N, G], zero_points [N/8, G]. */
  MOEKERN_ENCODING_INT4 = 4,
  /* Values [K/8, N], scales [G, N], and zero_points [G, N/8] that are stored 1
   * too small: each word plus 0x11111111, modulo 2^32, holds them. So a stored 15
   * is 0, and carries into the next. Groups must be in order: there is no g_idx. */
  MOEKERN_ENCODING_GPTQ = 5,
  /* The same, with zero points stored as they are. */
  MOEKERN_ENCODING_GPTQ_V2 = 6,
  /* Values [K, N/8], scales [G, N] and zero_points [G, N/8]. A word holds its
   * outputs in the order 0, 2, 4, 6, 1, 3, 5, 7. */
  MOEKERN_ENCODING_AWQ = 7,
  /* bf16 `values` [N, K] are the weights, which moekern_pack stores in about 12
   * bits each. Whatever they are, results have the bits that PLAIN gives. The
   * call's half dtype must be bf16. */
  MOEKERN_ENCODING_LOSSLESS = 8,

  /* value * scales[n][group], with values [N, K] that are i8, or u8 and then 128
   * too large, and float scales [N, G]. K is a multiple of 32. block_cols is a
   * multiple of 32 or, for a scale per channel, at least K; 0 means 128. */
  MOEKERN_ENCODING_INT8 = 9,
  /* The same with e4m3 values, and e8m0 or u8 scales. block_cols is 32 or 0. */
  MOEKERN_ENCODING_MXFP8 = 10,
  /* GGUF's types. `values` are u8 [N, K / C * B]: each row as the file has it, in
   * blocks of C weights in B bytes, which hold their own scales. They are wide,
   * but need only the alignment of the greatest common divisor of B and 16. */
  MOEKERN_ENCODING_GGUF_Q4_0 = 11,   /* 32 in 18 */
  MOEKERN_ENCODING_GGUF_Q4_1 = 12,   /* 32 in 20 */
  MOEKERN_ENCODING_GGUF_Q5_0 = 13,   /* 32 in 22 */
  MOEKERN_ENCODING_GGUF_Q5_1 = 14,   /* 32 in 24 */
  MOEKERN_ENCODING_GGUF_Q8_0 = 15,   /* 32 in 34 */
  MOEKERN_ENCODING_GGUF_Q2_K = 16,   /* 256 in 84 */
  MOEKERN_ENCODING_GGUF_Q3_K = 17,   /* 256 in 110 */
  MOEKERN_ENCODING_GGUF_Q4_K = 18,   /* 256 in 144 */
  MOEKERN_ENCODING_GGUF_Q5_K = 19,   /* 256 in 176 */
  MOEKERN_ENCODING_GGUF_Q6_K = 20,   /* 256 in 210 */
  MOEKERN_ENCODING_GGUF_IQ4_NL = 21, /* 32 in 18 */
  MOEKERN_ENCODING_GGUF_IQ4_XS = 22, /* 256 in 136 */
  MOEKERN_ENCODING_GGUF_MXFP4 = 23   /* 32 in 17 */
};

enum {
  MOEKERN_CONTENTS_IN_ORDER = 0, /* earlier work in the stream may still write them */
  /* All that writes the values was complete when the call was made, or its graph
   * launched. With PDL a kernel may then load them while earlier ones still run. */
  MOEKERN_CONTENTS_SETTLED = 1
};

/* One weight matrix per expert, N outputs by K inputs. Four-bit weights, which
 * are those from MXFP4 to AWQ, and lossless ones go through moekern_pack first.
 * All others are used where they lie. INT8 and GGUF weights, but for Q2_K, may be
 * packed too, which takes more memory and is faster on a GPU. Their scales then
 * keep about 11 bits. Gate and up are both packed, or neither is.
 *
 * If E is 1, all tensors may leave that dimension out together. What an encoding
 * does not use is absent or zero. Other block shapes are UNSUPPORTED.
 *
 * Quantised weights that meet half activations are worked out as the kernel runs,
 * and may be rounded to that dtype. Scaled weights' scales per channel and global
 * scales are always kept out of that: they multiply the sums, in fp32. With INT8
 * and GGUF weights the CPU may instead round each 128 activations of a row to steps
 * of about 2^-15 of their largest, and if one is not finite count all as NaN. */
typedef struct moekern_matrix {
  size_t struct_size;
  moekern_tensor values; /* wide, unless they are packed */
  moekern_tensor scales;
  size_t block_rows;
  size_t block_cols;
  int encoding; /* MOEKERN_ENCODING_* */
  int contents; /* MOEKERN_CONTENTS_* */
  /* Added to the product in fp32: float [E, N], or absent. The shape [E, N, 1]
   * is taken too: its strides can pick every other value. */
  moekern_tensor bias;
  /* Where a tensor-parallel shard starts within its first block of scales. With
   * scaled weights, a multiple of 16 on a side whose blocks are 128. With int4,
   * first_col is a multiple of 32 below block_cols and MOEKERN_MAX_WIDTH. */
  size_t first_row;
  size_t first_col;
  moekern_tensor zero_points;
  /* NVFP4's: f32 [E], even if the others leave that out, or absent for 1. It
   * multiplies, as weight_scale_2 does; give the reciprocal of a weight_global_scale. */
  moekern_tensor global_scales;
  /* u8 [E, moekern_pack_size], wide: what moekern_pack wrote for this matrix.
   * Other calls read it in place of values, scales and zero_points, whose shapes
   * and dtypes must stay but whose `data` may then be NULL. Rows of lossless
   * weights may be longer by a multiple of 16: see moekern_pack_measure. */
  moekern_tensor packed;
  /* The activations that four-bit weights are packed for: 0 for half ones, or with
   * MXFP4 and int4 MOEKERN_DTYPE_F8_E4M3. Later calls must give what moekern_pack
   * had. Weights for e4m3 take no other activations. They are exact, but for a
   * group of MXFP4 whose scale is under 2^-11 of the largest in its 128 columns, or
   * under 2^-51 of the largest in its row: its values are rounded to that scale.
   *
   * With INT8 and GGUF weights it is 0 or, unless they are packed, MOEKERN_DTYPE_I8.
   * Activations are half either way, but with I8 the CPU rounds each 128 of a row to
   * steps of 1/127 of their largest. That is faster, and costs 1 to 2% of error.
   * CUDA ignores it. */
  int input_dtype;
  int reserved; /* zero */
} moekern_matrix;

/* How activations meet scaled weights, and four-bit ones that are packed for e4m3.
 * All but NONE make them e4m3, by the rule of moekern_quantize, which costs some 4%
 * of error where NONE costs 0.4%. NONE is for scaled weights alone.
 * In a bank, down's input is quantised only if up's is. */
enum {
  MOEKERN_QUANTIZATION_GROUPS = 0,       /* a scale for each 128 values of a row */
  MOEKERN_QUANTIZATION_POWER_OF_TWO = 1, /* those, rounded up to a power of two */
  MOEKERN_QUANTIZATION_TOKENS = 2,       /* a scale for each row; GROUPS for down's input */
  MOEKERN_QUANTIZATION_NONE = 3          /* they stay half */
};

enum {
  MOEKERN_ACTIVATION_SILU = 0,      /* x * sigmoid(alpha * x) */
  MOEKERN_ACTIVATION_GELU_TANH = 1, /* GELU in its tanh form */
  MOEKERN_ACTIVATION_GELU = 2,      /* x * the normal distribution function of x */
  MOEKERN_ACTIVATION_RELU = 3,      /* max(x, 0) */
  MOEKERN_ACTIVATION_RELU2 = 4,     /* max(x, 0) squared */
  /* min(x * sigmoid(x), limit). The limit is on this, in place of that on x. */
  MOEKERN_ACTIVATION_CAPPED_SILU = 5
};

/* In fp32, with f the function. A NaN stays one.
 *   gated:   f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
 *   ungated: f(min(up, limit))
 * CAPPED_SILU takes gate or up as it is, without that min.
 * All zeros give SwiGLU. gpt-oss has limit 7, alpha 1.702 and up_offset 1.
 * Kimi K3's SiTU is SILU with softcap 4 and up_softcap 25. */
typedef struct moekern_activation {
  size_t struct_size;
  int function;    /* MOEKERN_ACTIVATION_* */
  float limit;     /* positive; 0 means none */
  float alpha;     /* positive and finite; 0 means 1. Zero for all but SILU. */
  float up_offset; /* finite; zero if ungated */
  /* A soft cap c turns x into c * tanh(x / c). It is from 2^-16 to 2^16, or 0 for
   * none. These two need a gate, and all the fields above to be zero. */
  float softcap;    /* on SILU's factor x, and not on the argument of its sigmoid */
  float up_softcap; /* on up */
} moekern_activation;

/* With r(y) = 1 / sqrt(mean(y^2) + epsilon), a row y becomes: */
enum {
  MOEKERN_NORM_WEIGHTS_AFTER = 0, /* y * r(y) * weights */
  MOEKERN_NORM_WEIGHTS_BEFORE = 1 /* z * r(z), where z = y * weights */
};

/* An RMS norm. It works in fp32 on rows of the call's output dtype, and rounds
 * them to that again. */
typedef struct moekern_norm {
  size_t struct_size;
  /* f32 [the row's width], or absent for 1. A bank's may also be [E, that width]. */
  moekern_tensor weights;
  float epsilon; /* positive and finite */
  int order;     /* MOEKERN_NORM_WEIGHTS_* */
} moekern_norm;

/* ---- Contexts ----------------------------------------------------------- */

enum {
  /* CUDA if `device` is a GPU that this build runs on, else the CPU. */
  MOEKERN_BACKEND_AUTO = 0,
  MOEKERN_BACKEND_CPU = 1,
  MOEKERN_BACKEND_CUDA = 2
};

enum {
  MOEKERN_KERNELS_BEST = 0,
  /* CPU: plain C++, whatever the processor offers. CUDA: the kernels that
   * every GPU from sm_80 on can run, even on Hopper, which has faster ones. */
  MOEKERN_KERNELS_PORTABLE = 1,
  /* CPU: the best that go no further than this instruction set. CUDA: as BEST.
   * BEST asks Linux for AMX where there is one. The whole process is then refused
   * signal stacks too small for its registers, which take 8 KB. */
  MOEKERN_KERNELS_AVX2 = 2,
  MOEKERN_KERNELS_AVX512 = 3
};

/* Programmatic dependent launch lets a kernel start while the one before it in
 * the stream ends. Results are the same either way. Before sm_90, and with code
 * built for an architecture before it, it is always off. */
enum { MOEKERN_PDL_ON = 0, MOEKERN_PDL_OFF = 1 };

/* ON keeps each of a CPU context's own threads to one processor: every core before
 * any has a second thread, and the NUMA nodes in turn. The creator's first processor
 * is left for the caller, whose affinity never changes. On several nodes, a thread
 * first takes the experts whose weights lie on its own, as move_pages reports them.
 * No memory is moved, and results are the same either way. */
enum { MOEKERN_PINNING_OFF = 0, MOEKERN_PINNING_ON = 1 };

typedef struct moekern_library_info {
  size_t struct_size; /* set by the caller: no more bytes than this are written */
  int backends;       /* has the bit 1 << b for each MOEKERN_BACKEND_* b in this build */
  /* The rest is zero in a build without CUDA. Versions are CUDA's own numbers,
   * major * 1000 + minor * 10. */
  int cuda_version;   /* that it was built with */
  int driver_version; /* the latest that the driver supports; 0 with no driver */
  /* Those that CUDA can reach, with ordinals from 0: none if the driver is missing
   * or too old. moekern_context_create says why one cannot be used. */
  int gpus;
  /* The GPU code in this build, such as "sm_80 sm_90a compute_80"; compute_ is PTX. */
  char gpu_architectures[256];
} moekern_library_info;

/* Says what this build holds and what it finds on this machine. It initialises
 * the CUDA driver, if there is one, but makes no context of either kind. */
moekern_status moekern_library_describe(moekern_library_info *info, moekern_error *error);

/* Fields for the back end that is not chosen are ignored. */
typedef struct moekern_context_options {
  size_t struct_size;
  int backend; /* MOEKERN_BACKEND_* */
  int kernels; /* MOEKERN_KERNELS_* */
  /* CPU: 0 means one per processor that the process may use, within its cgroup's
   * quota, or as many as will start. They may run on any of those, even if the
   * caller is pinned. A given number keeps to the caller's if those are enough. */
  int threads;
  int device;   /* CUDA: the device's ordinal */
  int pdl;      /* CUDA: MOEKERN_PDL_* */
  int max_sms;  /* CUDA: the expert GEMMs use at most this many SMs; 0 means all */
  int pinning;  /* CPU: MOEKERN_PINNING_* */
  int reserved; /* zero */
} moekern_context_options;

/* Creates a context; `options` may be NULL. A CPU context starts its threads.
 * A CUDA context loads its kernels and binds the calling thread's current CUDA
 * context if that is on `device`, else the device's primary one; every later
 * call makes it current and restores what it found. A bound context that is
 * not a primary one must outlive all handles made from it. A GPU before sm_80,
 * or one that the build has no code for, is UNAVAILABLE.
 * Statuses: UNAVAILABLE. */
moekern_status moekern_context_create(const moekern_context_options *options,
                                      moekern_context *context, moekern_error *error);

moekern_status moekern_context_destroy(moekern_context context, moekern_error *error);

typedef struct moekern_context_info {
  size_t struct_size; /* set by the caller: no more bytes than this are written */
  int backend;        /* MOEKERN_BACKEND_CPU or MOEKERN_BACKEND_CUDA */
  int device;         /* CUDA: the ordinal; CPU: 0 */
  int sm_version;     /* CUDA: the GPU's, such as 90 for Hopper; CPU: 0 */
  int workers;        /* threads or SMs in use */
  char name[128];     /* the device, for people to read */
  /* CPU: "amx", "avx512_bf16", "avx512", "avx2", "neon" or "portable". CUDA:
   * "sm_90a", or "portable_sm_" and the architecture that the code was built for,
   * such as "portable_sm_80". */
  char kernels[32];
} moekern_context_info;

moekern_status moekern_context_describe(moekern_context context, moekern_context_info *info,
                                        moekern_error *error);

/* ---- Memory, for programs with no CUDA binding of their own -------------- */

/* Allocates `bytes` of the context's memory, uninitialised and aligned to 256
 * bytes. `*data` is valid until the buffer is destroyed, and is not NULL even
 * for 0 bytes. */
moekern_status moekern_buffer_create(moekern_context context, size_t bytes, moekern_buffer *buffer,
                                     void **data, moekern_error *error);

moekern_status moekern_buffer_destroy(moekern_buffer buffer, moekern_error *error);

/* Copies between any two of host memory and the context's memory, after the
 * work already in `stream`, and blocks until the copy is done. */
moekern_status moekern_context_copy(moekern_context context, void *destination, const void *source,
                                    size_t bytes, void *stream, moekern_error *error);

/* Blocks until the work in `stream` is done. */
moekern_status moekern_context_synchronize(moekern_context context, void *stream,
                                           moekern_error *error);

/* ---- Workspaces --------------------------------------------------------- */

typedef struct moekern_workspace_options {
  size_t struct_size;
  /* The caller's memory, aligned to 16 bytes. It may hold anything, and is
   * free for other uses between calls. It may be NULL if scratch_bytes is 0. */
  void *scratch;
  /* The largest answer of the *_scratch_size calls for the work to be done. */
  size_t scratch_bytes;
} moekern_workspace_options;

/* Wraps scratch memory for the calls of one stream, and adds a few counters of
 * its own. Layers and stages of the same context may share it. A call that needs
 * more scratch than it has is refused as INVALID_ARGUMENT. It may be created,
 * rebound and destroyed during the capture of a graph. */
moekern_status moekern_workspace_create(moekern_context context,
                                        const moekern_workspace_options *options,
                                        moekern_workspace *workspace, moekern_error *error);

/* Gives later calls other scratch memory, as for an allocator that lends it call
 * by call. It waits for a call that is using the workspace to return. Work that is
 * already enqueued keeps the memory that it had. */
moekern_status moekern_workspace_rebind(moekern_workspace workspace,
                                        const moekern_workspace_options *options,
                                        moekern_error *error);

moekern_status moekern_workspace_destroy(moekern_workspace workspace, moekern_error *error);

/* ---- Routing recipes ---------------------------------------------------- */

enum {
  MOEKERN_SCORE_SOFTMAX = 0,
  MOEKERN_SCORE_SIGMOID = 1,
  MOEKERN_SCORE_SQRT_SOFTPLUS = 2, /* sqrt(ln(1 + exp(logit))) */
  /* The k largest logits win. A winner with logit m scores its share of the
   * softmax over the logits s that did not win before it, without those where
   * (m - s) / max(|s|, m) > 2 * sparsemixer_epsilon. No bias and no groups. */
  MOEKERN_SCORE_SPARSEMIXER = 3,
  /* `logits` holds the scores, and a call may bring the keys too. Step 1 does
   * not apply: a key that is not finite counts as -infinity, and such a score
   * then weighs 0. If the first winner's key is -infinity, every weight is 1/k,
   * with no scale. */
  MOEKERN_SCORE_GIVEN = 4
};

enum {
  MOEKERN_GROUP_RANK_TOP2_SUM = 0, /* a group of one expert ranks by that one */
  MOEKERN_GROUP_RANK_MAX = 1
};

enum {
  MOEKERN_RENORMALIZE_SUM = 0, /* divide by (the sum of the k scores + epsilon) */
  MOEKERN_RENORMALIZE_OFF = 1,
  MOEKERN_RENORMALIZE_FLOORED = 2 /* divide by max(that sum, epsilon) */
};

enum {
  MOEKERN_RANK_BY_SCORE = 0,
  MOEKERN_RANK_BY_LOGIT = 1 /* key = logit + bias, in step 2 */
};

enum {
  MOEKERN_TIES_LOWER = 0,
  /* UNSUPPORTED unless top_k is 1 and the key is the logit (step 2). */
  MOEKERN_TIES_HIGHER = 1
};

/* Experts first to first + count - 1. Its layout is fixed. */
typedef struct moekern_expert_range {
  size_t first;
  size_t count;
} moekern_expert_range;

/* How logits become ids and weights. For each token, in fp32:
 *  1. A NaN logit counts as -infinity. Logits are multiplied by `logit_scale`,
 *     clamped to the finite range, and put under `logit_softcap`.
 *  2. score = the score function of the logits; key = score + bias. A NaN key
 *     counts as -infinity. With no bias and no groups the key is the logit.
 *  3. With groups, only the experts of the `top_groups` best groups compete.
 *  4. The k largest keys win, in descending order. Ties, between groups too, go
 *     to the lower index. Ids are valid and distinct whatever the logits hold.
 *  5. weight = score (without the bias), renormalised, times `scale`, times the
 *     expert's entry of `expert_scales`.
 *  6. Each winner adds 1 to its entry of `load`, and then gives way to one of
 *     its replicas.
 *
 * An expert whose bias is +infinity always wins. That makes a shared expert whose
 * weight is renormalised with the others', as in Inkling.
 *
 * Tensors are read each time the work runs, so their values may change between
 * the replays of a graph. No value in them causes a stray access: where one is
 * out of range, the routes concerned get id -1, which means no expert. */
typedef struct moekern_routing {
  size_t struct_size;
  moekern_tensor bias;          /* f32 [E], or absent */
  size_t top_k;                 /* from 1 to the number of experts that compete */
  size_t groups;                /* equal runs of experts, so it divides E; 0 means 1 */
  size_t top_groups;            /* at most `groups`; 0 means all */
  int score;                    /* MOEKERN_SCORE_* */
  int group_rank;               /* MOEKERN_GROUP_RANK_* */
  int renormalize;              /* MOEKERN_RENORMALIZE_* */
  float scale;                  /* finite; 0 means 1 */
  int ties;                     /* MOEKERN_TIES_* */
  float sparsemixer_epsilon;    /* finite and not negative; zero for other scores */
  moekern_tensor expert_scales; /* f32 [E], or absent */

  /* In host memory and copied: a range for each token type, or NULL. Steps 1 to
   * 5 treat a token as if the experts of its range were the only ones, so
   * `groups` divides each range and top_k fits in each. Ranges may overlap. A
   * token whose type is outside [0, type_count) gets ids -1 and weights 0. */
  const moekern_expert_range *type_ranges;
  size_t type_count;

  /* index [vocabulary, k], or absent. Row token_ids[t] of it names the winners,
   * in place of steps 3 and 4. A token id or an entry out of range gives id -1
   * and weight 0; a repeated entry counts each time. Not with a bias, groups, types, ties,
   * SPARSEMIXER or GIVEN. */
  moekern_tensor token_table;

  /* index [E, R] and [E], both or neither, as moekern_rebalance writes them.
   * Expert e becomes replica_slots[e][r % replica_counts[e]], where r starts as
   * the token's row in the call and, in 32 unsigned bits, r ^= r >> 7,
   * r ^= r << 9, r ^= r >> 13, r += the call's replica_offset. So these ids do
   * depend on a token's position. A count outside [1, R], or a slot outside
   * [0, MOEKERN_MAX_EXPERTS), gives id -1, and leaves the weight and the load. */
  moekern_tensor replica_slots;
  moekern_tensor replica_counts;

  /* index [E], or absent. Added to atomically, never cleared; it wraps round. */
  moekern_tensor load;

  /* Finite and not negative; zero with OFF. 0 means 1e-20 for SUM, 1e-12 for FLOORED. */
  float renormalize_epsilon;
  /* These three are zero with SPARSEMIXER, GIVEN and TIES_HIGHER. */
  int rank_by;         /* MOEKERN_RANK_BY_* */
  float logit_scale;   /* positive and finite; 0 means 1 */
  float logit_softcap; /* a soft cap, as in moekern_activation */
} moekern_routing;

/* What a call adds to its logits. Each tensor may be absent. */
typedef struct moekern_token_routing {
  size_t struct_size;
  /* float [T, E]: the biased scores. Needs GIVEN, and no bias. */
  moekern_tensor keys;
  /* index [T]. Needs type_ranges. If absent, every token is of type 0. */
  moekern_tensor types;
  /* index [T]. Present exactly if there is a token_table. */
  moekern_tensor token_ids;
  /* Written: f32 [T, E], the weights at the winners (before replicas), else 0. */
  moekern_tensor masked_scores;
  /* Below 2^31. Ranks give their rank here, so that their few tokens do not all
   * pick the same replica. A layer that runs with an exchange adds that itself. */
  size_t replica_offset;
} moekern_token_routing;

/* ---- The layer ---------------------------------------------------------- */

/* Experts of one width and format: expert(x) = down(activation(gate x, up x)).
 * Gate and up have the same dtype and encoding, and down may have others. A
 * fused [E, 2I, H] tensor, in either order or interleaved, is described as two
 * views of it, with strides.
 * Gate and up start at the same place in their blocks. Four-bit ones also agree
 * in block_cols, input_dtype, their scales' dtype and having zero points. A shard
 * of scaled weights cuts I alone: up's first_row is down's first_col. Unless both
 * are scaled, a shard that cuts such a block is UNSUPPORTED. */
typedef struct moekern_bank {
  size_t struct_size;
  const moekern_matrix *gate;           /* [E, I, H], or NULL for ungated experts */
  const moekern_matrix *up;             /* [E, I, H] */
  const moekern_matrix *down;           /* [E, H, I] */
  const moekern_activation *activation; /* NULL means all zeros */
  /* Static scales for e4m3 activations, of the input and of down's input: f32
   * [1] each. Where one is absent, scales are worked out as `quantization` says. */
  moekern_tensor input_scale;
  moekern_tensor down_input_scale;
  /* MOEKERN_QUANTIZATION_*; zero unless some of the weights are scaled or packed
   * for e4m3. It is for the input if up is such, and for down's input if down is
   * too. A down that is packed for e4m3 needs such an up. */
  int quantization;
  int reserved;             /* zero */
  const moekern_norm *norm; /* NULL, or a norm on down's output, before it is weighed */
} moekern_bank;

/* Projections around the routed experts, which then work on L channels where the
 * calls have H: output(output_norm(routed experts(input_norm(input x)))). The
 * router and the shared expert take x itself. Each step rounds to the output's
 * dtype. The banks' hidden size, and that of an exchange, is L. */
typedef struct moekern_latent {
  size_t struct_size;
  const moekern_matrix *input;     /* float [L, H], as a router is */
  const moekern_matrix *output;    /* float [H, L], likewise */
  const moekern_norm *input_norm;  /* may be NULL */
  const moekern_norm *output_norm; /* may be NULL */
} moekern_latent;

enum {
  MOEKERN_WEIGHTING_OUTPUT = 0, /* weight * expert(x) */
  /* expert(weight * x), as the weight times the products of gate and up.
   * UNSUPPORTED with identity experts. */
  MOEKERN_WEIGHTING_INPUT = 1
};

/* Ids count the experts of the banks in turn, and then the identity experts,
 * which return their input. Routing and callers name them through `expert_map`,
 * if there is one. So the routing's E is the number of rows of its replica
 * tables, else the length of the map, else the number of those ids. */
typedef struct moekern_layer_options {
  size_t struct_size;
  /* Banks have the same H. Either all their weights are f32, or none. Plain half
   * weights, a half router and shared_gate have one dtype, which is that of the
   * calls unless they are f32. */
  const moekern_bank *const *banks;
  size_t bank_count;              /* 1 to MOEKERN_MAX_BANKS */
  const moekern_routing *routing; /* NULL if every call brings its ids */
  /* NULL, or float [the routing's E, any K], as for moekern_linear. */
  const moekern_matrix *router;
  /* NULL, or a bank of one expert that every token goes through. */
  const moekern_bank *shared;
  /* [H], wide, f32 with f32 weights and else half, or absent. The shared expert's
   * weight is sigmoid(x . shared_gate) in place of 1. */
  moekern_tensor shared_gate;
  /* i32 [global ids], or absent: this layer's id for each. An entry that is none
   * of its ids, such as -1, and an id outside the map mean no expert. */
  moekern_tensor expert_map;
  size_t identity_experts;
  int weighting; /* MOEKERN_WEIGHTING_*, for the routed experts */
  int reserved;  /* zero */
  /* 0 means 1. With more, the banks hold one rank's equal share of the experts,
   * and every run needs an exchange. Ids then count the banks of rank 0, those
   * of rank 1 and so on, before the identity experts. */
  size_t ranks;
  const moekern_latent *latent; /* may be NULL; UNSUPPORTED with a shared_gate */
} moekern_layer_options;

/* Validates and plans an immutable layer. No tensor is copied: all must outlive
 * it, and the caller must not change them while it runs.
 * Statuses: UNSUPPORTED (a format that the back end lacks). */
moekern_status moekern_layer_create(moekern_context context, const moekern_layer_options *options,
                                    moekern_layer *layer, moekern_error *error);

/* Gives the status and message that moekern_layer_create would, as far as shapes,
 * dtypes and options decide them, and creates nothing. It reads neither `data`
 * nor strides, so no weights need exist, and `packed` may be absent.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_layer_check(moekern_context context, const moekern_layer_options *options,
                                   moekern_error *error);

moekern_status moekern_layer_destroy(moekern_layer layer, moekern_error *error);

typedef struct moekern_batch_limits {
  size_t struct_size;
  size_t tokens;
  size_t top_k;              /* 0 means that of the layer's routing, or of the exchange */
  moekern_exchange exchange; /* that of the runs, or null; it need not be connected */
} moekern_batch_limits;

/* Scratch bytes that suffice for every run within `limits`. */
moekern_status moekern_layer_scratch_size(moekern_layer layer, const moekern_batch_limits *limits,
                                          size_t *bytes, moekern_error *error);

/* Give `logits`, or `ids` with `weights`, or neither if the layer has a router. */
typedef struct moekern_layer_args {
  size_t struct_size;
  /* [T, H], wide, of the output's dtype. It may be e4m3 instead if every bank
   * would quantise it and there is no shared_gate, identity expert or latent. Its
   * scales are then `input_scales`, or else each bank's input_scale. */
  moekern_tensor input;
  /* [T, H], wide; f32 with f32 weights, else half or f32. It may be the very same
   * view as `input` or `router_input`. */
  moekern_tensor output;
  moekern_tensor logits;  /* float [T, E]; needs the layer's routing */
  moekern_tensor ids;     /* index [T, k]; an id may repeat within a token */
  moekern_tensor weights; /* f32 [T, k] */
  /* [T, the router's K], of the output's dtype; if absent, `input`. Only if the
   * router runs. */
  moekern_tensor router_input;
  /* f32 [T, ceil(H/128)] or [T, 1], for e4m3 input if no bank has an input_scale. */
  moekern_tensor input_scales;
  const moekern_token_routing *token_routing; /* may be NULL; not with `ids` */
  /* Null, or one of the layer's context, ranks, experts, k, H and dtype. The run
   * is then a step of it, which a rank with no tokens must make too: it routes,
   * dispatches, runs this rank's banks and combines. Shared and identity experts
   * run at the token's own rank. An e4m3 input travels as it is, with its scales.
   * Any other is quantised before it leaves if the payload is e4m3, which needs
   * routed banks that all quantise alike. With such a payload, ranks whose static
   * input_scale differs get PEER_FAILED. */
  moekern_exchange exchange;
  /* Written, unless absent: the ids and weights that the layer chose, which are
   * those of moekern_route, before any expert_map. Not with `ids`. */
  moekern_tensor chosen_ids;     /* index [T, k] */
  moekern_tensor chosen_weights; /* f32 [T, k] */
} moekern_layer_args;

/* Enqueues output[t] = the sum over j of weights[t][j] * expert ids[t][j] of
 * input[t], plus the shared expert's share. An id that names no expert adds
 * nothing. The bits are those of the stages below, called in turn: linear (to
 * f32), route, align, quantize (if the bank does), gemm with the activation
 * (then to e4m3, if down takes that), gemm, combine. Only x . shared_gate is
 * summed in an order of its own. In f16, whose range an expert's output may pass
 * before it is weighed, the second gemm applies the weights (WEIGHT_AFTER_BIAS),
 * the shared expert's too, and combine gets 1 in their place, unless a bank has
 * a norm. Norms are no stage. The workspace belongs to the layer's context.
 *
 * With f32 output and other weights, the experts still work in the layer's half
 * dtype, or in bf16 if it has no half tensor. They read the input rounded to that,
 * which is also the dtype of latent rows and of an exchange. On the CPU, the router,
 * shared_gate, identity experts and a latent's projection read it as it is, and
 * the output is not rounded. CUDA gives the bits of a run in that half dtype, on
 * the rounded input and router_input.
 * Statuses: UNSUPPORTED (on CUDA, an f32 router_input wider than the output); with
 * an exchange, CAPACITY_EXCEEDED and PEER_FAILED. */
moekern_status moekern_layer_run(moekern_layer layer, moekern_workspace workspace,
                                 const moekern_layer_args *args, void *stream,
                                 moekern_error *error);

/* The kernels of a run, in order, with ", " between them:
 *   router          the router's GEMM
 *   route           the choice of experts; on a GPU as a rule part of the next kernel
 *   quantize        likewise
 *   sort            of the routes by expert
 *   gemm(L: W)      the experts' GEMMs W, such as "gate_up down", "bank1.down" or
 *                   "shared.down", and then "combine" if they do that too
 *   decode          for a few tokens, all steps that have no kernel before or after it
 *   decode_fused(L) all from the choice of experts on, for a few tokens
 *   decode_dequant  the same up to combine, for weights that are dequantised
 *   norm            of one bank's outputs, or of latent rows
 *   combine         the weighted sum
 *   project         into or out of the latent space
 *   round, widen    f32 tokens to half and back, on a GPU
 * L is the loop along K: plain, e4m3, dequantize, expand or blocks. With a latent,
 * the shared expert has kernels of its own, at the end. The text is for people,
 * and may differ between releases. */
typedef struct moekern_plan {
  size_t struct_size;
  char kernels[1024];
} moekern_plan;

/* What moekern_layer_run would run for `args`, of which it reads no `data`. For a
 * batch that runs in chunks, that of the first; for no tokens, an empty text.
 * Statuses: UNSUPPORTED (with an exchange). */
moekern_status moekern_layer_plan(moekern_layer layer, const moekern_layer_args *args,
                                  moekern_plan *plan, moekern_error *error);

/* ---- Stage: route ------------------------------------------------------- */

typedef struct moekern_route_args {
  size_t struct_size;
  const moekern_routing *routing;
  moekern_tensor logits;                      /* float [T, E] */
  moekern_tensor ids;                         /* written: index [T, k] */
  moekern_tensor weights;                     /* written: f32 [T, k] */
  const moekern_token_routing *token_routing; /* may be NULL */
} moekern_route_args;

/* Enqueues the choice of experts that moekern_routing describes. */
moekern_status moekern_route(moekern_context context, const moekern_route_args *args, void *stream,
                             moekern_error *error);

/* ---- Stage: align ------------------------------------------------------- */

/* Routes sorted by expert, in blocks that each belong to one expert. The three
 * tensors are i32. With N = T * k routes:
 *
 * `sorted_ids` [L] lists the routes of each expert in ascending order, experts
 * ascending, each padded to a multiple of `block_size`. Experts with no route
 * take no room. Padding, and every cell from P up to L, holds N.
 * `block_experts` [at least ceil(L / block_size)] holds each block's expert,
 * and a tail value from block P / block_size to its end.
 * `padded_count` [1] holds P, the sum of the padded counts. */
typedef struct moekern_alignment {
  size_t struct_size;
  moekern_tensor sorted_ids;
  moekern_tensor block_experts;
  moekern_tensor padded_count;
  size_t block_size; /* 1 to MOEKERN_MAX_BLOCK_SIZE */
} moekern_alignment;

enum { MOEKERN_TAIL_MINUS_ONE = 0, MOEKERN_TAIL_ZERO = 1 };

enum {
  /* Routes are sorted by their own ids, and each cell of `block_experts` then
   * goes through the map, whatever that holds. A tail of -1 becomes the map's
   * last entry, and one of 0 its first. */
  MOEKERN_MAP_BLOCKS = 0,
  /* Ids go through the map first. Routes that it sends outside [0, E) are left
   * out. */
  MOEKERN_MAP_IDS = 1
};

/* Give `ids`, or for the batched form `counts` and `capacity`. There expert e
 * has the routes from e * capacity on, N is E * capacity, and there is no map. */
typedef struct moekern_align_args {
  size_t struct_size;
  moekern_tensor ids;                 /* index [T, k]; those outside [0, E) are left out */
  size_t experts;                     /* E */
  const moekern_alignment *alignment; /* its tensors are written */
  moekern_tensor expert_map;          /* i32 [E], or absent */
  int map_mode;                       /* MOEKERN_MAP_* */
  int tail;                           /* MOEKERN_TAIL_* */
  moekern_tensor counts;              /* index [E], each clamped to [0, capacity] */
  size_t capacity;                    /* N is at most MOEKERN_MAX_TOKENS * MOEKERN_MAX_TOP_K */
} moekern_align_args;

/* The shortest `sorted_ids` and `block_experts` that moekern_align accepts: L
 * is the largest P that any ids or counts give. Like the next call, it reads no
 * `data`, and of `alignment` only `block_size`. */
moekern_status moekern_align_lengths(const moekern_align_args *args, size_t *sorted_length,
                                     size_t *block_count, moekern_error *error);

/* Scratch bytes that suffice for these arguments, and for fewer tokens. */
moekern_status moekern_align_scratch_size(moekern_context context, const moekern_align_args *args,
                                          size_t *bytes, moekern_error *error);

/* Enqueues the sort. */
moekern_status moekern_align(moekern_workspace workspace, const moekern_align_args *args,
                             void *stream, moekern_error *error);

/* ---- Stage: quantize ---------------------------------------------------- */

/* R is at most MOEKERN_MAX_TOKENS * MOEKERN_MAX_TOP_K, here and in gemm. */
typedef struct moekern_quantize_args {
  size_t struct_size;
  moekern_tensor input;  /* half, or on the CPU f32, [R, K], wide */
  moekern_tensor output; /* written: e4m3 [R, K], wide */
  moekern_tensor scales; /* written: f32 [R, ceil(K/128)], or for TOKENS [R, 1] */
  moekern_tensor scale;  /* or in their place a static one, read: f32 [1] */
  int quantization;      /* MOEKERN_QUANTIZATION_* but NONE; zero with a static scale */
  int reserved;          /* zero */
} moekern_quantize_args;

/* Enqueues, for the values of each scale: scale = max(largest magnitude, 1e-10)
 * * (1 / 448), and output = input / scale, rounded to nearest and saturated; a
 * quotient within an fp32 step of a tie may go either way. A NaN stays one, and
 * does not count for the scale. K is a multiple of MOEKERN_WIDTH_MULTIPLE. A
 * static scale that is not a positive normal number makes every value NaN.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_quantize(moekern_context context, const moekern_quantize_args *args,
                                void *stream, moekern_error *error);

/* ---- Stage: grouped expert GEMM ------------------------------------------ */

enum { MOEKERN_WEIGHT_BEFORE_BIAS = 0, MOEKERN_WEIGHT_AFTER_BIAS = 1 };

/* An e4m3 tensor comes with either its `*_scales` or a static `*_scale`. Its
 * groups of 128 end where the matrix's blocks do, so a shard's first is short.
 * With four-bit weights they start at its first column, whatever first_col is. */
typedef struct moekern_gemm_args {
  size_t struct_size;
  const moekern_matrix *matrix;       /* [E, N, K]; the gate if `up` is given */
  const moekern_matrix *up;           /* NULL, or like `matrix`, as in a bank */
  const moekern_alignment *alignment; /* read */
  /* [R / routes_per_row, K], wide: of the dtype of plain weights; else half, or
   * with scaled weights e4m3. Weights that are packed for e4m3 take only that. */
  moekern_tensor input;
  moekern_tensor input_scales; /* f32 [its rows, ceil((first_col + K)/128) or 1] */
  /* Written: [R, N], wide, a row per route; f32 with f32 weights, else half.
   * With e4m3 input and an activation it may be e4m3 instead: the fp32
   * activations are then quantised by moekern_quantize's rule. */
  moekern_tensor output;
  moekern_tensor output_scales; /* written: f32 [R, ceil((first_row + N)/128)] */
  /* 1 to MOEKERN_MAX_TOP_K; 0 means 1. Use k if `input` has a row per token. */
  size_t routes_per_row;
  /* With `up`, NULL means all zeros. Without, it is ungated, and NULL means none. */
  const moekern_activation *activation;
  moekern_tensor input_scale;  /* f32 [1] */
  moekern_tensor output_scale; /* read: f32 [1] */
  /* f32 [rows of input, routes_per_row], or absent: multiplies each route's
   * products in fp32, before or after their biases are added. */
  moekern_tensor route_weights;
  int quantization; /* of `output_scales`: GROUPS or POWER_OF_TWO; else zero */
  int weight_order; /* MOEKERN_WEIGHT_*; zero without `route_weights`, or with an activation */
} moekern_gemm_args;

/* Scratch bytes that suffice for these arguments, and for fewer routes. It
 * reads shapes and formats only, so every `data` may be NULL. */
moekern_status moekern_gemm_scratch_size(moekern_context context, const moekern_gemm_args *args,
                                         size_t *bytes, moekern_error *error);

/* Enqueues, for each route r in a block of expert e, with x the row
 * r / routes_per_row of `input`: output[r] = matrix[e] x, or the activation of
 * that and up[e] x. Rows of other routes are left as they were.
 *
 * The alignment may come from elsewhere, with its blocks and their routes in any
 * order, and must list no route twice. Cells from `padded_count` on, routes
 * outside [0, R) and blocks whose expert is outside [0, E) are skipped. No values
 * in it cause a stray access.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_gemm(moekern_workspace workspace, const moekern_gemm_args *args,
                            void *stream, moekern_error *error);

/* ---- Stage: combine ----------------------------------------------------- */

typedef struct moekern_combine_args {
  size_t struct_size;
  moekern_tensor input;   /* half, or on the CPU f32, [T * k, H], wide */
  moekern_tensor weights; /* f32 [T, k] */
  /* index [T, k], or absent. A route whose id is outside [0, experts +
   * identity_experts) adds nothing, whatever its row and its weight hold. */
  moekern_tensor ids;
  size_t experts;        /* used with `ids` */
  moekern_tensor output; /* written: [T, H], wide, of the input's dtype */
  /* Needs `ids`. Ids from `experts` on take the token's row of `identity_input`,
   * which is like `output`, in place of their own. */
  size_t identity_experts;
  moekern_tensor identity_input;
  moekern_tensor shared;         /* like `output`, or absent: a last term */
  moekern_tensor shared_weights; /* f32 [T], for that term; absent means 1 */
} moekern_combine_args;

/* Enqueues output[t] = the sum of weights[t][j] * input[t * k + j], in fp32 and
 * in ascending j. Statuses: UNSUPPORTED. */
moekern_status moekern_combine(moekern_context context, const moekern_combine_args *args,
                               void *stream, moekern_error *error);

/* ---- The exchange: experts spread over ranks ------------------------------ */

/* Each rank holds an equal run of the experts: id e is at rank e / (E / ranks).
 * With replicas, E counts the slots of moekern_rebalance. Any other placement
 * comes from a layer's expert_map or replica tables.
 *
 * Setting up. Each rank creates its exchange, which waits for nobody and yields
 * a card. The caller carries all cards to all ranks, by any means, and connects.
 * Ranks may be processes or threads, or with peer memory streams of one thread.
 *
 * Trust. Ranks trust each other as the threads of one process do. Cards are
 * checked for mistakes, not for forgery: one names memory that kernels will write
 * or an address to connect to, and may open this rank's buffers to whoever holds
 * it. Nothing is authenticated or encrypted. Carry cards and messages only by
 * means that no stranger can read or change.
 *
 * Steps. Dispatch, combine, sum and a layer's run are steps. All ranks make the
 * same steps in the same order, even with no tokens, and each dispatch is
 * followed by its combine. An exchange makes one step at a time, so its steps
 * share a stream or are ordered by events; use two to overlap two batches. Any
 * number of layers may share one. A refused call is no step, and peers go on
 * waiting for it. Steps on the CPU, and those of MOEKERN_COUNTS_EXACT, block
 * until the peers make theirs, so each rank needs a thread of its own.
 *
 * NCCL has two rules of its own. Graphs are collective: all ranks capture the
 * same steps, and replay the graphs of the same capture. A dispatch, sum or run
 * in which they do not fails the exchange. And the transfers of all exchanges on
 * a GPU run one at a time, in the order of the calls and graph launches, which
 * must be the same on all ranks. Order your own use of NCCL with them by streams.
 *
 * Failures. A step that runs out of room, or whose peer fails, ends and leaves
 * zeros in its output; a dispatch, no rows. The exchange then stays failed:
 * moekern_exchange_status and all later steps give CAPACITY_EXCEEDED or
 * PEER_FAILED, as does that step if it blocks, and the replays of a graph give
 * zeros (with NCCL, stop replaying: it may block in the end). The other ranks
 * fail within their timeout. To go on, all ranks destroy the exchange and make
 * another. */

enum {
  /* CUDA, within one machine: kernels write into the memory of up to 64 ranks.
   * Each process must see the GPUs of all and share their /dev/shm, and the links
   * between the GPUs must have native atomics, as NVLink has and PCIe has not.
   * It sends only what is there and never blocks, so it ignores `counts` and
   * `route_capacity`. */
  MOEKERN_TRANSPORT_PEER_MEMORY = 0,
  MOEKERN_TRANSPORT_NCCL = 1,    /* CUDA; libnccl.so.2 is loaded at run time */
  MOEKERN_TRANSPORT_CALLBACK = 2 /* the caller's all-to-all, on any back end */
};

enum {
  /* A row comes back for each route. The output has the bits of one rank that
   * holds all experts, under any placement, if all ranks run the same kernels. */
  MOEKERN_EXCHANGE_EXACT = 0,
  /* A row comes back from each rank: the weighted sum of the token's routes
   * there, rounded to `dtype`. Bits then depend on the placement and, with
   * replicas, on the token's rank and position. */
  MOEKERN_EXCHANGE_LEAN = 1
};

enum {
  /* Messages are padded to the capacity, so that steps only enqueue. */
  MOEKERN_COUNTS_FIXED = 0,
  /* Ranks swap counts first and send no padding. Steps wait for their stream,
   * and are refused while it is being captured. */
  MOEKERN_COUNTS_EXACT = 1
};

/* One all-to-all, in the shape of MPI_Alltoallv. The library fills it in. The
 * four arrays are in host memory, count bytes and have an entry for each rank,
 * this one included. What a rank sends to another is what that one expects. The
 * struct and the arrays last until the callback returns. */
typedef struct moekern_transfer {
  size_t struct_size; /* the library's: read no field that lies beyond it */
  size_t ranks;
  const void *send; /* in the context's memory, like `receive` */
  const size_t *send_offsets;
  const size_t *send_bytes;
  void *receive;
  const size_t *receive_offsets;
  const size_t *receive_bytes;
  size_t timeout_ms;
  void *stream; /* CUDA: the transfer must take its place in this stream's order */
} moekern_transfer;

/* Runs on the thread that makes the step. Returns 0 once the transfer is done,
 * or on CUDA enqueued. Any other value fails the exchange, and shows in the
 * message. The library cannot interrupt it, so it must give up by itself after
 * `timeout_ms`, and touch neither buffer from then on. It must not throw. If it
 * ends its thread, the exchange has failed. */
typedef int (*moekern_all_to_all)(void *user, const moekern_transfer *transfer);

/* Ranks must agree on all from `ranks` to `transport`, and on the release. */
typedef struct moekern_exchange_options {
  size_t struct_size;
  size_t rank;     /* below `ranks` */
  size_t ranks;    /* divides E */
  size_t experts;  /* E, of all ranks, without identity experts */
  size_t top_k;    /* k */
  size_t hidden;   /* H */
  size_t capacity; /* the most tokens that a rank brings to a step; at least 1 */
  /* The most routes that one rank may have at one other, or at itself, in a
   * step. Buffers and padded messages are sized by it. It is at most capacity *
   * k, which 0 also means and no step can exceed. */
  size_t route_capacity;
  size_t payload_scales; /* f32 scales in each e4m3 row, up to H / 16; else zero */
  int dtype;             /* of the rows that come back: half, or on the CPU f32 */
  int payload;           /* of the rows that go out: e4m3, or `dtype`, which 0 also means */
  int mode;              /* MOEKERN_EXCHANGE_* */
  int counts;            /* MOEKERN_COUNTS_* */
  int transport;         /* MOEKERN_TRANSPORT_* */
  int reserved;          /* zero */
  size_t timeout_ms;     /* the longest wait for a peer, below 2^31; 0 means 30000 */
  /* NCCL: an ncclComm_t of this rank and these ranks, which must outlive the
   * exchange. With NULL on all ranks the exchange makes its own, from a unique id
   * in rank 0's card. To end a wait, it aborts its own; the caller's is left to
   * the caller to abort once the status shows the failure. */
  void *nccl_comm;
  moekern_all_to_all all_to_all; /* given exactly for MOEKERN_TRANSPORT_CALLBACK */
  void *user;                    /* its first argument */
} moekern_exchange_options;

/* What the other ranks must know of one, good while its exchange lives. Its size
 * is fixed; copy it as bytes. */
typedef struct moekern_exchange_card {
  size_t opaque[64];
} moekern_exchange_card;

/* Allocates this rank's buffers, and writes its card.
 * Statuses: UNSUPPORTED (a transport that the back end lacks), UNAVAILABLE (no NCCL). */
moekern_status moekern_exchange_create(moekern_context context,
                                       const moekern_exchange_options *options,
                                       moekern_exchange *exchange, moekern_exchange_card *card,
                                       moekern_error *error);

/* Connects `exchanges`, all the ranks that this thread drives, to the others.
 * `cards` has one for each rank, in their order. If they disagree, every rank is
 * refused alike, with the field and the ranks named. Only NCCL waits for peers.
 * Statuses: UNSUPPORTED (more than one of NCCL), UNAVAILABLE (peer memory cannot
 * reach a rank), PEER_FAILED. */
moekern_status moekern_exchange_connect(const moekern_exchange *exchanges, size_t exchange_count,
                                        const moekern_exchange_card *cards, size_t card_count,
                                        moekern_error *error);

/* Needs no call of any peer, whatever became of them. Peer memory is freed once
 * the other processes have destroyed theirs or died. If that takes over half a
 * second, it is freed with a later exchange of the context, or the context. */
moekern_status moekern_exchange_destroy(moekern_exchange exchange, moekern_error *error);

/* OK, or the failure that the work done so far has met. It never waits, so ask
 * after waiting for the stream. Statuses: CAPACITY_EXCEEDED, PEER_FAILED. */
moekern_status moekern_exchange_status(moekern_exchange exchange, moekern_error *error);

/* The received tensors have N rows. N is the caller's choice, up to
 * MOEKERN_MAX_EXCHANGE_ROWS; ranks * capacity always suffices. */
typedef struct moekern_dispatch_args {
  size_t struct_size;
  moekern_tensor input;           /* the payload's dtype, [T, H], wide */
  moekern_tensor input_scales;    /* f32 [T, payload_scales], or absent if that is 0 */
  moekern_tensor ids;             /* index [T, k]; those outside [0, E) go nowhere */
  moekern_tensor weights;         /* f32 [T, k] */
  moekern_tensor received;        /* written: like `input`, [N, H], wide */
  moekern_tensor received_scales; /* written: like `input_scales` */
  /* Written: i32 [N, k], counted from this rank's first expert. Routes that are
   * not this rank's, and all of the rows that are left over, get -1. */
  moekern_tensor received_ids;
  moekern_tensor received_weights; /* written: f32 [N, k]; 0 where the id is -1 */
  moekern_tensor received_counts;  /* written: i32 [ranks], the rows from each */
} moekern_dispatch_args;

/* Enqueues a step that takes each token once to each rank that has one of its
 * experts. Rows arrive without gaps, by rank and then in their order there. The
 * payloads of the rows that are left over stay as they were.
 * Statuses: CAPACITY_EXCEEDED, PEER_FAILED. */
moekern_status moekern_exchange_dispatch(moekern_exchange exchange,
                                         const moekern_dispatch_args *args, void *stream,
                                         moekern_error *error);

/* Enqueues a step that is moekern_combine for the tokens of the last dispatch,
 * with each route's row taken from the rank that it went to. So `input` holds
 * this rank's results for what it received: [N * k, H], a row for each route as
 * moekern_gemm writes them. In lean mode it is [N, H], weighted already, as
 * moekern_layer_run writes them; each such row takes the place of the first of
 * its routes in the sum. `ids` only tell identity experts, and `experts` is E.
 * Statuses: CAPACITY_EXCEEDED, PEER_FAILED. */
moekern_status moekern_exchange_combine(moekern_exchange exchange, const moekern_combine_args *args,
                                        void *stream, moekern_error *error);

typedef struct moekern_sum_args {
  size_t struct_size;
  /* index [L, E] or [E], such as the `load` of L routings, in the same shape on
   * all ranks. This E need not be the exchange's. */
  moekern_tensor input;
  moekern_tensor output; /* written: like `input`, and may be the very same view */
} moekern_sum_args;

/* Enqueues a step that gives every rank the sum of all inputs; it wraps round.
 * moekern_rebalance then gives them all the same placement.
 * Statuses: CAPACITY_EXCEEDED, PEER_FAILED. */
moekern_status moekern_exchange_sum(moekern_exchange exchange, const moekern_sum_args *args,
                                    void *stream, moekern_error *error);

/* ---- Dense GEMM, for routers and for few tokens --------------------------- */

/* N and K are any sizes from 1 to MOEKERN_MAX_WIDTH, and no tensor need be wide.
 * It is fastest if those along K are, with rows of whole 16 bytes. */
typedef struct moekern_linear_args {
  size_t struct_size;
  /* [N, K] of one expert: f32, half, or e4m3 with one scale (more, and four-bit
   * weights, are UNSUPPORTED). The gate if `up` is given. */
  const moekern_matrix *matrix;
  const moekern_matrix *up;             /* NULL, or like `matrix` in shape and dtype */
  const moekern_activation *activation; /* as in moekern_gemm_args */
  /* [T, K]: e4m3 with e4m3 weights; else half, or on the CPU f32. */
  moekern_tensor input;
  moekern_tensor input_scale;  /* with e4m3 input: f32 [1]; absent means 1 */
  moekern_tensor output;       /* written: f32, half or e4m3 [T, N] */
  moekern_tensor output_scale; /* with e4m3 output: f32 [1], which divides; absent means 1 */
  /* index [T], or absent, and then the next three are zero. The first
   * `scaled_columns` outputs are multiplied by 1 + position_scale *
   * ln(1 + floor((position + 1) / position_period)). Positions are clamped to
   * [0, 2^31 - 1]. */
  moekern_tensor positions;
  size_t scaled_columns;  /* 1 to N */
  size_t position_period; /* 1 to 2^31 - 1; Llama-4 has 8192 */
  float position_scale;   /* finite; Llama-4 has 0.1 */
  int reserved;           /* zero */
} moekern_linear_args;

/* Enqueues, in fp32: the products, times (input scale * weight scale), plus the
 * biases; the activation; the position's factor; one rounding to the output's
 * dtype, saturated for e4m3. With PDL, settled weights are loaded while the
 * kernel before it still runs, and others are brought as far as L2.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_linear(moekern_context context, const moekern_linear_args *args,
                              void *stream, moekern_error *error);

/* ---- Repacking weights, once ---------------------------------------------- */

/* The bytes that moekern_pack writes for one expert. For four-bit weights that is
 * little more than its values, scales and zero points take, and for INT8 and GGUF
 * ones at most 8.75 bits a weight, with K rounded up to 64. For lossless weights it
 * is the least, whatever their values. It reads no `data`, and ignores `packed`.
 * Like the next two calls, it also ignores bias, global_scales and contents.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_pack_size(moekern_context context, const moekern_matrix *matrix,
                                 size_t *bytes, moekern_error *error);

/* Enqueues the count of the bytes that each expert needs in `packed`, which it
 * ignores, into `bytes`: i64 [E], even if the matrix leaves that out. Each is a
 * multiple of 16. Most weights need moekern_pack_size. Lossless ones need
 * more where many are far from their neighbours in magnitude, as scattered zeros
 * are: a third more at most, and as a rule next to nothing.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_pack_measure(moekern_context context, const moekern_matrix *matrix,
                                    const moekern_tensor *bytes, void *stream,
                                    moekern_error *error);

/* Enqueues the copy of a matrix's values, scales and zero points into its
 * `packed`, in the order that kernels take them. They may be freed once it is
 * done. Experts may be packed a few at a time, into their rows of one tensor.
 * A row holds all of its expert but bias and global_scales, and may be copied to
 * another row. Between a layer's runs, or a graph's replays, its rows may be
 * packed again.
 *
 * If a row of `packed` is shorter than its expert needs, each output whose weights
 * it cannot hold is NaN in later calls. Nothing outside the rows is touched.
 *
 * Packed weights live in memory only and are NOT a storage format: their layout
 * may differ between releases and between contexts. Keep the checkpoint.
 * Statuses: UNSUPPORTED. */
moekern_status moekern_pack(moekern_context context, const moekern_matrix *matrix, void *stream,
                            moekern_error *error);

/* source[e][c][n] is the weight of output n and input c. */
enum { MOEKERN_LAYOUT_TRANSPOSED = 0 };

/* E is at most MOEKERN_MAX_EXPERTS, and both tensors may leave it out together.
 * K and N are from 1 to 2 * MOEKERN_MAX_WIDTH. */
typedef struct moekern_repack_args {
  size_t struct_size;
  moekern_tensor source;      /* float or e4m3 [E, K, N] */
  moekern_tensor destination; /* written: [E, N, K], of the same dtype */
  int layout;                 /* of the source: MOEKERN_LAYOUT_* */
  int reserved;               /* zero */
} moekern_repack_args;

/* Enqueues a copy into the layout of moekern_matrix. A fused tensor is repacked
 * whole; gate and up are views of the result. */
moekern_status moekern_repack(moekern_context context, const moekern_repack_args *args,
                              void *stream, moekern_error *error);

/* ---- Load balancing ------------------------------------------------------- */

enum {
  /* DeepSeek's EPLB, step for step. Equal weights keep their order. */
  MOEKERN_BALANCE_EPLB = 0,
  /* Searches on from there. Its hottest GPU never carries more than EPLB's. No GPU
   * holds an expert twice, unless it holds every expert that it may, or the search
   * finds no other way to match EPLB's hottest GPU. */
  MOEKERN_BALANCE_REFINED = 1
};

/* Places E experts, and replicas of the busy ones, in P slots, for each of L
 * layers. Slot p is on GPU p / (P / gpus), and GPU g on node g / (gpus / nodes).
 * Replicas share their expert's load equally. If `nodes` divides `groups`, the
 * placement is hierarchical: each node gets equally many whole groups, with
 * their replicas. Else it is global. All tensors are in HOST memory, and may
 * leave L out together. */
typedef struct moekern_rebalance_args {
  size_t struct_size;
  /* f32, i32, u32 or i64 [L, E]: finite and not negative. u32 is unsigned here. */
  moekern_tensor load;
  size_t groups; /* divides E; 0 means 1 */
  size_t nodes;  /* divides `gpus`; 0 means 1 */
  size_t gpus;   /* divides P */
  /* Written: index [L, P], each slot's expert. P is at least E. */
  moekern_tensor slot_experts;
  /* Written: index [L, E, R], each expert's slots, padded with -1. R = P - E + 1
   * always suffices; a placement that needs more than R is refused. */
  moekern_tensor replica_slots;
  moekern_tensor replica_counts; /* written: index [L, E] */
  /* index [L, P], or absent: the present placement, with every expert in it. As
   * few experts as the search can manage then move to another GPU, and those
   * that stay on one keep their slot. With MOEKERN_BALANCE_REFINED, experts also
   * move so that no more repeat on a GPU than would without it. It may be the very
   * same view as `slot_experts`. */
  moekern_tensor previous;
  /* With `previous`, the hottest GPU may carry 1 + slack times what it would
   * without. Finite and not negative. */
  float slack;
  int policy; /* MOEKERN_BALANCE_* */
} moekern_rebalance_args;

/* Runs on the calling thread, and gives the same placement for the same input. */
moekern_status moekern_rebalance(const moekern_rebalance_args *args, moekern_error *error);

#ifdef __cplusplus
}
#endif

#endif
