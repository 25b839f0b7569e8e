// The K loops of the grouped GEMM for dequantised weights. Only the MMA's rows can come from
// registers, so every tile is narrow, and a warp holds the same rows as in multiply_narrow.
#pragma once

#include "kernels/cuda/experts/panel_reader.cuh"
#include "kernels/cuda/experts/sm90/gemm/multiply.cuh"

namespace moekern::cuda::sm90 {

template <class Dequantizer, int kRoutes> class DequantTile {
public:
  __device__ DequantTile(StageReader &reader, const Pass &pass, bool gate_up, int warp)
      : reader_(reader), format_(Dequantizer::known(pass.format)), steps_(uniform(pass.steps)),
        first_panel_(gate_up ? warp : warp / 4 * kBoxPanels + warp % 4),
        panel_gap_(gate_up ? kBoxPanels : kBoxPanels / 2) {}

  __device__ void use_overflow(const GemmBank &bank, const Work &work) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Weights &weights = bank.weights[matrix_of(work, i)];
      panels_[i].use_overflow(weights.overflow(work.expert, bank.passes[work.pass].channels));
    }
  }

  __device__ __forceinline__ void multiply(int routes, float (&sums)[2][kRoutes / 2]) {
    if constexpr (kRoutes == kTileRoutes && kIsLossless<Dequantizer>) {
      multiply_lossless(sums);
    } else if constexpr (kRoutes > kRouteStep) {
      multiply_in_groups(sums);
    } else if (routes <= kRoutes / 2) {
      multiply_in_warps<1>(sums);
    } else {
      multiply_in_warps<2>(sums);
    }
    panels_[0].finish(sums[0]);
    panels_[1].finish(sums[1]);
  }

private:
  static constexpr bool kPacked = kIsPacked<Dequantizer>;

  // Reads each step's weights, and calls `add` with its tokens' offset in the ring.
  template <int kUnrolled, class Add>
  __device__ __forceinline__ void walk(const Format &format, Add add) {
    constexpr StageShape kShape = dequant_stage(Dequantizer::known({}).layout, kRoutes);
    constexpr int kAtOnce = kUnrolled < kShape.steps ? kUnrolled : kShape.steps;
    const int panel_bytes = panel_step_bytes(format);
#pragma unroll 1
    for (int start = 0; start < steps_; start += kShape.steps) {
      const int slot = reader_.acquire();
      const char *first = reader_.shared.stages[slot].weights[0] + first_panel_ * panel_bytes;
      unsigned tokens = slot * sizeof(Stage) + kShape.tokens_offset();
#pragma unroll 1
      for (int done = 0; done < kShape.steps; done += kAtOnce) {
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) {
          read(format, kAtOnce % 2 == 0 ? step : start + done, slot, first);
          add(tokens);
          first += 2 * kBoxPanels * panel_bytes;
          tokens += kShape.step_bytes();
        }
      }
      reader_.release(slot, start + kShape.steps < steps_);
    }
  }

  __device__ __forceinline__ void read(const Format &format, int step, int slot,
                                       const char *first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char *panel = first + i * panel_gap_ * panel_step_bytes(format);
      if constexpr (kPacked) {
        panels_[i].read(format, step, panel, panel + packing::record_bytes(format));
      } else {
        const int box = (first_panel_ + i * panel_gap_) / kBoxPanels;
        panels_[i].template read<packing::kStepCols>(panel, 0,
                                                     reader_.shared.scales[slot].weights[box]);
      }
    }
  }

  template <int kGroups>
  __device__ __forceinline__ void multiply_in_warps(float (&sums)[2][kRoutes / 2]) {
    const unsigned lane = opaque(threadIdx.x) % kWarpSize;
    const uint32_t own = shared_address(reader_.shared.stages) + swizzled(lane % 8, lane / 8);
    float parts[2][kGroups][4] = {};
    const auto add = [&](unsigned tokens) {
      TokenGroup groups[kGroups];
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        groups[i / 2].halves[i % 2] = load_matrices((own ^ i % 2 * 64) + tokens + i / 2 * 1024);
        panels_[i % 2].prepare(parts[i % 2][i / 2]);
      }
#pragma unroll
      for (int i = 0; i < 2 * packing::kSlices; ++i) {
        const Fragment weights = panels_[i % 2].dequantize(i / 2);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          add_slice<Dequantizer::kF16>(parts[i % 2][group], weights, groups[group][i / 2]);
        }
      }
    };
    visit_known_format<Dequantizer>(
        format_, [&](const Format &format) { walk<kPacked ? 4 / kGroups : 1>(format, add); });
