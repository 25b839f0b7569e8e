#include "suite.h"
#include "support/oracle.h"

#include <algorithm>

namespace test {
namespace {

struct Case {
  const char *name;
  Shape shape;
  size_t block_size;
  Load load = Load::uniform;
};

const std::vector<Case> kSmallCases{
    {"no tokens", {0, 8, 2}, 16},
    {"one route", {1, 1, 1}, 1},
    {"one expert", {700, 1, 3}, 64},
    {"a length that is no multiple of the block", {17, 8, 1}, 16},
    {"blocks of one", {300, 60, 4}, 1},
    {"blocks of seven", {300, 60, 4}, 7, Load::skewed},
    {"the largest block", {40, 3, 2}, MOEKERN_MAX_BLOCK_SIZE},
    {"fewer routes than experts", {3, 512, 10}, 64},
    {"only the last of 1025 experts", {1, 1025, 1}, 16, Load::single},
    {"1025 experts", {1500, 1025, 6}, 8},
    {"4096 experts, few routes", {2, 4096, 32}, 16},
    {"4096 experts, top-32", {600, 4096, 32}, 16, Load::skewed},
    {"the same experts for all", {2500, 384, 8}, 128, Load::same},
    {"repeated ids", {500, 16, 32}, 32, Load::single},
    {"a few wild ids", {9, 16, 4}, 4, Load::wild},
    {"many wild ids", {3000, 128, 8}, 64, Load::wild},
    {"a few ids, none valid", {9, 16, 4}, 4, Load::none},
    {"many ids, none valid", {3000, 16, 4}, 4, Load::none},
};

const std::vector<Case> kLargeCases{
    {"the most routes and experts", {MOEKERN_MAX_TOKENS, 4096, 32}, 128},
    {"the most tokens on one expert", {MOEKERN_MAX_TOKENS, 256, 2}, 64, Load::single},
    {"a skewed prefill", {16385, 256, 8}, 64, Load::skewed},
};

// Aligns `ids` twice with one workspace, so that counters left dirty show.
AlignmentTables align(const Device &device, const Table &ids, size_t experts, size_t block_size,
                      bool padded = false) {
  AlignmentTables tables =
      blank_alignment({ids.rows, experts, ids.cols}, block_size, padded ? 37 : 0);
  Frame frame(device, padded);
  const moekern_alignment alignment = place(frame, tables, Role::output);
  const moekern_align_args args = align_args(frame.in(ids), experts, alignment);
  const Workspace workspace(device, scratch_bytes(device, args), padded ? Dirt::noise : Dirt::ones);
  for (int run = 0; run < (padded ? 2 : 1); ++run) {
    frame.refresh();
    call(moekern_align, workspace.handle, &args, nullptr);
  }
  frame.finish();
  workspace.check_guards();
  return tables;
}

// With i64 ids, the tensors are also padded and longer than they need be.
Verdict check_case(const Device &device, const Case &test, int dtype) {
  Random random(test.name);
  const Table ids = make_ids(random, test.shape, test.load, dtype);
  return obeys_align(ids, test.shape.experts,
                     align(device, ids, test.shape.experts, test.block_size, dtype == kI64));
}

void check_cases(const Device &device, const std::vector<Case> &cases) {
  for (const Case &test : cases) {
    for (const int dtype : {kI32, kI64}) {
      DYNAMIC_SECTION(test.name << " in " << name_of(dtype)) {
        CHECK(check_case(device, test, dtype));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(small, "align sorts routes stably", "[align][memcheck]") {
  check_cases(device, kSmallCases);
}

TEST_ON_EVERY_BACKEND(large, "align takes large batches", "[align]") {
  check_cases(device, kLargeCases);
}

TEST_ON_EVERY_BACKEND(ladder, "align is right around every power of two", "[align][memcheck]") {
  for (const size_t experts : {5, 1025}) {
    DYNAMIC_SECTION(experts << " experts") {
      for (size_t power = 32; power <= 32768; power *= 2) {
        for (const size_t routes : {power - 1, power, power + 1}) {
          CAPTURE(routes);
          REQUIRE(check_case(device, {"ladder", {routes, experts, 1}, 16, Load::skewed},
                             routes == power ? kI64 : kI32));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(example, "align gives the answer worked out by hand", "[align][memcheck]") {
  const AlignmentTables got = align(device, Table(kI32, 3, 2, {3, 0, -1, 3, 3, 4}), 4, 2);
  CHECK(got.sorted_ids.values() == Values{1, 6, 0, 3, 4, 6, 6, 6, 6, 6});
  CHECK(got.block_experts.values() == Values{0, 3, 3, -1, -1});
  CHECK(got.padded_count.values() == Values{6});
}

TEST_CASE("align's lengths are the longest that any ids need", "[host][align]") {
  constexpr size_t kExperts = 3;
  size_t assignments = 1;
  for (size_t routes = 0; routes <= 7; ++routes, assignments *= kExperts) {
    for (const size_t block_size : {1, 2, 3, 5}) {
      size_t longest = 0;
      Table ids(kI32, routes, 1);
      for (size_t assignment = 0; assignment < assignments; ++assignment) {
        for (size_t route = 0, digits = assignment; route < routes; ++route, digits /= kExperts) {
          ids.set(route, 0, static_cast<double>(digits % kExperts));
        }
        longest = std::max(longest, oracle::align(ids, kExperts, block_size).sorted_ids.size());
      }
      CAPTURE(routes, block_size);
      const AlignmentTables shortest = blank_alignment({routes, kExperts, 1}, block_size);
      REQUIRE(shortest.sorted_ids.cols == longest);
      REQUIRE(shortest.block_experts.cols == longest / block_size);
    }
  }
}

} // namespace
} // namespace test
