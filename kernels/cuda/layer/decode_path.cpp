#include "kernels/cuda/layer/layer_paths.h"

#include <algorithm>

namespace moekern::cuda {

// Tokens of other types, such as those of images, come in large batches.
DecodePath::DecodePath(const PlannedLayer &layer) : layer_(layer) {
  if (!layer.device.runs_hopper_kernels()) {
    return;
  }
  const LayerSpec &spec = layer.spec;
  if (spec.routing.types > 0 && !spec.routing.replica_slots.present() &&
      spec.meaning.map == nullptr) {
    const ExpertRange range = spec.routing.range_of(0);
    const auto end = [&] { return first_expert_ + spec.banks[bank_].up.experts; };
    for (; bank_ + 1 < spec.bank_count && end() <= range.first; ++bank_) {
      first_expert_ = end();
    }
    holds_type_zero_ = range.first + range.count <= end();
  }
  for (int part = 0; part < sm90::kDecodeParts; ++part) {
    const Bank &bank = bank_at(spec, part == sm90::kSharedPart ? kSharedBank : bank_);
    if (mainloop_of(bank) != Mainloop::dequantize) {
      maps_[part] = sm90::make_fused_tensor_maps(layer.device, bank);
    }
    banks_[part] = {weights_of(bank), Activator(bank.activation), bank.quantization,
                    bank.input_scale, bank.down_input_scale};
  }
}

float *DecodePath::carve(ScratchCarver &carver, int tokens, int top_k) const {
  return carver.take<float>(sm90::decode_activations(layer_.shape, bank_, tokens, top_k));
}

bool DecodePath::run(Chunk &chunk) const {
  if (!layer_.device.runs_hopper_kernels()) {
    return false;
  }
  const LayerCall &call = chunk.call;
  const LayerSpec &spec = layer_.spec;
  const int top_k = chunk.route.routing.top_k;
  const bool stays_in_bank = spec.bank_count == 1 || (holds_type_zero_ && !call.ids.present() &&
                                                      !call.tokens.types.present());
  if (!stays_in_bank) {
    return false;
  }
  const std::optional<sm90::DecodePlan> plan = sm90::plan_decode_fused(
      layer_.shape, bank_, call.input.rows, top_k, layer_.device.info().workers);
  if (!plan) {
    return false;
  }
  const sm90::DecodeJob job{.input = call.input,
                            .input_scales = call.input_scales,
                            .output = call.output,
                            .plan = *plan,
                            .meaning = spec.meaning,
                            .first_expert = first_expert_,
                            .weighs_input = spec.weighs_input,
                            .activations = carve(chunk.carver, call.input.rows, top_k),
                            .counters = chunk.counters,
                            .shared_gate = chunk.shared_gate,
                            .route = chunk.route};
  if constexpr (kHasHopperKernels) {
    sm90::launch_decode_fused({job, {banks_[0], banks_[1]}, {maps_[0], maps_[1]}},
                              spec.banks[bank_].up.dtype, chunk.stream);
  }
  return true;
}

} // namespace moekern::cuda
