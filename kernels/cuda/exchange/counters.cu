// The sum of load counters over ranks, in one block.
#include "kernels/cuda/exchange/launches.h"
#include "kernels/cuda/exchange/signals.cuh"

namespace moekern::cuda {
namespace {

constexpr int kThreads = 512;

struct CounterParams {
  CounterPiece piece;
  Link link;
};

__device__ int64_t *counters_at(std::byte *memory, size_t offset) {
  return reinterpret_cast<int64_t *>(memory + offset);
}

__device__ void put(const Rows &output, int cell, uint64_t value) {
  if (output.dtype == DType::i64) {
    output.row<uint64_t>(cell / output.cols)[cell % output.cols] = value;
  } else {
    output.row<uint32_t>(cell / output.cols)[cell % output.cols] = static_cast<uint32_t>(value);
  }
}

// Writes the piece at `offset` in each of the first `memories`.
__device__ void post(const Link &link, const CounterPiece &piece, size_t offset, int memories) {
  const Rows &input = piece.call.input;
  for (int index = static_cast<int>(threadIdx.x); index < piece.count(); index += kThreads) {
    const int cell = piece.first + index;
    const int64_t value = input.index(cell / input.cols, cell % input.cols);
    for (int peer = 0; peer < memories; ++peer) {
      counters_at(link.memories[peer], offset)[index] = value;
    }
  }
}

// The pieces of all ranks lie `pitch` counters apart.
__device__ void add(const Link &link, const CounterPiece &piece, size_t offset, int pitch) {
  const volatile int64_t *counters = counters_at(link.own_memory(), offset);
  for (int index = static_cast<int>(threadIdx.x); index < piece.count(); index += kThreads) {
    uint64_t sum = 0;
    for (int peer = 0; peer < link.shape.ranks; ++peer) {
      sum += counters[peer * pitch + index];
    }
    put(piece.call.output, piece.first + index, sum);
  }
}

__device__ void write_zeros(const CounterPiece &piece) {
  for (int cell = static_cast<int>(threadIdx.x); cell < piece.cells(); cell += kThreads) {
    put(piece.call.output, cell, 0);
  }
}

// Each piece is a step of its own. A rank overwrites a half only after the notices of the step in
// between, which its peers sent after they had read that half.
__global__ void __launch_bounds__(kThreads)
    sum_with_peers(const __grid_constant__ CounterParams params) {
  constexpr size_t kPieceBytes = kSumPiece * sizeof(int64_t);
  const Link &link = params.link;
  wait_for_previous_kernel();
  uint32_t earlier = link.state->steps;
  bool failed = has_failed(link);
  for (CounterPiece piece = params.piece; !failed && piece.first < piece.cells();
       piece.first += kSumPiece, ++earlier) {
    const size_t half =
        Window(link.shape).counters + Window::place_in_turn(link.shape, 0, earlier) * kPieceBytes;
    post(link, piece, half + link.rank * kPieceBytes, link.shape.ranks);
    __syncthreads();
    meet_peers(link, notice_lines(link.shape, earlier),
               {step_number(StepKind::sum, earlier), piece.cells()});
    __syncthreads();
    failed = has_failed(link);
    if (!failed) {
      add(link, piece, half, kSumPiece);
    }
  }
  if (failed) {
    write_zeros(params.piece);
  } else if (threadIdx.x == 0) {
    link.state->steps = earlier;
  }
}

__global__ void __launch_bounds__(kThreads)
    post_counters(const __grid_constant__ CounterParams params) {
  wait_for_previous_kernel();
  post(params.link, params.piece, Mailboxes(params.link.shape).out.counters, 1);
}

__global__ void __launch_bounds__(kThreads)
    add_counters(const __grid_constant__ CounterParams params) {
  const auto &[piece, link] = params;
  wait_for_previous_kernel();
  if (!has_failed(link)) {
    add(link, piece, Mailboxes(link.shape).in.counters, piece.count());
  } else if (piece.is_last()) {
    write_zeros(piece);
  }
}

} // namespace

void load_counter_kernels(Kernels &kernels) {
  for (const auto kernel : {sum_with_peers, post_counters, add_counters}) {
    kernels.load(kernel);
  }
}

void launch_sum_with_peers(const Link &link, const SumCall &call, const Stream &stream) {
  launch(sum_with_peers, {.threads = kThreads}, stream, {{call}, link});
}

void launch_post_counters(const Link &link, const CounterPiece &piece, const Stream &stream) {
  launch(post_counters, {.threads = kThreads}, stream, {piece, link});
}

void launch_add_counters(const Link &link, const CounterPiece &piece, const Stream &stream) {
  launch(add_counters, {.threads = kThreads}, stream, {piece, link});
}

} // namespace moekern::cuda
