// Contexts and their memory, reached through the C ABI alone, with guards round what calls write.
#pragma once

#include "stack.h"
#include "table.h"

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <tuple>

namespace test {

struct Refusal : std::runtime_error {
  Refusal(moekern_status code, const char *message)
      : std::runtime_error(text(moekern_status_name(code), ": ", message)), status(code) {}

  moekern_status status;
};

// While it is set, it gets to make each call that enqueues work once more, on a stream of its own.
using Enqueue = std::function<moekern_status(void *stream)>;
inline thread_local std::function<void(const Enqueue &)> observer;

template <class> constexpr bool kEnqueues = false;
template <class Handle, class Args>
constexpr bool kEnqueues<moekern_status (*)(Handle, const Args *, void *, moekern_error *)> = true;
template <> inline constexpr bool kEnqueues<decltype(&moekern_layer_run)> = true;
template <> inline constexpr bool kEnqueues<decltype(&moekern_pack_measure)> = true;

template <class Function, class Args, size_t... kBeforeStream>
void observe(Function function, const Args &args, std::index_sequence<kBeforeStream...>) {
  observer(
      [&](void *stream) { return function(std::get<kBeforeStream>(args)..., stream, nullptr); });
}

// Calls a function of the ABI, which must succeed.
template <class Function, class... Args> void call(Function function, Args... args) {
  if constexpr (kEnqueues<Function>) {
    if (observer) {
      observe(function, std::tuple(args...), std::make_index_sequence<sizeof...(Args) - 1>());
    }
  }
  moekern_error error{};
  if (const moekern_status status = measured(function, args..., &error);
      status != MOEKERN_STATUS_OK) {
    throw Refusal(status, error.message);
  }
}

template <class Struct> Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

template <class Handle, moekern_status (*kDestroy)(Handle, moekern_error *)> struct Owned {
  Owned() = default;
  Owned(const Owned &) = delete;
  Owned &operator=(const Owned &) = delete;
  ~Owned() { measured(kDestroy, handle, nullptr); }

  Handle handle{};
};

enum class Backend { cpu, portable, cuda, cuda_portable };

constexpr bool is_cuda(Backend backend) {
  return backend == Backend::cuda || backend == Backend::cuda_portable;
}

moekern_context_options options_for(Backend backend);

// The value of an environment variable, if it is set.
size_t setting(const char *name, size_t otherwise);

// Whether a CUDA context that gave `status` is a reason to skip a test, and not to fail it.
inline bool skips_gpu(moekern_status status) {
  return status == MOEKERN_STATUS_UNAVAILABLE && setting("MOEKERN_TEST_REQUIRE_GPU", 0) == 0;
}

enum class Allocation {
  plain,
  fenced, // each ends where an unmapped page begins
  pooled, // kept for reuse, as a GPU is slow to allocate and free
};

class Device : public Owned<moekern_context, moekern_context_destroy> {
public:
  explicit Device(const moekern_context_options &chosen, Allocation way = Allocation::plain);

  bool is_cuda() const { return options.backend == MOEKERN_BACKEND_CUDA; }
  moekern_context_info info() const;
  std::string kernels() const { return info().kernels; }
  std::vector<int> formats() const;
  void copy(void *destination, const void *source, size_t bytes) const;
  void synchronize(void *stream = nullptr) const;
  std::shared_ptr<uint8_t> allocate(size_t bytes) const;

  moekern_context_options options;
  Allocation allocation;

private:
  mutable std::mutex spare_mutex_;
  mutable std::multimap<size_t, std::shared_ptr<uint8_t>> spare_; // by size
};

// Each is created once. These throw a Refusal if the back end is unavailable.
const Device &shared_device(Backend backend);
// Contexts that must give the same bits: other thread counts, fewer SMs, no PDL.
const std::deque<Device> &twins_of(const Device &device);

class Memory {
public:
  Memory(const Device &device, size_t bytes);
  Memory(const Memory &) = delete;
  Memory &operator=(const Memory &) = delete;

  uint8_t *at(size_t offset) const { return data_.get() + offset; }
  void write(size_t offset, std::span<const uint8_t> bytes) const;
  void read(size_t offset, std::span<uint8_t> bytes) const;
  // Repeats `pattern` over the first `count` bytes from `offset`.
  void fill(size_t offset, size_t count, const Bytes &pattern) const;
  // Throws unless these bytes all hold `value`.
  void expect(size_t offset, size_t count, uint8_t value, const std::string &what) const;

private:
  const Device &device_;
  std::shared_ptr<uint8_t> data_;
};

// What follows each row. The first row is moved by as much, to the least alignment allowed.
enum class Padding { none, narrow, wide };

// Inputs end where their allocation ends, so that a sanitizer sees reads past them.
enum class Role { input, output };

// A table in a context's memory. Its padding and guards are poison.
class Placed {
public:
  // All poison.
  Placed(const Device &device, int dtype, size_t rows, size_t cols, Padding padding, Role role);
  Placed(const Device &device, const Table &table, Padding padding, Role role);

  moekern_tensor view(size_t first, size_t count) const;
  moekern_tensor view() const { return view(0, rows_); }
  size_t stride() const { return pitch_ / size_of(dtype_); }

  void write(const Table &table, size_t first = 0) const;
  void poison(size_t rows) const;
  // The first `rows` rows. Throws if their padding, or a guard, was written to.
  Table read(size_t rows) const;
  Table read() const { return read(rows_); }

private:
  // All poison if `contents` is absent.
  Placed(const Device &device, int dtype, size_t rows, size_t cols, Padding padding, Role role,
         const Table &contents);

  // These rows as they lie in memory, between so many bytes of poison.
  Bytes image_of(const Table &table, size_t before, size_t after) const;

  int dtype_;
  size_t rows_, cols_;
  size_t pitch_, front_, back_; // in bytes
  Memory memory_;
};

enum class Dirt { ones, noise, zeros };

// A workspace with exactly the scratch memory asked for, dirty and between guards. If
// MOEKERN_TEST_DIRT is 0 it stays unwritten, so that a checker sees reads of what no kernel wrote.
class Workspace : public Owned<moekern_workspace, moekern_workspace_destroy> {
public:
  Workspace(const Device &device, size_t bytes, Dirt dirt = Dirt::ones);

  void soil(Dirt dirt, size_t bytes) const;
  void check_guards() const;

private:
  size_t bytes_, back_;
  Memory memory_;
};

// The tensors of one or more calls. The tables it is given must outlive it.
class Frame {
public:
  Frame(const Device &device, bool padded) : device_(device), padded_(padded) {}

  // An absent table gives an absent tensor.
  moekern_tensor in(const Table &table, Padding padding = Padding::narrow);
  moekern_tensor out(Table &table, Padding padding = Padding::narrow);

  // Waits for the stream and fetches the outputs. Throws if anything else was written.
  void finish(void *stream = nullptr);
  // Whether the outputs, too, are as they were when last placed or fetched.
  bool untouched() const;
  // Places every table anew.
  void refresh() const;

private:
  struct Entry {
    Entry(const Device &device, const Table &table, Table *written, Padding padding);

    const Table *source;
    Table *destination; // null for an input
    Placed placed;
  };

  moekern_tensor add(const Table &table, Table *destination, Padding padding);

  const Device &device_;
  bool padded_;
  std::deque<Entry> entries_;
};

// A one-row tensor as a vector.
moekern_tensor flat(moekern_tensor row);

// Leaves out a dimension of size 1, other than the last.
void drop_dimension(moekern_tensor &tensor, int dimension);

} // namespace test
