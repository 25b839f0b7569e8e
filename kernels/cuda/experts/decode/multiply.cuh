// The loops along K of the decode kernel: a warp's panel by up to four groups of 8 columns. Four
// warps share a scheduler, and with four-bit weights they are bound by its issue slots.
//
// A kernel set says how they keep its own GEMM's bits, by a class with:
//   kColumns        the most of a visit
//   kMainloop       dequantize, expand or blocks: which of those the build has. The last has no
//                   e4m3, and needs only kColumns and kPanelsAtOnce.
//   kCopiesInBulk   whether packed weights come by TMA
//   kConverts       as in Dequantizers
//   kPanelsAtOnce   the warps that multiply e4m3 together
//   kStepsAtOnce    that they take of one group
//   kMakeUp         for their products
//   begin_stage     called before a stage of e4m3
//   multiply_e4m3   a product for each of some steps, from the first of those warps' panels
//   expand          see multiply_expanded
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/decode/shared.cuh"
#include "kernels/cuda/experts/panel_reader.cuh"
#include "kernels/cuda/formats/blocks.cuh"

namespace moekern::cuda::decode {

constexpr int kMostGroups = kMostColumns / kGroup;

// Opaque, so that what follows from it is not kept in registers from round to round.
__device__ inline int own_lane() { return static_cast<int>(opaque(threadIdx.x) % kWarpSize); }

// This lane's address for load_matrices, in a line of a panel. Slice s is at this ^ 32 * s.
__device__ inline unsigned own_piece_of_line() {
  const unsigned lane = own_lane();
  return lane % packing::kPanelRows * kStepBytes + (lane / packing::kPanelRows ^ lane % 8) * 16;
}

// Weights of 16 bits, with the interface of a PanelReader.
template <bool kIsF16> struct PlainReader {
  uint32_t line = 0;

  __device__ Fragment dequantize(int slice) const {
    const uint4 words = load_matrices(line ^ slice * 32);
    return {{words.x, words.y, words.z, words.w}};
  }
  __device__ void prepare(const float *) const {}
  __device__ void finish(const float *) const {}
};

template <class Set> class Multiplier {
public:
  using Sums = float[Set::kColumns / kGroup][4];

  // What all rounds of a work have in common.
  struct Loop {
    Mainloop mainloop;
    Format format;
    bool f16;
    int steps;
    int stage_steps;
    int height;
    int columns;
    const StageShape &stage;
    const Weights &weights; // of this warp's panel
    const Work &work;
    const Plan &plan;
    const Pass &pass;
    int panel; // in its matrix
  };

  __device__ explicit Multiplier(Shared &shared) : shared_(shared) {}

  __device__ int next_stage() const { return static_cast<int>(cursor_.count); }

  // A work's stages go to one of these two. This is for a warp with no part in them.
  __device__ void skip(int end) {
#pragma unroll 1
    for (; next_stage() != end; cursor_.advance()) {
      shared_.allocated[cursor_.slot()].wait(cursor_.phase());
      shared_.empty[cursor_.slot()].arrive_as_warp();
    }
  }

  // For the panel at `place`. With e4m3 input that may be past the last, if others of its warps'
  // are not. It runs one round and leaves the sums; or, if `rounds` is not 0, so many, each
  // followed by store<groups>().
  template <class Store>
  __device__ __forceinline__ void run(const Loop &loop, int place, Sums &sums, int rounds,
                                      Store store) {
    // multiply<groups>() sets up the loop along K, which it hands to `repeat`.
    const auto with_groups = [&](auto multiply) __attribute__((always_inline)) {
      const auto with = [&]<int kGroups>() __attribute__((always_inline)) {
        multiply.template operator()<kGroups>([&](auto round) __attribute__((always_inline)) {
          if constexpr (kGroups > kMostRunningGroups) {
            round();
          } else {
#pragma unroll 1
            do {
              round();
              if (rounds == 0) {
                break;
              }
              store.template operator()<kGroups>();
            } while (--rounds > 0);
          }
        });
      };
      if (Set::kColumns == kGroup || loop.columns <= kGroup) {
        with.template operator()<1>();
      } else if (Set::kColumns == 2 * kGroup || loop.columns <= 2 * kGroup) {
        with.template operator()<std::min(Set::kColumns / kGroup, 2)>();
      } else if constexpr (Set::kColumns > 2 * kGroup) {
        with.template operator()<kMostGroups>();
      }
    };
    if constexpr (Set::kMainloop == Mainloop::blocks) {
      if (loop.mainloop == Mainloop::blocks) {
        return with_groups([&]<int kGroups>(auto repeat) __attribute__((always_inline)) {
          if constexpr (unrolls_blocks(kArchitecture)) {
            multiply_blocks(loop, place, sums, repeat);
          } else {
            multiply_blocks(
                loop, place, sums, [](auto round) __attribute__((always_inline)) { round(); });
          }
        });
      }
    } else if constexpr (Set::kMainloop == Mainloop::expand) {
      if (loop.mainloop == Mainloop::expand) {
        return with_groups([&]<int kGroups>(auto repeat) __attribute__((always_inline)) {
          multiply_expanded<kGroups>(loop, place, sums, repeat);
        });
      }
    } else if (loop.mainloop == Mainloop::dequantize) {
      return visit_dequantizer<Set::kConverts>(
          loop.format,
          loop.f16, [&]<class Dequantizer>(Dequantizer) __attribute__((always_inline)) {
            with_groups([&]<int kGroups>(auto repeat) __attribute__((always_inline)) {
              if constexpr (kIsLossless<Dequantizer>) {
                multiply_lossless<kGroups>(loop, place, sums);
              } else if constexpr (kIsPacked<Dequantizer>) {
                multiply_packed<Dequantizer, kGroups>(loop, place, sums, repeat);
              } else {
                multiply_widened<Dequantizer, kGroups>(loop, place, sums, repeat);
              }
            });
          });
    }
    with_groups([&]<int kGroups>(auto repeat) __attribute__((always_inline)) {
      if constexpr (Set::kMainloop != Mainloop::blocks) {
        if (loop.mainloop == Mainloop::e4m3) {
          return multiply_e4m3<kGroups>(loop, place, sums, repeat);
        }
      }
      if (loop.f16) {
        multiply_plain<true, kGroups>(loop, place, sums, repeat);
      } else {
        multiply_plain<false, kGroups>(loop, place, sums, repeat);
      }
    });
  }

private:
  // Calls use(stage, steps) for each stage of a round.
  template <int kGroups, class Use>
  __device__ __forceinline__ void walk(const Loop &loop, Sums &sums, Use use) {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      sums[i / 4][i % 4] = 0.0F;
    }
    int left = loop.steps;
#pragma unroll 1
    do {
      use(shared_.await_stage(shared_.full, cursor_), min(left, loop.stage_steps));
      shared_.empty[cursor_.slot()].arrive_as_warp();
      cursor_.advance();
    } while ((left -= loop.stage_steps) > 0);
  }

