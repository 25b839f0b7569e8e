// An MMA warp of the decode kernel: it multiplies its panel of each round, and stores the result.
#pragma once

#include "kernels/cuda/experts/activation.cuh"
#include "kernels/cuda/experts/decode/multiply.cuh"
#include "kernels/cuda/experts/row_terms.cuh"

namespace moekern::cuda::decode {

template <class Set> class PanelWorker {
public:
  __device__ PanelWorker(const Params &params, Shared &shared, int warp)
      : params_(params), shared_(shared), multiplier_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    WorkReader works(shared_);
    works.for_each([&](const Work &work, int bank, int pass) __attribute__((always_inline)) {
      const bool grouped = params_.plan.passes[bank][pass].quantized();
      if ((place_in(work) & (grouped ? -Set::kPanelsAtOnce : -1)) >= uniform(work.height)) {
        multiplier_.skip(uniform(work.end_stage));
        return;
      }
#pragma unroll 1
      do {
        RawValue terms;
        Sums sums = {};
        multiply(visit_of(works.slot(), multiplier_.next_stage()), terms, sums);
        const WorkSlot &slot = works.slot();
        if (uniform(slot.work.running_on) == 0 && place_in(slot.work) < uniform(slot.work.height)) {
          finish(visit_of(slot, multiplier_.next_stage() - 1), terms, sums);
        }
      } while (multiplier_.next_stage() != uniform(works.slot().work.end_stage));
    });
  }

private:
  using Sums = typename Multiplier<Set>::Sums;

  // Looked up anew after the loop along K, which needs the registers.
  struct Visit {
    const Work &work;
    const uint16_t *routes;
    const GemmBank &bank;
    const Pass &pass;
    int kind;
    int place;
    int panel; // in its matrix
  };

  // The column of this lane's number.
  struct Column {
    float weight;
    int offset; // of its row of output, in bytes; negative if it is spare
  };

  __device__ int place_in(const Work &work) const {
    return (warp_ - uniform(work.first_warp)) & (kMmaWarps - 1);
  }

  // For the round that has `stage`.
  __device__ Visit visit_of(const WorkSlot &slot, int stage) const {
    const Work &work = slot.work;
    const GemmBank &bank = params_.banks[uniform(work.bank)];
    const int kind = uniform(work.pass);
    const int place = place_in(work);
    const int round = quotient(stage - work.first_stage, work.stages);
    const int panel = work.first_panel + round * work.height + min(place, work.height - 1);
    return {work,
            slot.routes,
            bank,
            bank.passes[kind],
            kind,
            place,
            panel >> int{bank.passes[kind].gated}};
  }

  // A work that runs on is done whole, with its stores.
  __device__ __forceinline__ void multiply(const Visit &visit, RawValue &terms, Sums &sums) {
    const Work &work = visit.work;
    const Pass &pass = visit.pass;
    const auto expert = [&] { return shared_.await_expert(params_.plan, work); };
    const typename Multiplier<Set>::Loop loop{pass.mainloop,
                                              pass.format,
                                              params_.f16,
                                              pass.steps,
                                              uniform(work.stage.steps),
                                              uniform(work.height),
                                              uniform(work.columns),
                                              work.stage,
                                              visit.bank.weights[matrix_of(visit.kind, warp_)],
                                              work,
                                              params_.plan,
                                              pass,
                                              visit.panel};
    const int place = visit.place;
    int panel = visit.panel;
    Column column{};
    if (uniform(work.running_on) > 0) {
      const Table &factors = visit.bank.weights[kDownMatrix].factors;
      const int64_t index = factors.index(expert(), 0);
      terms.bits = factors.present() ? static_cast<const uint32_t *>(factors.data)[index]
                                     : __float_as_uint(1.0F);
      column = own_column(visit);
    } else if (pass.adjusts) {
      const Table &table = own_terms(visit);
      terms = {table.data, table.dtype,
               table.index(expert(), panel * packing::kPanelRows + (own_lane() & 15))};
    }
    multiplier_.run(
        loop, place, sums,
        uniform(work.running_on), [&]<int kGroups>() __attribute__((always_inline)) {
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
#pragma unroll
            for (float &sum : sums[group]) {
              sum = __fmul_rn(sum, __uint_as_float(terms.bits));
            }
            store_output(params_.outputs.start_of(0), column, group * kGroup, panel, sums[group]);
          }
          panel += loop.height;
        });
  }

  // Half of the lanes bring the rows' factors, and half their biases.
  __device__ const Table &own_terms(const Visit &visit) const {
    const Weights &weights = visit.bank.weights[matrix_of(visit.kind, warp_)];
    return own_lane() < packing::kPanelRows ? weights.factors : weights.bias;
  }

  __device__ Column own_column(const Visit &visit) const {
    shared_.prepared.wait(0);
    shared_.weighed.wait(0);
    const int lane = own_lane();
    const int row = (visit.kind == kDown ? visit.bank.first_output_row : 0) + visit.routes[lane];
    const Activations &output = visit.pass.output;
    const int last = visit.place < visit.work.height ? visit.work.columns - 1 : -1;
    return {visit.pass.weighing != Weighing::none ? shared_.weights(params_.plan)[row] : 1.0F,
            (row * output.stride + output.first_byte) | (last - lane) >> 31};
  }

  // Of the column that sum `index` of this lane is in.
  __device__ static float weight_of(const Column &column, int first, int index) {
    return __shfl_sync(kAllLanes, column.weight, first + (own_lane() & 3) * 2 + index % 2);
  }

  __device__ __forceinline__ void finish(const Visit &visit, const RawValue &raw, Sums &sums) {
    const int panel = visit.panel;
    const Pass &pass = visit.pass;
    float term = own_lane() < packing::kPanelRows ? RowTerms().factor : RowTerms().bias;
    if (pass.adjusts) {
      const Table &table = own_terms(visit);
      term = table.present() ? raw.decode(table.dtype) : term;
    }
    const Column column = own_column(visit);
    auto *output = reinterpret_cast<std::byte *>(pass.output.data);
#pragma unroll 1
    for (int first = 0;;) {
      float(&values)[4] = sums[0];
      if (pass.adjusts) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const int row = own_lane() / 4U + 4 * i;
          const RowTerms terms{__shfl_sync(kAllLanes, term, row),
                               __shfl_sync(kAllLanes, term, packing::kPanelRows + row)};
          values[i] =
              terms.adjust(values[i], visit.kind == kDown ? 1.0F : weight_of(column, first, 0));
          values[i + 1] =
              terms.adjust(values[i + 1], visit.kind == kDown ? 1.0F : weight_of(column, first, 1));
        }
      }
      if (visit.kind == kDown) {
        store_output(output, column, first, panel, values);
      } else if (activate(visit.bank.activator, pass.gated, values)) {
        if (const Mainloop down = visit.bank.passes[kDown].mainloop;
            down == Mainloop::e4m3 ||
            (Set::kMainloop == Mainloop::expand && down == Mainloop::expand)) {
          store_floats(output, column, first, panel, values);
        } else {
          store_halves(output, column, first, panel, values);
        }
      }
      if ((first += kGroup) >= uniform(visit.work.columns)) {
        break;
      }
