// Threads that use handles while others replace and destroy them. TSan is the judge, and each call
// must either find its handle gone or give the bits that it gives alone.
#include "descriptors.h"

#include <array>
#include <atomic>
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

namespace sanitized {
namespace {

// Large enough for each stage to call on the context's own threads.
constexpr size_t kTokens = 64, kExperts = 64, kTopK = 2, kHidden = 32, kWidth = 32;
constexpr size_t kScratchBytes = size_t{1} << 20U;
constexpr int kUsers = 3, kRounds = 12;

using Floats = std::vector<float>;

void require(bool holds, const char *what) {
  if (!holds) {
    std::fprintf(stderr, "failed: %s\n", what);
    std::abort();
  }
}

// Says whether the call succeeded. It may fail only with `tolerated`.
template <class Entry, class... Args>
bool attempt(moekern_status tolerated, Entry entry, Args... args) {
  moekern_error error{};
  const moekern_status status = entry(args..., &error);
  require(status == MOEKERN_STATUS_OK || status == tolerated, error.message);
  return status == MOEKERN_STATUS_OK;
}

bool race(auto... call) { return attempt(MOEKERN_STATUS_INVALID_HANDLE, call...); }
void must(auto... call) { attempt(MOEKERN_STATUS_OK, call...); }

// Relaxed, so that it orders nothing on the library's behalf.
template <class Handle> class Shared {
public:
  Handle get() const { return {value_.load(std::memory_order_relaxed)}; }
  Handle replace(Handle next) { return {value_.exchange(next.opaque, std::memory_order_relaxed)}; }

private:
  std::atomic<size_t> value_ = 0;
};

Floats draw(size_t count) {
  std::minstd_rand random(count);
  Floats values(count);
  for (float &value : values) {
    value = static_cast<float>(random() % 64) / 64 - 0.5F;
  }
  return values;
}

Floats weights = draw(kExperts * kWidth * kHidden);
Floats input = draw(kTokens * kHidden);
std::array<int32_t, kExperts> load; // every layer adds to it

moekern_context make_context() {
  const auto options = sized(moekern_context_options{.threads = 3});
  moekern_context context{};
  must(moekern_context_create, &options, &context);
  return context;
}

moekern_workspace_options allocate(Floats &scratch) {
  scratch.resize(kScratchBytes / sizeof(float));
  return sized(
      moekern_workspace_options{.scratch = scratch.data(), .scratch_bytes = kScratchBytes});
}

// These two give null if the context is gone.
moekern_workspace make_workspace(moekern_context context, Floats &scratch) {
  const moekern_workspace_options options = allocate(scratch);
  moekern_workspace workspace{};
  race(moekern_workspace_create, context, &options, &workspace);
  return workspace;
}

moekern_layer make_layer(moekern_context context, size_t rank = 0, size_t ranks = 1) {
  static_assert(kWidth == kHidden);
  const size_t experts = kExperts / ranks;
  const auto matrix = sized(moekern_matrix{
      .values = dense(&weights[rank * weights.size() / ranks], kF32, {experts, kWidth, kHidden})});
  const auto router =
      sized(moekern_matrix{.values = dense(weights.data(), kF32, {kExperts, kHidden})});
  const auto bank = sized(moekern_bank{.up = &matrix, .down = &matrix});
  const moekern_bank *banks = &bank;
  const auto routing =
      sized(moekern_routing{.top_k = kTopK, .load = dense(load.data(), kI32, {kExperts})});
  const auto options = sized(moekern_layer_options{
      .banks = &banks, .bank_count = 1, .routing = &routing, .router = &router, .ranks = ranks});
  moekern_layer layer{};
  race(moekern_layer_create, context, &options, &layer);
  return layer;
}

// Gives no values if a handle is gone.
Floats run(moekern_layer layer, moekern_workspace workspace, moekern_exchange exchange = {}) {
  Floats output(input.size());
  const auto args =
      sized(moekern_layer_args{.input = dense(input.data(), kF32, {kTokens, kHidden}),
                               .output = dense(output.data(), kF32, {kTokens, kHidden}),
                               .exchange = exchange});
  return race(moekern_layer_run, layer, workspace, &args, nullptr) ? output : Floats{};
}

void use_context(moekern_context context) {
  auto info = sized(moekern_context_info{});
  race(moekern_context_describe, context, &info);
  moekern_buffer buffer{};
  void *data = nullptr;
  if (race(moekern_buffer_create, context, sizeof info, &buffer, &data)) {
    race(moekern_context_copy, context, data, &info, sizeof info, nullptr);
    race(moekern_context_synchronize, context, nullptr);
    must(moekern_buffer_destroy, buffer);
  }
  std::array<int32_t, 4> counts{5, 1, 9, 2}, slots{}, replicas{}, replica_counts{};
  const auto args =
      sized(moekern_rebalance_args{.load = dense(counts.data(), kI32, {4}),
                                   .gpus = 2,
                                   .slot_experts = dense(slots.data(), kI32, {4}),
                                   .replica_slots = dense(replicas.data(), kI32, {4, 1}),
                                   .replica_counts = dense(replica_counts.data(), kI32, {4})});
  must(moekern_rebalance, &args);
}

// Until the workspace is destroyed, gives it new scratch and frees the old.
void keep_rebinding(moekern_workspace workspace, Floats &scratch) {
  for (;;) {
    Floats next;
    const moekern_workspace_options options = allocate(next);
    if (!race(moekern_workspace_rebind, workspace, &options)) {
      return;
    }
    scratch = std::move(next);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Each user replaces the layer once it has run it, so the others lose theirs in mid-call. The
// context goes as soon as one user is half done, and their common workspace is rebound all along.
void share_layers(const Floats &want) {
  const moekern_context context = make_context();
  Floats common_scratch;
  const moekern_workspace common = make_workspace(context, common_scratch);
  Shared<moekern_layer> layer;
  layer.replace(make_layer(context));
  std::atomic<int> runs = 0;
  std::barrier start(kUsers);
  const auto use = [&] {
    Floats scratch;
    const moekern_workspace own = make_workspace(context, scratch);
    start.arrive_and_wait();
    for (int round = 0; round < 4; ++round) {
      const Floats got = run(layer.get(), round % 2 == 0 ? own : common);
      require(got.empty() || got == want, "a shared layer gives its usual bits");
      runs.fetch_add(got.empty() ? 0 : 1, std::memory_order_relaxed);
      if (const moekern_layer next = make_layer(context); next.opaque != 0) {
        must(moekern_layer_destroy, layer.replace(next));
      }
      use_context(context);
      if (round == 2) {
        race(moekern_context_destroy, context);
      }
    }
    must(moekern_workspace_destroy, own);
    race(moekern_workspace_destroy, common);
    race(moekern_layer_destroy, layer.get());
  };
  {
    const std::jthread rebinder(keep_rebinding, common, std::ref(common_scratch));
    std::array<std::jthread, kUsers> users;
    for (std::jthread &user : users) {
      user = std::jthread(use);
    }
  }
  require(runs > 0, "some run found its handles");
}

constexpr size_t kRanks = 2;

struct Board {
  std::barrier<> turn{kRanks};
  std::array<const moekern_transfer *, kRanks> posted{};
};

struct Member {
  Board *board;
  size_t rank;
  moekern_exchange exchange;
  bool leaves; // has another thread destroy the exchange in mid-step
};

int all_to_all(void *user, const moekern_transfer *own) {
  const Member &member = *static_cast<Member *>(user);
  member.board->posted[member.rank] = own;
  member.board->turn.arrive_and_wait();
  for (size_t peer = 0; peer < kRanks; ++peer) {
    const moekern_transfer &other = *member.board->posted[peer];
    std::memcpy(static_cast<char *>(own->receive) + own->receive_offsets[peer],
                static_cast<const char *>(other.send) + other.send_offsets[member.rank],
                own->receive_bytes[peer]);
  }
  const std::jthread intruder([&] {
    int32_t counter = 0;
    const moekern_tensor view = dense(&counter, kI32, {1});
    const auto args = sized(moekern_sum_args{.input = view, .output = view});
    const moekern_status status = moekern_exchange_sum(member.exchange, &args, nullptr, nullptr);
    require(status == MOEKERN_STATUS_INVALID_ARGUMENT ||
                (member.leaves && status == MOEKERN_STATUS_INVALID_HANDLE),
            "an exchange makes one step at a time");
    if (member.leaves) {
      race(moekern_exchange_destroy, member.exchange);
    }
  });
  member.board->turn.arrive_and_wait();
  return 0;
}

// Ranks on threads of their own and in one context, while a third thread asks for their statuses.
void share_exchanges(const Floats &want, int counts) {
  const moekern_context context = make_context();
  Board board;
  std::array<moekern_exchange_card, kRanks> cards{};
  std::array<Shared<moekern_exchange>, kRanks> watched;
  const std::jthread watcher([&](const std::stop_token &stop) {
    for (size_t turn = 0; !stop.stop_requested(); ++turn) {
      race(moekern_exchange_status, watched[turn % kRanks].get());
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  });
  const auto be_rank = [&](size_t rank) {
    Member member{&board, rank};
    const auto options = sized(moekern_exchange_options{.rank = rank,
                                                        .ranks = kRanks,
                                                        .experts = kExperts,
                                                        .top_k = kTopK,
                                                        .hidden = kHidden,
                                                        .capacity = kTokens,
                                                        .dtype = kF32,
                                                        .counts = counts,
                                                        .transport = MOEKERN_TRANSPORT_CALLBACK,
                                                        .all_to_all = all_to_all,
                                                        .user = &member});
    must(moekern_exchange_create, context, &options, &member.exchange, &cards[rank]);
    watched[rank].replace(member.exchange);
    Floats scratch;
    const moekern_workspace workspace = make_workspace(context, scratch);
    const moekern_layer layer = make_layer(context, rank, kRanks);
    board.turn.arrive_and_wait();
    race(moekern_context_destroy, context);
    must(moekern_exchange_connect, &member.exchange, size_t{1}, cards.data(), kRanks);
    for (const bool leaves : {false, true}) {
      member.leaves = leaves;
      require(run(layer, workspace, member.exchange) == want, "ranks give the bits of one");
    }
    must(moekern_layer_destroy, layer);
    must(moekern_workspace_destroy, workspace);
  };
  const std::jthread first(be_rank, 0), second(be_rank, 1);
}

Floats run_alone() {
  const moekern_context context = make_context();
  Floats scratch;
  const moekern_workspace workspace = make_workspace(context, scratch);
  const moekern_layer layer = make_layer(context);
  const Floats output = run(layer, workspace);
  require(!output.empty() && output != Floats(output.size()), "the layer runs");
  must(moekern_context_destroy, context);
  must(moekern_workspace_destroy, workspace);
  must(moekern_layer_destroy, layer);
  return output;
}

} // namespace
} // namespace sanitized

int main() {
  using namespace sanitized;
  const Floats want = run_alone();
  for (int round = 0; round < kRounds; ++round) {
    share_layers(want);
    share_exchanges(want, round % 2);
  }
}
