// An MMA warp of the dequantising decode kernel. Three share a scheduler and are bound by its issue
// slots, so every instruction outside the K loop shows too.
#pragma once

#include "kernels/cuda/experts/activation.cuh"
#include "kernels/cuda/experts/panel_reader.cuh"
#include "kernels/cuda/experts/row_terms.cuh"
#include "kernels/cuda/experts/sm90/decode_dequant/visits.cuh"

#include <bit>

namespace moekern::cuda::sm90 {

class PanelMultiplier {
public:
  __device__ PanelMultiplier(const DequantParams &params, DequantShared &shared, int warp)
      : params_(params), plan_(params.plan), shared_(shared), warp_(warp) {}

  // `await_activations` returns once the activations are ready. All MMA warps call it, for down.
  template <class Wait>
  __device__ __forceinline__ void run(const DequantShare &share, Wait await_activations) {
    const GemmBank &bank = params_.banks[share.part];
    const Pass &pass = bank.passes[share.pass];
    const Weights &weights = bank.weights[matrix_for(share, warp_)];
    if (share.pass == kGateUp) { // at once, or they would queue behind the weights
      copy_rows(share);
    }
    // Half of the lanes bring the rows' factors, and half their biases.
    const bool brings_factors = lane_index() < packing::kPanelRows;
    const Table &terms = brings_factors ? weights.factors : weights.bias;
    const auto dtype = static_cast<DType>(opaque(static_cast<int>(terms.dtype)));
    const bool terms_vary = weights.bias.present() || weights.factors.row_stride != 0;
    // In registers, since a round would otherwise load them again.
    const bool gated = opaque(int{pass.gated}) != 0;
    const bool adjusts = opaque(int{pass.adjusts}) != 0;
    const bool weighs_outputs = opaque(int{pass.weighs_outputs()}) != 0;
    const int steps = opaque(pass.steps);
    const Format format = opaque_format(pass.format);
    const int place = place_in_round(warp_, gated);
    Rounds round(share.units, gated, share.is_long_down(steps));
    Columns columns;
    RawValue term;
    bool has_rows = false;
#pragma unroll 1
    for (; !has_rows || !round.is_over(); round.advance()) {
      const int unit = round.first + place;
      const bool present = place < round.size;
      const bool new_visit = present && unit >= columns.end_unit;
      if (new_visit) {
        columns = find_columns(share, unit);
      }
      if (!has_rows) {
        if (share.pass == kDown) {
          await_activations();
          copy_rows(share);
        }
        wait_for_copies();
        sync_threads(kAmongDequantWarps, kDequantMmaThreads);
        has_rows = true;
      }
      if (!present) {
#pragma unroll 1
        for (int left = round.size > 0 ? steps : 0; left > 0; left -= kKtileSteps) {
          acquire();
          release();
        }
        continue;
      }
      const int row = (unit - columns.first_unit) * packing::kPanelRows;
      if (adjusts && (new_visit || terms_vary)) {
        term = {terms.data, dtype,
                terms.index(columns.expert, row + lane_index() % packing::kPanelRows)};
      }
      float sums[4] = {};
      visit_dequantizer<true, kLossyLayouts>(
          format, params_.f16, [&]<class Dequantizer>(Dequantizer) {
            if constexpr (kIsPacked<Dequantizer>) {
              visit_known_format<Dequantizer>(format, [&](const Format &known) {
                multiply_packed<Dequantizer>(known, steps, columns.tokens, sums);
              });
            } else {
              multiply_unpacked<Dequantizer>(
                  weights, weights.first_scale(columns.expert, pass.first_row + row), steps,
                  columns.tokens, sums);
            }
          });
      if (adjusts) {
        const float absent = brings_factors ? RowTerms().factor : RowTerms().bias;
        adjust(weighs_outputs ? Columns() : columns,
               dtype != DType::none ? term.decode(dtype) : absent, sums);
      }
      if (weighs_outputs) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i] = weigh_output(sums[i], columns.weights[i % 2]);
        }
      }
      if (share.pass == kDown || activate(bank.activator, gated, sums)) {
        store(columns, row, sums);
      }
    }
  }

