#include "support/linear_call.h"
#include "support/replay.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

struct Case {
  const char *name;
  size_t outputs, inputs;
  DenseStyle style{};
};

constexpr PositionScaling kLlama4Positions{640, 8192, 0.1F};

const std::vector<Case> kLlama4Cases{
    {"the router", 128, 5120},
    {"the router to bf16", 128, 5120, {.output = kBf16}},
    {"QKV", 896, 5120, {.weights = kE4m3, .output = kBf16, .positions = kLlama4Positions}},
    {"SwiGLU", 1024, 5120, {.weights = kE4m3, .output = kE4m3, .gated = true}},
};

constexpr Activation kGelu{MOEKERN_ACTIVATION_GELU};
constexpr Activation kGeluTanh{MOEKERN_ACTIVATION_GELU_TANH};
constexpr Activation kRelu{MOEKERN_ACTIVATION_RELU, 4};
constexpr Activation kRelu2{MOEKERN_ACTIVATION_RELU2};

// Each runs with every format of weights, in a shape that suits a GPU and in one that does not.
const std::vector<std::pair<const char *, DenseStyle>> kStyles{
    {"to bf16", {.output = kBf16}},
    {"to fp8", {.output = kE4m3}},
    {"with no scales", {.output = kE4m3, .unit_scales = true}},
    {"an f32 bias", {.bias = kF32}},
    {"a bf16 bias", {.output = kBf16, .bias = kBf16}},
    {"SwiGLU", {.gated = true}},
    {"SiTU", {.output = kF32, .gated = true, .activation = kSitu}},
    {"gpt-oss's form", {.output = kBf16, .gated = true, .activation = kGptOss, .bias = kBf16}},
    {"gated GELU tanh", {.gated = true, .activation = kGeluTanh}},
    {"gated ReLU to fp8", {.output = kE4m3, .gated = true, .activation = kRelu, .bias = kF32}},
    {"ungated SiLU", {.activation = Activation{}}},
    {"ungated GELU", {.activation = kGelu, .bias = kF32}},
    {"ungated ReLU", {.activation = kRelu}},
    {"ungated ReLU squared", {.output = kBf16, .activation = kRelu2}},
    {"positions of one column", {.positions = {1, 8192, 0.1F, kI64}}},
    {"positions of period 1", {.bias = kF32, .positions = {21, 1, 0.5F, kU32}}},
    {"positions of the longest period", {.positions = {37, 0x7FFFFFFF, -0.25F, kI64}}},
    {"positions after SwiGLU", {.output = kE4m3, .gated = true, .positions = {17, 5001, 0.1F}}},
};

const std::vector<std::pair<size_t, size_t>> kOddShapes{
    {1, 1}, {1, 512}, {300, 1}, {7, 15}, {16, 16}, {17, 40}, {33, 1000}, {9, 2051}, {130, 2064}};

constexpr Padding kNone = Padding::none;
constexpr Padding kNarrow = Padding::narrow;
constexpr Padding kWide = Padding::wide;

const std::vector<Arrangement> kArrangements{
    {"padded rows", kWide, kWide, kNone, kWide},
    {"an unaligned input", kNarrow},
    {"an unaligned matrix", kNone, kNarrow},
    {"an unaligned up", kNone, kNone, kNarrow},
    {"an unaligned output", kNone, kNone, kNone, kNarrow},
    {"nothing aligned", kNarrow, kNarrow, kNarrow, kNarrow},
    {.name = "interleaved", .interleaved = true},
    {"settled and unaligned", kNone, kNarrow, kNone, kNone, false, MOEKERN_CONTENTS_SETTLED},
};

constexpr std::initializer_list<int> kFormats{kBf16, kF32, kE4m3};

// Batches of each size are drawn from `distinct` tokens, whose results the oracle has judged.
void check_sizes(const Device &device, const Case &test, size_t distinct, const Indices &sizes,
                 const Arrangement &arrangement = {}) {
  Random random(test.name);
  const Dense dense(random, test.outputs, test.inputs, test.style);
  const DenseBatch pool = dense.batch(random, distinct);
  const PlacedDense placed(device, dense, arrangement);
  const Table want = placed.run(pool);
  REQUIRE(obeys_linear(dense, pool, want));
  for (const size_t size : sizes) {
    Indices tokens = random.permutation(std::max(size, distinct));
    tokens.resize(size);
    std::ranges::transform(tokens, tokens.begin(), [&](size_t token) { return token % distinct; });
    CHECK(same_bits(text(size, " tokens, against ", distinct), placed.run(pool.select(tokens)),
                    want.select(tokens)));
  }
}