#pragma unroll
      for (int i = 0; i < 4 * (Set::kColumns / kGroup - 1); ++i) {
        sums[i / 4][i % 4] = sums[i / 4 + 1][i % 4];
      }
    }
  }

  // Returns whether this warp now holds activations: up's warp only passes its sums on.
  __device__ bool activate(const Activator &activator, bool gated, float (&sums)[4]) {
    float4 up = {};
    if (gated) {
      const int pair = warp_ >> 1;
      const bool passes = (warp_ & 1) != 0;
      float4 &passed = shared_.ups[pair][own_lane()];
      if (passes) {
        passed = {sums[0], sums[1], sums[2], sums[3]};
      }
      sync_threads(kFirstPairBarrier + pair, 2 * kWarpSize);
      up = passed;
      sync_threads(kFirstPairBarrier + pair, 2 * kWarpSize);
      if (passes) {
        return false;
      }
    }
    float ups[] = {up.x, up.y, up.z, up.w};
    activate_values<4>(activator, gated, sums, ups);
    return true;
  }

  // These store the group of columns from `first`.
  __device__ void store_output(std::byte *output, const Column &column, int first, int panel,
                               float (&sums)[4]) const {
    const float weights[] = {weight_of(column, first, 0), weight_of(column, first, 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = weigh_output(sums[i], weights[i % 2]);
    }
    store_halves(output, column, first, panel, sums);
  }

  // Four lanes store a column's 32 bytes at once.
  __device__ void store_halves(std::byte *output, const Column &column, int first, int panel,
                               const float (&sums)[4]) const {
    const Half half{params_.f16};
    const unsigned lane = own_lane();
    const int offset = __shfl_sync(kAllLanes, column.offset, first + lane / 4);
    const uint32_t upper = transpose_matrix(half.pack(sums[0], sums[1]));
    const uint32_t lower = transpose_matrix(half.pack(sums[2], sums[3]));
    const bool odd = lane % 2 != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
    const unsigned row = panel * packing::kPanelRows + lane % 2 * 8 + (lane & 2) * 2;
    publish_if(offset >= 0, output + (offset + row * 2),
               odd ? uint2{other, lower} : uint2{upper, other});
  }

  __device__ static void store_floats(std::byte *output, const Column &column, int first, int panel,
                                      const float (&sums)[4]) {
    const unsigned lane = own_lane();
    const unsigned row = panel * packing::kPanelRows + lane / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int offset = __shfl_sync(kAllLanes, column.offset, first + lane % 4 * 2 + i);
      publish_if(offset >= 0, output + (offset + row * 4), __float_as_uint(sums[i]));
      publish_if(offset >= 0, output + (offset + row * 4) + 32, __float_as_uint(sums[i + 2]));
    }
  }

  const Params &params_;
  Shared &shared_;
  Multiplier<Set> multiplier_;
  int warp_;
};

} // namespace moekern::cuda::decode
