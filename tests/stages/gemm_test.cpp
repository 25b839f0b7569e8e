#include "support/oracle.h"
#include "support/suite.h"

#include <algorithm>
#include <climits>

namespace test {
namespace {

// `hidden` is K and `width` is N.
struct Case {
  const char *name;
  Shape shape;
  size_t block_size;
  Load load = Load::uniform;
  Layout layout = Layout::gate_first;
  bool padded = false;
};

const std::vector<Case> kSmallCases{
    {"no routes", {0, 4, 2, 64, 32}, 16},
    {"one full tile", {8, 1, 1, 128, 128}, 8},
    {"the narrowest", {21, 3, 2, 16, 16}, 4, Load::uniform, Layout::interleaved},
    {"tails on both sides", {40, 5, 3, 208, 48}, 16, Load::wild, Layout::separate, true},
    {"more K blocks than stages", {50, 3, 2, 2880, 144}, 1, Load::skewed, Layout::gate_first, true},
    {"many column tiles", {50, 3, 2, 80, 2880}, 7, Load::uniform, Layout::interleaved, true},
    {"every tile height", {2950, 36, 2, 144, 144}, 128, Load::staircase},
    {"4096 experts, 32 routes a row", {40, 4096, 32, 32, 16}, 16, Load::wild},
    {"no route has an expert", {20, 4, 2, 64, 64}, 16, Load::none},
};

const std::vector<Case> kLargeCases{
    {"every tile height, long K", {2950, 36, 2, 704, 80}, 32, Load::staircase, Layout::separate},
    {"one expert, many tiles", {1100, 2, 1, 576, 400}, 256, Load::single},
    {"the longest K", {9, 2, 1, MOEKERN_MAX_WIDTH, 32}, 16},
    {"the widest N", {9, 2, 1, 32, MOEKERN_MAX_WIDTH}, 16},
    {"the most tokens", {MOEKERN_MAX_TOKENS, 7, 2, 16, 16}, 64, Load::skewed},
};

struct Kind {
  const char *name;
  int format;
  bool gated;
  int output;
};

const std::vector<Kind> kKinds{
    {"bf16", kBf16, false, kBf16},      {"gated bf16", kBf16, true, kBf16},
    {"fp8", kE4m3, false, kBf16},       {"gated fp8", kE4m3, true, kBf16},
    {"fp8 to fp8", kE4m3, true, kE4m3}, {"f32", kF32, false, kF32},
    {"gated f32", kF32, true, kF32},
};

AlignmentTables tables_of(const oracle::Alignment &cells, size_t block_size, size_t padded_count) {
  return {Table(kI32, 1, cells.sorted_ids.size(), cells.sorted_ids),
          Table(kI32, 1, cells.block_experts.size(), cells.block_experts),
          Table(kI32, 1, 1, {static_cast<double>(padded_count)}), block_size};
}

// Operands for one GEMM, which can then be run with any alignment.
struct Problem {
  Problem(const Device &chosen, const Case &test_case, const Kind &test_kind)
      : device(chosen), test(test_case), kind(test_kind), random(test.name),
        experts(random, test.shape, kind.format), bank(device, experts, test.layout, test.padded),
        ids(make_ids(random, test.shape, test.load)) {
    const bool scaled = kind.format == kE4m3;
    const Shape &shape = test.shape;
    input.values = normal_table(random, kind.format, shape.tokens, shape.hidden, scaled ? 100 : 1);
    if (scaled) {
      input.scales = scale_table(random, shape.tokens, blocks_of(shape.hidden, kGroup), 0.01);
    }
  }

  AlignmentTables canonical() const {
    const oracle::Alignment cells = oracle::align(ids, test.shape.experts, test.block_size);
    return tables_of(cells, test.block_size, cells.sorted_ids.size());
  }

