#include "device.h"

#include "inputs.h"

#include <algorithm>
#include <cstdlib>

namespace test {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr size_t kScratchFront = kGuardBytes + 16; // aligned no better than the header asks
constexpr uint8_t kScratchGuard = 0x5A;
constexpr size_t kPatternBytes = 65536;

size_t padding_bytes(Padding padding, int dtype) {
  return padding == Padding::wide ? 48 : padding == Padding::narrow ? 3 * size_of(dtype) : 0;
}

Bytes pattern_of(uint8_t value, size_t count) {
  Bytes pattern(std::min(count, kPatternBytes), value);
  return pattern;
}

// A fence takes the guard's place, as near to `bytes` as keeps their start aligned.
size_t back_guard(const Device &device, size_t bytes) {
  return device.allocation == Allocation::fenced ? blocks_of(bytes, 16) * 16 - bytes : kGuardBytes;
}

void expect_guard(std::span<const uint8_t> bytes, uint8_t value, const std::string &what) {
  const auto other = std::ranges::find_if(bytes, [&](uint8_t byte) { return byte != value; });
  if (other != bytes.end()) {
    throw std::runtime_error(text("stray write at byte ", other - bytes.begin(), " of the ",
                                  bytes.size(), "-byte guard ", what));
  }
}

std::deque<Device> make_twins(moekern_context_options options) {
  std::deque<Device> twins;
  if (options.backend == MOEKERN_BACKEND_CUDA) {
    options.pdl = MOEKERN_PDL_OFF;
    twins.emplace_back(options);
    options.pdl = MOEKERN_PDL_ON;
    options.max_sms = 3;
  } else {
    options.threads = 5;
  }
  twins.emplace_back(options);
  return twins;
}

template <Backend kBackend> const Device &device_once() {
  static const Device device(options_for(kBackend));
  return device;
}

template <Backend kBackend> const std::deque<Device> &twins_once() {
  static const std::deque<Device> twins = make_twins(options_for(kBackend));
  return twins;
}

} // namespace

moekern_context_options options_for(Backend backend) {
  auto options = sized<moekern_context_options>();
  options.backend = is_cuda(backend) ? MOEKERN_BACKEND_CUDA : MOEKERN_BACKEND_CPU;
  const bool portable = backend == Backend::portable || backend == Backend::cuda_portable;
  options.kernels = portable ? MOEKERN_KERNELS_PORTABLE : MOEKERN_KERNELS_BEST;
  if (backend == Backend::cpu) {
    options.kernels = static_cast<int>(setting("MOEKERN_TEST_CPU_KERNELS", MOEKERN_KERNELS_BEST));
  }
  return options;
}

size_t setting(const char *name, size_t otherwise) {
  const char *given = std::getenv(name);
  return given != nullptr ? std::stoull(given) : otherwise;
}

Device::Device(const moekern_context_options &chosen, Allocation way)
    : options(chosen), allocation(way) {
  call(moekern_context_create, &options, &handle);
}

moekern_context_info Device::info() const {
  auto answer = sized<moekern_context_info>();
  call(moekern_context_describe, handle, &answer);
  return answer;
}

std::vector<int> Device::formats() const {
  return is_cuda() ? std::vector{kBf16, kE4m3} : std::vector{kBf16, kE4m3, kF32};
}

void Device::copy(void *destination, const void *source, size_t bytes) const {
  if (bytes > 0) {
    call(moekern_context_copy, handle, destination, source, bytes, nullptr);
  }
}

void Device::synchronize(void *stream) const { call(moekern_context_synchronize, handle, stream); }

const Device &shared_device(Backend backend) {
  return backend == Backend::cuda            ? device_once<Backend::cuda>()
         : backend == Backend::cuda_portable ? device_once<Backend::cuda_portable>()
         : backend == Backend::portable      ? device_once<Backend::portable>()
                                             : device_once<Backend::cpu>();
}

const std::deque<Device> &twins_of(const Device &device) {
  const bool portable = device.options.kernels == MOEKERN_KERNELS_PORTABLE;
  if (device.is_cuda()) {
    return portable ? twins_once<Backend::cuda_portable>() : twins_once<Backend::cuda>();
  }
  return portable ? twins_once<Backend::portable>() : twins_once<Backend::cpu>();
}

