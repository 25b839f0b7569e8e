// The rules of weight formats: half dtypes, fp8 scalings and shards, four-bit weights and packing.
#include "support/option_names.h"
#include "support/refusal.h"

#include <array>
#include <climits>

namespace test {
namespace {

constexpr size_t kTokens = 3;
constexpr size_t kExperts = 2;
constexpr size_t kHidden = 256;
constexpr size_t kWidth = 96;

constexpr int kPlain = MOEKERN_ENCODING_PLAIN;
constexpr int kMxfp4 = MOEKERN_ENCODING_MXFP4;
constexpr int kNvfp4 = MOEKERN_ENCODING_NVFP4;
constexpr int kInt8 = MOEKERN_ENCODING_INT8;
constexpr int kMxfp8 = MOEKERN_ENCODING_MXFP8;
constexpr int kQ80 = MOEKERN_ENCODING_GGUF_Q8_0;

// A matrix to pack, with the header's shapes and no memory. `group` is only for int4's encodings.
moekern_matrix describe(int encoding, size_t n, size_t k, size_t group = 128, size_t first = 0) {
  const auto stack = [](int dtype, size_t rows, size_t cols) {
    return moekern_tensor{nullptr, dtype, 3, {kExperts, rows, cols}, {}};
  };
  auto matrix = sized<moekern_matrix>();
  matrix.encoding = encoding;
  if (encoding == kLossless) {
    matrix.values = stack(kBf16, n, k);
    return matrix;
  }
  if (encoding == kMxfp4 || encoding == kNvfp4) {
    matrix.values = stack(kU8, n, k / 2);
    matrix.scales =
        encoding == kMxfp4 ? stack(kE8m0, n, blocks_of(k, 32)) : stack(kE4m3, n, k / 16);
    return matrix;
  }
  matrix.block_cols = group;
  matrix.first_col = first;
  const size_t groups = blocks_of(first + k, group);
  if (encoding == kInt4) {
    matrix.values = stack(kI32, n, k / 8);
    matrix.scales = stack(kBf16, n, groups);
    matrix.zero_points = stack(kI32, n / 8, groups);
  } else {
    matrix.values = encoding == kAwq ? stack(kU32, k, n / 8) : stack(kI32, k / 8, n);
    matrix.scales = stack(kF16, groups, n);
    matrix.zero_points = stack(kU32, groups, n / 8);
  }
  return matrix;
}

std::array<moekern_tensor *, 3> sources_of(moekern_matrix &matrix) {
  return {&matrix.values, &matrix.scales, &matrix.zero_points};
}

size_t pack_size(const Device &device, const moekern_matrix &matrix) {
  size_t bytes = 0;
  call(moekern_pack_size, device.handle, &matrix, &bytes);
  return bytes;
}

// A layer of one bank that is run from ids, and a call of each stage that takes a format. The
// grouped GEMM is that of gate and up.
struct Args {
  explicit Args(Arena &memory) : arena(memory), dense(arena.matrix(kF16, {kExperts, kHidden})) {
    use(kScaled);
    routing.top_k = 1;
    options.banks = banks.data();
    options.bank_count = 1;
    run.input = arena.in(kF16, {kTokens, kHidden});
    run.output = arena.out(kF16, {kTokens, kHidden});
    run.ids = arena.in(kI32, {kTokens, 1});
    run.weights = arena.in(kF32, {kTokens, 1});

    alignment = {sizeof alignment, arena.in(kI32, {8}), arena.in(kI32, {2}), arena.in(kI32, {1}),
                 4};
    gemm.matrix = &first.gate;
    gemm.up = &first.up;
    gemm.alignment = &alignment;
    gemm.input = quantize.input = linear.input = run.input;
    gemm.output = arena.out(kF16, {kTokens, kWidth});

    quantize.output = arena.out(kE4m3, {kTokens, kHidden});
    quantize.scales = arena.out(kF32, {kTokens, 2});
    linear.matrix = &dense;
    linear.output = arena.out(kF16, {kTokens, kExperts});
  }