void check_settled(const Device &device, const Case &test) {
  Random random(test.name);
  const Dense dense(random, test.outputs, test.inputs, test.style);
  const PlacedDense in_order(device, dense);
  const PlacedDense settled(device, dense, {.up = kWide, .contents = MOEKERN_CONTENTS_SETTLED});
  for (const size_t tokens : {1, 3, 8, 9, 30, 150}) {
    const DenseBatch batch = dense.batch(random, tokens);
    CHECK(same_bits(text(tokens, " tokens"), settled.run(batch), in_order.run(batch)));
  }
}

TEST_ON_EVERY_BACKEND(llama4, "linear runs Llama-4's GEMMs", "[linear]") {
  for (const Case &test : kLlama4Cases) {
    DYNAMIC_SECTION(test.name) {
      check_sizes(device, test, 8,
                  device.is_cuda() ? Indices{1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 33, 100, 300, 1100}
                                   : Indices{1, 3, 9});
      if (device.is_cuda()) {
        check_settled(device, test);
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(settled, "settled weights give the same bits", "[linear][memcheck]") {
  for (const int format : kFormats) {
    for (const bool gated : {false, true}) {
      const DenseStyle style{.weights = format, .gated = gated, .bias = kBf16};
      for (const Case &test : {Case{"short", 5, 64, style}, Case{"ragged", 37, 1088, style},
                               Case{"part of a chunk", 9, 80, style}, Case{"long", 3, 12288, style},
                               Case{"many", device.is_cuda() ? 2050U : 50U, 192, style}}) {
        DYNAMIC_SECTION(test.name << " in " << name_of(format) << ", gated " << gated) {
          check_settled(device, test);
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(styles, "linear has every option", "[linear][memcheck]") {
  for (const auto &[name, style] : kStyles) {
    for (const int format : kFormats) {
      for (Case test : {Case{name, 48, 272, style}, Case{name, 37, 101, style}}) {
        DYNAMIC_SECTION(test.name << ", " << name_of(format) << ", K = " << test.inputs) {
          test.style.weights = format;
          check_sizes(device, test, 14, {1, 300});
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(odd, "linear takes any N and K", "[linear][memcheck]") {
  for (const auto &[outputs, inputs] : kOddShapes) {
    for (const int format : kFormats) {
      for (const bool gated : {false, true}) {
        const Case test{"odd", outputs, inputs, {.weights = format, .gated = gated, .bias = kF32}};
        DYNAMIC_SECTION(name_of(format)
                        << " [" << test.outputs << ", " << test.inputs << "], gated " << gated) {
          check_sizes(device, test, 5, {0, 1, 41});
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(longest, "linear takes the longest sides", "[linear]") {
  for (const int format : kFormats) {
    DYNAMIC_SECTION(name_of(format)) {
      check_sizes(device, {"K", 3, MOEKERN_MAX_WIDTH, {format}}, 2, {1, 35});
      check_sizes(device, {"N", MOEKERN_MAX_WIDTH, 16, {format}}, 2, {1, 17});
      check_sizes(device, {"T", 3, 16, {format}}, 7, {MOEKERN_MAX_TOKENS});
    }
  }
}

TEST_ON_EVERY_BACKEND(invariant, "linear gives a token the same bits in any batch", "[linear]") {
  Indices sizes{1, 1, 1, 2, 3, 5, 24, 100, 3000};
  for (size_t power = 8; power <= 1024; power *= 2) {
    sizes.insert(sizes.end(), {power, power + 1});
  }
  // Long rows matter where they are split between threads.
  const size_t inputs = device.is_cuda() ? 2880 : 144;
  for (const int format : kFormats) {
    for (const Case &test : {Case{"plain", 72, inputs, {format}},
                             Case{"gated", 24, inputs, {.weights = format, .gated = true}},
                             Case{"odd", 19, inputs / 2 + 1, {format}}}) {
      DYNAMIC_SECTION(test.name << " in " << name_of(format)) {
        check_sizes(device, test, 13, sizes);
      }
    }
  }
}

// The GPU picks its kernel by the size of the output; these reach all those for aligned rows.
TEST_ON_EVERY_BACKEND(ladder, "linear gives the same bits in tiles of every size",
                      "[linear][memcheck]") {
  for (const int format : kFormats) {
    for (const bool gated : {false, true}) {
      DYNAMIC_SECTION(name_of(format) << ", gated " << gated) {
        const DenseStyle style{
            .weights = format, .gated = gated, .bias = kBf16, .positions = {11, 100, 0.1F}};
        const size_t outputs = !device.is_cuda() ? 13 : gated ? 261 : 517;
        check_sizes(device, {"ladder", outputs, 528, style}, 10,
                    {1, 17, 33, 65, 129, 300, 513, 1025, 2049});
      }
    }
  }
}

// On Hopper these reach wgmma's tiles, alone and in clusters.
TEST_CASE("cuda: linear gives a token the same bits on wgmma", "[cuda][linear][memcheck]") {
  const Device &device = device_or_skip(Backend::cuda);
  const std::vector<Case> cases{
      {"a narrow router", 8, 4096},
      {"a router with a bias", 130, 2888, {.bias = kBf16}},
      {"a wide router", 384, 3584},
      {"an odd width", 257, 2056, {.output = kBf16}},
      {"to f16", 1000, 2560, {.weights = kF16, .output = kF16, .bias = kF32, .input = kF16}},
      {"an fp8 router", 72, 2896, {kE4m3}},
      {"wide fp8", 1000, 1360, {.weights = kE4m3, .output = kBf16, .scale_dtype = kF16}},
      {"gated fp8", 328, 2304, {.weights = kE4m3, .output = kE4m3, .gated = true}},
      {"gated", 700, 2304, {.output = kBf16, .gated = true, .positions = {11, 100, 0.1F}}}};
  for (const Case &test : cases) {
    DYNAMIC_SECTION(test.name) {
      check_sizes(device, test, 7, {1, 100, 257, 600, 1100, 2100, 4100, 8400});
    }
  }
}

// On Hopper, blocks split the few tiles of the smaller batch, and take whole ones of the larger.
TEST_CASE("cuda: linear has every option on wgmma", "[cuda][linear]") {
  const Device &device = device_or_skip(Backend::cuda);
  for (const auto &[name, style] : kStyles) {
    for (const int format : {kBf16, kE4m3}) {
      Case test{name, format == kBf16 ? size_t{40} : 37, 1040, style};
      DYNAMIC_SECTION(name << ", " << name_of(format)) {
        test.style.weights = format;
        check_sizes(device, test, 8, {500, 4300});
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(f16, "linear takes f16, and scales of every dtype", "[linear][formats]") {
  const std::vector<std::pair<const char *, DenseStyle>> styles{
      {"f16 to f32", {.weights = kF16, .bias = kF16, .input = kF16}},
      {"f16 to f16",
       {.weights = kF16, .output = kF16, .positions = {11, 100, 0.1F}, .input = kF16}},
      {"gated f16", {kF16, kF16, true, kGptOss, kBf16, false, {}, kF16}},
      {"gated f16 to fp8", {.weights = kF16, .output = kE4m3, .gated = true, .input = kF16}},
      {"f32 weights", {.weights = kF32, .output = kF16, .input = kF16}},
      {"gated f32 weights", {.weights = kF32, .gated = true, .input = kF16}},
      {"an f16 bias with bf16", {.output = kBf16, .bias = kF16}},
      {"fp8 to f16, an f16 scale", {.weights = kE4m3, .output = kF16, .scale_dtype = kF16}},
      {"a bf16 scale", {.weights = kE4m3, .bias = kF16, .scale_dtype = kBf16}},
      {"e8m0 scales", {.weights = kE4m3, .output = kF16, .gated = true, .scale_dtype = kE8m0}},
  };
  for (const auto &[name, style] : styles) {
    DYNAMIC_SECTION(name) {
      const Case aligned{name, device.is_cuda() ? size_t{261} : 21, 528, style};
      check_sizes(device, aligned, 10,
                  device.is_cuda() ? Indices{1, 8, 17, 33, 65, 129, 300, 1025, 2049}
                                   : Indices{1, 17});
      check_sizes(device, {name, 37, 101, style}, 5, {1, 41});
      check_settled(device, aligned);
    }
  }
}

TEST_ON_EVERY_BACKEND(arranged, "linear takes any strides and alignment", "[linear][memcheck]") {
  for (const int format : kFormats) {
    const Case test{"arranged", 40, 528, {format, format, true, kGptOss, kBf16}};
    for (const Arrangement &arrangement : kArrangements) {
      DYNAMIC_SECTION(arrangement.name << " in " << name_of(format)) {
        check_sizes(device, test, 6, {1, 150}, arrangement);
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(same, "linear's bits depend on no context and no address", "[linear]") {
  for (const int format : kFormats) {
    Random random("same bits");
    const Dense dense(random, 40, 1040, {.weights = format, .gated = true});
    const PlacedDense placed(device, dense);
    for (const size_t tokens : {3, 150}) {
      CAPTURE(name_of(format), tokens);
      const DenseBatch batch = dense.batch(random, tokens);
      const Table want = placed.run(batch);
      for (const Device &twin : twins_of(device)) {
        CHECK(same_bits("on a twin", placed.run(batch, twin), want));
      }
      for (const Arrangement &arrangement : kArrangements) {
        CHECK(
            same_bits(arrangement.name, PlacedDense(device, dense, arrangement).run(batch), want));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(nans, "linear keeps a NaN to its token and its output", "[linear]") {
  for (const int format : kFormats) {
    for (const int output : {kBf16, kE4m3}) {
      CAPTURE(name_of(format), name_of(output));
      Random random("NaN");
      Dense dense(random, 21, 88, {.weights = format, .output = output, .activation = kRelu});
      DenseBatch batch = dense.batch(random, 11);
      // They follow the ends of other rows, where a load of a whole tile would find them.
      dense.matrix.values.set(5, 0, NAN);
      batch.input.set(3, 0, NAN);
      CHECK(obeys_linear(dense, batch, PlacedDense(device, dense).run(batch)));
    }
  }
}

TEST_ON_EVERY_BACKEND(positions, "linear scales Q as worked out by hand", "[linear]") {
  Random random("by hand");
  Dense dense(random, 2, 1, {.weights = kE4m3, .positions = {1, 8192, 0.1F}});
  dense.matrix = {Table(kE4m3, 2, 1, {4, 4}), Table(kF32, 1, 1, {0.25})};
  dense.input_scale = Table(kF32, 1, 1, {0.5});
  const Table got = PlacedDense(device, dense)
                        .run({Table(kE4m3, 4, 1, Values(4, 2)), {8190, 8191, 16382, 16383}});
  const Values want{1, 1.0693147, 1.0693147, 1.1098612};
  for (size_t token = 0; token < want.size(); ++token) {
    CAPTURE(token, got.row(token));
    CHECK(std::abs(got.at(token, 0) - want[token]) < 1e-6);
    CHECK(got.at(token, 1) == 1);
  }
}

// Each call reads what the one before it writes, so one that starts too early finds poison.
TEST_ON_EVERY_BACKEND(chain, "linear waits for its weights and its input", "[linear][streams]") {
  constexpr size_t kWidth = 512;
  for (const size_t tokens : {1, 8, 200}) {
    CAPTURE(tokens);
    Random random(tokens);
    const Dense dense(random, kWidth, kWidth, {.output = kBf16});
    const DenseBatch batch = dense.batch(random, tokens);
    const PlacedDense placed(device, dense);
    const Table want = placed.run({placed.run(batch), {}});

    // Transposed twice, the weights are as they were.
    std::vector<Table> written{Table(kBf16, kWidth, kWidth), Table(kBf16, kWidth, kWidth),
                               Table(kBf16, tokens, kWidth), Table(kBf16, tokens, kWidth)};
    Frame frame(device, false);
    const moekern_repack_args there{sizeof there, placed.matrix.values, frame.out(written[0]), 0,
                                    0};
    const moekern_repack_args back{sizeof back, there.destination, frame.out(written[1]), 0, 0};
    moekern_matrix matrix = placed.matrix;
    matrix.values = back.destination;
    moekern_linear_args first = placed.args();
    first.matrix = &matrix;
    moekern_linear_args second = first;
    first.input = frame.in(batch.input);
    second.input = first.output = frame.out(written[2]);
    second.output = frame.out(written[3]);
    const Replay replay(device, [&](void *stream) {
      call(moekern_repack, device.handle, &there, stream);
      call(moekern_repack, device.handle, &back, stream);
      call(moekern_linear, device.handle, &first, stream);
      call(moekern_linear, device.handle, &second, stream);
    });
    replay.run();
    frame.finish(replay.stream());
    CHECK(same_bits("the second product", written[3], want));
  }
}

TEST_CASE("linear takes f32 input on the CPU", "[cpu][linear]") {
  for (const Backend backend : {Backend::cpu, Backend::portable}) {
    const Device &device = device_or_skip(backend);
    for (const int format : {kBf16, kF32}) {
      CAPTURE(backend, name_of(format));
      Random random("f32 input");
      const Dense dense(random, 37, 301,
                        {.weights = format, .gated = true, .bias = kF32, .input = kF32});
      const DenseBatch batch = dense.batch(random, 9);
      CHECK(obeys_linear(dense, batch, PlacedDense(device, dense).run(batch)));
    }
  }
}

} // namespace
} // namespace test
