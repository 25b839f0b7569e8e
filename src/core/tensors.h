// Checks the tensors of one call, each alone and against the others.
#pragma once

#include "kernels/backend.h"
#include "src/core/fields.h"
#include "src/core/footprint.h"

#include <span>

namespace moekern {

using Shape = std::initializer_list<Range>;

struct Use {
  Access access = Access::read;
  bool wide = false;
  bool half = wide; // if it has 16 bits, then of the dtype of the call's other such tensors
  size_t most_alignment = SIZE_MAX; // that being wide may ask for
};
constexpr Use kDescribe{Access::none};
constexpr Use kReadHalf{.access = Access::read, .half = true};
constexpr Use kWriteHalf{.access = Access::write, .half = true};
constexpr Use kRead{Access::read, false};
constexpr Use kReadWide{Access::read, true};
constexpr Use kWrite{Access::write, false};
constexpr Use kWriteWide{Access::write, true};

// A checked tensor of rank one to three. No stride is zero, and that of a dimension of size one is
// a multiple of 16 bytes, whatever the caller gave. u32 has become i32, and i8 u8.
struct Tensor {
  void *data = nullptr;
  DType dtype = DType::none;
  std::array<int, 3> shape{};
  std::array<int64_t, 3> strides{};
};

constexpr Table table_of(const Tensor &stack) {
  return {stack.data, stack.dtype, stack.strides[0], stack.strides[1]};
}

constexpr bool present(const moekern_tensor &view) { return view.dtype != MOEKERN_DTYPE_NONE; }

// `reason` completes "but must be absent ...".
inline void check_absent(const moekern_tensor &view, const Name &name, const char *reason) {
  if (present(view)) {
    refuse({name, " is given (dtype ", view.dtype, "), but must be absent ", reason});
  }
}

// `reason` completes "but the tensor is required ...".
inline void check_present(const moekern_tensor &view, const Name &name, const char *reason) {
  if (!present(view)) {
    refuse({name / "dtype", " is 0 (absent), but the tensor is required ", reason});
  }
}

std::string text_of(DTypes dtypes);
void check_dtype(const moekern_tensor &view, const Name &name, DTypes dtypes);
void check_rank(const moekern_tensor &view, const Name &name, size_t rank);
void check_side(const moekern_tensor &view, const Name &name, int dim, const Range &side);
void check_shape(const moekern_tensor &view, const Name &name, Shape shape);

// Refuses `data` unless it is aligned to `alignment` bytes and in the back end's memory space.
void check_address(const Backend &backend, const void *data, const Name &name, size_t alignment);

// Queries look at neither `data` nor strides.
enum class Reading { everything, shapes_only };

// Whether a tensor with a slice for each expert has the experts' dimension.
enum class Stacking { stacked, single };

class TensorChecker {
public:
  explicit TensorChecker(const Backend &backend, Reading reading = Reading::everything)
      : backend_(backend), reading_(reading) {}
  // For a call that also touches `base`, which must outlive the checker.
  TensorChecker(const Backend &backend, const Footprint &base)
      : backend_(backend), reading_(Reading::everything), footprint_(&base) {}

  Tensor tensor(const moekern_tensor &view, const Name &name, DTypes dtypes, Shape shape, Use use) {
    return check(view, name, dtypes, shape, use);
  }
  // `shape` begins with the experts, and so does the result, even if `view` leaves them out.
  Tensor stack(const moekern_tensor &view, const Name &name, DTypes dtypes, Stacking stacking,
               Shape shape, Use use);
  // Wide u8 [experts, bytes] or [bytes], whose shape is checked, as [experts, pieces, piece_bytes].
  // Unlike an expert's bytes, each of those fits in an int.
  Tensor pieces(const moekern_tensor &view, const Name &name, int piece_bytes, Access access);
  Rows rows(const moekern_tensor &view, const Name &name, DTypes dtypes, const Range &rows,
            const Range &cols, Use use);
  // A tensor of rank one, as one column.
  Rows column(const moekern_tensor &view, const Name &name, DTypes dtypes, const Range &length,
              Use use);
  // An f32 vector that is read, or null if it is absent.
  const float *optional_floats(const moekern_tensor &view, const Name &name, const Range &length);
  // Refuses f32 weights or activations on a back end that has no kernels for them.
  void check_supported(const moekern_tensor &view, const Name &name) const;
  // Likewise for a pair of expert weights and activations.
  void check_supported(const Matrix &matrix, const Name &name, ActivationType input) const;

  Reading reading() const { return reading_; }
  Footprint &footprint() { return footprint_; }
  // The dtype of the half tensors so far, or none.
  DType half() const { return half_; }

private:
  Tensor check(const moekern_tensor &view, const Name &name, DTypes dtypes,
               std::span<const Range> shape, Use use);
  void adopt_half(DType dtype, const Name &name);

  const Backend &backend_;
  Reading reading_;
  Footprint footprint_;
  DType half_ = DType::none;
  Name first_half_;
};

} // namespace moekern
