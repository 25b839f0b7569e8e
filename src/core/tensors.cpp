#include "src/core/tensors.h"

#include "kernels/formats/table.h"

#include <algorithm>

namespace moekern {
namespace {

constexpr int kStrideAlignment = 16; // bytes, for strides that the library chooses

DType dtype_of(const moekern_tensor &view) {
  const auto dtype = static_cast<DType>(view.dtype);
  return dtype == kU32 ? DType::i32 : dtype == kI8 ? DType::u8 : dtype;
}

// The stride of a dimension of size one, given that of a dense array of what follows it.
int64_t lone_stride(int64_t packed, DType dtype) {
  return round_up<int64_t>(packed, kStrideAlignment / size_of(dtype));
}

bool is_dense(const moekern_tensor &view) {
  return std::count(view.strides, view.strides + view.rank, 0) == view.rank;
}

void check_sides(const moekern_tensor &view, const Name &name, std::span<const Range> shape) {
  check_rank(view, name, shape.size());
  for (int dim = 0; dim < view.rank; ++dim) {
    check_side(view, name, dim, shape[dim]);
  }
}

// `span` is that of the dimensions after `dim`, in elements.
void check_stride(const moekern_tensor &view, const Name &name, int dim, size_t span,
                  size_t alignment) {
  const size_t stride = view.strides[dim];
  const size_t element = size_of(dtype_of(view));
  const auto broken = [&](const Phrase &rule, const Phrase &bound, const Phrase &unit) {
    refuse({name, ".strides[", dim, "] is ", stride, ", but must ", rule, bound, unit});
  };
  if (dim == view.rank - 1) {
    if (stride != 1) {
      broken("be ", 1, " in the last dimension");
    }
    return;
  }
  if (stride < span) {
    broken("be at least ", span, ", the span of the dimensions after it");
  }
  if (stride > kLargestSpan / element / view.shape[dim]) {
    broken("let its ", view.shape[dim], " steps fit in the address space");
  }
  if (stride * element % alignment != 0) {
    broken("be a multiple of ", alignment / element, " elements, as the tensor is a wide one");
  }
}

// Fills in the strides of `tensor` from those of `view`, or as dense ones if `dense`.
void resolve_strides(Tensor &tensor, const moekern_tensor &view, const Name &name, bool dense,
                     size_t alignment) {
  int64_t span = 1;
  int64_t packed = 1; // the stride of a dense array of what follows this dimension
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    const int64_t size = std::max(tensor.shape[dim], 1);
    int64_t stride = packed;
    if (size == 1 && dim != view.rank - 1) {
      stride = lone_stride(packed, tensor.dtype);
    } else if (size > 1 && !dense) {
      check_stride(view, name, dim, span, alignment);
      stride = static_cast<int64_t>(view.strides[dim]);
    }
    tensor.strides[dim] = stride;
    span += (size - 1) * stride;
    packed = size == 1 ? packed : size * stride;
  }
}

void check_wide_strides(const Tensor &tensor, int rank, const Name &name, const BackendInfo &info) {
  for (int dim = 0; dim < rank - 1; ++dim) {
    const size_t limit = (dim == rank - 2 ? info.wide_row_stride_limit : info.wide_stride_limit) /
                         size_of(tensor.dtype);
    if (std::cmp_greater_equal(tensor.strides[dim], limit)) {
      refuse({name, ".strides[", dim, "] is ", tensor.strides[dim], ", but must be below ", limit,
              " elements, as the tensor is a wide one"});
    }
  }
}

Region region_of(const Tensor &tensor, int rank, const Name &name) {
  const size_t element = size_of(tensor.dtype);
  const auto count = [&](int dim) -> size_t { return dim < 0 ? 1 : tensor.shape[dim]; };
  const auto pitch = [&](int dim) { return count(dim) == 1 ? 0 : tensor.strides[dim] * element; };
  return {.name = name,
          .begin = reinterpret_cast<uintptr_t>(tensor.data),
          .row_bytes = count(rank - 1) * element,
          .rows = count(rank - 2),
          .row_pitch = pitch(rank - 2),
          .planes = count(rank - 3),
          .plane_pitch = pitch(rank - 3)};
}

} // namespace

std::string text_of(DTypes dtypes) {
  std::string list;
  for (int dtype = 0; dtype < static_cast<int>(DTypes::kCapacity); ++dtype) {
    if (dtypes.holds(dtype)) {
      list.append(list.empty() ? "" : " or ").append(Phrase(static_cast<DType>(dtype)).text);
    }
  }
  return list;
}

void check_dtype(const moekern_tensor &view, const Name &name, DTypes dtypes) {
  if (!dtypes.holds(view.dtype)) {
    refuse({name / "dtype", " is ", view.dtype, " (",
            present(view) ? Phrase(static_cast<DType>(view.dtype)) : Phrase("absent"),
            "), but must be ", text_of(dtypes)});
  }
}

void check_rank(const moekern_tensor &view, const Name &name, size_t rank) {
  if (std::cmp_not_equal(view.rank, rank)) {
    refuse({name / "rank", " is ", view.rank, ", but must be ", rank});
  }
}

void check_side(const moekern_tensor &view, const Name &name, int dim, const Range &side) {
  if (!side.holds(view.shape[dim])) {
    refuse({name, ".shape[", dim, "] is ", view.shape[dim], ", but must ", side.rule()});
  }
}

