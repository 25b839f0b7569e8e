// Lossless weights against plain ones, with values that strain the packing.
#include "codings.h"
#include "support/mixture_call.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace test {
namespace {

// An expert of each kind. Those before kNonFinite have no infinity or NaN.
enum Kind : size_t {
  kOrdinary,
  kFewOutliers,  // one weight in 300 is tiny, huge or zero, which is about all that slots hold
  kPruned,       // a third are zero, of either sign
  kZeroRows,     // and rows of subnormals, and of the largest weights
  kEveryPattern, // that is finite, in turn
  kNonFinite,    // in a few rows, and always in their last column
  kKinds,
};

uint16_t draw_weight(Random &random, size_t kind, size_t row, size_t cell, bool last,
                     uint16_t ordinary) {
  const auto finite = [](uint64_t bits) {
    return static_cast<uint16_t>((bits & 0x7F80) == 0x7F80 ? bits ^ 0x80 : bits);
  };
  const auto sign = static_cast<uint16_t>(random.bits() & 0x8000);
  switch (kind) {
  case kFewOutliers:
    return random.below(300) > 0 ? ordinary : random.below(2) > 0 ? finite(random.bits()) : sign;
  case kPruned:
    return random.below(3) > 0 ? ordinary : sign;
  case kZeroRows:
    return row % 4 == 0   ? sign
           : row % 4 == 1 ? sign | random.below(0x80)
           : row % 4 == 2 ? sign | (0x7F7F - random.below(0x100))
                          : ordinary;
  case kEveryPattern:
    return finite(cell * 40503); // odd, so that none repeats
  case kNonFinite:
    return row % 5 == 0 && (last || row % 25 == 0) ? sign | 0x7F80 | random.below(2) * cell % 0x80
                                                   : ordinary;
  default:
    return ordinary;
  }
}

void strain(Random &random, Weights &weights, const Indices &kinds) {
  Table values(kBf16, weights.experts * weights.rows, weights.cols);
  for (size_t line = 0; line < values.rows; ++line) {
    const size_t expert = line / weights.rows;
    const size_t row = line % weights.rows;
    values.set_raw(line, weights.raw(expert, row));
    for (size_t col = 0; col < weights.cols; ++col) {
      uint16_t bits = 0;
      uint8_t *cell = &values.raw(line)[2 * col];
      std::memcpy(&bits, cell, sizeof bits);
      bits = draw_weight(random, kinds[expert % kinds.size()], row, row * weights.cols + col,
                         col + 1 == weights.cols, bits);
      std::memcpy(cell, &bits, sizeof bits);
    }
  }
  weights.assign(std::move(values));
}

// Up is [rows, cols].
Experts strained_experts(size_t rows, size_t cols, const Indices &kinds = range(0, kKinds)) {
  Random random("strained");
  Experts experts(random, {0, kinds.size(), 0, cols, rows}, kBf16, kLosslessStyle);
  for (Weights *weights : {&experts.gate, &experts.up, &experts.down}) {
    strain(random, *weights, kinds);
  }
  return experts;
}

// Each expert gets a token for each of `count` columns from `first` on, with a 1 there. So row
// e * count + i of the result is a column of expert e, where the weights' row is finite.
Table read_columns(const Device &device, const moekern_matrix &matrix, size_t first, size_t count) {
  const size_t tokens = matrix.values.shape[0] * count;
  const size_t rows = matrix.values.shape[1];
  const size_t cols = matrix.values.shape[2];
  Activations input(Table(kBf16, tokens, cols));
  std::ranges::fill(input.values.bytes, 0);
  Table ids(kI32, tokens, 1);
  for (size_t token = 0; token < tokens; ++token) {
    const size_t expert = token / count;
    input.values.set(token, (first + token % count) % cols, 1);
    ids.set(token, 0, static_cast<double>(expert));
  }
  Activations output(kBf16, tokens, rows);
  gemm(device, matrix, nullptr, {}, ids, input, output);
  return output.values;
}

// Weights where they lie, and a description of them as lossless ones.
struct Source {
  Source(const Device &device, const Experts &experts)
      : plain(device, experts.plain_twin()), matrix(plain.up) {
    matrix.encoding = kLossless;
    call(moekern_pack_size, device.handle, &matrix, &least);
    needed = measure(device, matrix);
    most = static_cast<size_t>(std::ranges::max(needed));
  }