  moekern_matrix with_packed(moekern_matrix matrix) {
    const size_t bytes = pack_size(arena.device, matrix);
    // The arena has no room for a bank of lossless ones.
    matrix.packed = matrix.encoding == kLossless
                        ? moekern_tensor{zeros.data, kU8, 2, {kExperts, bytes}, {}}
                        : arena.in(kU8, {kExperts, bytes});
    return matrix;
  }
  // Plain weights are f16, and scaled ones have blocks of 128. They take no room of their own.
  moekern_matrix make(int encoding, size_t n, size_t k) {
    if (encoding != kPlain && encoding != kScaled) {
      return with_packed(describe(encoding, n, k));
    }
    auto matrix = sized<moekern_matrix>();
    matrix.encoding = encoding;
    matrix.values = {zeros.data, encoding == kPlain ? kF16 : kE4m3, 3, {kExperts, n, k}, {}};
    if (encoding == kScaled) {
      matrix.scales = arena.in(kF32, {kExperts, blocks_of(n, 128), blocks_of(k, 128)});
    }
    return matrix;
  }
  // Q8_0, int8 in groups of 128, or MXFP8.
  void use_in_place(int encoding) {
    use(kPlain);
    for (moekern_matrix *matrix : {&first.gate, &first.up, &first.down}) {
      size_t *shape = matrix->values.shape;
      matrix->encoding = encoding;
      matrix->values.dtype = encoding == kQ80 ? kU8 : encoding == kInt8 ? kI8 : kE4m3;
      if (encoding == kQ80) {
        shape[2] = shape[2] / 32 * 34;
      } else {
        matrix->scales =
            arena.in(encoding == kInt8 ? kF16 : kE8m0,
                     {kExperts, shape[1], blocks_of(shape[2], encoding == kInt8 ? 128 : 32)});
      }
    }
  }
  void fill(OwnedBank &owned, int encoding) {
    owned.gate = owned.up = make(encoding, kWidth, kHidden);
    owned.down = make(encoding, kHidden, kWidth);
  }
  void use(int encoding) { fill(first, encoding); }
  // Packed for e4m3 activations, which takes as many bytes.
  void use_for_e4m3(int encoding) {
    use(encoding);
    first.gate.input_dtype = first.up.input_dtype = first.down.input_dtype = kE4m3;
  }
  void add_bank(int encoding) {
    options.bank_count = 2;
    fill(second, encoding);
  }
  void add_router() {
    options.routing = &routing;
    options.router = &dense;
  }
  void add_shared_gate(int dtype) {
    second.remake(arena, kE4m3, 1, kHidden);
    options.shared = &second.bank;
    options.shared_gate = arena.in(dtype, {kHidden});
  }
  // The width's 96 channels then lie in two blocks.
  void shard() {
    first.gate.first_row = first.up.first_row = first.down.first_col = 64;
    first.gate.scales = first.up.scales = first.down.scales = arena.in(kF32, {kExperts, 2, 2});
  }
  void scale_channels(moekern_matrix &matrix) {
    matrix.block_rows = 1;
    matrix.block_cols = MOEKERN_MAX_WIDTH;
    matrix.scales = arena.in(kBf16, {kExperts, matrix.values.shape[1], 1});
  }
  void use_e4m3(size_t scales = 2) {
    run.input.dtype = gemm.input.dtype = kE4m3;
    run.input_scales = gemm.input_scales = arena.in(kF32, {kTokens, scales});
  }
  void write_e4m3(size_t scales = 1) {
    use_e4m3();
    gemm.output.dtype = kE4m3;
    gemm.output_scales = arena.out(kF32, {kTokens, scales});
  }
  void use_tokens() {
    quantize.quantization = MOEKERN_QUANTIZATION_TOKENS;
    quantize.scales.shape[1] = 1;
  }
  // Makes `source` ready to be packed.
  void load(int encoding) {
    source = describe(encoding, kWidth, kHidden);
    for (moekern_tensor *tensor : sources_of(source)) {
      tensor->data = zeros.data;
    }
    source.packed = arena.out(kU8, {kExperts, pack_size(arena.device, source)});
  }
  void drop_experts_dimension() {
    for (moekern_tensor *tensor : {&source.values, &source.scales, &source.packed}) {
      if (tensor->rank > 0) {
        drop_dimension(*tensor, 0);
      }
    }
  }
  moekern_tensor scalar() { return arena.in(kF32, {1}); }

