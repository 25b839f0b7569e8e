#include "nccl.h"

#include <array>
#include <cstring>
#include <utility>

namespace test::nccl {
namespace {

using UniqueId = std::array<char, 128>;

void *library() {
  static void *const loaded = dlopen("libnccl.so.2", RTLD_NOW);
  return loaded;
}

// The function's parameters must have exactly these types.
template <class... Args> void call(const char *name, Args... args) {
  const int result = reinterpret_cast<int (*)(Args...)>(dlsym(library(), name))(args...);
  require(result == 0, text(name, " succeeds; it gave ", result));
}

void *&kept() {
  static void *handle = nullptr;
  return handle;
}

} // namespace

std::string prepare(size_t rank) {
  if (library() == nullptr) {
    return "libnccl.so.2 is not on the library path";
  }
  static const bool prepared = setenv("NCCL_HOSTID", text("rank-", rank).c_str(), 1) == 0 &&
                               setenv("NCCL_SOCKET_IFNAME", "lo", 1) == 0 &&
                               setenv("NCCL_IB_DISABLE", "1", 1) == 0 &&
                               setenv("NCCL_RAS_ENABLE", "0", 1) == 0 && // it takes a fixed port
                               setenv("NCCL_DEBUG", "WARN", 0) == 0;
  require(prepared, "NCCL's settings are in the environment");
  return "";
}

void *communicator(const Rank &rank) {
  if (kept() == nullptr) {
    UniqueId id{};
    if (rank.index == 0) {
      call("ncclGetUniqueId", &id);
    }
    moekern_exchange_card card{};
    std::memcpy(&card, id.data(), id.size());
    std::memcpy(id.data(), rank.swap_cards(card).data(), id.size());
    call("ncclCommInitRank", &kept(), static_cast<int>(rank.team.ranks), id,
         static_cast<int>(rank.index));
  }
  return kept();
}

void abort_communicator() { call("ncclCommAbort", std::exchange(kept(), nullptr)); }

} // namespace test::nccl
