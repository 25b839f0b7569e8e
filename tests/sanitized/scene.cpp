#include "scene.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace sanitized {
namespace {

constexpr moekern_status kOk = MOEKERN_STATUS_OK;

struct Count {
  const char *name;
  size_t accepted, mutated_yet_accepted, refused, starved;
};

// Not on the heap, whose blocks are counted.
std::array<Count, 64> counts;

Count &count_of(const char *name) {
  Count *count = counts.data();
  while (count->name != nullptr && count->name != name) { // the linker merges equal literals
    ++count;
  }
  count->name = name;
  return *count;
}

bool is_refusal(moekern_status status) {
  return status == MOEKERN_STATUS_INVALID_ARGUMENT || status == MOEKERN_STATUS_INVALID_HANDLE ||
         status == MOEKERN_STATUS_UNSUPPORTED || status == MOEKERN_STATUS_UNAVAILABLE;
}

void check_report(const char *name, moekern_status status, const moekern_error &error) {
  require(std::memchr(error.message, 0, sizeof error.message) != nullptr, name,
          "the message is terminated");
  require(error.status == status, name, "the error has the status", error.message);
  require((error.message[0] == 0) == (status == kOk), name, "all but success has a message",
          error.message);
}

template <class H, moekern_status (*kDestroy)(H, moekern_error *)>
moekern_status destroy_as(size_t handle, moekern_error *error) {
  return kDestroy({handle}, error);
}

} // namespace

void require(bool holds, const char *entry, const char *promise, const char *message) {
  if (!holds) {
    end_shortage();
    std::fprintf(stderr, "moekern_%s broke the promise that %s. %s\n", entry, promise, message);
    std::abort();
  }
}

int report_calls() {
  int untried = 0;
  std::printf("%-22s %10s %10s %10s %10s\n", "calls", "accepted", "if mutated", "refused",
              "starved");
  for (const Count *count = counts.data(); count->name != nullptr; ++count) {
    std::printf("%-22s %10zu %10zu %10zu %10zu\n", count->name, count->accepted,
                count->mutated_yet_accepted, count->refused, count->starved);
    untried += count->accepted == 0 || count->refused == 0 || count->starved == 0 ? 1 : 0;
  }
  return untried;
}

bool Scene::is_live(size_t handle, int kind) const {
  const size_t index = std::find(handles_.begin(), handles_.end(), handle) - handles_.begin();
  return index < kinds_.size() && kinds_[index] == kind;
}

void Scene::adopt(size_t handle, int kind) {
  require(std::count(handles_.begin(), handles_.end(), handle) == 0, "*_create",
          "a handle is new and not null");
  handles_.push_back(handle);
  kinds_.push_back(kind);
}

void Scene::destroy(size_t handle, int kind) {
  using Destroy = std::pair<const char *, moekern_status (*)(size_t, moekern_error *)>;
  static constexpr std::array<Destroy, kKinds> kDestroys{
      {{"context_destroy", destroy_as<moekern_context, moekern_context_destroy>},
       {"buffer_destroy", destroy_as<moekern_buffer, moekern_buffer_destroy>},
       {"workspace_destroy", destroy_as<moekern_workspace, moekern_workspace_destroy>},
       {"layer_destroy", destroy_as<moekern_layer, moekern_layer_destroy>},
       {"exchange_destroy", destroy_as<moekern_exchange, moekern_exchange_destroy>}}};
  const char *name = kDestroys[kind].first;
  const bool live = is_live(handle, kind), valid = live || handle == 0;
  const auto invoke = [&](moekern_error *error) { return kDestroys[kind].second(handle, error); };
  const bool starved = starve_and_make({name, std::cref(invoke), {}, {}, true}, !valid);
  require(valid ? status_ == kOk : starved || status_ == MOEKERN_STATUS_INVALID_HANDLE, name,
          "it takes the live handles of its kind, and null", error_.message);
  if (live) {
    kinds_[std::find(handles_.begin(), handles_.end(), handle) - handles_.begin()] = kDestroyed;
  }
}

