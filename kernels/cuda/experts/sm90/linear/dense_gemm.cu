// Hopper's dense GEMM for many tokens. One or two warp groups multiply a tile of 64 or 128 tokens
// by 32 to 192 rows of weights, which a further one loads by TMA into a ring of stages. e4m3 is
// widened to f16, since its own wgmma sums with fewer bits than fp32; yet another warp group does
// that for the weights. Sums are added in the order of linear/plan.h.
#include "kernels/cuda/experts/sm90/linear/linear.h"
#include "kernels/cuda/experts/sm90/linear/load.cuh"
#include "kernels/cuda/experts/sm90/linear/multiply.cuh"

#include <utility>

namespace moekern::cuda::sm90 {
namespace {

constexpr int kLoadingRegisters = 32;
constexpr int kWideningRegisters = 48;

// What the other warp groups leave.
template <class Block> constexpr int multiplying_registers(int resident) {
  constexpr int kSmRegisters = 64 * 1024;
  constexpr int kGroups = Block::kThreads / kWarpGroupSize;
  const int all = kSmRegisters / resident / Block::kThreads / 8 * 8 * kGroups;
  const int others = kLoadingRegisters + (Block::kWidens ? kWideningRegisters : 0);
  return std::min((all - others) / (Block::kTokens / kMmaRows) / 8 * 8, 232);
}

template <DType kType, int kIndex>
__global__ void __launch_bounds__(LinearBlock<kType, kIndex>::kThreads,
                                  kLinearVariants[kIndex].most_resident())
    dense_gemm(const __grid_constant__ LinearParams params) {
  using Block = LinearBlock<kType, kIndex>;
  constexpr int kResident = kLinearVariants[kIndex].most_resident();
  constexpr int kMmaRegisters = multiplying_registers<Block>(kResident);
  constexpr bool kTrades = Block::kThreads * kResident > 2 * kWarpGroupSize;
  extern __shared__ char linear_memory[];
  __shared__ LinearBarriers barriers;
  allow_next_kernel();
  const Block block(params, barriers, linear_memory);
  if (block.warp == 0) {
    block.init_barriers();
  } else if (block.warp == 1 && lane_index() < 3) {
    prefetch_map(params.maps[lane_index()]);
  }
  warm_up<Block::kThreads>(params);
  __syncthreads();
  if (params.plan.cluster.size() > 1) {
    meet_cluster(); // the others' barriers are ready too
  }
  if (block.warp < Block::kMmaWarps) {
    if constexpr (kTrades) {
      grow_registers<kMmaRegisters>();
    }
    wait_for_previous_kernel();
    LinearMultiplier<Block>(block).run();
  } else if (!Block::kWidens || block.warp < Block::kMmaWarps + Block::kGroupWarps) {
    if constexpr (kTrades) {
      shrink_registers<kLoadingRegisters>();
    }
    if (lane_index() == 0) {
      load_boxes(block);
    }
  } else if constexpr (Block::kWidens) {
    shrink_registers<kWideningRegisters>();
    widen_weights(block);
  }
}

struct LinearKernel {
  void (*function)(LinearParams);
  int threads;
};

template <DType kType, int kIndex> LinearKernel describe() {
  if constexpr (kLinearVariants[kIndex].takes(kType)) {
    return {dense_gemm<kType, kIndex>, LinearBlock<kType, kIndex>::kThreads};
  } else {
    return {};
  }
}

template <size_t... kIndex> auto describe_all(DType type, std::index_sequence<kIndex...>) {
  return type == DType::e4m3  ? std::array{describe<DType::e4m3, kIndex>()...}
         : type == DType::f16 ? std::array{describe<DType::f16, kIndex>()...}
                              : std::array{describe<DType::bf16, kIndex>()...};
}

// One for each of kLinearVariants, with no function if that does not take the type.
auto kernels_for(DType type) {
  return describe_all(type, std::make_index_sequence<kLinearVariants.size()>());
}

} // namespace

void load_linear_kernels(Kernels &kernels) {
  for (const DType type : {DType::bf16, DType::f16, DType::e4m3}) {
    for (const LinearKernel &kernel : kernels_for(type)) {
      if (kernel.function != nullptr) {
        kernels.load(kernel.function, kLinearSharedBytes);
      }
    }
  }
}

void launch_linear(const LinearCall &call, const LinearPlan &plan, const Device &device,
                   const Stream &stream) {
  const DType type = call.input.dtype;
  const LinearVariant &variant = kLinearVariants.at(plan.variant);
  const auto map = [&](const void *data, int rows, int64_t stride, int box_rows) {
    const int64_t stride_bytes = stride * size_of(type);
    return device.map(data, {{call.input.row_bytes(), 1, linear_step_bytes(type)},
                             {rows, stride_bytes, box_rows},
                             {1, stride_bytes, 1}});
  };
  const auto map_of = [&](const Matrix &matrix) {
    return map(matrix.data, matrix.rows, matrix.row_stride, variant.rows / 2);
  };
  LinearParams params{call,
                      Activator(call.activation),
                      plan,
                      {map(call.input.data, call.input.rows, call.input.stride, variant.tokens / 2),
                       map_of(call.matrix)}};
  params.maps[2] = call.up.present() ? map_of(call.up) : params.maps[1];
  const LinearKernel kernel = kernels_for(type).at(plan.variant);
  launch(kernel.function,
         {.blocks = plan.blocks,
          .threads = kernel.threads,
          .shared_bytes = static_cast<size_t>(plan.shared_bytes),
          .cluster = plan.cluster.size()},
         stream, params);
}

} // namespace moekern::cuda::sm90