  Arena &arena;
  moekern_tensor zeros = arena.in(kF16, {kExperts, kWidth, kHidden});
  OwnedBank first, second;
  std::array<const moekern_bank *, 2> banks{&first.bank, &second.bank};
  moekern_matrix dense, source{};
  moekern_tensor bytes = arena.out(kI64, {kExperts});
  const moekern_tensor *measured_bytes = &bytes;
  moekern_routing routing = sized<moekern_routing>();
  moekern_layer_options options = sized<moekern_layer_options>();
  moekern_layer_args run = sized<moekern_layer_args>();
  Owned<moekern_layer, moekern_layer_destroy> layer;
  moekern_alignment alignment{};
  moekern_gemm_args gemm = sized<moekern_gemm_args>();
  moekern_quantize_args quantize = sized<moekern_quantize_args>();
  moekern_linear_args linear = sized<moekern_linear_args>();
  moekern_context context = arena.device.handle;
  void *stream = nullptr;
};

constexpr auto plan = plan_layer<Args>;
constexpr auto run = run_layer<Args>;
Outcome gemm(Args &a) { return attempt(moekern_gemm, a.arena.workspace.handle, &a.gemm, nullptr); }
Outcome quantize(Args &a) { return attempt(moekern_quantize, a.context, &a.quantize, nullptr); }
Outcome linear(Args &a) { return attempt(moekern_linear, a.context, &a.linear, nullptr); }
Outcome pack(Args &a) { return attempt(moekern_pack, a.context, &a.source, a.stream); }
Outcome measure(Args &a) {
  return attempt(moekern_pack_measure, a.context, &a.source, a.measured_bytes, a.stream);
}
Outcome size(Args &a) {
  size_t bytes = 0;
  Outcome outcome = attempt(moekern_pack_size, a.context, &a.source, &bytes);
  CHECK((bytes != 0) == (outcome.status == MOEKERN_STATUS_OK));
  return outcome;
}

const std::vector<Change<Args>> kHalfFaults{
    {run, CHANGE(a.run.output.dtype = kBf16),
     "output.dtype is 2 (bf16), but must be f16, as that of args.input"},
    {run, CHANGE(a.use(kPlain); a.run.input.dtype = a.run.output.dtype = kBf16),
     "input.dtype is 2"},
    {run, CHANGE(a.add_router(); a.use_e4m3(); a.run.output.dtype = kBf16), "output.dtype is 2"},
    {run, CHANGE(a.add_shared_gate(kBf16)), "input.dtype is 3"},
    {run, CHANGE(a.use(kMxfp4); a.run.input.dtype = kF32),
     "input.dtype is 1 (f32), but must be f16, as that of args.output"},
    {run, CHANGE(a.use(kMxfp4); a.run.output.dtype = kF32),
     "input.dtype is 3 (f16), but must be f32, as that of args.output"},
    {plan, CHANGE(a.use(kPlain); a.first.down.values.dtype = kBf16), "down.values.dtype is 2"},
    {plan, CHANGE(a.use(kPlain); a.add_bank(kPlain); a.second.gate.values.dtype = kBf16),
     "banks[1].gate.values.dtype is 2"},
    {plan, CHANGE(a.use(kPlain); a.add_router(); a.dense.values.dtype = kBf16),
     "router.values.dtype is 2"},
    {plan, CHANGE(a.use(kPlain); a.add_shared_gate(kBf16)), "shared_gate.dtype is 2"},
    {gemm, CHANGE(a.gemm.output.dtype = kBf16), "output.dtype is 2"},
    {gemm, CHANGE(a.use(kPlain); a.gemm.input.dtype = kBf16), "input.dtype is 2"},
    {gemm, CHANGE(a.gemm.input.dtype = kF32), "input.dtype is 1"},
    {linear, CHANGE(a.linear.input.dtype = kBf16), "input.dtype is 2"},
    {linear, CHANGE(a.linear.output.dtype = kBf16), "output.dtype is 2"},
};

const std::vector<Change<Args>> kScalingFaults{
    {plan, CHANGE(a.first.up.scales.dtype = kU8), "up.scales.dtype is 8 (u8)"},
    {plan, CHANGE(a.first.gate.values.dtype = kE8m0), "gate.values.dtype is 9 (e8m0)"},
    {plan, CHANGE(a.first.up.zero_points = a.scalar()), "up.zero_points is given"},
    {plan, CHANGE(a.first.up.global_scales = a.scalar()), "up.global_scales is given"},
    {plan, CHANGE(a.first.up.packed = a.zeros), "up.packed is given"},
    {plan, CHANGE(a.use(kPlain); a.first.gate.first_row = 16), "gate.first_row is 16"},
    {plan, CHANGE(a.use(kPlain); a.first.gate.first_col = 16), "gate.first_col is 16"},

    {plan, CHANGE(a.first.up.block_rows = 1), "up.block_rows is 1 and", kUnsupported},
    {plan, CHANGE(a.scale_channels(a.first.up); a.first.up.scales.shape[1] = 1),
     "up.scales.shape[1] is 1"},
    {plan, CHANGE(a.scale_channels(a.first.gate); a.first.gate.first_row = 16), "first_row is 16"},
    {gemm,
     CHANGE(a.scale_channels(a.first.down); a.first.down.block_cols = 0;
            a.first.down.first_col = 16; a.gemm.matrix = &a.first.down),
     "first_col is 16, but must be zero with a scale per channel"},
    {linear,
     CHANGE(a.dense = a.arena.matrix(kE4m3, {2, kHidden}); a.dense.block_rows = 1;
            a.dense.scales.shape[0] = 2),
     "matrix.scales has 2 x 1", kUnsupported},

    {plan, CHANGE(a.first.gate.first_row = 8), "gate.first_row is 8"},
    {plan, CHANGE(a.first.gate.first_row = 128), "gate.first_row is 128"},
    {plan, CHANGE(a.first.down.first_col = SIZE_MAX - 15), "first_col is 18446744073709551600"},
    {plan, CHANGE(a.first.gate.first_row = 48), "gate.scales.shape[1] is 1"},
    {plan, CHANGE(a.first.gate.block_rows = kWidth; a.first.gate.first_row = 16),
     "gate.first_row is 16"},
    {plan, CHANGE(a.shard(); a.first.up.first_row = 48), "up.first_row is 48"},
    {plan, CHANGE(a.shard(); a.first.down.first_col = 48), "down.first_col is 48"},
    {plan, CHANGE(a.first.down.first_row = 16; a.first.down.scales.shape[1] = 3),
     "down.first_row is 16"},
    {plan,
     CHANGE(a.first.bank.gate = nullptr; a.first.up.first_col = 16; a.first.up.scales.shape[2] = 3),
     "up.first_col is 16"},
    {gemm, CHANGE(a.first.up.first_col = 16; a.first.up.scales.shape[2] = 3), "up.first_col is 16"},
    {gemm, CHANGE(a.shard(); a.write_e4m3()), "output_scales.shape[1] is 1"},
    {gemm,
     CHANGE(a.use_e4m3(); a.gemm.up = nullptr; a.first.gate.first_col = 16;
            a.first.gate.scales.shape[2] = 3),
     "input_scales.shape[1] is 2"},

    {plan, CHANGE(a.first.bank.quantization = 4), "quantization is 4"},
    {plan, CHANGE(a.use(kPlain); a.first.bank.quantization = 3), "quantization is 3"},
    {plan, CHANGE(a.use(kInt4); a.first.bank.quantization = 1), "quantization is 1"},
    {plan, CHANGE(a.first.bank.quantization = 3; a.first.bank.input_scale = a.scalar()),
     "].input_scale is given"},
    {plan, CHANGE(a.use(kNvfp4); a.first.bank.down_input_scale = a.scalar()),
     "down_input_scale is given"},
    {plan, CHANGE(a.first.bank.reserved = 1), "reserved is 1"},
    {run, CHANGE(a.use_e4m3(); a.first.bank.quantization = 3), "input.dtype is 4"},
    {run, CHANGE(a.use_e4m3(); a.add_bank(kMxfp4)), "input.dtype is 4"},
    {quantize, CHANGE(a.quantize.quantization = 3), "quantization is 3"},
    {quantize, CHANGE(a.use_tokens(); a.quantize.scales.shape[1] = 2), "scales.shape[1] is 2"},
    {quantize, CHANGE(a.use_tokens(); a.quantize.scales = {}; a.quantize.scale = a.scalar()),
     "quantization is 2"},
    {quantize, CHANGE(a.quantize.reserved = 1), "reserved is 1"},
    {gemm, CHANGE(a.gemm.quantization = 1), "quantization is 1"},
    {gemm, CHANGE(a.write_e4m3(); a.gemm.quantization = 2), "quantization is 2"},
    {gemm, CHANGE(a.gemm.output.dtype = kE4m3), "output.dtype is 4"},
    {gemm, CHANGE(a.use(kInt4); a.use_e4m3()), "input.dtype is 4"},
    {gemm, CHANGE(a.gemm.weight_order = 1), "weight_order is 1"},
};

const std::vector<Change<Args>> kFourBitFaults{
    {size, CHANGE(a.source = a.first.up), "encoding is 1, but must be one that can be packed"},
    {size, CHANGE(a.load(kAwq); a.source.encoding = 99), "encoding is 99"},
    {size, CHANGE(a.load(kMxfp4); a.context = {}), "null handle", MOEKERN_STATUS_INVALID_HANDLE},
    {size, CHANGE(a.load(kMxfp4); a.source.values.dtype = kI32), "values.dtype is 5"},
    {size, CHANGE(a.load(kInt4); a.source.values.dtype = kI64), "values.dtype is 6"},
    {size, CHANGE(a.load(kMxfp4); a.source.values.shape[2] = 4), "shape[2] is 4, which gives 8"},
    {size, CHANGE(a.load(kGptq); a.source.values.shape[1] = 8194), "which gives 65552"},
    {size, CHANGE(a.load(kAwq); a.source.values.shape[2] = 3), "shape[2] is 3, which gives 24"},
    {size, CHANGE(a.load(kInt4); a.source.values.shape[2] += size_t{1} << 61),
     "shape[2] is 2305843009213693984"},
    {size, CHANGE(a.load(kMxfp4); a.source.scales.dtype = kE4m3), "scales.dtype is 4"},
    {size, CHANGE(a.load(kNvfp4); a.source.scales.dtype = kU8), "scales.dtype is 8"},
    {size, CHANGE(a.load(kInt4); a.source.scales.dtype = kF32), "scales.dtype is 1"},
    {size, CHANGE(a.load(kNvfp4); a.source.scales.shape[2] = 8), "scales.shape[2] is 8"},
    {size, CHANGE(a.load(kInt4); a.source.scales.shape[0] = 1), "scales.shape[0] is 1"},
    {size, CHANGE(a.load(kGptq); a.source.scales.shape[1] = kWidth), "scales.shape[1] is 96"},
    {size, CHANGE(a.load(kGptqV2); a.source.zero_points.shape[2] = 96), "points.shape[2] is 96"},
    {size, CHANGE(a.load(kInt4); a.source.zero_points.dtype = kU8), "zero_points.dtype is 8"},
    {size, CHANGE(a.load(kNvfp4); a.source.zero_points = a.zeros), "zero_points is given"},
    {size, CHANGE(a.load(kMxfp4); a.source.block_cols = 16), "block_cols is 16", kUnsupported},
    {size, CHANGE(a.load(kNvfp4); a.source.block_cols = 32), "block_cols is 32", kUnsupported},
    {size, CHANGE(a.load(kInt4); a.source.block_cols = 48), "block_cols is 48", kUnsupported},
    {size, CHANGE(a.source = describe(kInt4, 16, 80, 80, 32)), "block_cols is 80", kUnsupported},
    {size, CHANGE(a.load(kInt4); a.source.block_rows = 1), "block_rows is 1"},
    {size, CHANGE(a.load(kInt4); a.source.first_row = 16), "first_row is 16"},
    {size, CHANGE(a.load(kMxfp4); a.source.first_col = 32), "first_col is 32"},
    {size, CHANGE(a.load(kInt4); a.source.first_col = 16), "first_col is 16"},
    {size, CHANGE(a.load(kInt4); a.source.first_col = 128), "first_col is 128"},
    {size, CHANGE(a.load(kInt4); a.source.block_cols = SIZE_MAX; a.source.first_col = 65536),
     "first_col is 65536"},
    {size, CHANGE(a.load(kInt4); a.source.first_col = 32), "scales.shape[2] is 2"},

    {pack, CHANGE(a.source = a.make(kPlain, 16, 16)),
     "encoding is 0, but must be one that can be packed"},
    {pack, CHANGE(a.load(kInt4); a.source.values.data = nullptr), "values.data is NULL"},
    {pack, CHANGE(a.load(kInt4); a.source.scales.data = nullptr), "scales.data is NULL"},
    {pack, CHANGE(a.load(kAwq); shift(a.source.zero_points.data, 2)), "zero_points.data is 0x"},
    {pack, CHANGE(a.load(kMxfp4); a.source.packed.data = nullptr), "packed.data is NULL"},
    {pack, CHANGE(a.load(kMxfp4); a.source.packed.dtype = kE4m3), "packed.dtype is 4"},
    {pack, CHANGE(a.load(kMxfp4); a.source.packed.rank = 1), "packed.rank is 1"},
    {pack, CHANGE(a.load(kMxfp4); a.source.packed.shape[0] = 1), "packed.shape[0] is 1"},
    {pack, CHANGE(a.load(kMxfp4); set_strides(a.source.packed, 4096)), "packed.strides[0] is 4096"},
    {pack, CHANGE(a.load(kMxfp4); set_strides(a.source.packed, size_t{1} << 63)),
     "packed.strides[0] is 9223372036854775808"},
    {pack, CHANGE(a.load(kMxfp4); set_strides(a.source.packed, 1 << 15, 2)), "strides[1] is 2"},
    {pack, CHANGE(a.load(kMxfp4); a.source.values.data = a.source.packed.data),
     "overlaps matrix.values"},
    // Only the last byte of the last expert is in the way.
    {pack,
     CHANGE(a.load(kMxfp4); a.source.scales.data = a.source.packed.data;
            shift(a.source.scales.data, kExperts *a.source.packed.shape[1] - 1)),
     "overlaps matrix.scales"},

    {plan, CHANGE(a.use(kMxfp4); a.first.down.packed = {}), "call moekern_pack"},
    {gemm, CHANGE(a.use(kAwq); a.first.up.packed = {}), "call moekern_pack"},
    {plan, CHANGE(a.shard(); a.first.down = a.make(kMxfp4, kHidden, kWidth)),
     "starts 64 channels into a block", MOEKERN_STATUS_UNSUPPORTED},
    {plan, CHANGE(a.use(kGptq); a.first.up.encoding = kGptqV2), "up.encoding is 6"},
    {plan, CHANGE(a.use(kAwq); a.first.down = a.first.up), "down.values.shape[2] is 12"},
    {plan, CHANGE(a.use(kInt4); a.first.up = a.with_packed(describe(kInt4, kWidth, kHidden, 256))),
     "up.block_cols gives groups of 256"},
    {plan,
     CHANGE(a.use(kInt4); a.first.up = a.with_packed(describe(kInt4, kWidth, kHidden, 128, 32))),
     "up.first_col is 32"},
    {plan, CHANGE(a.use(kInt4); a.first.up.scales.dtype = kF16), "up.scales.dtype is f16"},
    {gemm,
     CHANGE(a.use(kInt4); a.first.up.zero_points = {}; a.first.up = a.with_packed(a.first.up)),
     "up.zero_points is absent"},
    {plan, CHANGE(a.use(kMxfp4); a.first.up.global_scales = a.arena.in(kF32, {kExperts})),
     "global_scales is given"},
    {plan, CHANGE(a.use(kNvfp4); a.first.up.global_scales = a.scalar()), "scales.shape[0] is 1"},
    {plan, CHANGE(a.use(kNvfp4); a.first.up.global_scales = a.arena.in(kF16, {kExperts})),
     "global_scales.dtype is 3"},
    {plan, CHANGE(a.use(kAwq); a.first.up.bias = a.arena.in(kF16, {kExperts, kHidden})),
     "bias.shape[1] is 256"},
    {plan, CHANGE(a.add_router(); a.dense = a.make(kMxfp4, 16, 32)), "router.encoding is 2",
     kUnsupported},
    {linear, CHANGE(a.dense = a.make(kInt4, 16, 32)), "matrix.encoding is 4", kUnsupported},
    {run, CHANGE(a.use(kInt4); a.run.output.data = a.first.down.packed.data),
     "overlaps options.banks[0].down.packed"},
    {gemm,
     CHANGE(a.use(kNvfp4); a.first.up.global_scales = a.arena.in(kF32, {kExperts});
            a.first.up.global_scales.data = a.gemm.output.data),
     "overlaps args.up.global_scales"},
};

const std::vector<Change<Args>> kExpandedFaults{
    {size, CHANGE(a.load(kMxfp4); a.source.input_dtype = kBf16),
     "matrix.input_dtype is 2, but must be 0, for half activations, or 4 (e4m3"},
    {pack, CHANGE(a.load(kAwq); a.source.input_dtype = -1), "matrix.input_dtype is -1"},
    {pack, CHANGE(a.load(kAwq); a.source.reserved = 1), "matrix.reserved is 1"},
    {size, CHANGE(a.load(kNvfp4); a.source.input_dtype = kE4m3),
     "input_dtype is 4 (e4m3), but this release runs MOEKERN_ENCODING_NVFP4 only", kUnsupported},
    {size, CHANGE(a.load(kLossless); a.source.input_dtype = kE4m3),
     "input_dtype is 4, but must be zero unless the weights are four"},
    {plan, CHANGE(a.first.down.input_dtype = kE4m3), "down.input_dtype is 4, but must be zero"},
    {plan, CHANGE(a.use(kPlain); a.first.gate.input_dtype = kE4m3), "gate.input_dtype is 4"},
    {linear, CHANGE(a.dense.input_dtype = kE4m3), "matrix.input_dtype is 4"},
    {plan, CHANGE(a.use_for_e4m3(kInt4); a.first.up.input_dtype = 0),
     "up.input_dtype is 0, but must be the gate's"},
    {gemm, CHANGE(a.use(kMxfp4); a.first.up.input_dtype = kE4m3),
     "up.input_dtype is 4, but must be the gate's"},
    {plan, CHANGE(a.use(kMxfp4); a.first.down.input_dtype = kE4m3),
     "down.input_dtype is 4 (e4m3), but must be 0 unless up is scaled or packed"},
    {plan,
     CHANGE(a.use_for_e4m3(kMxfp4); a.first.gate = a.first.up = a.make(kPlain, kWidth, kHidden)),
     "down.input_dtype is 4"},
    {plan,
     CHANGE(a.use_for_e4m3(kGptq); a.first.down.input_dtype = 0; a.first.bank.quantization = 3),
     "quantization is 3 (NONE), but must quantise, as options.banks[0].up is packed"},
    {plan,
     CHANGE(a.first.down = a.make(kMxfp4, kHidden, kWidth); a.first.down.input_dtype = kE4m3;
            a.first.bank.quantization = 3),
     "as options.banks[0].down is packed"},
    {gemm, CHANGE(a.use_for_e4m3(kMxfp4)),
     "args.input.dtype is 3 (f16), but must be e4m3, which args.matrix is packed"},
};

const std::vector<Change<Args>> kExpandedVariants{
    {pack, CHANGE(a.load(kGptq); a.source.input_dtype = kE4m3), "the size of weights for half"},
    {run, CHANGE(a.use_for_e4m3(kMxfp4); a.use_e4m3(1)), "e4m3 input"},
    {gemm, CHANGE(a.use_for_e4m3(kAwq); a.write_e4m3()), "e4m3 output"},
    {gemm,
     CHANGE(a.use_for_e4m3(kInt4); a.first.gate.struct_size = a.first.up.struct_size =
                                       offsetof(moekern_matrix, input_dtype)),
     "a matrix that ends before input_dtype takes half activations"},
};

const std::vector<Change<Args>> kLosslessFaults{
    {size, CHANGE(a.load(kLossless); a.source.values.dtype = kF16),
     "values.dtype is 3 (f16), but must be bf16"},
    {size, CHANGE(a.load(kLossless); a.source.values.shape[2] = 24), "values.shape[2] is 24"},
    {size, CHANGE(a.load(kLossless); a.source.scales = a.zeros), "scales is given"},
    {size, CHANGE(a.load(kLossless); a.source.zero_points = a.zeros), "zero_points is given"},
    {size, CHANGE(a.load(kLossless); a.source.block_cols = 64), "block_cols is 64"},
    {measure, CHANGE(a.source = a.make(kPlain, 16, 16)),
     "encoding is 0, but must be one that can be packed"},
    {measure, CHANGE(a.load(kLossless); a.source.values.data = nullptr), "values.data is NULL"},
    {measure, CHANGE(a.load(kLossless); a.measured_bytes = nullptr), "bytes is NULL"},
    {measure, CHANGE(a.load(kLossless); a.bytes.dtype = kI32), "bytes.dtype is 5"},
    {measure, CHANGE(a.load(kLossless); a.bytes.shape[0] = 1), "bytes.shape[0] is 1"},
    {measure, CHANGE(a.load(kLossless); a.bytes.data = a.zeros.data), "overlaps matrix.values"},
    {pack, CHANGE(a.load(kLossless); a.source.packed.shape[1] -= 16), "multiple of 16 from 37632"},
    {pack, CHANGE(a.load(kLossless); a.source.packed.shape[1] += 8), "packed.shape[1] is 37640"},
    {pack, CHANGE(a.load(kLossless); a.source.packed.shape[1] = size_t{1} << 40),
     "packed.shape[1] is 1099511627776"},
    // Only the last expert's overflow area is in the way.
    {pack,
     CHANGE(a.load(kLossless); a.source.packed = a.arena.out(kU8, {kExperts, 37632 + 16});
            a.source.values.data = a.source.packed.data;
            shift(a.source.values.data, kExperts *(37632 + 16) - 2)),
     "overlaps matrix.values"},
    {plan, CHANGE(a.use(kLossless); a.first.down.packed = {}), "call moekern_pack"},
    {plan, CHANGE(a.use(kLossless); a.first.up = a.make(kPlain, kWidth, kHidden)),
     "up.encoding is 0"},
    {plan, CHANGE(a.use(kLossless); a.first.bank.quantization = 1), "quantization is 1"},
    {plan, CHANGE(a.use(kPlain); a.add_bank(kLossless)),
     "banks[1].gate.values.dtype is 2 (bf16), but must be f16"},
    {run, CHANGE(a.use(kLossless)), "input.dtype is 3 (f16), but must be f32 or bf16"},
    {gemm, CHANGE(a.use(kLossless)),
     "input.dtype is 3 (f16), but must be bf16, as that of args.matrix.values"},
    {gemm, CHANGE(a.use(kLossless); a.use_e4m3()), "input.dtype is 4"},
    {linear, CHANGE(a.dense = a.make(kLossless, 16, 32)), "matrix.encoding is 8", kUnsupported},
};

const std::vector<Change<Args>> kCpuFaults{
    {measure, CHANGE(a.load(kLossless); a.stream = &a), "stream is 0x"},
    {pack, CHANGE(a.load(kMxfp4); a.stream = &a), "stream is 0x"},
    {plan, CHANGE(a.add_bank(kMxfp4); a.first.remake(a.arena, kF32, 1, kHidden)),
     "gate.encoding is 2"},
};

const std::vector<Change<Args>> kBlockFaults{
    {plan, CHANGE(a.use_in_place(kQ80); a.first.gate.values.dtype = kI8),
     "gate.values.dtype is 10 (i8)"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.gate.values.shape[2] = kHidden),
     "gate.values.shape[2] is 256"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.down.encoding = MOEKERN_ENCODING_GGUF_Q4_K),
     "down.values.shape[2] is 102"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.down.values.shape[2] = 68),
     "down.values.shape[2] is 68"},
    {plan,
     CHANGE(a.use_in_place(kQ80); a.first.up.encoding = MOEKERN_ENCODING_GGUF_MXFP4;
            a.first.up.values.shape[2] /= 2),
     "up.encoding is 23"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.up.scales = a.scalar()), "up.scales is given"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.up.block_cols = 32), "up.block_cols is 32"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.down.input_dtype = kE4m3), "down.input_dtype is 4"},
    {gemm, CHANGE(a.use_in_place(kQ80); a.first.up.input_dtype = kI8),
     "up.input_dtype is 10, but must be the gate's"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.up = a.with_packed(a.first.up)),
     "up.packed is given, but gate and up must both be packed"},
    {plan, CHANGE(a.use_in_place(kQ80); a.first.down.packed = a.arena.in(kU8, {kExperts, 16})),
     "down.packed.shape[1] is 16"},
    {plan, CHANGE(a.use_in_place(kMxfp8); a.first.down.packed = a.zeros), "down.packed is given"},
    {size, CHANGE(a.use_in_place(kMxfp8); a.source = a.first.up),
     "MOEKERN_ENCODING_MXFP8 is only used where it lies"},
    {size, CHANGE(a.use_in_place(kQ80); a.source = a.first.up; a.source.input_dtype = kI8),
     "input_dtype is 10"},
    {size, CHANGE(a.use_in_place(kQ80); a.source = a.first.up; a.source.values.shape[2] = 32),
     "values.shape[2] is 32"},
    {size, CHANGE(a.use_in_place(kInt8); a.source = a.first.up; a.source.first_col = 32),
     "first_col is 32"},
    {gemm, CHANGE(a.use_in_place(kQ80); a.use_e4m3()), "input.dtype is 4"},
    {linear, CHANGE(a.use_in_place(kQ80); a.linear.matrix = &a.first.up), "matrix.encoding is 15",
     kUnsupported},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.gate.values.shape[2] = 48),
     "gate.values.shape[2] is 48"},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.gate.scales = {}), "gate.scales.dtype is 0"},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.gate.block_cols = 64),
     "gate.scales.shape[2] is 2"},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.gate.block_cols = 48), "gate.block_cols is 48",
     kUnsupported},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.down.first_col = 32), "down.first_col is 32"},
    {plan, CHANGE(a.use_in_place(kInt8); a.first.up.zero_points = a.scalar()),
     "up.zero_points is given"},
    {plan, CHANGE(a.use_in_place(kMxfp8); a.first.up.scales.dtype = kF32), "up.scales.dtype is 1"},
    {plan, CHANGE(a.use_in_place(kMxfp8); a.first.gate.block_cols = 128), "gate.block_cols is 128",
     kUnsupported},
    {plan, CHANGE(a.use_in_place(kMxfp8); a.first.gate.input_dtype = kI8),
     "gate.input_dtype is 10"},
};

