// f32 tokens on a back end that has only 16-bit ones. They need no scratch memory, since a row of
// the output has room for two rounded rows.
#pragma once

#include "kernels/backend.h"

namespace moekern {

class Rounding {
public:
  // Turns `call` into one in 16 bits, if the back end needs that.
  Rounding(Backend &backend, const LayerSpec &spec, LayerCall &call);

  // `inner` is the plan of that call.
  std::string plan(const std::string &inner) const;

  // These two surround it.
  void enter(void *stream) const;
  void leave(void *stream) const;

private:
  Backend &backend_;
  FixedList<ConvertCall, 2> inputs_;
  ConvertCall output_;
};

} // namespace moekern
