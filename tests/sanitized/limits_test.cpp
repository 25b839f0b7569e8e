// Each limit of the header. A size at the limit is taken. One past it, or one that would be valid
// if it were truncated, is refused before any tensor is touched and with no memory to spare.
#include "descriptors.h"
#include "tests/support/suite.h"

#include <array>
#include <fstream>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#include <vector>

namespace sanitized {
namespace {

using test::attempt;
using test::Outcome;

// Address space for tensors, where any access is a crash.
class Untouchable {
public:
  Untouchable() { REQUIRE(pages_ != MAP_FAILED); }
  Untouchable(const Untouchable &) = delete;
  Untouchable &operator=(const Untouchable &) = delete;
  ~Untouchable() { munmap(pages_, kPlots * kPlot); }

  moekern_tensor operator()(int dtype, Shape shape) {
    return dense(static_cast<char *>(pages_) + used_++ % kPlots * kPlot, dtype, shape);
  }

private:
  static constexpr size_t kPlots = 8, kPlot = size_t{1} << 32U;
  void *pages_ = mmap(nullptr, kPlots *kPlot, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  size_t used_ = 0;
};

// Leaves the process room for a message, and too little for the stack of a thread.
class MemoryCap {
public:
  MemoryCap() {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &before_);
    const rlimit cap{pages * getpagesize() + (size_t{1} << 20U), before_.rlim_max};
    REQUIRE((pages != 0 && setrlimit(RLIMIT_AS, &cap) == 0));
  }
  MemoryCap(const MemoryCap &) = delete;
  MemoryCap &operator=(const MemoryCap &) = delete;
  ~MemoryCap() { setrlimit(RLIMIT_AS, &before_); }

private:
  rlimit before_{};
};

// Each call is valid but for its one size, and has no work to do.
class Calls {
public:
  Calls() { REQUIRE(moekern_context_create(&kOneThread, &context_, nullptr) == MOEKERN_STATUS_OK); }
  Calls(const Calls &) = delete;
  Calls &operator=(const Calls &) = delete;
  ~Calls() { moekern_context_destroy(context_, nullptr); }

  moekern_context context() const { return context_; }

  Outcome route(size_t experts, moekern_routing routing) {
    routing = sized(routing);
    const auto ids = sized(moekern_token_routing{
        .token_ids = routing.token_table.rank != 0 ? view(kI32, {0}) : moekern_tensor{}});
    const auto args = sized(moekern_route_args{.routing = &routing,
                                               .logits = view(kF32, {0, experts}),
                                               .ids = view(kI32, {0, routing.top_k}),
                                               .weights = view(kF32, {0, routing.top_k}),
                                               .token_routing = &ids});
    return attempt(moekern_route, context_, &args, nullptr);
  }

  // The layer is made for the sake of its scratch size.
  Outcome layer(size_t experts, size_t hidden, size_t width, moekern_layer_options options = {},
                size_t tokens = 1) {
    const auto up = sized(moekern_matrix{.values = view(kBf16, {experts, width, hidden})});
    const auto down = sized(moekern_matrix{.values = view(kBf16, {experts, hidden, width})});
    const auto bank = sized(moekern_bank{.up = &up, .down = &down});
    const std::array<const moekern_bank *, MOEKERN_MAX_BANKS> banks{&bank, &bank, &bank};
    options = sized(options);
    options.banks = banks.data();
    options.bank_count = std::max<size_t>(options.bank_count, 1);
    moekern_layer layer{};
    Outcome outcome = attempt(moekern_layer_create, context_, &options, &layer);
    if (outcome.status == MOEKERN_STATUS_OK) {
      const auto limits = sized(moekern_batch_limits{.tokens = tokens, .top_k = 1});
      outcome = attempt(moekern_layer_scratch_size, layer, &limits, &answer_);
    }
    moekern_layer_destroy(layer, nullptr);
    return outcome;
  }

  Outcome align(moekern_align_args args, size_t block_size = 1) {
    const auto alignment = sized(moekern_alignment{.block_size = block_size});
    args = sized(args);
    args.alignment = &alignment;
    size_t blocks = 0;
    return attempt(moekern_align_lengths, &args, &answer_, &blocks);
  }

  Outcome gemm(size_t rows, size_t routes_per_row, size_t cells) {
    const auto matrix = sized(moekern_matrix{.values = view(kBf16, {16, 16})});
    const auto alignment = sized(moekern_alignment{.sorted_ids = view(kI32, {cells}),
                                                   .block_experts = view(kI32, {cells}),
                                                   .padded_count = view(kI32, {1}),
                                                   .block_size = 1});
    const auto args = sized(moekern_gemm_args{.matrix = &matrix,
                                              .alignment = &alignment,
                                              .input = view(kBf16, {rows, 16}),
                                              .output = view(kBf16, {rows * routes_per_row, 16}),
                                              .routes_per_row = routes_per_row});
    return attempt(moekern_gemm_scratch_size, context_, &args, &answer_);
  }

