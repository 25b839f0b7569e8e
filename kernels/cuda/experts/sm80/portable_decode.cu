// The portable build of the decode kernel.
#include "kernels/cuda/experts/decode/kernel.cuh"
#include "kernels/cuda/experts/sm80/operands.cuh"
#include "kernels/cuda/experts/sm80/plan.h"

namespace moekern::cuda::sm80 {
namespace {

struct PortableSums {
  static constexpr int kColumns = decode_room(0).columns;
  static constexpr Mainloop kMainloop = Mainloop::dequantize;
  static constexpr bool kCopiesInBulk = false;
  static constexpr bool kConverts = false;
  static constexpr int kPanelsAtOnce = 1;
  static constexpr int kStepsAtOnce = decode_room(0).steps_at_once;
  static constexpr float kMakeUp = E4m3Operands::kMakeUp;

  __device__ static void begin_stage() {}

  template <int kCount>
  __device__ __forceinline__ static void multiply_e4m3(float (&products)[1][kCount],
                                                       const char *weights, int /*line_bytes*/,
                                                       const char *input) {
    constexpr int kGroups = kCount / 4;
    const unsigned lane = decode::own_lane();
    const uint32_t line = shared_address(weights) + decode::own_piece_of_line();
    const uint32_t rows =
        shared_address(input) + lane % 8 * kStepBytes + (lane / 8 % 2 ^ lane % 8) * 16;
    constexpr int kUnrolled = kGroups == 1 ? 4 : 1; // as registers allow
#pragma unroll kUnrolled
    for (unsigned slice = 0; slice < 4; ++slice) {
      const uint4 words = load_matrices(line ^ slice * 32);
      const auto upper = E4m3Operands::weights({words.x, words.z});
      const auto lower = E4m3Operands::weights({words.y, words.w});
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint2 columns = load_two_matrices((rows ^ slice * 32) + group * 1024);
        E4m3Operands::multiply(reinterpret_cast<float(&)[4]>(products[0][4 * group]), upper, lower,
                               E4m3Operands::tokens(columns));
      }
    }
  }
};

} // namespace

decode::Build decode_build() { return decode::decode<PortableSums>; }

} // namespace moekern::cuda::sm80