const std::vector<Change<Args>> kCudaFaults{
    {plan, CHANGE(a.use_in_place(kQ80); shift(a.first.up.values.data, 1)), "up.values.data is 0x"},
    {plan, CHANGE(a.use_in_place(kInt8); shift(a.first.up.values.data, 8)), "up.values.data is 0x"},
    {pack, CHANGE(a.load(kMxfp4); shift(a.source.packed.data, 8)), "packed.data is 0x"},
    {plan, CHANGE(a.use(kInt4); set_strides(a.first.up.packed, (1 << 15) + 8)),
     "packed.strides[0] is 32776"},
};

const std::vector<Change<Args>> kVariants{
    {run, CHANGE(a.use(kPlain); a.add_bank(kGptq)), "f16 beside four-bit weights"},
    {run, CHANGE(a.use(kAwq); a.run.input.dtype = a.run.output.dtype = kBf16),
     "bf16 activations with f16 scales"},
    {run, CHANGE(a.use(kNvfp4); a.first.up.global_scales = a.arena.in(kF32, {kExperts})),
     "a global scale for up alone"},
    {run,
     CHANGE(a.use(kInt4); a.first.down = a.with_packed(describe(kInt4, kHidden, kWidth, 64, 32))),
     "an int4 shard"},
    {run, CHANGE(a.shard(); a.first.bank.quantization = MOEKERN_QUANTIZATION_TOKENS),
     "an fp8 shard"},
    {run, CHANGE(a.scale_channels(a.first.down); a.first.up.scales.dtype = kE8m0),
     "scales per channel beside e8m0 blocks"},
    {run, CHANGE(a.use_e4m3(1)), "a scale for each token"},
    {gemm, CHANGE(a.use_e4m3(1)), "a scale for each row"},
    {gemm, CHANGE(a.shard(); a.write_e4m3(2); a.gemm.quantization = 1), "a shard's two groups"},
    {gemm, CHANGE(a.use(kMxfp4); a.first.up.values.data = a.gemm.output.data),
     "values that were freed, and whose memory serves again"},
    {quantize, CHANGE(a.use_tokens()), "tokens"},
    {linear, CHANGE(), "f16"},
    {size, CHANGE(a.load(kInt4); a.source.packed.dtype = -1), "any `packed`"},
    {size, CHANGE(a.source = describe(kGptq, 16, 80, 80); a.source.block_cols = SIZE_MAX),
     "one group"},
    {pack, CHANGE(a.load(kMxfp4); a.source.scales.dtype = kU8; a.source.block_cols = 32),
     "e8m0 as u8"},
    {pack, CHANGE(a.load(kNvfp4); a.drop_experts_dimension()), "one expert"},
    {pack, CHANGE(a.load(kGptqV2); set_strides(a.source.packed, 1 << 15)),
     "rows of a wider tensor"},
    {measure, CHANGE(a.load(kLossless); a.drop_experts_dimension(); a.bytes.shape[0] = 1),
     "one lossless expert"},
};

