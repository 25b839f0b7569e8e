// moekern_gemm with each format of weights.
#include "codings.h"
#include "reads_back.h"
#include "support/suite.h"

#include <cmath>

namespace test {
namespace {

// Gate and up are [width, hidden], and down is [hidden, width].
struct Case {
  size_t hidden, width;
  Indices routes; // of each expert
};

const Case kEveryHeight{
    144, 208, {1, 8, 9, 0, 24, 25, 40, 48, 57, 72, 81, 104, 113, 128, 129, 200, 256, 300}};
const Case kFewRoutes{144, 208, {1, 0, 2, 3, 7, 19}};

// From a quarter of a 64-column step to 45 of them, in rows of whole steps, halves and quarters.
const std::vector<Case> kOtherCases{
    {16, 16, {3, 0, 20}},  {64, 32, {1, 33}},      {2880, 80, {2, 17}},
    {192, 448, {5, 0, 9}}, {352, 256, {16, 1, 6}},
};
const std::vector<Case> kGpuCases{{576, 1088, {4, 70, 270}}, {1024, 272, {130, 31}}};

constexpr size_t kOracleMultiplies = 40'000'000; // beyond them, equal bits with a twin suffice

// Two routes a token, shuffled among a few that have no expert.
Table ids_for(Random &random, const Indices &routes) {
  Values sorted{-1, static_cast<double>(routes.size())};
  for (size_t expert = 0; expert < routes.size(); ++expert) {
    sorted.insert(sorted.end(), routes[expert], static_cast<double>(expert));
  }
  sorted.resize(2 * blocks_of(sorted.size(), 2), -1);
  Values ids;
  for (const size_t index : random.permutation(sorted.size())) {
    ids.push_back(sorted[index]);
  }
  return {kI32, ids.size() / 2, 2, ids};
}

enum class Pass { gated, ungated, down };

class Problem {
public:
  Problem(const Device &device, const ExpertStyle &style, const Case &test, int half, size_t turn)
      : device_(device), half_(half), padded_(turn % 2 == 1), random_(turn),
        experts_(random_, {0, test.routes.size(), 0, test.hidden, test.width}, half, style),
        bank_(device, experts_, layout_in_turn(turn), padded_),
        ids_(ids_for(random_, test.routes)) {
    experts_.suit(device);
    if (experts_.has_plain_twin()) {
      twin_.emplace(device, experts_.plain_twin());
    }
  }

  void check(Pass pass, bool weighs, bool to_e4m3 = false) {
    const bool is_down = pass == Pass::down;
    INFO((is_down               ? "down"
          : pass == Pass::gated ? "gate and up"
                                : "up alone")
         << (weighs ? ", weighted" : "") << (to_e4m3 ? ", to fp8" : "")
         << "; rows are routes, and columns channels");
    const Weights &first = is_down               ? experts_.down
                           : pass == Pass::gated ? experts_.gate
                                                 : experts_.up;
    const size_t routes = ids_.rows * ids_.cols;
    Activations input = draw_activations(random_, first, is_down ? routes : ids_.rows, {},
                                         experts_.style.coding.quantization);
    Epilogue epilogue;
    if (!is_down) {
      epilogue.activation = pass == Pass::gated ? experts_.style.activation : Activation{};
    }
    if (weighs) {
      epilogue.route_weights = scale_table(random_, input.values.rows, is_down ? 1 : 2, 0.7);
    }
    const auto run = [&](const Bank &bank) {
      Activations output(to_e4m3 ? kE4m3 : half_, routes, first.rows, {},
                         experts_.down_quantization(), first.first_row);
      gemm(device_,
           is_down               ? bank.down
           : pass == Pass::gated ? bank.gate
                                 : bank.up,
           pass == Pass::gated ? &bank.up : nullptr, epilogue, ids_, input, output, padded_);
      return output;
    };
    const Activations got = run(bank_);
    const Verdict bits =
        twin_ ? same_bits("against dequantised weights", got.values, run(*twin_).values)
              : Verdict{};
    CHECK(bits);
    if (!twin_ || !bits || routes * first.rows * first.cols < kOracleMultiplies) {
      CHECK(obeys_gemm(first, pass == Pass::gated ? &experts_.up : nullptr, ids_, input, got,
                       epilogue));
    }
  }

