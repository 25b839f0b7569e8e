#include "src/api/rounding.h"

namespace moekern {

Rounding::Rounding(Backend &backend, const LayerSpec &spec, LayerCall &call) : backend_(backend) {
  const Rows output = call.output;
  if (output.dtype != DType::f32 || backend.info().runs_f32) {
    return;
  }
  const auto half_of_rows = [&](int half, int cols) -> Rows {
    const int first = output.data != nullptr ? half * output.cols : 0; // a plan needs no memory
    return {output.row<uint16_t>(0) + first, spec.working_dtype(DType::f32), output.rows, cols,
            2 * output.stride};
  };
  // The first takes the first half, so it must be the one that the output replaces, if either is.
  std::array sources{&call.input, &call.router_input};
  if (call.router_input.data == output.data) {
    std::swap(sources[0], sources[1]);
  }
  const Rows first = *sources[0];
  for (int half = 0; Rows * source : sources) {
    if (half == 1 && source->data == first.data && source->dtype == first.dtype &&
        source->cols == first.cols && source->stride == first.stride) {
      *source = *sources[0];
    } else if (source->dtype == DType::f32) {
      const Rows rounded = half_of_rows(half, source->cols);
      inputs_.push_back({*source, rounded});
      *source = rounded;
    }
    ++half;
  }
  call.output = half_of_rows(0, output.cols);
  output_ = {call.output, output};
}

std::string Rounding::plan(const std::string &inner) const {
  return (inputs_.begin() != inputs_.end() ? "round, " : "") + inner +
         (output_.output.present() ? ", widen" : "");
}

void Rounding::enter(void *stream) const {
  for (const ConvertCall &input : inputs_) {
    if (input.input.rows > 0) { // a rank of an exchange may have none
      backend_.convert(input, stream);
    }
  }
}

void Rounding::leave(void *stream) const {
  if (output_.output.rows > 0) {
    backend_.convert(output_, stream);
  }
}

} // namespace moekern
