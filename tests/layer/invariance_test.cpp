// A token's bits depend on that token alone. Kernels and tiles change with the token count and with
// each expert's row count, so parts of one large batch are rerun at counts on both sides of them.
#include "formats/codings.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

namespace test {
namespace {

enum class Ladder { sparse, dense };

struct Case {
  const char *name;
  Shape shape;
  Ladder ladder;
  Recipe recipe{};
  int logits_dtype = kF32;
  ExpertStyle style{};
};

// A CPU runs as many of a case's tokens as this buys; the narrow cases still cross its boundaries.
constexpr size_t kCpuMultiplies = 400'000'000;
constexpr size_t kFewTokens = 33;

constexpr Recipe kBiasedSigmoid{
    .score = MOEKERN_SCORE_SIGMOID, .bias_deviation = 0.1, .renormalize = MOEKERN_RENORMALIZE_OFF};

// With as many experts as a token picks, each expert has exactly a row per token.
const std::vector<Case> kSmallCases{
    {"a row per token", {530, 2, 2, 272, 144}, Ladder::dense},
    {"whole scale blocks", {40, 128, 3, 640, 128}, Ladder::sparse},
    {"many experts", {1100, 160, 8, 144, 32}, Ladder::sparse, kDeepSeekV3, kBf16},
};

const std::vector<Case> kLargeCases{
    {"a row per token, long K", {2100, 2, 2, 1104, 656}, Ladder::dense},
    {"few experts", {16'500, 6, 2, 400, 272}, Ladder::dense, {}, kF16},
    {"many experts", {16'500, 384, 6, 272, 144}, Ladder::dense, kDeepSeekV3},
    {"three chunks, narrow", {41'000, 24, 3, 32, 32}, Ladder::dense},
    {"top-1, whole scale blocks", {600, 40, 1, 1152, 384}, Ladder::dense, kBiasedSigmoid},
    {"top-1", {8300, 16, 1, 144, 16}, Ladder::dense, {.score = MOEKERN_SCORE_SIGMOID}},
};

const std::vector<Case> kRealCases{
    {"Qwen3-30B-A3B", {4200, 128, 8, 2048, 768}, Ladder::sparse, {}, kBf16},
    {"DeepSeek-V3 TP8 with 32 experts", {1100, 32, 8, 7168, 256}, Ladder::sparse, kDeepSeekV3},
    {"route outputs past 2^31 elements", {16'400, 32, 32, 4112, 16}, Ladder::sparse},
};

// Hopper's dequantising decode kernel takes up to 16 tokens and 160 routes, which top-11 passes at
// 15 tokens.
const std::vector<Case> kDequantizedCases{
    {"mxfp4", {18, 8, 3, 272, 80}, Ladder::sparse, {}, kF32, mxfp4()},
    {"awq", {18, 8, 3, 272, 80}, Ladder::sparse, {}, kBf16, kAwqStyle},
    {"widened fp8", {18, 8, 3, 272, 80}, Ladder::sparse, {}, kF32, fp8(kUnquantized)},
    {"mxfp4, top-11", {18, 24, 11, 80, 48}, Ladder::sparse, {}, kF32, mxfp4()},
};

std::set<size_t> rungs(Ladder ladder, size_t tokens) {
  const Indices first = range(1, 18);
  std::set<size_t> counts(first.begin(), first.end());
  counts.insert({24, 32});
  for (size_t power = 32; power < tokens; power *= 2) {
    counts.insert(power + 1);
    if (ladder == Ladder::dense) {
      counts.insert({power - 1, power, power + power / 2});
    }
  }
  for (size_t rows = 16; ladder == Ladder::dense && rows <= 272; rows += 8) {
    counts.insert({rows - 1, rows, rows + 1});
  }
  counts.erase(counts.lower_bound(tokens), counts.end());
  return counts;
}

// One batch kept in the context's memory, any run of whose tokens can go through the layer. All
// runs share a workspace sized for the whole batch.
class Windows {
public:
  Windows(const Device &device, const Layer &layer, const Batch &batch, const Routed &routed)
      : layer_(layer), tokens_(batch.input.rows),
        input_(device, batch.input, Padding::none, Role::input),
        logits_(device, batch.logits, Padding::none, Role::input),
        ids_(device, routed.ids, Padding::none, Role::input),
        weights_(device, routed.weights, Padding::none, Role::input),
        output_(device, batch.input.dtype, tokens_ + 1, batch.input.cols, Padding::none,
                Role::output),
        workspace_(device, layer.scratch_bytes(tokens_)) {}

  Table run(size_t first, size_t count, bool by_ids) const {
    auto args = sized<moekern_layer_args>();
    args.input = input_.view(first, count);
    args.output = output_.view(0, count);
    if (by_ids) {
      args.ids = ids_.view(first, count);
      args.weights = weights_.view(first, count);
    } else {
      args.logits = logits_.view(first, count);
    }
    // What the last run left would be right for this one too, and hide a missing write.
    output_.poison(count + 1);
    workspace_.soil(Dirt::ones, layer_.scratch_bytes(count));
    layer_.enqueue(workspace_, args);
    Table output = output_.read(count + 1);
    workspace_.check_guards();
    if (!output.is_poison(count)) {
      throw std::runtime_error(text("stray write after the output of ", count, " tokens"));
    }
    output.bytes.resize(--output.rows * output.row_bytes());
    return output;
  }

private:
  const Layer &layer_;
  size_t tokens_;
  Placed input_, logits_, ids_, weights_, output_;
  Workspace workspace_;
};

// Tries every rung, since which ones fail tells which kernel is wrong.
Verdict climb(const Windows &windows, const Table &whole, Ladder ladder) {
  Verdict first_failure;
  std::string failed;
  const auto try_window = [&](size_t first, size_t count, bool by_ids) {
    const Table got = windows.run(first, count, by_ids);
    if (std::memcmp(got.bytes.data(), whole.raw(first).data(), got.bytes.size()) == 0) {
      return;
    }
    const std::string name = text(count, by_ids ? "i" : "", first > 0 ? text("@", first) : "");
    if (first_failure) {
      first_failure =
          same_bits(text("window ", name), got, whole.select(range(first, first + count)));
    }
    failed += " " + name;
  };
  for (const size_t count : rungs(ladder, whole.rows)) {
    try_window(0, count, count % 3 == 0);
    if (count <= kFewTokens) {
      try_window(whole.rows - count, count, count % 3 != 0);
    }
  }
  for (size_t token = 1; token < whole.rows; token += whole.rows / 8 + 1) {
    try_window(token, 1, false);
  }
  if (!first_failure) {
    first_failure.problem += "\nwindows that differ, as tokens[i: by ids][@first]:" + failed;
  }
  return first_failure;
}

void check_case(const Device &device, const Case &test, int format) {
  Shape shape = test.shape;
  if (!device.is_cuda()) {
    shape.tokens =
        std::clamp<size_t>(kCpuMultiplies / shape.multiplies_per_token(), 6, shape.tokens);
  }
  CAPTURE(shape.tokens);
  Random random(test.name);
  const Model model(device, random, shape, format, test.recipe, Layout::gate_first, false,
                    test.style);
  Batch batch = batch_with_logits(random, shape, format, test.logits_dtype);
  const Routed routed = route(device, model.router, batch.logits);

  const Windows windows(device, model.layer, batch, routed);
  const Table whole = windows.run(0, shape.tokens, false);
  CHECK(climb(windows, whole, test.ladder));

  const Indices order = random.permutation(shape.tokens);
  CHECK(same_bits("shuffled", model.layer.run(batch.select(order), {.in_place = true}),
                  whole.select(order)));

  batch.ids = routed.ids;
  batch.weights = routed.weights;
  CHECK(obeys_layer(model.experts, batch, whole));
}

void check_cases(const Device &device, const std::vector<Case> &cases,
                 const std::vector<int> &formats) {
  for (const Case &test : cases) {
    for (const int format : formats) {
      DYNAMIC_SECTION(test.name << " in " << name_of(format)) { check_case(device, test, format); }
    }
  }
}

TEST_ON_EVERY_BACKEND(small, "bits hold at every tile height", "[invariance][memcheck]") {
  check_cases(device, kSmallCases, device.formats());
}

TEST_ON_EVERY_BACKEND(large, "bits hold at every batch size", "[invariance]") {
  check_cases(device, kLargeCases, device.formats());
}

TEST_ON_EVERY_BACKEND(real, "bits hold at real sizes", "[invariance][real]") {
  check_cases(device, kRealCases, {kBf16, kE4m3});
}

TEST_ON_EVERY_BACKEND(dequantised, "bits of dequantised weights hold from 1 to 17 tokens",
                      "[invariance][formats]") {
  check_cases(device, kDequantizedCases,
              device.is_cuda() ? std::vector{kBf16, kF16} : std::vector{kBf16});
}

TEST_ON_EVERY_BACKEND(neighbours, "bits hold beside any neighbours", "[invariance][memcheck]") {
  for (const int format : device.formats()) {
    for (const size_t tokens : {2, 12, 300}) {
      DYNAMIC_SECTION(tokens << " tokens in " << name_of(format)) {
        Random random("neighbours");
        const Shape shape{tokens, 3, 2, 208, 144};
        const Model model(device, random, shape, format);
        const Batch calm = batch_with_logits(random, shape, format);
        const Table want = model.layer.run(calm);
        Indices even = range(0, tokens / 2);
        std::ranges::transform(even, even.begin(), [](size_t index) { return 2 * index; });
        for (const double factor : Values{1000, 1e30, 0, INFINITY, NAN}) {
          CAPTURE(factor);
          Batch batch = calm;
          for (const size_t token : even) {
            for (Table *table : {&batch.input, &batch.logits}) {
              for (size_t col = 0; col < table->cols; ++col) {
                table->set(token + 1, col, table->at(token + 1, col) * factor);
              }
            }
          }
          REQUIRE(
              same_bits("the even tokens", model.layer.run(batch).select(even), want.select(even)));
        }
      }
    }
  }
}

} // namespace
} // namespace test
