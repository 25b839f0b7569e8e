#include "support/align_call.h"
#include "support/oracle.h"
#include "support/suite.h"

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

// On either side of each size at which a back end changes its way of sorting.
const std::vector<Case> kOptionCases{
    {"no tokens", {0, 8, 2}, 16},
    {"one route", {1, 1, 1}, 4},
    {"fewer routes than experts", {3, 60, 4}, 16},
    {"a few wild ids", {50, 16, 4}, 7, Load::wild},
    {"no valid id", {9, 16, 4}, 4, Load::none},
    {"1024 routes and experts", {256, 1024, 4}, 8},
    {"few routes, 1025 experts", {5, 1025, 3}, 16},
    {"1025 routes", {205, 40, 5}, 64, Load::skewed},
    {"8192 routes", {1024, 256, 8}, 16, Load::wild},
    {"20001 routes", {6667, 1500, 3}, 5, Load::wild},
};

Sort make_sort(Random &random, const Case &test, int dtype) {
  return {make_ids(random, test.shape, test.load, dtype), test.shape.experts, test.block_size};
}

// With any but i32 indices, the tensors are also padded and longer than they need be.
Verdict check_sort(const Device &device, const Sort &sort) {
  const bool padded = sort.ids.dtype != kI32 && sort.counts.dtype != kI32;
  const size_t spare = padded ? 37 : 0;
  const Lengths least = shortest_lengths(sort);
  return obeys_sort(
      sort, align(device, sort, {least.sorted_ids + spare, least.block_experts + spare}, padded));
}