  // Runs each alignment in turn on one workspace, and gives the output of the last.
  Activations run(std::vector<AlignmentTables> alignments, Dirt dirt = Dirt::ones) {
    Activations output(kind.output, test.shape.routes(), test.shape.width);
    Frame frame(device, test.padded);
    std::vector<moekern_alignment> placed;
    placed.reserve(alignments.size());
    for (AlignmentTables &tables : alignments) {
      placed.push_back(place(frame, tables, Role::input));
    }
    moekern_gemm_args args = gemm_args(bank.gate, kind.gated ? &bank.up : nullptr, placed.front(),
                                       place(frame, input, Role::input),
                                       place(frame, output, Role::output), test.shape.top_k);
    size_t bytes = 0;
    for (const moekern_alignment &alignment : placed) {
      args.alignment = &alignment;
      bytes = std::max(bytes, scratch_bytes(device, args));
    }
    const Workspace workspace(device, bytes, dirt);
    for (const moekern_alignment &alignment : placed) {
      if (&alignment != &placed.front()) {
        frame.refresh();
      }
      args.alignment = &alignment;
      call(moekern_gemm, workspace.handle, &args, nullptr);
    }
    frame.finish();
    workspace.check_guards();
    return output;
  }

  Verdict judge(const Activations &output) const {
    return obeys_gemm(experts.gate, kind.gated ? &experts.up : nullptr, ids, input, output);
  }

