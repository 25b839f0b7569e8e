// The ways in which a Device gives memory.
#include "device.h"
#include "driver.h"

#include <array>
#include <bit>
#include <sys/mman.h>
#include <unistd.h>

namespace test {
namespace {

using Block = std::shared_ptr<uint8_t>;

Block from_library(const Device &device, size_t bytes) {
  moekern_buffer buffer{};
  void *data = nullptr;
  call(moekern_buffer_create, device.handle, bytes, &buffer, &data);
  return {static_cast<uint8_t *>(data),
          [buffer](uint8_t *) { moekern_buffer_destroy(buffer, nullptr); }};
}

Block fenced_on_host(size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t mapped = blocks_of(bytes, page) * page;
  void *base = mmap(nullptr, mapped + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED || mprotect(base, mapped, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error(text("cannot map ", bytes, " bytes"));
  }
  return {static_cast<uint8_t *>(base) + mapped - bytes,
          [=](uint8_t *) { munmap(base, mapped + page); }};
}

// The driver's CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
struct Location {
  int is_device = 1;
  int device = driver::first_device();
};

struct Properties {
  int pinned = 1;
  int handle_types = 0;
  Location location;
  std::array<uint64_t, 2> unused{};
};

struct Access {
  Location location;
  int read_and_write = 3;
};

Block fenced_on_gpu(size_t bytes) {
  const driver::Handle context = driver::primary_context();
  const Properties properties;
  const Access access;
  size_t page = 0;
  driver::call("cuMemGetAllocationGranularity", &page, &properties, 0);
  const size_t mapped = blocks_of(bytes, page) * page;
  uint8_t *base = nullptr;
  uint64_t physical = 0;
  driver::call("cuMemAddressReserve", &base, mapped + page, size_t{0}, 0ULL, 0ULL);
  driver::call("cuMemCreate", &physical, mapped, &properties, 0ULL);
  driver::call("cuMemMap", base, mapped, size_t{0}, physical, 0ULL);
  driver::call("cuMemRelease", physical); // the mapping keeps it
  driver::call("cuMemSetAccess", base, mapped, &access, size_t{1});
  return {base + mapped - bytes, [=](uint8_t *) {
            driver::try_call("cuMemUnmap", base, mapped);
            driver::try_call("cuMemAddressFree", base, mapped + page);
          }};
}

} // namespace

Block Device::allocate(size_t bytes) const {
  if (allocation == Allocation::fenced) {
    return is_cuda() ? fenced_on_gpu(bytes) : fenced_on_host(bytes);
  }
  if (allocation == Allocation::plain) {
    return from_library(*this, bytes);
  }
  const size_t size = std::bit_ceil(bytes);
  const std::scoped_lock lock(spare_mutex_);
  auto spare = spare_.extract(size);
  const Block block = spare ? spare.mapped() : from_library(*this, size);
  return {block.get(), [this, size, block](uint8_t *) {
            const std::scoped_lock returning(spare_mutex_);
            spare_.emplace(size, block);
          }};
}

} // namespace test