  bool quantizes() const { return experts_.quantizes(); }

private:
  const Device &device_;
  int half_;
  bool padded_;
  Random random_;
  Experts experts_;
  Bank bank_;
  std::optional<Bank> twin_;
  Table ids_;
};

// Every third turn has biases, gpt-oss's activation and route weights.
void check_case(const Device &device, const NamedStyle &named, const Case &test, int half,
                size_t turn) {
  const bool adjusts = turn % 3 == 2;
  DYNAMIC_SECTION(named.name << " in " << name_of(half) << ", H " << test.hidden << ", I "
                             << test.width
                             << (named.style.coding.eight_bit_inputs ? ", 8-bit inputs" : "")
                             << (adjusts ? ", biases" : "") << (turn % 2 == 1 ? ", padded" : "")) {
    CAPTURE(test.routes);
    ExpertStyle style = named.style;
    if (adjusts) {
      style.activation = kGptOss;
      style.bias = turn % 2 == 0 ? half : kF32;
    }
    Problem problem(device, style, test, half, turn);
    problem.check(Pass::gated, adjusts, problem.quantizes());
    problem.check(Pass::down, adjusts);
    if (turn % 4 < 2) {
      problem.check(Pass::ungated, false, problem.quantizes() && turn % 4 == 0);
    } else if (problem.quantizes()) {
      problem.check(Pass::gated, false);
    }
  }
}

void check_styles(const Device &device, const Styles &styles) {
  std::vector<Case> cases = kOtherCases;
  if (device.is_cuda()) {
    cases.insert(cases.end(), kGpuCases.begin(), kGpuCases.end());
  }
  for (size_t index = 0; index < styles.size(); ++index) {
    const Case &heights = device.is_cuda() ? kEveryHeight : kFewRoutes;
    size_t turn = index;
    check_case(device, styles[index], heights, kBf16, turn++);
    check_case(device, styles[index], heights, kF16, turn++);
    for (const Case &test : cases) {
      check_case(device, styles[index], test, turn / 2 % 2 == 0 ? kBf16 : kF16, turn);
      ++turn;
    }
  }
}

TEST_ON_EVERY_BACKEND(fp4, "gemm takes MXFP4 and NVFP4", "[gemm][formats]") {
  check_styles(device, kFp4Styles);
}

TEST_ON_EVERY_BACKEND(integers, "gemm takes int4 in each layout", "[gemm][formats]") {
  check_styles(device, kInt4Styles);
}

TEST_ON_EVERY_BACKEND(widened, "gemm takes fp8 with half activations", "[gemm][formats]") {
  check_styles(device, kWidenedFp8Styles);
}

TEST_ON_EVERY_BACKEND(quantized, "gemm takes each scaling of fp8", "[gemm][formats]") {
  check_styles(device, kQuantizedFp8Styles);
}

TEST_ON_EVERY_BACKEND(expanded, "gemm takes four-bit weights with e4m3 activations",
                      "[gemm][formats][four-bit-e4m3]") {
  check_styles(device, kExpandedLayoutStyles);
  check_styles(device, kOtherExpandedStyles);
}

TEST_ON_EVERY_BACKEND(expanded_bounds, "gemm stays within weights that are packed for e4m3",
                      "[gemm][formats][memcheck][four-bit-e4m3]") {
  for (size_t index = 0; index < kExpandedLayoutStyles.size(); ++index) {
    check_case(device, kExpandedLayoutStyles[index], {80, 144, {3, 0, 131}},
               index % 2 == 0 ? kBf16 : kF16, 2 * index);
  }
}

TEST_ON_EVERY_BACKEND(shards, "gemm takes matrices cut on both sides", "[gemm][formats]") {
  check_styles(device, kCutInt4Styles);
  check_styles(device, {{"fp8 cut at 48 and 80", cut(fp8(kByGroups), 48, 80)},
                        {"fp8 cut at 112 and 16, by tokens", cut(fp8(kByTokens), 112, 16)},
                        {"widened fp8 cut at 16 and 96", cut(fp8(kUnquantized), 16, 96)},
                        {"widened fp8 cut at 80 and 48", cut(fp8(kUnquantized), 80, 48)}});
}

TEST_ON_EVERY_BACKEND(mxfp8, "gemm takes MXFP8", "[gemm][formats][blocks]") {
  check_styles(device, kMxfp8Styles);
}

// Heights for each kernel's leftover rows, and rows that end inside a chunk or span if they can.
// Every tensor ends at an unmapped page.
TEST_ON_EVERY_BACKEND(integer_blocks, "gemm takes int8 and GGUF weights",
                      "[gemm][formats][blocks]") {
  const Device fenced(device.options, Allocation::fenced);
  size_t turn = 0;
  for (const auto &[name, style] : kIntegerBlockStyles) {
    const GgufType *type = gguf_type(style.coding.encoding);
    const bool long_blocks = type != nullptr && type->cols == 256;
    const Case heights{
        long_blocks ? 256U : 96U, long_blocks ? 256U : 32U, {1, 0, 3, 7, 12, 40, 101}};
    const Case lengths{long_blocks ? 768U : 672U, long_blocks ? 256U : 160U, {2, 17}};
    if (device.is_cuda()) { // the lowest tiles, and several turns of the tallest
      check_case(fenced, {name, style}, {512, lengths.width, {1, 2, 0, 9}}, kF16, turn + 1);
      check_case(fenced, {name, style}, {lengths.hidden, 256, {300, 70}}, kBf16, turn + 2);
    }
    for (const ExpertStyle &inputs : {style, with_eight_bit_inputs(style)}) {
      check_case(fenced, {name, inputs}, heights, kBf16, turn++);
      check_case(fenced, {name, inputs}, lengths, turn / 3 % 2 == 0 ? kBf16 : kF16, turn);
    }
    ++turn;
  }
}

TEST_ON_EVERY_BACKEND(every_weight, "every int8 and GGUF weight is read",
                      "[gemm][formats][blocks]") {
  for (const auto &[name, style] : kIntegerBlockStyles) {
    DYNAMIC_SECTION(name) {
      Random random(name);
      const Experts experts(random, {0, 1, 0, 256, 256}, kF16, style);
      // A weight may be the small difference of two large terms, and is rounded to f16.
      CHECK(reads_back(device, experts, 0x1p-22, 0x1.1p-11));
    }
  }
}

TEST_ON_EVERY_BACKEND(packed_blocks, "gemm takes packed int8 and GGUF weights",
                      "[gemm][formats][blocks][packed-blocks]") {
  const Device fenced(device.options, Allocation::fenced);
  size_t turn = 0;
  for (const NamedStyle &named : kPackedBlockStyles) {
    const GgufType *type = gguf_type(named.style.coding.encoding);
    const bool long_blocks = type != nullptr && type->cols == 256;
    const Case heights{256, long_blocks ? 256U : 96U,
                       (device.is_cuda() ? kEveryHeight : kFewRoutes).routes};
    const Case lengths{long_blocks ? 768U : 672U, long_blocks ? 256U : 32U, {2, 17}};
    for (const int half : {kBf16, kF16}) {
      check_case(fenced, named, heights, half, turn++);
      check_case(fenced, named, lengths, half, turn++);
    }
    ++turn;
  }
}

TEST_ON_EVERY_BACKEND(plain, "gemm takes f16", "[gemm][formats]") {
  size_t turn = 0;
  for (const Case &test : kOtherCases) {
    check_case(device, {"plain", {}}, test, kF16, turn++);
  }
  for (const size_t with_biases : {0, 5}) {
    check_case(device, {"plain", {}}, device.is_cuda() ? kEveryHeight : kFewRoutes, kF16,
               with_biases);
  }
}

TEST_ON_EVERY_BACKEND(lossless, "gemm takes lossless weights", "[gemm][formats][lossless]") {
  const NamedStyle style{"lossless", kLosslessStyle};
  size_t turn = 0;
  for (const Case &test : kOtherCases) {
    check_case(device, style, test, kBf16, turn++);
  }
  for (const size_t with_biases : {0, 5}) {
    check_case(device, style, device.is_cuda() ? kEveryHeight : kFewRoutes, kBf16, with_biases);
  }
}

TEST_ON_EVERY_BACKEND(bounds, "gemm stays within the tensors of each format",
                      "[gemm][formats][memcheck]") {
  const Styles styles{
      {"mxfp4", mxfp4()},
      {"nvfp4", nvfp4(GlobalScales::any)},
      {"awq cut at 96 and 32", cut(kAwqStyle, 96, 32)},
      {"gptq", int4(kGptq, kF16, 128, kZeroPoints)},
      {"int4", int4(kInt4, kBf16, 32, kZeroPoints)},
      {"widened fp8 cut at 48 and 112", cut(fp8(kUnquantized), 48, 112)},
      {"fp8 cut at 112 and 48", cut(fp8(kByPowers, Scaling::blocks, kE8m0), 112, 48)},
      {"fp8 per channel", fp8(kByTokens, Scaling::channels, kBf16)},
      {"lossless", kLosslessStyle}};
  for (size_t index = 0; index < styles.size(); ++index) {
    // Even turns are not padded, so each tensor ends where its allocation does.
    check_case(device, styles[index], {80, 144, {3, 0, 131}}, index % 2 == 0 ? kBf16 : kF16,
               2 * index);
  }
}

TEST_ON_EVERY_BACKEND(every_scale, "every four-bit code meets every scale", "[gemm][formats]") {
  const Styles styles{{"mxfp4", mxfp4()},
                      {"nvfp4", nvfp4(GlobalScales::none)},
                      {"int4, bf16 scales", int4(kInt4, kBf16, 32, kZeroPoints)},
                      {"awq, f16 scales", int4(kAwq, kF16, 32, kZeroPoints)}};
  for (const auto &[name, style] : styles) {
    for (const int half : {kBf16, kF16}) {
      DYNAMIC_SECTION(name << " in " << name_of(half)) {
        Random random("every scale");
        Experts experts(random, {0, 1, 0, 80, 256}, half, style);
        fill_with_every_scale(experts.up);
        // Only where a scale is too small for f16, or far too small to matter, may digits be lost.
        CHECK(reads_back(device, experts, half == kF16 ? 0x1p-21 : 0x1p-94));
      }
    }
  }
}

// Hopper converts its sums from one such scale to the next, so zero, tiny, huge and NaN ones each
// come first, last, in between and twice running. One rounding to bf16 is all that may show.
void check_scales_in_turn(const Device &device, bool packed_for_e4m3) {
  constexpr size_t kGroups = 3;
  const Values scales{0, -0.0, 0x1p-24, -0x1.8p-15, 0.0123, 65504, INFINITY, NAN};
  const size_t rows = scales.size() * scales.size() * scales.size();
  for (const bool zero_points : {kSymmetric, kZeroPoints}) {
    CAPTURE(zero_points);
    Random random("scales in turn");
    ExpertStyle style = int4(kGptqV2, kF16, kGroup, zero_points);
    style.coding.for_e4m3 = packed_for_e4m3;
    Experts experts(random, {0, 1, 0, kGroups * kGroup, rows}, kBf16, style);
    for (size_t row = 0; row < rows; ++row) {
      for (size_t group = 0, rest = row; group < kGroups; ++group, rest /= scales.size()) {
        experts.up.scales.set(row, group, scales[rest % scales.size()]);
      }
    }
    experts.up.forget_rounding();
    CHECK(reads_back(device, experts, 0, 0x1p-8));
  }
}

TEST_ON_EVERY_BACKEND(scales_in_turn, "f16 scales of whole blocks may follow each other freely",
                      "[gemm][formats]") {
  check_scales_in_turn(device, false);
}

TEST_ON_EVERY_BACKEND(expanded_in_turn, "f16 scales for e4m3 may follow each other freely",
                      "[gemm][formats][four-bit-e4m3]") {
  check_scales_in_turn(device, true);
}

// Output n has the byte n as one of its values.
TEST_ON_EVERY_BACKEND(every_value, "every e4m3 value is widened", "[gemm][formats]") {
  for (const int half : {kBf16, kF16}) {
    DYNAMIC_SECTION(name_of(half)) {
      Random random("every value");
      Experts experts(random, {0, 1, 0, 80, 256}, half, fp8(kUnquantized));
      Table values = normal_table(random, kE4m3, experts.up.rows, experts.up.cols);
      for (size_t row = 0; row < values.rows; ++row) {
        values.raw(row)[row % values.cols] = static_cast<uint8_t>(row);
      }
      experts.up.scales = Table(kF32, 2, 1, {0.37, -1.9});
      experts.up.assign(values);
      CHECK(reads_back(device, experts, 0));
    }
  }
}

TEST_ON_EVERY_BACKEND(three_quarters, "powers of two leave the weights' scales alone",
                      "[gemm][formats][faults]") {
  Random random("three quarters");
  Experts experts(random, {0, 1, 0, kGroup, 16}, kBf16, fp8(kByPowers));
  experts.up.scales = Table(kF32, 1, 1, {0.75});
  experts.up.assign(Table(kE4m3, 16, kGroup, Values(16 * kGroup, 1)));
  Activations input =
      quantize(device, Table(kBf16, 1, kGroup, Values(kGroup, 1)), {}, false, kByPowers);
  CHECK(input.scales.at(0, 0) == 0x1p-8);
  Activations output(kBf16, 1, 16);
  gemm(device, Bank(device, experts).up, nullptr, {}, Table(kI32, 1, 1, {0}), input, output);
  CHECK(output.values.values() == Values(16, 0.75 * kGroup));
}

} // namespace
} // namespace test
