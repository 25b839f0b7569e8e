// The other tests are only as good as the number formats, comparisons and guards they rest on.
#include "support/driver.h"
#include "support/suite.h"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <unistd.h>

namespace test {
namespace {

unsigned code_of(int dtype, double value) {
  const Table table(dtype, 1, 1, {value});
  return table.bytes.front() + (table.bytes.size() > 1 ? table.bytes.back() * 256U : 0);
}

TEST_CASE("the tests' number formats have the standard codes", "[host][support]") {
  CHECK(code_of(kBf16, 1) == 0x3F80);
  CHECK(code_of(kBf16, -3.140625) == 0xC049);
  CHECK(code_of(kBf16, 1 + 0x1p-8) == 0x3F80);
  CHECK(code_of(kBf16, 1 + 0x3p-8) == 0x3F82);
  CHECK(code_of(kF16, 65504) == 0x7BFF);
  CHECK(code_of(kF16, 65520) == 0x7C00);
  CHECK(code_of(kF16, 0x1p-24) == 0x0001);
  CHECK(code_of(kE4m3, 1) == 0x38);
  CHECK(code_of(kE4m3, -0x1p-9) == 0x81);
  CHECK(code_of(kE4m3, 448) == 0x7E);
  CHECK(code_of(kE4m3, 1e6) == 0x7E);
  for (const int dtype : {kBf16, kF16, kE4m3}) {
    CAPTURE(name_of(dtype));
    Table cell(dtype, 1, 1);
    CHECK(std::isnan(cell.at(0, 0)));
    size_t changed = 0;
    for (unsigned code = 0; code < 1U << (8 * size_of(dtype)); ++code) {
      std::memcpy(cell.bytes.data(), &code, cell.bytes.size());
      changed += !std::isnan(cell.at(0, 0)) && code_of(dtype, cell.at(0, 0)) != code ? 1 : 0;
    }
    CHECK(changed == 0);
  }
}

TEST_CASE("the comparisons see one wrong cell", "[host][support]") {
  Random random("comparisons");
  const Table exact = normal_table(random, kF32, 100, 256);
  const auto judge = [&](const Table &got, Bounds bounds, size_t cost = 1) {
    return close_to(
        "table", got, range(0, got.rows), cost, [&](size_t row) { return exact.row(row); }, bounds);
  };
  Table got = exact;
  CHECK(judge(got, {0, 0}));
  got.set(41, 7, got.at(41, 7) + 0.2);
  CHECK(judge(got, {0.005, 1}).problem.find("(41, 7, ") != std::string::npos);
  CHECK(same_bits("table", got, exact).problem.find("(41, 7, ") != std::string::npos);
  CHECK_FALSE(judge(got, {1, 0.001}));
  got.set(41, 7, NAN);
  CHECK_FALSE(judge(got, {INFINITY, INFINITY}));
  CHECK_FALSE(judge(got, {INFINITY, INFINITY}, size_t{1} << 40)); // even if it is not sampled
}

TEST_CASE("a subnormal f16 must be the nearest one", "[host][support]") {
  const auto judge = [](double steps) {
    return close_to("cell", Table(kF16, 1, 1, {steps * 0x1p-24}), {0}, 1,
                    [](size_t) { return Values{19.4 * 0x1p-24}; }, {0.001, 0.001});
  };
  CHECK(judge(19));
  CHECK_FALSE(judge(20));
}

TEST_CASE("the guards see one stray byte", "[host][support]") {
  const Device &device = shared_device(Backend::cpu);
  for (const ptrdiff_t offset : {-1, 32, 2 * (32 + 48)}) {
    const Placed placed(device, kBf16, 2, 16, Padding::wide, Role::output);
    CHECK_NOTHROW(placed.read());
    static_cast<uint8_t *>(placed.view().data)[offset] = 0;
    CHECK_THROWS(placed.read());
  }
}

TEST_ON_EVERY_BACKEND(fence, "fenced memory ends at an unmapped page", "[support][faults]") {
  const Device fenced(device.options, Allocation::fenced);
  const Memory memory(fenced, 100);
  memory.write(0, Bytes(100, 0));
  const auto is_mapped = [&](size_t offset) {
    if (!device.is_cuda()) { // an empty path is not found, and one that cannot be read is a fault
      return access(reinterpret_cast<const char *>(memory.at(offset)), F_OK) == 0 ||
             errno != EFAULT;
    }
    uint64_t physical = 0;
    return driver::try_call("cuMemRetainAllocationHandle", &physical, memory.at(offset)) == 0 &&
           driver::try_call("cuMemRelease", physical) == 0;
  };
  CHECK(is_mapped(99));
  CHECK_FALSE(is_mapped(100));
}

} // namespace
} // namespace test