TEST_ON_EVERY_BACKEND(format_faults, "bad formats are refused", "[abi]") {
  Arena arena(device);
  for (const auto *faults : {&kHalfFaults, &kScalingFaults, &kFourBitFaults, &kLosslessFaults,
                             &kBlockFaults, device.is_cuda() ? &kCudaFaults : &kCpuFaults}) {
    check_refused(arena, *faults);
  }
  check_accepted(arena, kVariants);
}

TEST_ON_EVERY_BACKEND(expanded_faults, "what contradicts packing for e4m3 is refused",
                      "[abi][four-bit-e4m3]") {
  Arena arena(device);
  check_refused(arena, kExpandedFaults);
  check_accepted(arena, kExpandedVariants);
}

TEST_ON_EVERY_BACKEND(pack_sizes, "packing takes little more than the checkpoint", "[abi]") {
  for (const int encoding : {kMxfp4, kNvfp4, kInt4, kGptq, kGptqV2, kAwq}) {
    for (const size_t group : {32, 64, 128, 4096}) {
      CAPTURE(encoding, group);
      moekern_matrix matrix = describe(encoding, 1024, 4096, group);
      size_t stored = 0;
      for (const moekern_tensor *tensor : sources_of(matrix)) {
        stored += size_of(tensor->dtype) * tensor->shape[1] * tensor->shape[2];
      }
      CHECK(pack_size(device, matrix) >= stored);
      CHECK(pack_size(device, matrix) <= stored + stored / 8);
    }
  }
}