  // This lane's address for load_matrices in a stage's input. Spare columns repeat the last.
  __device__ static unsigned own_tokens(const Loop &loop, unsigned lane, int group) {
    return loop.stage.rows_offset + lane / kGroup * 16 +
           min(group * kGroup + lane % kGroup, loop.columns - 1) * loop.stage.row_pitch;
  }

  // read(reader, stage, first, step) brings step first + step, where `first` is even.
  template <bool kF16, int kGroups, int kUnrolled, class Reader, class Repeat, class Read>
  __device__ __forceinline__ void multiply(const Loop &loop, const Reader &fresh, Sums &sums,
                                           Repeat repeat, Read read) {
    const unsigned lane = own_lane();
    unsigned rows[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      rows[group] = own_tokens(loop, lane, group);
    }
    repeat([&]() __attribute__((always_inline)) {
      Reader reader = fresh;
      walk<kGroups>(
          loop, sums, [&](const char *stage, int steps) __attribute__((always_inline)) {
            const auto add = [&](unsigned first, unsigned step) __attribute__((always_inline)) {
              read(reader, stage, first, step);
              uint4 words[kGroups] = {}; // of two slices
#pragma unroll
              for (int slice = 0; slice < packing::kSlices; ++slice) {
                const Fragment weights = reader.dequantize(slice);
#pragma unroll
                for (int group = 0; group < kGroups; ++group) {
                  if (slice == 0) {
                    reader.prepare(sums[group]);
                  }
                  const uint32_t tokens = shared_address(stage) + rows[group] +
                                          (first + step) * kStepBytes + slice * 32;
                  if constexpr (kGroups == kMostGroups) { // which leave few registers
                    add_slice<kF16>(sums[group], weights, load_two_matrices(tokens));
                  } else {
                    words[group] = slice % 2 == 0 ? load_matrices(tokens) : words[group];
                    const auto [x, y, z, w] = words[group];
                    add_slice<kF16>(sums[group], weights,
                                    slice % 2 == 0 ? uint2{x, y} : uint2{z, w});
                  }
                }
              }
            };
            int first = 0;
            if constexpr (kUnrolled > 1) {
#pragma unroll 1
              for (; first + kUnrolled <= steps; first += kUnrolled) {
#pragma unroll
                for (int step = 0; step < kUnrolled; ++step) {
                  add(first, step);
                }
              }
            }
#pragma unroll 1
            for (int step = 0; first + step < steps; ++step) {
              add(first, step);
            }
          });
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        reader.finish(sums[group]);
      }
    });
  }

  template <bool kF16, int kGroups, class Repeat>
  __device__ __forceinline__ void multiply_plain(const Loop &loop, int place, Sums &sums,
                                                 Repeat repeat) {
    const unsigned own = place * kLineBytes + own_piece_of_line();
    multiply<kF16, kGroups, kGroups == 1 ? 4 : 1>(
        loop, PlainReader<kF16>(), sums, repeat,
        [&](auto &reader, const char *stage, unsigned first, unsigned step) {
          reader.line = shared_address(stage) + own + (first + step) * loop.height * kLineBytes;
        });
  }

  template <class Dequantizer, int kGroups, class Repeat>
  __device__ __forceinline__ void multiply_packed(const Loop &loop, int place, Sums &sums,
                                                  Repeat repeat) {
    constexpr int kUnrolled = kMostGroups / kGroups;
    const unsigned own = place * loop.stage.panel_bytes;
    const auto multiply_as = [&](const Format &format) __attribute__((always_inline)) {
      const unsigned half_pair = packing::step_offset(format, 2) / 2;
      multiply<Dequantizer::kF16, kGroups, kUnrolled>(
          loop, PanelReader<Dequantizer>(), sums, repeat,
          [&](auto &reader, const char *stage, unsigned first, unsigned step) {
            const char *start = stage + own + first * half_pair;
            reader.read(format, step, start + packing::step_offset(format, step),
                        start + packing::step_offset(format, step + 1) - packing::kValueBytes);
          });
    };
    if constexpr (kUnrolled == 1) {
      multiply_as(Dequantizer::known(loop.format));
    } else {
      visit_known_format<Dequantizer>(loop.format, multiply_as);
    }
  }

  // Its rounds never run on.
  template <int kGroups>
  __device__ __forceinline__ void multiply_lossless(const Loop &loop, int place, Sums &sums) {
    PanelReader<Lossless> fresh;
    fresh.use_overflow(
        loop.weights.overflow(shared_.await_expert(loop.plan, loop.work), loop.pass.channels));
    const unsigned own = place * loop.stage.panel_bytes;
    multiply<false, kGroups, 1>(
        loop, fresh, sums, [](auto round) { round(); },
        [&](auto &reader, const char *stage, unsigned, unsigned step) {
          reader.read({}, 0, stage + own + step * packing::kLosslessStepBytes);
        });
  }

  // With so many formats, there are loops for one group of columns only.
  template <class Repeat>
  __device__ __forceinline__ void multiply_blocks(const Loop &loop, int place, Sums &sums,
                                                  Repeat repeat) {
    static_assert(Set::kColumns == kGroup);
    const int expert = uniform(shared_.await_expert(loop.plan, loop.work));
    const Layout layout = loop.format.layout;
    int panel = loop.panel;
    repeat([&]() __attribute__((always_inline)) {
      BlockReader reader(loop.weights, expert, panel * packing::kPanelRows,
                         loop.pass.input.row_bytes / 2, own_lane());
      panel += loop.height;
      visit_blocks(
          layout, [&]<Layout kLayout>() __attribute__((always_inline)) {
            loop.f16 ? walk_blocks<kLayout, true>(loop, place, reader, sums)
                     : walk_blocks<kLayout, false>(loop, place, reader, sums);
          });
    });
  }

  template <Layout kLayout, bool kF16>
  __device__ __forceinline__ void walk_blocks(const Loop &loop, int place, BlockReader reader,
                                              Sums &sums) {
    constexpr Chunks kChunks = chunks_of(kBlocksOf<kLayout>);
    // The steps of a long block share its scales.
    constexpr bool kUnrolls =
        kBlocksOf<kLayout>.cols > packing::kStepCols && unrolls_blocks(kArchitecture);
    const unsigned rows = own_tokens(loop, own_lane(), 0);
    const unsigned own = place * loop.stage.panel_bytes;
    int chunk = 0;
    walk<1>(
        loop, sums, [&](const char *stage, int steps) __attribute__((always_inline)) {
          uint32_t tokens = shared_address(stage) + rows;
          uint32_t weights = shared_address(stage) + own;
#pragma unroll 1
          for (; steps > 0; steps -= kChunks.steps, ++chunk) {
#pragma unroll(kUnrolls ? kChunks.steps : 1)
            for (int step = 0; step < (kUnrolls ? kChunks.steps : min(steps, kChunks.steps));
                 ++step) {
              reader.open<kLayout>(kChunks, chunk,
                                   unrolls_blocks(kArchitecture) ? weights : opaque(weights));
              const StepCodes codes = reader.read<kLayout>(step);
              uint4 words; // of two slices
#pragma unroll
              for (int slice = 0; slice < packing::kSlices; ++slice) {
                const Fragment fragment = codes.dequantize<kF16, kLayout == layouts::kMxfp8>(slice);
                if (slice % 2 == 0) {
                  words = load_matrices(tokens + step * kStepBytes + slice * 32);
                }
                add_slice<kF16>(sums[0], fragment,
                                slice % 2 == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w});
              }
            }
            weights += kChunks.panel_bytes();
            tokens += kChunks.steps * kStepBytes;
          }
        });
  }

  template <class Dequantizer, int kGroups, class Repeat>
  __device__ __forceinline__ void multiply_widened(const Loop &loop, int place, Sums &sums,
                                                   Repeat repeat) {
    const unsigned scales = loop.stage.scales_offset + place * loop.stage_steps * 2;
    multiply<Dequantizer::kF16, kGroups, kGroups == 1 ? 4 : 1>(
        loop, PanelReader<Dequantizer>(), sums, repeat,
        [&](auto &reader, const char *stage, unsigned first, unsigned step) {
          const unsigned line = first / 2 + step / 2;
          reader.template read<kStepBytes>(stage + (line * loop.height + place) * kLineBytes,
                                           step % 2,
                                           reinterpret_cast<const float *>(stage + scales)[line]);
        });
  }

  template <int kGroups, class Repeat>
  __device__ __forceinline__ void multiply_e4m3(const Loop &loop, int place, Sums &sums,
                                                Repeat repeat) {
    constexpr int kAtOnce = kGroups == 1 ? Set::kStepsAtOnce : 1;
    constexpr int kRows = kGroups * kGroup;
    const int operand = uniform(loop.stage.operand_offset);
    const int first = (place & -Set::kPanelsAtOnce) * kLineBytes;
    const int line_bytes = loop.height * kLineBytes;
    const int weight_scales =
        loop.stage.scales_offset + min(place, loop.height - 1) * loop.stage_steps * 4;
    const int input_scales = loop.stage.scales_offset + kInputScales * 4 + (own_lane() & 3) * 8;
    repeat([&]() __attribute__((always_inline)) {
      walk<kGroups>(
          loop, sums, [&](const char *stage, int steps) __attribute__((always_inline)) {
            Set::begin_stage();
#pragma unroll 1
            for (int step = 0; step < steps; step += kAtOnce) {
              float products[kAtOnce][4 * kGroups] = {};
              Set::multiply_e4m3(products, stage + step * line_bytes + first, line_bytes,
                                 stage + operand + step * kRows * kStepBytes);
#pragma unroll
              for (int cell = 0; cell < kAtOnce * kGroups * 4; ++cell) {
                const int i = cell / (4 * kGroups);
                const float2 own = *reinterpret_cast<const float2 *>(
                    stage + input_scales + (step * kRows + cell / 4 * kGroup) * 4);
                const float scale =
                    reinterpret_cast<const float *>(stage + weight_scales)[step + i] * Set::kMakeUp;
                float &sum = sums[cell / 4 % kGroups][cell % 4];
                const float total = promote(sum, products[i][cell % (4 * kGroups)],
                                            cell % 2 == 0 ? own.x : own.y, scale);
                sum = i == 0 || step + i < steps ? total : sum;
              }
            }
          });
    });
  }

  template <int kGroups, class Repeat>
  __device__ __forceinline__ void multiply_expanded(const Loop &loop, int place, Sums &sums,
                                                    Repeat repeat) {
    constexpr int kRows = kGroups * kGroup;
    const int operand = uniform(loop.stage.operand_offset);
    const int own = min(place, loop.height - 1) * loop.stage.panel_bytes;
    const int input_scales = loop.stage.scales_offset + kInputScales * 4 + (own_lane() & 3) * 8;
    const int cols = loop.plan.passes[uniform(loop.work.bank)][uniform(loop.work.pass)].end_byte;
    auto &flat = reinterpret_cast<float(&)[4 * kGroups]>(sums);
    Set::expand(
        loop.format, flat, [&](auto panel) __attribute__((always_inline)) {
          repeat([&]() __attribute__((always_inline)) {
            int col = 0;
            walk<kGroups>(
                loop, sums, [&](const char *stage, int steps) __attribute__((always_inline)) {
                  Set::begin_stage();
#pragma unroll 1
                  for (int step = 0; step < steps; ++step, col += kScaleBlock) {
                    panel.add(stage + own + step * panel.step_bytes(), col == 0,
                              col + packing::kStepCols >= cols,
                              stage + operand + step * kRows * kStepBytes,
                              reinterpret_cast<const float *>(stage + input_scales) + step * kRows);
                  }
                });
            panel.finish();
          });
        });
  }

  Shared &shared_;
  StageCursor cursor_;
};

} // namespace moekern::cuda::decode