Memory::Memory(const Device &device, size_t bytes)
    : device_(device), data_(device.allocate(std::max<size_t>(bytes, 1))) {}

void Memory::write(size_t offset, std::span<const uint8_t> bytes) const {
  device_.copy(at(offset), bytes.data(), bytes.size());
}

void Memory::read(size_t offset, std::span<uint8_t> bytes) const {
  device_.copy(bytes.data(), at(offset), bytes.size());
}

void Memory::fill(size_t offset, size_t count, const Bytes &pattern) const {
  size_t done = std::min(count, pattern.size());
  write(offset, std::span(pattern).first(done));
  for (; done < count; done *= 2) {
    device_.copy(at(offset + done), at(offset), std::min(done, count - done));
  }
}

void Memory::expect(size_t offset, size_t count, uint8_t value, const std::string &what) const {
  Bytes bytes(count);
  read(offset, bytes);
  expect_guard(bytes, value, what);
}

Placed::Placed(const Device &device, int dtype, size_t rows, size_t cols, Padding padding,
               Role role, const Table &contents)
    : dtype_(dtype), rows_(rows), cols_(cols),
      pitch_(cols * size_of(dtype) + padding_bytes(padding, dtype)),
      front_((role == Role::output ? kGuardBytes : 0) + padding_bytes(padding, dtype)),
      back_(role == Role::output ? back_guard(device, 0) : 0),
      memory_(device, front_ + rows * pitch_ + back_) {
  if (contents.present()) {
    memory_.write(0, image_of(contents, front_, back_));
  } else {
    const size_t total = front_ + rows * pitch_ + back_;
    memory_.fill(0, total, pattern_of(poison_of(dtype), total));
  }
}

Placed::Placed(const Device &device, int dtype, size_t rows, size_t cols, Padding padding,
               Role role)
    : Placed(device, dtype, rows, cols, padding, role, {}) {}

Placed::Placed(const Device &device, const Table &table, Padding padding, Role role)
    : Placed(device, table.dtype, table.rows, table.cols, padding, role, table) {}

Bytes Placed::image_of(const Table &table, size_t before, size_t after) const {
  Bytes image(before + table.rows * pitch_ + after, poison_of(dtype_));
  for (size_t row = 0; row < table.rows; ++row) {
    std::ranges::copy(table.raw(row), image.data() + before + row * pitch_);
  }
  return image;
}

moekern_tensor Placed::view(size_t first, size_t count) const {
  moekern_tensor tensor{};
  tensor.data = count * cols_ > 0 ? memory_.at(front_ + first * pitch_) : nullptr;
  tensor.dtype = dtype_;
  tensor.rank = 2;
  tensor.shape[0] = count;
  tensor.shape[1] = cols_;
  if (stride() != cols_) {
    tensor.strides[0] = stride();
    tensor.strides[1] = 1;
  }
  return tensor;
}

void Placed::write(const Table &table, size_t first) const {
  if (stride() == cols_) {
    memory_.write(front_ + first * pitch_, table.bytes);
  } else {
    memory_.write(front_ + first * pitch_, image_of(table, 0, 0));
  }
}

void Placed::poison(size_t rows) const {
  memory_.fill(front_, rows * pitch_, pattern_of(poison_of(dtype_), rows * pitch_));
}

// In as few copies as can be, since each is a wait for a GPU.
Table Placed::read(size_t rows) const {
  const std::string name = text(name_of(dtype_), " [", rows_, ", ", cols_, "]");
  const uint8_t poison = poison_of(dtype_);
  Bytes bytes(front_ + rows * pitch_ + (rows == rows_ ? back_ : 0));
  memory_.read(0, bytes);
  const std::span<const uint8_t> image(bytes);
  expect_guard(image.first(front_), poison, "before " + name);
  if (rows == rows_) {
    expect_guard(image.last(back_), poison, "after " + name);
  } else {
    memory_.expect(front_ + rows_ * pitch_, back_, poison, "after " + name);
  }
  Table table(dtype_, rows, cols_);
  const size_t row_bytes = table.row_bytes();
  for (size_t row = 0; row < rows; ++row) {
    const auto line = image.subspan(front_ + row * pitch_, pitch_);
    table.set_raw(row, line.first(row_bytes));
    if (std::ranges::any_of(line.subspan(row_bytes),
                            [&](uint8_t byte) { return byte != poison; })) {
      throw std::runtime_error(text("stray write in the padding of row ", row, " of ", name));
    }
  }
  return table;
}