  Bank plain;
  moekern_matrix matrix;
  Values needed;
  size_t least = 0, most = 0;
};

// Four steps and a quarter, by a tile and a panel. The counts reach each height of tile.
TEST_ON_EVERY_BACKEND(every_weight, "every lossless weight comes back", "[gemm][lossless]") {
  constexpr size_t kRows = 272;
  constexpr size_t kCols = 272;
  const Experts experts = strained_experts(kRows, kCols);
  const Bank lossless(device, experts, Layout::interleaved, true);
  const Bank plain(device, experts.plain_twin());
  const Table whole = read_columns(device, plain.up, 0, kCols);
  CHECK(whole.at(kOrdinary * kCols + 5, 7) == experts.up.unscaled(kOrdinary, 7)[5]);
  CHECK(std::isnan(whole.at(kNonFinite * kCols, 5)));
  const Indices gpu_counts{4, 8, 16, 32, 48, 64, 80, 96, 128, kCols};
  for (const size_t count : device.is_cuda() ? gpu_counts : Indices{34, kCols}) {
    for (size_t first = 0; first < kCols; first += count) {
      CAPTURE(count, first);
      Indices rows;
      for (size_t token = 0; token < kKinds * count; ++token) {
        rows.push_back(token / count * kCols + (first + token % count) % kCols);
      }
      REQUIRE(same_bits("weights (rows are experts' inputs, and columns outputs)",
                        read_columns(device, lossless.up, first, count), whole.select(rows)));
    }
  }
}

TEST_ON_EVERY_BACKEND(strained_layer, "a lossless layer has the plain one's bits, for any weights",
                      "[layer][lossless]") {
  constexpr ExpertStyle kBiased{.activation = kGptOss, .bias = kBf16, .coding = {kLossless}};
  constexpr ExpertStyle kUngated{.activation = {kRelu2}, .gated = false, .coding = {kLossless}};
  const std::vector<std::pair<LayerRecipe, Geometry>> cases{
      {{"whole steps"}, {0, 1, 256, 128, 0}},
      {{"biases and a shared expert", 2, kSharedGate, {}, {{kBiased}}, BankRecipe{kBiased}},
       {0, 1, 208, 128, 16}},
      {{"ungated, top-1", 1, 0, {}, {{kUngated}}}, {0, 1, 16, 256, 96}}};
  const Indices gpu_counts{1, 3, 8, 20, 50, 100, 170, 240, 300, 360, 450, 1200};
  const Indices counts = device.is_cuda() ? gpu_counts : Indices{1, 8, 50};
  for (auto [recipe, geometry] : cases) {
    CAPTURE(recipe.name);
    recipe.banks[0].style.coding = {kLossless};
    Random random(recipe.name);
    Mixture mixture(random, recipe, geometry, kBf16);
    // Most experts give finite results, or NaN would hide all else.
    Experts &bank = mixture.banks[0];
    strain(random, bank.gate, {kPruned, kOrdinary, kPruned, kFewOutliers});
    strain(random, bank.up, {kOrdinary, kPruned, kPruned, kOrdinary, kOrdinary, kNonFinite});
    strain(random, bank.down, {kPruned, kFewOutliers, kNonFinite, kEveryPattern, kZeroRows});
    if (mixture.shared) {
      strain(random, mixture.shared->up, {kPruned});
      strain(random, mixture.shared->down, {kPruned});
    }
    const Batch batch = mixture.draw_batch(random, counts.back());
    const PlacedMixture placed(device, mixture);
    const PlacedMixture twin(device, mixture, true);
    const Layer layer(device, placed.options);
    const Table want = Layer(device, twin.options).run(batch);
    const auto finite =
        std::ranges::count_if(want.values(), [](double y) { return std::isfinite(y); });
    CHECK(3 * static_cast<size_t>(finite) > want.rows * want.cols);
    for (const size_t count : counts) {
      const Indices tokens = range(0, count);
      CHECK(
          same_bits(text(count, " tokens"), layer.run(batch.select(tokens)), want.select(tokens)));
    }
  }
}

TEST_ON_EVERY_BACKEND(sizes, "lossless weights take about 12 bits, and at most a third more",
                      "[abi][lossless]") {
  constexpr size_t kRows = 256;
  constexpr size_t kCols = 2112; // more steps than a GPU orders at once
  const Experts experts = strained_experts(kRows, kCols);
  const Source source(device, experts);
  const auto share = [](double bytes) { return bytes / (2 * kRows * kCols); };
  CHECK(share(source.needed[kOrdinary]) < 0.77);
  CHECK(source.needed[kZeroRows] < source.needed[kFewOutliers]);
  CHECK(source.needed[kFewOutliers] < source.needed[kPruned]);
  CHECK(3 * source.most <= 4 * source.least);

  // Every back end writes the same bytes, and no more than it measured.
  const auto packed_on = [&](const Device &packer) {
    Source own(packer, experts);
    const Placed packed(packer, kU8, kKinds, source.most, Padding::wide, Role::output);
    own.matrix.packed = packed.view();
    call(moekern_pack, packer.handle, &own.matrix, nullptr);
    packer.synchronize();
    CHECK(own.needed == source.needed);
    return packed.read();
  };
  const Table packed = packed_on(device);
  CHECK(same_bits("packed", packed, packed_on(shared_device(Backend::portable))));
  for (size_t kind = 0; kind < kKinds; ++kind) {
    CAPTURE(kind);
    const auto is_poison = [](uint8_t byte) { return byte == poison_of(kU8); };
    const auto needed = static_cast<size_t>(source.needed[kind]);
    CHECK(std::ranges::all_of(packed.raw(kind).subspan(needed), is_poison));
    CHECK(!std::ranges::all_of(packed.raw(kind).subspan(needed - 16, 16), is_poison));
  }
}

TEST_ON_EVERY_BACKEND(four_bit_sizes, "four-bit weights measure their fixed size",
                      "[abi][lossless]") {
  Random random("fixed");
  const Bank bank(device, Experts(random, {0, 3, 0, 80, 32}, kBf16, mxfp4()), Layout::gate_first,
                  true);
  CHECK(measure(device, bank.up) == Values(3, static_cast<double>(bank.up.packed.shape[1])));
}

TEST_ON_EVERY_BACKEND(narrow_rows, "lossless weights that lack room are NaN, and never wrong",
                      "[gemm][lossless][memcheck]") {
  constexpr size_t kRows = 144;
  constexpr size_t kCols = 80;
  const Experts experts = strained_experts(kRows, kCols, {kPruned, kFewOutliers, kPruned});
  Source source(device, experts);
  const Table want = read_columns(device, source.plain.up, 0, kCols);
  const size_t half = (source.least + source.most) / 32 * 16;
  // The widths that it is packed in, and then read in.
  for (const auto &[written, read] : {std::pair{source.least, source.least},
                                      {half, half},
                                      {source.most - 16, source.most - 16},
                                      {source.most, half},
                                      {half, source.most}}) {
    CAPTURE(written, read);
    const size_t stride = std::max(written, read);
    const Placed packed(device, kU8, experts.up.experts, stride, Padding::none, Role::output);
    moekern_tensor &view = source.matrix.packed;
    view = {packed.view().data, kU8, 2, {experts.up.experts, written}, {stride, 1}};
    call(moekern_pack, device.handle, &source.matrix, nullptr);
    view.shape[1] = read;
    const Table got = read_columns(device, source.matrix, 0, kCols);
    packed.read(); // for its guards
    for (size_t expert = 0; expert < experts.up.experts; ++expert) {
      CAPTURE(expert);
      size_t lost = 0;
      size_t wrong = 0;
      for (size_t cell = expert * kCols * kRows; cell < (expert + 1) * kCols * kRows; ++cell) {
        lost += std::isnan(got.at(0, cell)) ? 1 : 0;
        wrong += !std::isnan(got.at(0, cell)) && got.at(0, cell) != want.at(0, cell) ? 1 : 0;
      }
      CHECK(wrong == 0);
      CHECK((lost > 0) == (source.needed[expert] > static_cast<double>(std::min(written, read))));
    }
  }
}

// Each word is noise, or such as marks an overflow. Entries then lie anywhere, were it not for the
// bound on them.
TEST_ON_EVERY_BACKEND(noise, "gemm stays within lossless weights that hold anything",
                      "[gemm][lossless][faults][memcheck]") {
  const Device fenced(device.options, Allocation::fenced);
  const Experts experts = strained_experts(144, 208, {kOrdinary});
  Source source(fenced, experts);
  Random random("noise");
  Table words(kU32, 1, source.least / 4 + 64);
  for (size_t word = 0; word < words.cols; ++word) {
    const Indices choices{0x8000, random.below(32), random.bits()};
    words.set(0, word, static_cast<int32_t>(choices[random.below(choices.size())]));
  }
  const Placed packed(fenced, words, Padding::none, Role::input);
  source.matrix.packed = {packed.view().data, kU8, 2, {1, words.row_bytes()}, {}};
  const Table few = read_columns(fenced, source.matrix, 0, 4);
  CHECK(same_bits("output", few, read_columns(fenced, source.matrix, 0, 208).select(range(0, 4))));
}

} // namespace
} // namespace test