  Outcome exchange(size_t ranks, size_t capacity, size_t timeout_ms = 0) {
    const auto options = sized(moekern_exchange_options{
        .ranks = ranks,
        .experts = MOEKERN_MAX_EXPERTS,
        .top_k = 1,
        .hidden = 16,
        .capacity = capacity,
        .route_capacity = 1,
        .dtype = kBf16,
        .transport = MOEKERN_TRANSPORT_CALLBACK,
        .timeout_ms = timeout_ms,
        .all_to_all = [](void * /*user*/, const moekern_transfer * /*transfer*/) { return 1; }});
    moekern_exchange exchange{};
    moekern_exchange_card card{};
    Outcome outcome = attempt(moekern_exchange_create, context_, &options, &exchange, &card);
    moekern_exchange_destroy(exchange, nullptr);
    return outcome;
  }

  // This one has work to do, and so has memory, unless there are no layers or too many.
  Outcome rebalance(size_t layers, size_t slots) {
    const auto counters = [&](size_t which, Shape shape) {
      return layers <= MOEKERN_MAX_BALANCED_LAYERS ? dense(counters_[which].data(), kI32, shape)
                                                   : view(kI32, shape);
    };
    const auto args = sized(moekern_rebalance_args{.load = counters(0, {layers, 1}),
                                                   .gpus = 1,
                                                   .slot_experts = counters(1, {layers, slots}),
                                                   .replica_slots = counters(2, {layers, 1, 1}),
                                                   .replica_counts = counters(3, {layers, 1})});
    return attempt(moekern_rebalance, &args);
  }

  Untouchable view;

private:
  static constexpr moekern_context_options kOneThread{
      .struct_size = sizeof(moekern_context_options), .backend = MOEKERN_BACKEND_CPU, .threads = 1};

