// What src/ hands to a back end: checked arguments, as plain data that device code can take too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moekern {

// The values are those of MOEKERN_DTYPE_*.
enum class DType : int { none = 0, f32 = 1, bf16 = 2, f16 = 3, e4m3 = 4, i32 = 5, i64 = 6 };

constexpr int size_of(DType dtype) {
  switch (dtype) {
  case DType::e4m3:
    return 1;
  case DType::bf16:
  case DType::f16:
    return 2;
  case DType::f32:
  case DType::i32:
    return 4;
  case DType::i64:
    return 8;
  case DType::none:
    break;
  }
  return 0;
}

template <class T> constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T> constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Channels that share an fp8 scale, in weights (both ways) and in activations.
constexpr int kScaleBlock = 128;

// A two-dimensional view. Absent if its dtype is none.
struct Rows {
  void *data = nullptr;
  DType dtype = DType::none;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0; // in elements, at least `cols`

  constexpr bool present() const { return dtype != DType::none; }
  template <class T> constexpr T *row(int64_t index) const {
    return static_cast<T *>(data) + index * stride;
  }
  constexpr Rows slice(int first, int count) const {
    return {present() ? static_cast<char *>(data) + first * stride * size_of(dtype) : nullptr,
            dtype, count, cols, stride};
  }
};

// One [rows, cols] matrix per expert. `scales` is set exactly if the dtype is e4m3.
struct Matrix {
  const void *data = nullptr;
  DType dtype = DType::none;
  int experts = 0;
  int rows = 0;
  int cols = 0;
  int64_t expert_stride = 0; // strides count elements and are never zero
  int64_t row_stride = 0;
  const float *scales = nullptr;
  int64_t scale_expert_stride = 0;
  int64_t scale_row_stride = 0;

  constexpr bool present() const { return dtype != DType::none; }
};

enum class Score : int { softmax = 0, sigmoid = 1 };
enum class GroupRank : int { top2_sum = 0, max = 1 };

// Defaults are filled in. The rules are those of moekern_routing.
struct Routing {
  const float *bias = nullptr;
  int top_k = 0; // 0 in a layer that has no routing
  Score score = Score::softmax;
  int groups = 1;
  int top_groups = 1;
  GroupRank group_rank = GroupRank::top2_sum;
  bool renormalize = true;
  float scale = 1.0F;
};

struct Alignment {
  int32_t *sorted_ids = nullptr;
  int32_t *block_experts = nullptr;
  int32_t *padded_count = nullptr;
  int sorted_length = 0;
  int block_count = 0; // at least ceil(sorted_length / block_size)
  int block_size = 0;
};

struct RouteCall {
  Routing routing;
  Rows logits, ids, weights;
};

struct AlignCall {
  Rows ids;
  int experts = 0;
  Alignment alignment;
};

struct QuantizeCall {
  Rows input, output, scales;
};

struct GemmCall {
  Matrix matrix, up;
  Alignment alignment; // its device values are not checked: they may be anything
  Rows input, input_scales, output, output_scales;
  int routes_per_row = 1;
};

struct CombineCall {
  Rows input, weights, ids, output;
  int experts = 0;
};

struct LayerSpec {
  Matrix gate, up, down;
  Routing routing;
};

// Either `logits`, or `ids` and `weights`, are present. `output` may be `input`.
struct LayerCall {
  Rows input, output, logits, ids, weights;

  constexpr int top_k(const Routing &routing) const {
    return logits.present() ? routing.top_k : ids.cols;
  }
  constexpr LayerCall slice(int first, int count) const {
    return {input.slice(first, count), output.slice(first, count), logits.slice(first, count),
            ids.slice(first, count), weights.slice(first, count)};
  }
};

} // namespace moekern
