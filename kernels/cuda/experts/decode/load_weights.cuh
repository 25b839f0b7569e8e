// The two warps of the decode kernel that copy weights: one takes the even panels of every stage,
// and one the odd. A lone warp needs some six cycles for an instruction, so all that can be is
// worked out once for a work.
#pragma once

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/experts/decode/shared.cuh"
#include "kernels/cuda/experts/sm90/ptx.cuh"
#include "kernels/cuda/formats/blocks.cuh"

namespace moekern::cuda::decode {

template <class Set> class WeightLoader {
public:
  __device__ WeightLoader(const Params &params, Shared &shared, int parity)
      : params_(params), shared_(shared), parity_(parity) {}

  __device__ __forceinline__ void run() {
    WorkReader(shared_).for_each([&](const Work &work, int bank,
                                     int pass) __attribute__((always_inline)) {
      const PassPlan &plan = params_.plan.passes[bank][pass];
      const Weights &weights = params_.banks[bank].weights[matrix_of(pass, parity_)];
      const Source source{weights.data, weights.expert_stride,
                          static_cast<unsigned>(weights.row_stride),
                          // Weights that another visit reads too should stay in L2.
                          work.columns < 1 << plan.visit_shift ? evict_first() : evict_normal()};
      gate_up_end_ = pass == kGateUp ? work.end_stage : gate_up_end_;
      if constexpr (Set::kMainloop == Mainloop::blocks) {
        plan.mainloop == Mainloop::blocks ? load_blocks(work, plan, source)
                                          : load_lines(work, plan, source);
      } else if (!plan.packed) {
        load_lines(work, plan, source);
      } else if constexpr (Set::kCopiesInBulk) {
        load_in_bulk(work, plan, source);
      } else {
        load_panels(work, plan, source);
      }
    });
    wait_for_copies();
  }

private:
  struct Source {
    const char *data;
    int64_t expert_stride;
    unsigned stride; // between rows, or if packed between panels
    uint64_t policy;
  };

  // Calls copy(stage, matrix, panel, begin, end) for each stage, with this warp's first panel in
  // its matrix. `begin` and `end` count the bytes of a panel.
  template <bool kInBulk = false, class Copy>
  __device__ __forceinline__ void walk(const Work &work, const PassPlan &plan, const Source &source,
                                       Copy copy) {
    const int total = plan.panel_bytes;
    const int length = work.stage.panel_bytes;
    const int pending = work.pending;
    const int advance = work.height >> plan.unit_shift;
    int panel = (work.first_panel + parity_) >> plan.unit_shift;
    int rounds = work.rounds;
    const char *matrix =
        source.data + shared_.await_expert(params_.plan, work) * source.expert_stride;
#pragma unroll 1
    for (; rounds > 0; --rounds, panel += advance) {
#pragma unroll 1
      for (int begin = 0; begin < total; begin += length, cursor_.advance()) {
        const uint32_t stage = shared_address(shared_.await_stage(shared_.allocated, cursor_));
        if constexpr (kInBulk) {
          // Down's stages are not full until their input is ready, so they set no pace.
          const StageCursor earlier{cursor_.count - pending - 1};
          if (earlier.count < gate_up_end_) {
            shared_.full[earlier.slot()].wait(earlier.phase());
          }
        } else if (pending == 1) {
          wait_for_commits<1>();
        } else if (pending == 2) {
          wait_for_commits<2>();
        } else {
          wait_for_commits<kMostPending>();
        }
        copy(stage, matrix, panel, begin, min(begin + length, total));
        if constexpr (!kInBulk) {
          shared_.full[cursor_.slot()].arrive_after_copies();
          commit_copies();
        }
      }
    }
  }

  __device__ __forceinline__ void load_panels(const Work &work, const PassPlan &plan,
                                              const Source &source) {
    constexpr int kAtOnce = 5; // four steps, with their records
    const int own_byte = lane_index() * 16;
    const int pitch = work.stage.panel_bytes;
    const int panels = work.height - parity_;
    const int gap = 2 >> plan.unit_shift;
    walk(work, plan, source,
         [&](uint32_t stage, const char *matrix, int first, int begin, int end) {
#pragma unroll 1
           for (int base = begin; base < end; base += kAtOnce * kRun) {
             const int left = end - base - own_byte;
             const char *data = matrix + static_cast<unsigned>(base + own_byte);
             uint32_t to = stage + parity_ * pitch + base - begin + own_byte;
#pragma unroll 1
             for (int done = 0, panel = first; done < panels;
                  done += 2, panel += gap, to += 2 * pitch) {
               const char *from = address_now(data, panel, source.stride);
#pragma unroll
               for (int run = 0; run < kAtOnce * kRun; run += kRun) {
                 stream_16_if(run < left, whole(to) + run, from + run, 16, source.policy);
               }
             }
           }
         });
  }

  // Takes fewer issue slots than load_panels.
  __device__ __forceinline__ void load_in_bulk(const Work &work, const PassPlan &plan,
                                               const Source &source) {
    const int pitch = work.stage.panel_bytes;
    const int height = work.height;
    // Down's panels may follow each other in memory as they do in the stage.
    const bool joined = plan.unit_shift == 0 && pitch == plan.panel_bytes && pitch == source.stride;
    const int copies = joined ? 1 - parity_ : (height + 1 - parity_) >> 1;
    const int gap = 2 >> plan.unit_shift;
    walk<true>(work, plan, source,
               [&](uint32_t stage, const char *matrix, int first, int begin, int end) {
                 const int bytes = joined ? height * pitch : end - begin;
                 auto &full = static_cast<sm90::Barrier &>(shared_.full[cursor_.slot()]);
                 full.arrive_expecting_as_warp(copies * bytes);
                 const char *from = address_now(matrix + begin, first, source.stride);
                 uint32_t to = stage + parity_ * pitch;
#pragma unroll 1
                 for (int left = copies; left > 0; --left, to += 2 * pitch) {
                   sm90::load_bytes_as_warp(to, from, bytes, full, source.policy);
                   from = address_now(from, gap, source.stride);
                 }
               });
  }

  __device__ __forceinline__ void load_blocks(const Work &work, const PassPlan &plan,
                                              const Source &source) {
    constexpr int kPieces = ceil_div(packing::kPanelRows * kMostPitch, kRun); // of a lane
    constexpr int kAtOnce = kPieces / 2;                                      // as predicates allow
    const Chunks chunks = plan.chunks();
    const int pitch = uniform(work.stage.panel_bytes);
    const int panels = uniform(work.height + 1 - parity_) >> 1;
    const int gap = 2 >> plan.unit_shift;
    ChunkPiece pieces[kPieces];
    const auto find_pieces = [&](int first, int count) __attribute__((always_inline)) {
      const int own_byte = static_cast<int>(opaque(threadIdx.x) % kWarpSize * 16);
#pragma unroll
      for (int i = first; i < first + count; ++i) {
        pieces[i] = ChunkPiece(chunks, source.stride, i * kRun + own_byte);
      }
    };
    constexpr int kKept = kHasUniformRegisters ? kPieces : 0; // from chunk to chunk
    find_pieces(0, kKept);
    const auto copy = [&](const PanelChunk &chunk, uint32_t place, bool cuts)
        __attribute__((always_inline)) {
#pragma unroll
      for (int first = 0; first < kPieces && first * kRun < chunks.panel_bytes();
           first += kAtOnce) {
        find_pieces(first, first < kKept ? 0 : kAtOnce);
        const char *from = chunk.first;
        uint32_t to = place;
#pragma unroll 1
        for (int left = panels; left > 0; --left, to += 2 * pitch) {
#pragma unroll
          for (int i = first; i < first + kAtOnce; ++i) {
            stream_16_if(chunk.wants(pieces[i]), whole(to) + i * kRun, pieces[i].source(from),
                         cuts ? chunk.bytes_of(pieces[i]) : 16, source.policy);
          }
          from = address_now(from, gap * packing::kPanelRows, source.stride);
        }
      }
    };
    walk(work, plan, source,
         [&](uint32_t stage, const char *matrix, int first, int begin, int end) {
           const char *panel = address_now(matrix, first * packing::kPanelRows, source.stride);
           // Whole pieces are cheaper, and may reach into the next row.
           const bool may_cut = plan.is_ragged || first + panels * gap >= plan.units;
           int byte = quotient(begin, chunks.panel_bytes()) * chunks.bytes;
           uint32_t place = stage + parity_ * pitch + lane_index() * 16;
#pragma unroll 1
           for (; begin < end; begin += chunks.panel_bytes()) {
             const PanelChunk chunk(chunks, panel, byte, plan.end_byte, plan.is_ragged);
             __any_sync(kAllLanes, may_cut && chunk.is_cut()) ? copy(chunk, place, true)
                                                              : copy(chunk, place, false);
             byte += chunks.bytes;
             place += chunks.panel_bytes();
           }
         });
  }

  // Two lines at a time, which zeros fill.
  __device__ __forceinline__ void load_lines(const Work &work, const PassPlan &plan,
                                             const Source &source) {
    constexpr int kRows = kRun / kStepBytes; // of a run
    const int row = lane_index() / 8;
    const int own_byte = lane_index() % 8 * 16 - plan.first_byte;
    const unsigned row_bytes = plan.end_byte - plan.first_byte;
    const int64_t own = int64_t{row} * source.stride + own_byte;
    const int own_place = parity_ * kLineBytes + row * kStepBytes + (lane_index() % 8 ^ row) * 16;
    const int height = work.height;
    const int pitch = height * kLineBytes;
    const int gap = 2 * packing::kPanelRows >> plan.unit_shift;
    walk(work, plan, source,
         [&](uint32_t stage, const char *matrix, int first, int begin, int end) {
           uint32_t line = stage + own_place;
#pragma unroll 1
           for (unsigned base = begin; base < end; base += 2 * kLineBytes, line += 2 * pitch) {
             const unsigned byte = base / packing::kPanelRows;
             const int bytes[] = {byte + own_byte < row_bytes ? 16 : 0,
                                  byte + kStepBytes + own_byte < row_bytes ? 16 : 0};
             const bool both = base + kLineBytes < end;
             const char *data = matrix + own + byte;
             uint32_t to = line;
#pragma unroll 1
             for (int done = parity_, index = first * packing::kPanelRows; done < height;
                  done += 2, index += gap, to += 2 * kLineBytes) {
#pragma unroll
               for (int run = 0; run < kLineBytes / kRun; ++run) {
                 const char *from = address_now(data, index + run * kRows, source.stride);
                 stream_16_if(true, whole(to ^ run % 2 * 64) + run * kRun, from, bytes[0],
                              source.policy);
                 stream_16_if(both, whole((to + pitch) ^ run % 2 * 64) + run * kRun,
                              from + kStepBytes, bytes[1], source.policy);
               }
             }
           }
         });
  }

  const Params &params_;
  Shared &shared_;
  int parity_;
  StageCursor cursor_;
  unsigned gate_up_end_ = 0; // of its stages
};

} // namespace moekern::cuda::decode