  moekern_context context_{};
  size_t answer_ = 0;
  std::array<std::array<int32_t, MOEKERN_MAX_BALANCED_LAYERS>, 4> counters_{};
};

struct Limit {
  const char *field;
  size_t most;
  Outcome (*call)(Calls &calls, size_t size);
  size_t step = 1;
};

constexpr size_t kMostRoutes = size_t{MOEKERN_MAX_TOKENS} * MOEKERN_MAX_TOP_K;

const std::vector<moekern_expert_range> kRanges(MOEKERN_MAX_EXPERTS, {0, 1});

const Limit kLimits[]{
    {"logits.shape[1]", MOEKERN_MAX_EXPERTS,
     [](Calls &calls, size_t size) { return calls.route(size, {.top_k = 1}); }},
    {"up.values.shape[0]", MOEKERN_MAX_EXPERTS,
     [](Calls &calls, size_t size) { return calls.layer(size, 16, 16); }},
    {"identity_experts", MOEKERN_MAX_EXPERTS - 1,
     [](Calls &calls, size_t size) { return calls.layer(1, 16, 16, {.identity_experts = size}); }},
    {"expert_map.shape[0]", MOEKERN_MAX_EXPERTS,
     [](Calls &calls, size_t size) {
       return calls.layer(1, 16, 16, {.expert_map = calls.view(kI32, {size})});
     }},
    {"type_count", MOEKERN_MAX_EXPERTS,
     [](Calls &calls, size_t size) {
       return calls.route(1, {.top_k = 1, .type_ranges = kRanges.data(), .type_count = size});
     }},
    {"slot_experts.shape[1]", MOEKERN_MAX_EXPERTS,
     [](Calls &calls, size_t size) { return calls.rebalance(0, size); }},
    {"top_k", MOEKERN_MAX_TOP_K,
     [](Calls &calls, size_t size) { return calls.route(64, {.top_k = size}); }},
    {"routes_per_row", MOEKERN_MAX_TOP_K,
     [](Calls &calls, size_t size) { return calls.gemm(1, size, 1); }},
    {"limits.tokens", MOEKERN_MAX_TOKENS,
     [](Calls &calls, size_t size) { return calls.layer(1, 16, 16, {}, size); }},
    {"ids.shape[0]", MOEKERN_MAX_TOKENS,
     [](Calls &calls, size_t size) {
       return calls.align({.ids = calls.view(kI32, {size, MOEKERN_MAX_TOP_K}), .experts = 1});
     }},
    {"options.capacity", MOEKERN_MAX_TOKENS,
     [](Calls &calls, size_t size) { return calls.exchange(1, size); }},
    {"args.capacity", kMostRoutes / 4,
     [](Calls &calls, size_t size) {
       return calls.align({.experts = 4, .counts = calls.view(kI32, {4}), .capacity = size});
     }},
    {"input.shape[0]", kMostRoutes / 2,
     [](Calls &calls, size_t size) { return calls.gemm(size, 2, 1); }},
    {"up.values.shape[2]", MOEKERN_MAX_WIDTH,
     [](Calls &calls, size_t size) { return calls.layer(1, size, 16); }, MOEKERN_WIDTH_MULTIPLE},
    {"up.values.shape[1]", MOEKERN_MAX_WIDTH,
     [](Calls &calls, size_t size) { return calls.layer(1, 16, size); }, MOEKERN_WIDTH_MULTIPLE},
    {"block_size", MOEKERN_MAX_BLOCK_SIZE,
     [](Calls &calls, size_t size) {
       return calls.align({.ids = calls.view(kI32, {1, 1}), .experts = 1}, size);
     }},
    {"sorted_ids.shape[0]", MOEKERN_MAX_ALIGNMENT_LENGTH,
     [](Calls &calls, size_t size) { return calls.gemm(1, 1, size); }},
    {"bank_count", MOEKERN_MAX_BANKS,
     [](Calls &calls, size_t size) { return calls.layer(1, 16, 16, {.bank_count = size}); }},
    {"token_table.shape[0]", MOEKERN_MAX_VOCABULARY,
     [](Calls &calls, size_t size) {
       return calls.route(1, {.top_k = 1, .token_table = calls.view(kI32, {size, 1})});
     }},
    {"load.shape[0]", MOEKERN_MAX_BALANCED_LAYERS,
     [](Calls &calls, size_t size) { return calls.rebalance(size, 1); }},
    {"options.ranks", MOEKERN_MAX_EXCHANGE_RANKS,
     [](Calls &calls, size_t size) { return calls.exchange(size, 1); }},
    {"options.capacity", MOEKERN_MAX_EXCHANGE_ROWS / 64,
     [](Calls &calls, size_t size) { return calls.exchange(64, size); }},
    {"timeout_ms", INT32_MAX, [](Calls &calls, size_t size) { return calls.exchange(1, 1, size); }},
    {"struct_size", 4096,
     [](Calls &calls, size_t size) {
       std::array<size_t, 4096 / sizeof(size_t)> words{size};
       return attempt(moekern_context_describe, calls.context(),
                      reinterpret_cast<moekern_context_info *>(words.data()));
     }},
};

template <class Call>
void check_refused_at_once(const std::string &words, const Call &call,
                           moekern_status status = MOEKERN_STATUS_INVALID_ARGUMENT) {
  const MemoryCap cap;
  CHECK(test::refused(call(), status, words));
}

TEST_CASE("each limit is reached, and a size past it is refused at once", "[host][limits]") {
  Calls calls;
  for (const Limit &limit : kLimits) {
    const Outcome reached = limit.call(calls, limit.most);
    CAPTURE(limit.field, reached.message);
    CHECK(reached.status == MOEKERN_STATUS_OK);
    for (const size_t size : {limit.most + limit.step, limit.most + (size_t{1} << 32U),
                              limit.most + (size_t{1} << 63U), -limit.step}) {
      check_refused_at_once(test::text(limit.field, " is ", size),
                            [&] { return limit.call(calls, size); });
    }
  }
  check_refused_at_once("up.values.shape[2] is 24", [&] { return calls.layer(1, 24, 16); });
}

TEST_CASE("too many threads are refused before one starts", "[host][limits]") {
  moekern_context context{};
  const auto create = [&](int threads) {
    const auto options =
        sized(moekern_context_options{.backend = MOEKERN_BACKEND_CPU, .threads = threads});
    return attempt(moekern_context_create, &options, &context);
  };
  for (const int threads : {MOEKERN_MAX_THREADS + 1, INT32_MAX}) {
    check_refused_at_once(test::text("threads is ", threads), [&] { return create(threads); });
  }
  // The limit itself is valid, and the cap is real.
  check_refused_at_once(
      "the system allowed only", [&] { return create(MOEKERN_MAX_THREADS); },
      MOEKERN_STATUS_OUT_OF_MEMORY);
  CHECK(context.opaque == 0);
}

TEST_CASE("spans that overflow are refused at once", "[host][limits]") {
  Calls calls;
  const auto repack = [&](const moekern_tensor &source) {
    const auto args =
        sized(moekern_repack_args{.source = source, .destination = calls.view(kF32, {4, 2, 2})});
    return attempt(moekern_repack, calls.context(), &args, nullptr);
  };
  for (const size_t huge : {size_t{1} << 60U, (size_t{1} << 62U) + 4, SIZE_MAX}) {
    moekern_tensor source = calls.view(kF32, {4, 2, 2});
    std::ranges::copy(std::array<size_t, 3>{huge, 2, 1}, source.strides);
    check_refused_at_once(test::text("strides[0] is ", huge), [&] { return repack(source); });
    check_refused_at_once(test::text("spans ", huge), [&] {
      return attempt(moekern_context_copy, calls.context(), source.data, source.data, huge,
                     nullptr);
    });
    moekern_buffer buffer{};
    void *data = nullptr;
    check_refused_at_once(
        test::text("bytes is ", huge),
        [&] { return attempt(moekern_buffer_create, calls.context(), huge, &buffer, &data); },
        MOEKERN_STATUS_OUT_OF_MEMORY);
  }
  moekern_tensor source = calls.view(kF32, {4, 2, 2});
  source.rank = MOEKERN_MAX_RANK + 1;
  check_refused_at_once("rank is 5", [&] { return repack(source); });
}

} // namespace
} // namespace sanitized