private:
  // What a lane needs of a visit.
  struct Columns {
    int first_unit = 0, end_unit = 0;
    int expert = 0;
    uint32_t tokens = 0;       // its address for load_matrices at the first step
    uint16_t *outputs[2] = {}; // at its row of the first panel
    float weights[2] = {1.0F, 1.0F};
  };

  __device__ static Format opaque_format(const Format &format) {
    return std::bit_cast<Format>(opaque(std::bit_cast<uint32_t>(format)));
  }

  __device__ const UnitPlan &units_of(const DequantShare &share) const {
    return plan_.parts[share.part].passes[share.pass];
  }

  __device__ uint32_t resident_row(const Pass &pass, int place) const {
    return shared_address(shared_.at(plan_.rows_offset)) + place * resident_pitch(pass.steps);
  }

  // Starts the copies of this warp's part of the rows that the share's visits meet.
  __device__ void copy_rows(const DequantShare &share) const {
    const Pass &pass = params_.banks[share.part].passes[share.pass];
    const Activations input = pass.input;
    const Divider visit_of = units_of(share).visit_of_unit;
    const int first = visit_of(share.units.first);
    const int visits =
        share.units.first < share.units.end ? visit_of(share.units.end - 1) - first + 1 : 0;
    const int end = pass.steps * kStepBytes;
#pragma unroll 1
    for (int place = warp_; place < visits << plan_.visit_shift; place += kDequantMmaWarps) {
      const int route = route_in(params_, shared_, share.part, first + (place >> plan_.visit_shift),
                                 place & (plan_.visit_routes() - 1));
      if (route < 0) {
        continue;
      }
      const char *source =
          input.row(share.pass == kDown ? route : shared_.token_of(share.part, route));
      const uint32_t destination = resident_row(pass, place);
#pragma unroll 1
      for (int byte = lane_index() * 16; byte < end; byte += kWarpSize * 16) {
        copy_16_if(true, destination + byte, source + byte, input.holds(byte) ? 16 : 0);
      }
    }
  }

  __device__ Columns find_columns(const DequantShare &share, int unit) const {
    const GemmBank &bank = params_.banks[share.part];
    const Pass &pass = bank.passes[share.pass];
    const UnitPlan &units = units_of(share);
    const int visit = units.visit_of_unit(unit);
    const int lane = lane_index();
    const int own = route_in(params_, shared_, share.part, visit, lane % kMostVisitRoutes);
    const int column = own >= 0 ? lane % kMostVisitRoutes : 0; // spare ones repeat the first
    const int place =
        ((visit - units.visit_of_unit(share.units.first)) << plan_.visit_shift) + column;
    Columns columns{visit * units.per_visit, (visit + 1) * units.per_visit,
                    shared_.expert_of(share.part, visit),
                    resident_row(pass, place) + lane / 8 * 16};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int route = __shfl_sync(kAllLanes, own, lane % 4 * 2 + i);
      char *row = pass.output.row(route + (share.pass == kDown ? bank.first_output_row : 0));
      columns.outputs[i] =
          route < 0 ? nullptr : reinterpret_cast<uint16_t *>(row) + pass.first_row + lane / 4;
      const float *weights = share.part == kSharedPart ? shared_.shared_weights : shared_.weights;
      columns.weights[i] = pass.weighing != Weighing::none && route >= 0 ? weights[route] : 1.0F;
    }
    return columns;
  }

  __device__ const char *acquire() const {
    shared_.full[cursor_.slot].wait(cursor_.phase);
    return shared_.at(kDequantFixedBytes +
                      (cursor_.slot * kDequantMmaWarps + warp_) * plan_.ktile_pitch);
  }

  __device__ void release() {
    __syncwarp();
    if (lane_index() == 0) {
      shared_.empty[cursor_.slot].arrive();
    }
    cursor_.advance(plan_.stages);
  }

  // Calls `read(ktile, step, left)` before each step of a K tile that starts `left` before the
  // end.
  template <class Dequantizer, class Read>
  __device__ __forceinline__ void multiply(const PanelReader<Dequantizer> &reader, int steps,
                                           uint32_t tokens, float (&sums)[4], Read read) {
    const auto add = [&](const char *ktile, int step, int left) {
      read(ktile, step, left);
      reader.prepare(sums);
      const uint32_t own = tokens + step * kStepBytes;
      const TokenGroup group{{load_matrices(own), load_matrices(own + kStepBytes / 2)}};
#pragma unroll
      for (int slice = 0; slice < packing::kSlices; ++slice) {
        add_slice<Dequantizer::kF16>(sums, reader.dequantize(slice), group[slice]);
      }
    };
    int left = steps;
#pragma unroll 1
    for (; left >= kKtileSteps; left -= kKtileSteps, tokens += kKtileSteps * kStepBytes) {
      const char *ktile = acquire();
#pragma unroll
      for (int step = 0; step < kKtileSteps; ++step) {
        add(ktile, step, left);
      }
      release();
    }
    if (left > 0) {
      const char *ktile = acquire();
#pragma unroll 1
      for (int step = 0; step < left; ++step) {
        add(ktile, step, left);
      }
      release();
    }
    reader.finish(sums);
  }

  template <class Dequantizer>
  __device__ __forceinline__ void multiply_packed(const Format &format, int steps, uint32_t tokens,
                                                  float (&sums)[4]) {
    PanelReader<Dequantizer> reader;
    multiply(reader, steps, tokens, sums, [&](const char *ktile, int step, int) {
      reader.read(format, step, ktile + packing::step_offset(format, step),
                  ktile + packing::step_offset(format, step + 1) - packing::kValueBytes);
    });
  }

  template <class Dequantizer>
  __device__ __forceinline__ void multiply_unpacked(const Weights &weights, int64_t first_scale,
                                                    int steps, uint32_t tokens, float (&sums)[4]) {
    constexpr unsigned kBlockSteps = kScaleBlock / packing::kStepCols;
    PanelReader<Dequantizer> reader;
    float own = 1.0F; // lane l has the scale of block l, of every 32
    multiply(reader, steps, tokens, sums, [&](const char *ktile, int step, int left) {
      const unsigned block = (steps - left + step) / kBlockSteps;
      if (step == 0 && block % kWarpSize == 0 && weights.scales.present()) {
        const int wanted = min(block + lane_index(), (steps - 1) / kBlockSteps);
        own = load_value(weights.scales.data, weights.scales.dtype,
                         first_scale + wanted * weights.scale_col_stride);
      }
      reader.template read<kScaleBlock>(ktile + step / kBlockSteps * kKtileBoxBytes,
                                        step % kBlockSteps, __shfl_sync(kAllLanes, own, block));
    });
  }

  __device__ static void adjust(const Columns &columns, float term, float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int row = lane_index() / 4 + 4 * i;
      const RowTerms terms{__shfl_sync(kAllLanes, term, row),
                           __shfl_sync(kAllLanes, term, packing::kPanelRows + row)};
      sums[i] = terms.adjust(sums[i], columns.weights[0]);
      sums[i + 1] = terms.adjust(sums[i + 1], columns.weights[1]);
    }
  }

  // Returns whether this warp now holds activations: up's warp only passes its sums on.
  __device__ bool activate(const Activator &activator, bool gated, float (&sums)[4]) {
    float4 up = {};
    if (gated) {
      float4 &passed = shared_.ups[rounds_++ % 2][warp_ / 2][lane_index()];
      if (warp_ % 2 == 1) {
        passed = {sums[0], sums[1], sums[2], sums[3]};
      }
      sync_threads(kFirstPairBarrier + warp_ / 2, 2 * kWarpSize);
      if (warp_ % 2 == 1) {
        return false;
      }
      up = passed;
    }
    float ups[] = {up.x, up.y, up.z, up.w};
    activate_values<4>(activator, gated, sums, ups);
    return true;
  }

  __device__ void store(const Columns &columns, int row, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t pair = Half{params_.f16}.pack(sums[i], sums[i + 2]);
      if (columns.outputs[i] != nullptr) {
        columns.outputs[i][row] = static_cast<uint16_t>(pair);
        columns.outputs[i][row + 8] = static_cast<uint16_t>(pair >> 16);
      }
    }
  }

  const DequantParams &params_;
  const DequantPlan &plan_;
  DequantShared &shared_;
  int warp_;
  unsigned rounds_ = 0;
  RingCursor cursor_;
};

} // namespace moekern::cuda::sm90