void Scene::destroy_any() {
  const size_t index = choices.below(handles_.size());
  const bool mistaken = kinds_[index] == kDestroyed || choices.one_in(4);
  destroy(handles_[index], mistaken ? choices.up_to(kKinds - 1) : kinds_[index]);
}

void Scene::destroy_all() {
  const size_t first = choices.below(handles_.size());
  for (size_t step = 0; step < handles_.size(); ++step) {
    if (const size_t index = (first + step) % handles_.size(); kinds_[index] != kDestroyed) {
      destroy(handles_[index], kinds_[index]);
    }
  }
}

// Says whether the call ran out of memory.
bool Scene::attempt(const Call &call, Shortage shortage, bool may_fail) {
  const auto checksum = [&] { return memory.checksum() + 3 * descriptors.checksum(); };
  const uint64_t before = may_fail ? checksum() : 0;
  const long blocks = live_blocks();
  const bool reported = !choices.one_in(16);
  std::memset(&error_, reported ? '?' : 0, sizeof error_);

  begin_shortage(shortage);
  status_ = call.invoke(reported ? &error_ : nullptr);
  denials_ = end_shortage();

  if (reported) {
    check_report(call.name, status_, error_);
  }
  const bool starved = status_ == MOEKERN_STATUS_OUT_OF_MEMORY;
  require(status_ == kOk || starved || is_refusal(status_) || is_failed_step(status_), call.name,
          "its status is one that the CPU can give", error_.message);
  if (starved || is_refusal(status_)) {
    require(!may_fail || checksum() == before, call.name, "a refusal writes nothing",
            error_.message);
    require(live_blocks() == blocks, call.name, "a refusal keeps no memory", error_.message);
  }
  Count &count = count_of(call.name);
  ++(starved ? count.starved : is_refusal(status_) ? count.refused : count.accepted);
  return starved;
}

// Says whether the call is out of memory even when it is left alone, as it wants too much.
bool Scene::starve_and_make(const Call &call, bool may_fail) {
  const bool in_turn = starving_ == Starving::each_in_turn;
  if (in_turn || choices.one_in(32)) {
    // Each allocation fails once alone, and once with all that follow it.
    size_t turn = in_turn ? 0 : choices.below(32);
    do {
      const size_t first = turn / 2;
      const bool starved = attempt(call, {first, turn % 2 == 0 ? SIZE_MAX : first}, true);
      if (!denials_.planned || (!starved && call.lasts && !is_refusal(status_))) {
        return starved;
      }
      // Only the balancer's search gets this far, with the same allocations over and over.
      turn += turn < 1024 ? 1 : turn / 16 | 1U;
    } while (in_turn);
  }
  return attempt(call, {}, may_fail);
}

// Says whether the mutated call stands in for the valid one.
bool Scene::make_mutated(const Call &call) {
  Mutator mutator(choices, memory, handles_);
  call.list(mutator);
  do {
    mutator.mutate_one();
  } while (choices.one_in(4));
  starve_and_make(call, true);
  const bool made = status_ == kOk || is_failed_step(status_);
  require(!made || !call.brings_dead(), call.name, "it refuses a dead handle");
  count_of(call.name).mutated_yet_accepted += made ? 1 : 0;
  return made && call.lasts;
}

bool Scene::make(const Call &call) {
  const Expected wanted = std::exchange(expected, {});
  if (choices.one_in(4) && make_mutated(call)) {
    astray = true;
  } else {
    const bool dead = call.brings_dead();
    const moekern_status status = dead ? MOEKERN_STATUS_INVALID_HANDLE : wanted.status;
    const bool starved = starve_and_make(call, astray || status != kOk);
    require(status_ == status || (starved && denials_.excessive) || (astray && !dead) ||
                (wanted.may_fail && status == kOk && is_failed_step(status_)),
            call.name, "a valid call works, and one out of order is refused", error_.message);
  }
  return status_ == kOk;
}

} // namespace sanitized