Verdict check_case(const Device &device, const Case &test, int dtype) {
  Random random(test.name);
  return check_sort(device, make_sort(random, test, dtype));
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

TEST_ON_EVERY_BACKEND(callers, "align fills buffers of other libraries' lengths",
                      "[align][memcheck]") {
  for (const Case &test : kOptionCases) {
    DYNAMIC_SECTION(test.name) {
      Random random(test.name);
      Sort sort = make_sort(random, test, kU32);
      const size_t routes = test.shape.routes();
      const size_t block = test.block_size;
      const size_t usual = routes + sort.experts * (block - 1);
      const auto vllm = [&](size_t length) {
        return routes < sort.experts ? std::min(length, routes * block) : length;
      };
      const auto check_length = [&](size_t length, int tail) {
        sort.tail = tail;
        return obeys_sort(sort, align(device, sort, {length, blocks_of(length, block)}));
      };
      CHECK(check_length(usual, MOEKERN_TAIL_ZERO)); // TensorRT-LLM's
      CHECK(check_length(vllm(usual), MOEKERN_TAIL_MINUS_ONE));
      CHECK(check_length(vllm(blocks_of(usual, block) * block), MOEKERN_TAIL_MINUS_ONE));
      CHECK(check_length(usual + 50'001, MOEKERN_TAIL_ZERO)); // sized for a larger batch
    }
  }
}

// The middle half of the experts are local, in another order.
Table local_half(Random &random, size_t experts) {
  Table map(kI32, 1, experts, Values(experts, -1));
  size_t global = experts / 4;
  for (const size_t local : random.permutation(blocks_of(experts, 2))) {
    map.set(0, global++, static_cast<double>(local));
  }
  return map;
}

TEST_ON_EVERY_BACKEND(maps, "align applies an expert map", "[align][memcheck]") {
  for (const Case &test : kOptionCases) {
    for (const int mode : {MOEKERN_MAP_BLOCKS, MOEKERN_MAP_IDS}) {
      DYNAMIC_SECTION(test.name << (mode == MOEKERN_MAP_IDS ? ", to ids" : ", to blocks")) {
        Random random(test.name);
        const size_t experts = test.shape.experts;
        const auto check_map = [&](Table map, int dtype, int tail) {
          Sort sort = make_sort(random, test, dtype);
          sort.expert_map = std::move(map);
          sort.map_mode = mode;
          sort.tail = tail;
          return check_sort(device, sort);
        };
        // It also sends several experts to one.
        const auto wild = [&] { return make_ids(random, {1, experts, experts}, Load::wild); };
        CHECK(check_map(local_half(random, experts), kI32, MOEKERN_TAIL_MINUS_ONE));
        CHECK(check_map(wild(), kI64, MOEKERN_TAIL_MINUS_ONE));
        CHECK(check_map(wild(), kU32, MOEKERN_TAIL_ZERO));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(batched, "align takes counts in place of ids", "[align][memcheck]") {
  struct Batches {
    size_t experts, capacity, block_size;
  };
  for (const Batches &test : std::vector<Batches>{{1, 1, 1},
                                                  {5, 13, 4},
                                                  {8, 16, 16},
                                                  {32, 3, 64},
                                                  {1024, 7, 2},
                                                  {1025, 9, 8},
                                                  {3, 20'001, 128},
                                                  {4096, 33, 7}}) {
    DYNAMIC_SECTION(test.experts << " of " << test.capacity << ", blocks of " << test.block_size) {
      Random random(test.experts);
      const auto check_counts = [&](Load load, int dtype, int tail) {
        return check_sort(
            device, {.experts = test.experts,
                     .block_size = test.block_size,
                     .tail = tail,
                     .counts = make_ids(random, {1, test.capacity + 1, test.experts}, load, dtype),
                     .capacity = test.capacity});
      };
      CHECK(check_counts(Load::uniform, kI32, MOEKERN_TAIL_MINUS_ONE));
      CHECK(check_counts(Load::single, kI32, MOEKERN_TAIL_MINUS_ONE)); // all full
      CHECK(check_counts(Load::skewed, kI64, MOEKERN_TAIL_ZERO));
      CHECK(check_counts(Load::wild, kU32, MOEKERN_TAIL_ZERO));
      CHECK(check_counts(Load::wild, kI64, MOEKERN_TAIL_MINUS_ONE));
    }
  }
}

TEST_ON_EVERY_BACKEND(examples, "align gives the answers worked out by hand", "[align][memcheck]") {
  using Cells = std::vector<Values>;
  const auto cells_of = [&](const Sort &sort, Lengths lengths = {10, 5}) {
    const AlignmentTables got = align(device, sort, lengths);
    return Cells{got.sorted_ids.values(), got.block_experts.values(), got.padded_count.values()};
  };
  Sort sort{Table(kI32, 3, 2, {2, 0, 2, 3, 0, 2}), 4, 2};
  const Values sorted{1, 4, 0, 2, 5, 6, 3, 6, 6, 6};
  SECTION("either tail") {
    CHECK(cells_of(sort) == Cells{sorted, {0, 2, 2, 3, -1}, {8}});
    sort.tail = MOEKERN_TAIL_ZERO;
    CHECK(cells_of(sort) == Cells{sorted, {0, 2, 2, 3, 0}, {8}});
  }
  SECTION("a map of blocks keeps the remote experts' room") {
    sort.expert_map = Table(kI32, 1, 4, {-1, -1, 0, 1});
    CHECK(cells_of(sort) == Cells{sorted, {-1, 0, 0, 1, 1}, {8}});
    sort.tail = MOEKERN_TAIL_ZERO;
    CHECK(cells_of(sort) == Cells{sorted, {-1, 0, 0, 1, -1}, {8}});
  }
  SECTION("a map of ids drops their routes") {
    sort.expert_map = Table(kI32, 1, 4, {-1, -1, 0, 1});
    sort.map_mode = MOEKERN_MAP_IDS;
    CHECK(cells_of(sort) == Cells{{0, 2, 5, 6, 3, 6, 6, 6, 6, 6}, {0, 0, 1, -1, -1}, {6}});
  }
  SECTION("ids that name no expert") {
    sort.ids = Table(kI32, 3, 2, {3, 0, -1, 3, 3, 4});
    CHECK(cells_of(sort) == Cells{{1, 6, 0, 3, 4, 6, 6, 6, 6, 6}, {0, 3, 3, -1, -1}, {6}});
  }
  SECTION("counts") {
    sort = {.experts = 3, .block_size = 2, .counts = Table(kI32, 1, 3, {3, 0, 1}), .capacity = 3};
    CHECK(cells_of(sort, {12, 6}) ==
          Cells{{0, 1, 2, 9, 6, 9, 9, 9, 9, 9, 9, 9}, {0, 0, 2, -1, -1, -1}, {6}});
  }
}

TEST_ON_EVERY_BACKEND(dirty, "align counts from zero in dirty scratch",
                      "[align][faults][memcheck]") {
  for (const bool on_noise : {false, true}) {
    const AlignmentTables got =
        align(device, {Table(kI32, 3, 1, {1, 0, 1}), 2, 4}, {8, 2}, on_noise);
    CHECK(got.sorted_ids.values() == Values{1, 3, 3, 3, 0, 2, 3, 3});
    CHECK(got.block_experts.values() == Values{0, 1});
    CHECK(got.padded_count.values() == Values{8});
  }
}

TEST_ON_EVERY_BACKEND(last_expert, "align takes more experts than a block has threads",
                      "[align][faults][memcheck]") {
  const AlignmentTables got = align(device, {Table(kI32, 1, 1, {1024}), 1025, 16}, {16, 1});
  Values sorted(16, 1);
  sorted[0] = 0;
  CHECK(got.sorted_ids.values() == sorted);
  CHECK(got.block_experts.values() == Values{1024});
  CHECK(got.padded_count.values() == Values{16});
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
      Sort sort{ids, kExperts, block_size};
      REQUIRE(shortest_lengths(sort).sorted_ids == longest);
      REQUIRE(shortest_lengths(sort).block_experts == longest / block_size);
      sort.expert_map = Table(kI32, 1, kExperts);
      sort.map_mode = MOEKERN_MAP_IDS;
      REQUIRE(shortest_lengths(sort).sorted_ids == longest);
    }
  }
}

TEST_CASE("align's lengths for counts are those of full batches", "[host][align]") {
  Sort sort{.experts = 5, .block_size = 4, .counts = Table(kI32, 1, 5)};
  for (const Indices &row : {Indices{1, 20, 5}, Indices{4, 20, 5}, Indices{13, 80, 20}}) {
    sort.capacity = row[0];
    const Lengths lengths = shortest_lengths(sort);
    CHECK(Indices{sort.capacity, lengths.sorted_ids, lengths.block_experts} == row);
  }
}

} // namespace
} // namespace test