Workspace::Workspace(const Device &device, size_t bytes, Dirt dirt)
    : bytes_(bytes), back_(back_guard(device, bytes)),
      memory_(device, kScratchFront + bytes + back_) {
  memory_.write(0, pattern_of(kScratchGuard, kScratchFront));
  memory_.write(kScratchFront + bytes, pattern_of(kScratchGuard, back_));
  soil(dirt, bytes);
  auto options = sized<moekern_workspace_options>();
  options.scratch = bytes > 0 ? memory_.at(kScratchFront) : nullptr;
  options.scratch_bytes = bytes;
  call(moekern_workspace_create, device.handle, &options, &handle);
}

void Workspace::soil(Dirt dirt, size_t bytes) const {
  if (setting("MOEKERN_TEST_DIRT", 1) == 0) {
    return;
  }
  Bytes pattern = pattern_of(dirt == Dirt::ones ? 0xFF : 0, bytes);
  if (dirt == Dirt::noise) {
    Random random(bytes);
    std::ranges::generate(pattern, [&] { return static_cast<uint8_t>(random.bits()); });
  }
  memory_.fill(kScratchFront, std::min(bytes, bytes_), pattern);
}

void Workspace::check_guards() const {
  const std::string name = text(bytes_, " bytes of scratch");
  memory_.expect(0, kScratchFront, kScratchGuard, "before " + name);
  memory_.expect(kScratchFront + bytes_, back_, kScratchGuard, "after " + name);
}

Frame::Entry::Entry(const Device &device, const Table &table, Table *written, Padding padding)
    : source(&table), destination(written),
      placed(device, table, padding, written != nullptr ? Role::output : Role::input) {}

moekern_tensor Frame::add(const Table &table, Table *destination, Padding padding) {
  if (!table.present()) {
    return {};
  }
  return entries_.emplace_back(device_, table, destination, padded_ ? padding : Padding::none)
      .placed.view();
}

moekern_tensor Frame::in(const Table &table, Padding padding) {
  return add(table, nullptr, padding);
}

moekern_tensor Frame::out(Table &table, Padding padding) { return add(table, &table, padding); }

void Frame::finish(void *stream) {
  device_.synchronize(stream);
  for (const Entry &entry : entries_) {
    Table now = entry.placed.read();
    if (entry.destination != nullptr) {
      *entry.destination = std::move(now);
    } else if (now.bytes != entry.source->bytes) {
      throw std::runtime_error(
          text("the input ", name_of(now.dtype), " [", now.rows, ", ", now.cols, "] was changed"));
    }
  }
}

bool Frame::untouched() const {
  device_.synchronize();
  return std::ranges::all_of(entries_, [](const Entry &entry) {
    return entry.placed.read().bytes == entry.source->bytes;
  });
}

void Frame::refresh() const {
  for (const Entry &entry : entries_) {
    entry.placed.write(*entry.source);
  }
}

moekern_tensor flat(moekern_tensor row) {
  moekern_tensor vector{};
  if (row.dtype != MOEKERN_DTYPE_NONE) {
    vector = {row.data, row.dtype, 1, {row.shape[1]}, {}};
  }
  return vector;
}

void drop_dimension(moekern_tensor &tensor, int dimension) {
  if (tensor.dtype != MOEKERN_DTYPE_NONE) {
    --tensor.rank;
    for (size_t *sizes : {tensor.shape, tensor.strides}) {
      *std::shift_left(sizes + dimension, sizes + MOEKERN_MAX_RANK, 1) = 0;
    }
  }
}

} // namespace test