TEST_CASE("int4 keeps a scale for 128 columns exactly if no group ends among them", "[host][abi]") {
  const Device &device = device_or_skip(Backend::cpu);
  for (const size_t k : {128, 144, 256, 400, 512}) {
    const size_t finest = pack_size(device, describe(kInt4, 16, k, 32));
    for (size_t group = 32; group <= 544; group += 32) {
      for (size_t first = 0; first < group; first += 32) {
        CAPTURE(k, group, first);
        const bool cuts = std::ranges::any_of(
            range(1, k), [&](size_t col) { return (first + col) % group == 0 && col % 128 != 0; });
        CHECK((pack_size(device, describe(kInt4, 16, k, group, first)) == finest) == cuts);
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(largest, "a wrong packed size names the right one, however large", "[abi]") {
  Arena arena(device);
  Args args(arena);
  moekern_matrix &matrix = args.first.gate;
  matrix = describe(kInt4, MOEKERN_MAX_WIDTH, MOEKERN_MAX_WIDTH, 32);
  const size_t right = pack_size(device, matrix);
  REQUIRE(right > INT_MAX);
  args.gemm.up = nullptr;
  args.gemm.input.shape[1] = args.gemm.output.shape[1] = MOEKERN_MAX_WIDTH;
  const auto ask = [&](size_t given) {
    matrix.packed = {nullptr, kU8, 2, {kExperts, given}, {}};
    size_t bytes = 0;
    return attempt(moekern_gemm_scratch_size, device.handle, &args.gemm, &bytes);
  };
  CHECK(ask(right).status == MOEKERN_STATUS_OK);
  for (const size_t wrong : {right - 1, right + (size_t{1} << 32)}) {
    CHECK(refused(ask(wrong), MOEKERN_STATUS_INVALID_ARGUMENT,
                  text("packed.shape[1] is ", wrong, ", but must equal ", right)));
  }
}

} // namespace
} // namespace test
