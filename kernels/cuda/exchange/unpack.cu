// Copies the records that came into the caller's tensors, without gaps. Every block counts all
// marks for itself, which costs less than a grid barrier, and then takes an equal share of the
// rows.
#include "kernels/cuda/exchange/copy.cuh"
#include "kernels/cuda/exchange/launches.h"
#include "kernels/cuda/exchange/signals.cuh"

#include <cub/block/block_scan.cuh>

namespace moekern::cuda {
namespace {

constexpr int kMostRowsPerBlock = 1024; // and part of one more at each end

struct UnpackParams : UnpackJob {
  Link link;
  int vectors;            // of marks, which end in zeros
  int vectors_per_thread; // that follow each other
};

struct UnpackShared {
  cub::BlockScan<int, kCopyThreads, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage scan;
  int before_thread[kCopyThreads + 1];
  int records[kMostRowsPerBlock + 2];
};

constexpr int kMarksPerVector = sizeof(uint4);
constexpr int kMarksPerWord = sizeof(uint32_t);

__device__ const uint32_t *mark_words(const UnpackParams &params) {
  return reinterpret_cast<const uint32_t *>(params.inbox.marks);
}

__device__ int marks_per_thread(const UnpackParams &params) {
  return params.vectors_per_thread * kMarksPerVector;
}

// Fills `before_thread`, and gives the total. The whole block calls it.
__device__ int count_marks(const UnpackParams &params, UnpackShared &shared) {
  const int first = static_cast<int>(threadIdx.x) * params.vectors_per_thread;
  const int end = min(first + params.vectors_per_thread, params.vectors);
  int count = 0;
#pragma unroll 4
  for (int vector = first; vector < end; ++vector) {
    const uint4 marks = reinterpret_cast<const uint4 *>(params.inbox.marks)[vector];
    count += __popc(marks.x | marks.y << 1 | marks.z << 2 | marks.w << 3);
  }
  int before;
  int total;
  cub::BlockScan<int, kCopyThreads, cub::BLOCK_SCAN_WARP_SCANS>(shared.scan)
      .ExclusiveSum(count, before, total);
  shared.before_thread[threadIdx.x] = before;
  if (threadIdx.x == 0) {
    shared.before_thread[kCopyThreads] = total;
  }
  __syncthreads();
  return total;
}

__device__ int marks_before(const UnpackParams &params, const UnpackShared &shared, int place) {
  const int thread = place / marks_per_thread(params);
  int count = shared.before_thread[thread];
  for (int at = thread * marks_per_thread(params); at < place; at += kMarksPerWord) {
    const int past = max(at + kMarksPerWord - place, 0);
    count += __popc(mark_words(params)[at / kMarksPerWord] << 8 * past);
  }
  return count;
}

// Fills `records` for the rows from `first` to `end`. The whole block calls it.
__device__ void find_records(const UnpackParams &params, UnpackShared &shared, int first, int end) {
  int row = shared.before_thread[threadIdx.x];
  const int last = min(shared.before_thread[threadIdx.x + 1], end);
  for (int at = static_cast<int>(threadIdx.x) * marks_per_thread(params); max(row, first) < last;
       at += kMarksPerVector) {
    const uint4 marks = reinterpret_cast<const uint4 *>(params.inbox.marks)[at / kMarksPerVector];
    const uint32_t words[] = {marks.x, marks.y, marks.z, marks.w};
#pragma unroll
    for (int i = 0; i < kMarksPerVector; ++i) {
      const bool marked = (words[i / kMarksPerWord] >> i % kMarksPerWord * 8 & 1) != 0;
      if (marked && row >= first && row < end) {
        shared.records[row - first] = params.inbox.packed ? row : at + i;
      }
      row += marked ? 1 : 0;
    }
  }
  __syncthreads();
}

__device__ void unpack_fields(const UnpackParams &params, int row, int record) {
  const Records &from = params.inbox.records;
  const DispatchCall &to = params.call;
  const int lane = lane_index();
  if (lane < to.ids.cols) {
    const int id = from.ids.row<int>(record)[lane];
    const float weight = from.weights.row<float>(record)[lane];
    to.ids.row<int>(row)[lane] = id;
    to.weights.row<float>(row)[lane] = weight;
  }
  if (lane == 0) {
    params.row_of_record[record] = row;
  }
  for (int column = lane; column < from.scales.cols; column += kWarpSize) {
    to.scales.row<float>(row)[column] = from.scales.row<float>(record)[column];
  }
}

// The counts, and the rows that are left over.
__device__ void write_the_rest(const UnpackParams &params, const UnpackShared &shared, int rows) {
  const ExchangeShape &shape = params.link.shape;
  const DispatchCall &to = params.call;
  const int threads = static_cast<int>(gridDim.x * kCopyThreads);
  // From the end, where a small step leaves warps without a job.
  const int thread = threads - 1 - static_cast<int>(blockIdx.x * kCopyThreads + threadIdx.x);
  for (int sender = thread; sender < shape.ranks; sender += threads) {
    const int first = sender * shape.pair_records();
    *to.counts.row<int>(sender) = rows == 0
                                      ? 0
                                      : marks_before(params, shared, first + shape.pair_records()) -
                                            marks_before(params, shared, first);
  }
  for (int cell = rows * shape.top_k + thread; cell < to.ids.rows * shape.top_k; cell += threads) {
    to.ids.row<int>(cell / shape.top_k)[cell % shape.top_k] = kNoExpert;
    to.weights.row<float>(cell / shape.top_k)[cell % shape.top_k] = 0.0F;
  }
}

__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksPerSm)
    unpack_records(const __grid_constant__ UnpackParams params) {
  __shared__ UnpackShared shared;
  const Link &link = params.link;
  warm_up<kCopyThreads>(params);
  wait_for_previous_kernel();
  allow_next_kernel();
  // If block 0 fails below, other threads find no room either, whatever they read here.
  const bool failed = has_failed(link);
  const int came = count_marks(params, shared);
  const int room = params.call.ids.rows;
  if (came > room && !failed && blockIdx.x == 0 && threadIdx.x == 0) {
    fail(link, {FaultKind::too_many_rows, link.rank, 0, came, room});
  }
  const int rows = failed || came > room ? 0 : came;

  const int bytes = params.call.payload.row_bytes();
  const int each = jobs_per_record(bytes);
  const int share = ceil_div(rows * each, static_cast<int>(gridDim.x));
  const int first_job = min(static_cast<int>(blockIdx.x) * share, rows * each);
  const int end_job = min(first_job + share, rows * each);
  const int first_row = first_job / each;
  find_records(params, shared, first_row, ceil_div(end_job, each));
#pragma unroll 1
  for (int job = first_job + warp_index(); job < end_job; job += kCopyWarps) {
    const int row = job / each;
    const int record = shared.records[row - first_row];
    if (const int index = job % each; index < each - 1) {
      PayloadPiece piece;
      piece.load(params.inbox.records.payload.start_of(record), index, bytes);
      piece.store(params.call.payload.start_of(row), index, bytes);
    } else {
      unpack_fields(params, row, record);
    }
  }
  write_the_rest(params, shared, rows);
}

} // namespace

void load_unpack_kernel(Kernels &kernels) { kernels.load(unpack_records); }

// A rank receives about what it sends, but one with few tokens must not crawl through a full inbox.
int unpack_blocks(const ExchangeShape &shape, int tokens, int few, int sms) {
  constexpr int kMostRounds = 16;
  const int64_t each = jobs_per_record(RecordLayout(shape).scales);
  const int rows = shape.ranks * shape.pair_records();
  const int likely_rows = std::min(tokens * std::min(shape.top_k, shape.ranks), rows);
  return std::max(
      {copy_blocks(likely_rows * each, sms), copy_blocks(rows * each / kMostRounds, sms),
       std::min(copy_blocks(rows * each, sms), few), ceil_div(rows, kMostRowsPerBlock)});
}

void launch_unpack(const Link &link, const UnpackJob &job, int blocks, const Stream &stream) {
  const int vectors = ceil_div(link.shape.ranks * link.shape.pair_records(), kMarksPerVector);
  launch(unpack_records, {.blocks = blocks, .threads = kCopyThreads}, stream,
         {job, link, vectors, ceil_div(vectors, kCopyThreads)});
}

} // namespace moekern::cuda