  const Device &device;
  const Case &test;
  const Kind &kind;
  Random random;
  Experts experts;
  Bank bank;
  Table ids;
  Activations input;
};

Verdict same_activations(const std::string &what, const Activations &got, const Activations &want) {
  const Verdict values = same_bits(what, got.values, want.values);
  return values ? same_bits(what + ", scales", got.scales, want.scales) : values;
}

template <class Check>
void for_each_problem(const Device &device, const std::vector<Case> &cases, Check check) {
  for (const Case &test : cases) {
    for (const Kind &kind : kKinds) {
      if (kind.format != kF32 || !device.is_cuda()) {
        DYNAMIC_SECTION(test.name << " in " << kind.name) {
          Problem problem(device, test, kind);
          check(problem);
        }
      }
    }
  }
}

void check_against_oracle(Problem &problem) {
  const Activations output = problem.run({problem.canonical()});
  REQUIRE(problem.judge(output));
  REQUIRE(
      same_activations("other scratch", problem.run({problem.canonical()}, Dirt::noise), output));
}

TEST_ON_EVERY_BACKEND(small, "gemm matches the oracle", "[gemm][memcheck]") {
  for_each_problem(device, kSmallCases, check_against_oracle);
}

TEST_ON_EVERY_BACKEND(large, "gemm matches the oracle on large shapes", "[gemm]") {
  for_each_problem(device, kLargeCases, check_against_oracle);
}

TEST_ON_EVERY_BACKEND(scale_order, "each of six scales meets its own block",
                      "[gemm][faults][memcheck]") {
  for_each_problem(device,
                   {{"256 by 384", {30, 2, 1, 384, 256}, 64, Load::uniform, Layout::up_first}},
                   check_against_oracle);
}

// Nine experts make nine blocks, and the last holds one cell of the 129.
TEST_ON_EVERY_BACKEND(short_list, "no block is read past the end of the sorted ids",
                      "[gemm][faults][memcheck]") {
  const Device fenced(device.options, Allocation::fenced);
  for_each_problem(fenced, {{"17 routes", {17, 9, 1, 144, 48}, 16}}, [](Problem &problem) {
    problem.ids = Table(kI32, 17, 1, {0, 1, 2, 3, 4, 5, 6, 7, 8, 7, 6, 5, 4, 3, 2, 1, 0});
    oracle::Alignment cells = oracle::align(problem.ids, 9, 16);
    REQUIRE(cells.sorted_ids.size() == 144);
    cells.sorted_ids.resize(129);
    CHECK(problem.judge(problem.run({tables_of(cells, 16, 144)})));
  });
}

// As another library might sort: experts and their routes in any order, padding of any value
// anywhere, and blocks of no expert, which hold the routes to be left out.
oracle::Alignment foreign_alignment(Problem &problem) {
  const Shape &shape = problem.test.shape;
  const size_t block_size = problem.test.block_size;
  const auto routes = static_cast<double>(shape.routes());
  const Values paddings{routes, routes + 1, -1, INT_MAX, INT_MIN};
  const Values strangers{-1, static_cast<double>(shape.experts), INT_MAX, INT_MIN};
  std::vector<std::pair<double, Indices>> runs;
  for (const Indices &own : oracle::routes_by_expert(problem.ids, shape.experts)) {
    runs.emplace_back(runs.size(), own);
  }
  for (const double stranger : strangers) {
    runs.emplace_back(stranger, Indices{});
  }
  for (size_t route = 0; route < shape.routes(); ++route) {
    if (!oracle::is_expert(problem.ids.at(0, route), shape.experts)) {
      runs[shape.experts + route % strangers.size()].second.push_back(route);
    }
  }
  oracle::Alignment cells;
  for (const size_t run : problem.random.permutation(runs.size())) {
    const auto &[expert, own] = runs[run];
    const size_t blocks = blocks_of(own.size(), block_size) + problem.random.below(3);
    cells.block_experts.insert(cells.block_experts.end(), blocks, expert);
    for (const size_t place : problem.random.permutation(blocks * block_size)) {
      cells.sorted_ids.push_back(place < own.size() ? static_cast<double>(own[place])
                                                    : paddings[place % paddings.size()]);
    }
  }
  return cells;
}

// Values near the valid ones, with a few from anywhere in an int's range.
Values garbage(Random &random, size_t count, size_t limit) {
  Values values(count);
  std::ranges::generate(values, [&] {
    return random.below(8) == 0 ? static_cast<int32_t>(random.bits())
                                : static_cast<double>(random.below(limit + 4)) - 2;
  });
  return values;
}

const std::vector<Case> kAlignmentCases{
    {"small blocks", {90, 11, 3, 144, 144}, 3, Load::wild},
    {"large blocks", {500, 3, 2, 144, 144}, 160, Load::wild, Layout::separate, true},
};

TEST_ON_EVERY_BACKEND(foreign, "gemm takes an alignment made elsewhere", "[gemm][memcheck]") {
  for_each_problem(device, kAlignmentCases, [](Problem &problem) {
    const size_t block_size = problem.test.block_size;
    const Activations want = problem.run({problem.canonical()});
    oracle::Alignment cells = foreign_alignment(problem);
    const size_t padded_count = cells.sorted_ids.size();
    REQUIRE(same_activations("shuffled", problem.run({tables_of(cells, block_size, padded_count)}),
                             want));
    // Some sorts leave what lies past the padded count unwritten, or zero.
    cells.sorted_ids.resize(padded_count + 2 * block_size + 1, 5);
    cells.block_experts.resize(cells.block_experts.size() + 3, 0);
    REQUIRE(same_activations("stale cells past the padded count",
                             problem.run({tables_of(cells, block_size, padded_count)}), want));
  });
}

TEST_ON_EVERY_BACKEND(scattered, "an expert's blocks need not be adjacent", "[gemm][memcheck]") {
  for_each_problem(device, kAlignmentCases, [](Problem &problem) {
    const size_t block_size = problem.test.block_size;
    const oracle::Alignment sorted = foreign_alignment(problem);
    oracle::Alignment cells;
    for (const size_t block : problem.random.permutation(sorted.block_experts.size())) {
      cells.block_experts.push_back(sorted.block_experts[block]);
      std::copy_n(&sorted.sorted_ids[block * block_size], block_size,
                  std::back_inserter(cells.sorted_ids));
    }
    REQUIRE(same_activations("scattered",
                             problem.run({tables_of(cells, block_size, cells.sorted_ids.size())}),
                             problem.run({problem.canonical()})));
  });
}

TEST_ON_EVERY_BACKEND(hostile, "gemm stays in bounds whatever the alignment holds",
                      "[gemm][memcheck]") {
  for_each_problem(device, kAlignmentCases, [](Problem &problem) {
    const Shape &shape = problem.test.shape;
    const size_t block_size = problem.test.block_size;
    const size_t length = 2 * shape.routes() + 1;
    const size_t blocks = blocks_of(length, block_size);
    std::vector<AlignmentTables> alignments;
    for (const double count : Values{static_cast<double>(length), 5, -7, INT_MAX, INT_MIN}) {
      alignments.push_back(tables_of({garbage(problem.random, length, shape.routes()),
                                      garbage(problem.random, blocks, shape.experts)},
                                     block_size, 0));
      alignments.back().padded_count.set(0, 0, count);
    }
    alignments.push_back(tables_of({Values(length, 0), Values(blocks, 0)}, block_size, length));
    // The guards are checked after the last, which also shows that the workspace still works.
    alignments.push_back(problem.canonical());
    REQUIRE(problem.judge(problem.run(alignments)));
  });
}

} // namespace
} // namespace test
