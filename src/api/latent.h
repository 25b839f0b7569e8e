// The projections and norms around a layer's routed experts, on any back end.
#pragma once

#include "kernels/scratch.h"
#include "src/api/rounding.h"
#include "src/arguments/layer_spec.h"

namespace moekern {

class Latent {
public:
  // `dtype` is that of the LayerSpec. The back end outlives this.
  Latent(Backend &backend, const LatentSpec &spec, DType dtype);

  // `routed` is what the routed experts need.
  size_t scratch_bytes(int tokens, size_t routed) const;
  // `routed` plans those.
  std::string plan(LayerCall call, const LayerRunner &routed) const;

  // What a run holds while the routed experts work.
  struct Work {
    Rows input, output; // the caller's
    Rows latent, projected, ones;
  };

  // These two surround the routed experts. The first leaves them their call and their scratch.
  Work enter(LayerCall &call, Resources &resources) const;
  void leave(const Work &work, const Resources &resources) const;

private:
  using Scratch = BasicScratch<256>;

  // `dtype` is that of the caller's output.
  Work lay_out(int tokens, DType dtype, Scratch &scratch) const;

  Backend &backend_;
  LatentSpec spec_;
  DType dtype_;                         // of the latent rows, if the caller's are f32
  std::unique_ptr<LayerRunner> shared_; // a layer of that one expert, or null
};

// `latent` may be null. `routed(resources)` runs `call`, as it is by then.
template <class Routed>
void run_within(const Rounding &rounding, const Latent *latent, LayerCall &call,
                Resources resources, const Routed &routed) {
  rounding.enter(resources.stream);
  const Latent::Work work = latent != nullptr ? latent->enter(call, resources) : Latent::Work{};
  routed(resources);
  if (latent != nullptr) {
    latent->leave(work, resources);
  }
  rounding.leave(resources.stream);
}

} // namespace moekern