#pragma unroll
    for (int i = 0; i < 2 * kGroups * 4; ++i) {
      sums[i % 2][i / 2] = parts[i % 2][i / 8][i / 2 % 4];
    }
  }

  __device__ __forceinline__ void multiply_in_groups(float (&sums)[2][kRoutes / 2]) {
    walk<1>(format_, [&](unsigned tokens) {
      const Operand columns = Operand(reader_.shared.stages) + tokens;
      add_panel(0, columns, sums[0]);
      add_panel(1, columns, sums[1]);
      wait_for_mmas<0>();
      pin(sums[0]);
      pin(sums[1]);
    });
  }

  // Each panel is restored while the tensor cores have the one before, from step to step too. That
  // holds a stage for longer, which lower tiles cannot afford: they are bound by memory.
  __device__ __forceinline__ void multiply_lossless(float (&sums)[2][kRoutes / 2]) {
    constexpr int kPanelBytes = packing::kLosslessStepBytes;
    int last = -1;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const int slot = reader_.acquire();
      const char *first = reader_.shared.stages[slot].weights[0] + first_panel_ * kPanelBytes;
      const Operand columns = reader_.tokens(slot);
      panels_[0].read(format_, 0, first);
      add_panel(0, columns, sums[0]);
      if (step > 0) {
        reader_.release(last);
      }
      panels_[1].read(format_, 0, first + panel_gap_ * kPanelBytes);
      add_panel(1, columns, sums[1]);
      last = slot;
    }
    wait_for_mmas<0>();
    pin(sums[0]);
    pin(sums[1]);
  }

  // Some slices are dequantised while the tensor cores have those before. The last are left to run.
  __device__ __forceinline__ void add_panel(int panel, const Operand &columns,
                                            float (&sums)[kRoutes / 2]) {
    constexpr int kAtOnce =
        kRoutes < kTileRoutes || kIsLossless<Dequantizer> ? 4 : 2; // as registers allow
#pragma unroll
    for (int first = 0; first < packing::kSlices; first += kAtOnce) {
      Fragment fragments[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        fragments[i] = panels_[panel].dequantize(first + i);
      }
      if (first == 0) {
        panels_[panel].prepare(sums);
      }
      pin(sums);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        mma_held<Dequantizer::kF16 ? DType::f16 : DType::bf16>(
            sums, fragments[i].pairs, (columns + (first + i) * kMmaBytes).descriptor(), 1);
      }
      commit_mmas();
      wait_for_mmas<1>();
    }
  }

  StageReader &reader_;
  Format format_;
  int steps_;
  int first_panel_;
  int panel_gap_;
  PanelReader<Dequantizer> panels_[2];
};

template <int kCount>
__device__ __forceinline__ void multiply_dequantized(StageReader &reader, const GemmBank &bank,
                                                     const Work &work, bool f16, int warp,
                                                     float (&sums)[2][kCount]) {
  const Pass &pass = bank.passes[work.pass];
  visit_dequantizer<true>(pass.format, f16, [&]<class Dequantizer>(Dequantizer) {
    DequantTile<Dequantizer, 2 * kCount> tile(reader, pass, work.pass == kGateUp, warp);
    if constexpr (kIsLossless<Dequantizer>) {
      tile.use_overflow(bank, work);
    }
    tile.multiply(work.count, sums);
  });
}

} // namespace moekern::cuda::sm90
