#include "support/suite.h"

#include <algorithm>

namespace test {
namespace {

struct Case {
  size_t experts, inputs, outputs; // no experts: the tensors leave that dimension out
  Padding source = Padding::none, destination = Padding::none;
  size_t gap = 0; // unused rows after each expert's
};

const std::vector<Case> kSmallCases{
    {0, 1, 1},
    {0, 37, 70},
    {1, 1, 300, Padding::narrow, Padding::narrow},
    {3, 300, 1, Padding::narrow, Padding::narrow},
    {2, 128, 256},
    {2, 144, 80, Padding::wide, Padding::wide, 2},
    {2, 128, 64, Padding::narrow, Padding::none},
    {2, 128, 64, Padding::none, Padding::narrow},
    {5, 33, 31, Padding::none, Padding::none, 1},
    {3, 129, 257, Padding::narrow, Padding::wide, 3},
};

const std::vector<Case> kLargeCases{
    {MOEKERN_MAX_EXPERTS, 3, 5},
    {2, size_t{2} * MOEKERN_MAX_WIDTH, 3},
    {2, 3, size_t{2} * MOEKERN_MAX_WIDTH},
    {3, 360, 720},
};

// The first `rows` of each expert's share of a table.
moekern_tensor by_expert(moekern_tensor table, const Case &test, size_t rows) {
  if (test.experts == 0) {
    return table;
  }
  moekern_tensor tensor{table.data, table.dtype, 3, {test.experts, rows, table.shape[1]}, {}};
  if (table.strides[0] != 0 || test.gap != 0) {
    tensor.strides[1] = std::max(table.strides[0], table.shape[1]);
    tensor.strides[0] = (rows + test.gap) * tensor.strides[1];
    tensor.strides[2] = 1;
  }
  return tensor;
}

Table transposed(const Table &source, const Case &test) {
  const size_t experts = std::max<size_t>(test.experts, 1);
  const size_t size = size_of(source.dtype);
  Table result(source.dtype, experts * (test.outputs + test.gap), test.inputs);
  for (size_t expert = 0; expert < experts; ++expert) {
    for (size_t input = 0; input < test.inputs; ++input) {
      const uint8_t *row = source.raw(expert * (test.inputs + test.gap) + input).data();
      for (size_t output = 0; output < test.outputs; ++output) {
        const size_t cell = (expert * (test.outputs + test.gap) + output) * test.inputs + input;
        std::copy_n(row + output * size, size, &result.bytes[cell * size]);
      }
    }
  }
  return result;
}

// The source is any bits, so NaNs of every payload must survive.
Verdict check_case(const Device &device, const Case &test, int dtype) {
  Random random(test.inputs);
  Table source(dtype, std::max<size_t>(test.experts, 1) * (test.inputs + test.gap), test.outputs);
  std::ranges::generate(source.bytes, [&] { return static_cast<uint8_t>(random.bits()); });
  const Table want = transposed(source, test);
  Table got(dtype, want.rows, want.cols);
  Frame frame(device, true);
  auto args = sized<moekern_repack_args>();
  args.source = by_expert(frame.in(source, test.source), test, test.inputs);
  args.destination = by_expert(frame.out(got, test.destination), test, test.outputs);
  call(moekern_repack, device.handle, &args, nullptr);
  frame.finish();
  return same_bits("destination", got, want);
}

void check_cases(const Device &device, const std::vector<Case> &cases) {
  for (size_t index = 0; index < cases.size(); ++index) {
    const Case &test = cases[index];
    for (const int dtype : {kF32, kBf16, kF16, kE4m3}) {
      DYNAMIC_SECTION("case " << index << ": " << name_of(dtype) << " [" << test.experts << ", "
                              << test.inputs << ", " << test.outputs << "]") {
        CHECK(check_case(device, test, dtype));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(small, "repack transposes each expert", "[repack][memcheck]") {
  check_cases(device, kSmallCases);
}

TEST_ON_EVERY_BACKEND(tiny, "repack takes elements of each size", "[repack][memcheck][tiny]") {
  check_cases(device, {{2, 70, 37}});
}

TEST_ON_EVERY_BACKEND(large, "repack takes the longest sides", "[repack]") {
  check_cases(device, kLargeCases);
}

} // namespace
} // namespace test