void check_shape(const moekern_tensor &view, const Name &name, Shape shape) {
  check_sides(view, name, shape);
}

void check_address(const Backend &backend, const void *data, const Name &name, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    refuse({name, " is ", data, ", but must be aligned to ", alignment, " bytes"});
  }
  if (!backend.can_address(data)) {
    refuse({name, " is ", data, ", but must be memory that the context's device (",
            backend.info().name, ") can address"});
  }
}

Tensor TensorChecker::check(const moekern_tensor &view, const Name &name, DTypes dtypes,
                            std::span<const Range> shape, Use use) {
  check_dtype(view, name, dtypes);
  check_sides(view, name, shape);
  Tensor tensor{.data = view.data, .dtype = dtype_of(view)};
  std::copy_n(view.shape, view.rank, tensor.shape.begin());
  if (use.half && tensor.dtype != half_ && kHalfTypes.holds(tensor.dtype)) {
    adopt_half(tensor.dtype, name);
  }

  const size_t alignment =
      std::max<size_t>(size_of(tensor.dtype),
                       use.wide ? std::min(backend_.info().wide_alignment, use.most_alignment) : 1);
  const bool empty = std::count(view.shape, view.shape + view.rank, 0) != 0;
  const bool touched = !empty && reading_ == Reading::everything && use.access != Access::none;
  // Dense strides suit a wide tensor, since its last side is a multiple of its alignment.
  resolve_strides(tensor, view, name, !touched || is_dense(view), alignment);

  if (touched && use.wide) {
    check_wide_strides(tensor, view.rank, name, backend_.info());
  }
  if (touched) {
    const Region region = region_of(tensor, view.rank, name);
    const Name data_name = name / "data";
    check_span(view.data, region.bytes(), data_name);
    check_address(backend_, view.data, data_name, alignment);
    footprint_.add(region, use.access);
  }
  return tensor;
}

void TensorChecker::adopt_half(DType dtype, const Name &name) {
  if (half_ != DType::none) {
    refuse({name / "dtype", " is ", static_cast<int>(dtype), " (", dtype, "), but must be ", half_,
            ", as that of ", first_half_, " is: the half tensors of a call have one dtype"});
  }
  half_ = dtype;
  first_half_ = name;
}

Tensor TensorChecker::stack(const moekern_tensor &view, const Name &name, DTypes dtypes,
                            Stacking stacking, Shape shape, Use use) {
  if (stacking == Stacking::stacked) {
    return check(view, name, dtypes, shape, use);
  }
  const Tensor one = check(view, name, dtypes, std::span(shape).subspan(1), use);
  return {one.data,
          one.dtype,
          {1, one.shape[0], one.shape[1]},
          {lone_stride(one.shape[0] * one.strides[0], one.dtype), one.strides[0], one.strides[1]}};
}

Tensor TensorChecker::pieces(const moekern_tensor &view, const Name &name, int piece_bytes,
                             Access access) {
  const int last = view.rank - 1;
  const size_t pitch = piece_bytes;
  moekern_tensor cut{view.data,
                     view.dtype,
                     3,
                     {last == 0 ? 1 : view.shape[0], view.shape[last] / pitch, pitch},
                     {}};
  if (reading_ == Reading::everything && !is_dense(view)) {
    check_stride(view, name, last, 1, 1);
    cut.strides[0] = view.strides[0];
    cut.strides[1] = pitch;
    cut.strides[2] = 1;
  }
  return tensor(cut, name, {DType::u8},
                {kExperts, {1, INT32_MAX, "pieces"}, exactly(piece_bytes, "a piece")},
                {.access = access, .wide = true});
}

Rows TensorChecker::rows(const moekern_tensor &view, const Name &name, DTypes dtypes,
                         const Range &rows, const Range &cols, Use use) {
  const Tensor checked = tensor(view, name, dtypes, {rows, cols}, use);
  return {checked.data, checked.dtype, checked.shape[0], checked.shape[1], checked.strides[0]};
}

Rows TensorChecker::column(const moekern_tensor &view, const Name &name, DTypes dtypes,
                           const Range &length, Use use) {
  const Tensor checked = tensor(view, name, dtypes, {length}, use);
  return {checked.data, checked.dtype, checked.shape[0], 1, 1};
}

const float *TensorChecker::optional_floats(const moekern_tensor &view, const Name &name,
                                            const Range &length) {
  return present(view) ? column(view, name, {DType::f32}, length, kRead).row<float>(0) : nullptr;
}

void TensorChecker::check_supported(const moekern_tensor &view, const Name &name) const {
  if (view.dtype == MOEKERN_DTYPE_F32 && !backend_.info().runs_f32) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "dtype", " is ", view.dtype, " (f32), but the ", backend_.info().kernels,
          " kernels lack f32 here: use bf16 or f16"});
  }
}

void TensorChecker::check_supported(const Matrix &matrix, const Name &name,
                                    ActivationType input) const {
  if (!backend_.runs(matrix.format.layout, input)) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "encoding", " gives ", row_of(matrix.format.layout).name, " weights, but the ",
          backend_.info().kernels, " kernels lack those with ", name_of(input), " activations"});
  }
}

} // namespace moekern
