// The forms of the balancer's tensors, and what it refuses.
#include "support/placement.h"
#include "support/suite.h"

#include <cmath>

namespace test::balancing {
namespace {

constexpr Layout kLayout{.experts = 4, .slots = 8, .groups = 2, .nodes = 2, .gpus = 4};

// Two layers. EPLB gives expert 3 of the second three replicas, and no other expert as many.
struct Call {
  Load load{5, 4, 7, 6, 9, 8, 1, 30};
  Ids previous{0, 1, 0, 1, 2, 3, 2, 3, 3, 3, 2, 2, 1, 0, 1, 0};
  Tables tables = unwritten_tables(kLayout, 2);
  moekern_rebalance_args args = arguments(kLayout, load, tables);

  Call &with_previous() {
    args.previous = args.slot_experts;
    args.previous.data = previous.data();
    return *this;
  }

  const Tables &run() {
    call(moekern_rebalance, &args);
    return tables;
  }
};

template <class Value> void give_load(Call &to, std::vector<Value> &values, int dtype) {
  to.args.load.data = values.data();
  to.args.load.dtype = dtype;
}

TEST_CASE("the balancer reads counters of every type", "[host][rebalance]") {
  const Tables want = Call().run();
  const auto check_scaled = [&](auto factor, int dtype) {
    Call scaled;
    std::vector<decltype(factor)> counters(scaled.load.begin(), scaled.load.end());
    for (auto &counter : counters) {
      counter *= factor;
    }
    give_load(scaled, counters, dtype);
    CHECK(scaled.run() == want);
  };
  check_scaled(int32_t{1}, MOEKERN_DTYPE_I32);
  check_scaled(uint32_t{1} << 27, MOEKERN_DTYPE_U32); // the largest is then past 2^31
  check_scaled(int64_t{1} << 40, MOEKERN_DTYPE_I64);
}

TEST_CASE("the balancer writes 32-bit tables with padded rows", "[host][rebalance]") {
  const Tables want = Call().run();
  for (const int dtype : {MOEKERN_DTYPE_I32, MOEKERN_DTYPE_U32}) {
    // Each expert's five slots are followed by a cell that is not the table's.
    Call narrow;
    std::vector<int32_t> cells(size_t{2} * 4 * 6, kUnwritten);
    narrow.args.replica_slots = {cells.data(), dtype, 3, {2, 4, 5}, {24, 6, 1}};
    narrow.run();
    for (size_t cell = 0; cell < cells.size(); ++cell) {
      CHECK(cells[cell] == (cell % 6 == 5 ? kUnwritten : want.replica_slots[cell - cell / 6]));
    }
  }
}

TEST_CASE("the balancer can update a placement in place", "[host][rebalance]") {
  Call in_place;
  in_place.tables.slot_experts.assign(in_place.previous.begin(), in_place.previous.end());
  in_place.args.previous = in_place.args.slot_experts;
  CHECK(in_place.run() == Call().with_previous().run());
  CHECK(in_place.tables.slot_experts != in_place.previous);
}

TEST_CASE("the balancer takes zero for one group or node, and no layers", "[host][rebalance]") {
  Call zeros, ones, empty;
  zeros.args.groups = zeros.args.nodes = 0;
  ones.args.groups = ones.args.nodes = 1;
  CHECK(zeros.run() == ones.run());
  for (moekern_tensor *tensor : {&empty.args.load, &empty.args.slot_experts,
                                 &empty.args.replica_slots, &empty.args.replica_counts}) {
    tensor->shape[0] = 0;
  }
  CHECK(empty.run() == unwritten_tables(kLayout, 2));
}

TEST_CASE("the balancer refuses bad arguments and writes nothing", "[host][rebalance]") {
  static std::vector<int64_t> negative{1, 1, 1, 1, 1, 1, -3, 1};
  const std::pair<const char *, void (*)(Call &)> faults[] = {
      {"args.struct_size is 0", [](Call &c) { c.args.struct_size = 0; }},
      {"args.load.dtype is 2", [](Call &c) { c.args.load.dtype = MOEKERN_DTYPE_BF16; }},
      {"args.load.data is NULL", [](Call &c) { c.args.load.data = nullptr; }},
      {"args.load.rank is 3", [](Call &c) { c.args.load.rank = 3; }},
      {"args.load.shape[0] is 1025", [](Call &c) { c.args.load.shape[0] = 1025; }},
      {"args.load.shape[1] is 0", [](Call &c) { c.args.load.shape[1] = 0; }},
      {"args.load[1][2] is -1", [](Call &c) { c.load[6] = -1; }},
      {"args.load[1][3] is nan", [](Call &c) { c.load[7] = NAN; }},
      {"args.load[0][1] is inf", [](Call &c) { c.load[1] = INFINITY; }},
      {"args.load[1][2] is -3", [](Call &c) { give_load(c, negative, MOEKERN_DTYPE_I64); }},
      {"args.groups is 3", [](Call &c) { c.args.groups = 3; }},
      {"args.groups is 4294967298", [](Call &c) { c.args.groups += size_t{1} << 32; }},
      {"args.nodes is 3", [](Call &c) { c.args.nodes = 3; }},
      {"args.gpus is 0", [](Call &c) { c.args.gpus = 0; }},
      {"args.gpus is 6", [](Call &c) { c.args.gpus = 6; }},
      {"args.policy is 2", [](Call &c) { c.args.policy = 2; }},
      {"args.slack is -0.5", [](Call &c) { c.args.slack = -0.5F; }},
      {"args.slack is inf", [](Call &c) { c.args.slack = INFINITY; }},
      {"args.slot_experts.rank is 1", [](Call &c) { c.args.slot_experts.rank = 1; }},
      {"args.slot_experts.shape[0] is 1", [](Call &c) { c.args.slot_experts.shape[0] = 1; }},
      {"args.slot_experts.shape[1] is 3", [](Call &c) { c.args.slot_experts.shape[1] = 3; }},
      {"args.slot_experts.shape[1] is 4100", [](Call &c) { c.args.slot_experts.shape[1] = 4100; }},
      {"args.replica_slots.shape[1] is 3", [](Call &c) { c.args.replica_slots.shape[1] = 3; }},
      {"args.replica_slots.shape[2] is 2, but must be at least 3",
       [](Call &c) { c.args.replica_slots.shape[2] = 2; }},
      {"args.replica_counts.dtype is 0", [](Call &c) { c.args.replica_counts = {}; }},
      {"overlaps", [](Call &c) { c.args.replica_counts.data = &c.tables.replica_slots[25]; }},
      {"args.previous.shape[1] is 4",
       [](Call &c) { c.with_previous().args.previous.shape[1] = 4; }},
      {"args.previous[1][7] is 4", [](Call &c) { c.with_previous().previous[15] = 4; }},
      {"args.previous[0][0] is -1", [](Call &c) { c.with_previous().previous[0] = -1; }},
      {"args.previous[1] has no slot for expert 3",
       [](Call &c) { c.with_previous().previous[8] = c.previous[9] = 2; }},
      {"overlaps args.previous",
       [](Call &c) { c.with_previous().args.previous.data = c.tables.replica_slots.data(); }},
  };
  for (const auto &[words, spoil] : faults) {
    Call bad;
    spoil(bad);
    CHECK(refused(attempt(moekern_rebalance, &bad.args), MOEKERN_STATUS_INVALID_ARGUMENT, words));
    CHECK(bad.tables == unwritten_tables(kLayout, 2));
  }
  CHECK(refused(attempt(moekern_rebalance, nullptr), MOEKERN_STATUS_INVALID_ARGUMENT,
                "args is NULL"));
}

} // namespace
} // namespace test::balancing
