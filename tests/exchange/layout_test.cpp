// The layouts that the CPU and the GPU share, at sizes that no test could allocate.
#include "kernels/exchange/layout.h"

#include <catch2/catch_test_macros.hpp>

#include <set>

namespace moekern {
namespace {

constexpr ExchangeShape kDeepSeek{.ranks = 8,
                                  .experts = 256,
                                  .top_k = 8,
                                  .hidden = 7168,
                                  .capacity = 128,
                                  .route_capacity = 1024,
                                  .payload_scales = 56,
                                  .dtype = DType::bf16,
                                  .payload = DType::e4m3};
constexpr ExchangeShape kLargest{32, 4096, 32, 65536, 131072, 1 << 22, 0, DType::f32, DType::f32};
constexpr ExchangeShape kOdd{3, 6, 5, 48, 7, 4, 3, DType::f16, DType::e4m3, true};

// Each piece is an offset and the bytes that it must hold.
void check_apart(std::initializer_list<std::pair<size_t, size_t>> pieces, size_t alignment,
                 size_t total) {
  size_t end = 0;
  for (const auto &[offset, bytes] : pieces) {
    CHECK(offset % alignment == 0);
    CHECK(offset >= end);
    end = offset + bytes;
  }
  CHECK(end <= total);
}

TEST_CASE("the buffers of an exchange are aligned, and hold the most that comes", "[exchange]") {
  for (const ExchangeShape &shape : {kDeepSeek, kLargest, kOdd}) {
    const size_t ranks = shape.ranks;
    const size_t per_route = size_t{4} * shape.top_k;
    const RecordLayout record(shape);
    check_apart({{0, shape.hidden * size_of(shape.payload)},
                 {record.scales, 4 * shape.payload_scales},
                 {record.ids, per_route},
                 {record.weights, per_route},
                 {record.reply_rows, per_route},
                 {record.sender, 4},
                 {record.notice, sizeof(Notice)}},
                4, record.bytes);
    CHECK(record.notice % alignof(Notice) == 0);
    CHECK((record.bytes | shape.reply_bytes()) % kExchangeLine == 0);

    const size_t piece = kSumPiece * sizeof(int64_t);
    const size_t last_record = Window::record_row(shape, shape.ranks - 1, shape.capacity - 1);
    const size_t last_reply = Window::reply_row(shape, shape.capacity - 1, shape.top_k - 1);
    const size_t last_place = Window::place_in_turn(shape, shape.ranks - 1, UINT32_MAX);
    const Window window(shape);
    check_apart({{window.notices, (last_place + 1) * kExchangeLine},
                 {window.replied, ranks * kExchangeLine},
                 {window.records, (last_record + 1) * record.bytes},
                 {window.replies, (last_reply + 1) * shape.reply_bytes()},
                 {window.counters, (last_place + 1) * piece},
                 {window.marks, last_record + 1}},
                kBufferAlignment, window.bytes);
  }
  CHECK(Mailboxes(kLargest).bytes > size_t{2} << 45); // its replies alone, with no overflow
}

TEST_CASE("no two senders, tokens or neighbouring steps share a place", "[exchange]") {
  std::set<int> records;
  std::set<int> replies;
  std::set<int> places;
  for (int token = 0; token < kOdd.capacity; ++token) {
    for (int sender = 0; sender < kOdd.ranks; ++sender) {
      records.insert(Window::record_row(kOdd, sender, token));
      places.insert(Window::place_in_turn(kOdd, sender, UINT32_MAX + token % 2));
    }
    for (int slot = 0; slot < kOdd.top_k; ++slot) {
      replies.insert(Window::reply_row(kOdd, token, slot));
    }
  }
  CHECK(records.size() == 21);
  CHECK(replies.size() == 35);
  CHECK(places.size() == 6);
}

TEST_CASE("a notice that does not fit the step is a fault", "[exchange]") {
  const Notice own{.step = step_number(StepKind::dispatch, UINT32_MAX)};
  const auto kind = [&](const Notice &got) { return judge_notice(kOdd, own, got, 0, 1).kind; };
  CHECK(kind({own.step, 4, 4}) == FaultKind::none);
  for (const Notice &got : {Notice{},
                            {step_number(StepKind::dispatch, 0)},
                            {own.step, 5, 4},
                            {own.step, 4, 5},
                            {own.step, -1, 0},
                            {own.step, 0, -1}}) {
    CHECK(kind(got) == FaultKind::out_of_step);
  }
}

TEST_CASE("DeepSeek-V3's records have the sizes that the manual gives", "[exchange]") {
  ExchangeShape plain = kDeepSeek;
  plain.payload = DType::bf16;
  plain.payload_scales = 0;
  CHECK(RecordLayout(kDeepSeek).bytes == 7552);
  CHECK(RecordLayout(plain).bytes == 14592);
  CHECK(plain.reply_bytes() == 14336);
}

} // namespace
} // namespace moekern
