#include "src/api/latent.h"

#include "src/api/plan_text.h"

#include <utility>

namespace moekern {
namespace {

// A softmax over one logit is 1 whatever that holds, so any column will do for the logits.
LayerCall shared_call(const Latent::Work &work) {
  LayerCall call{};
  call.input = work.input;
  call.output = work.output;
  call.logits = work.latent;
  call.logits.cols = 1;
  call.chosen_weights = work.ones;
  return call;
}

} // namespace

Latent::Latent(Backend &backend, const LatentSpec &spec, DType dtype)
    : backend_(backend), spec_(spec), dtype_(dtype == DType::none ? DType::bf16 : dtype) {
  if (spec.shared.present()) {
    LayerSpec layer;
    layer.banks[0] = spec.shared;
    layer.bank_count = layer.logit_count = layer.meaning.experts = layer.routing.top_k = 1;
    layer.routing.renormalize = Renormalize::off;
    layer.dtype = dtype;
    shared_ = backend.make_layer(layer);
  }
}

Latent::Work Latent::lay_out(int tokens, DType dtype, Scratch &scratch) const {
  Work work;
  work.latent = scratch.take_rows(dtype == DType::f32 ? dtype_ : dtype, tokens, spec_.input.rows);
  if (shared_) {
    work.projected = scratch.take_rows(dtype, tokens, spec_.output.rows);
    work.ones = scratch.take_rows(DType::f32, tokens, 1);
  }
  return work;
}

size_t Latent::scratch_bytes(int tokens, size_t routed) const {
  if (tokens == 0) {
    return routed;
  }
  Scratch scratch;
  lay_out(tokens, backend_.info().runs_f32 ? DType::f32 : dtype_, scratch);
  return scratch.bytes_needed() + std::max(routed, shared_ ? shared_->scratch_bytes(tokens, 1) : 0);
}

std::string Latent::plan(LayerCall call, const LayerRunner &routed) const {
  Scratch scratch;
  Work work = lay_out(call.input.rows, call.output.dtype, scratch);
  work.input = std::exchange(call.input, work.latent);
  work.output = std::exchange(call.output, work.latent);
  const auto norm = [](const Norm &given) { return given.present() ? "norm, " : ""; };
  return std::string("project, ") + norm(spec_.input_norm) + text_of(routed.plan(call)) + ", " +
         norm(spec_.output_norm) + "project" +
         (shared_ ? ", " + text_of(shared_->plan(shared_call(work))) + ", combine" : "");
}

Latent::Work Latent::enter(LayerCall &call, Resources &resources) const {
  Scratch scratch(call.input.rows > 0 ? resources.scratch : nullptr);
  Work work = lay_out(call.input.rows, call.output.dtype, scratch);
  work.input = std::exchange(call.input, work.latent);
  work.output = std::exchange(call.output, work.latent);
  if (work.input.rows == 0) { // a rank of an exchange may have none
    return work;
  }
  auto *rest = scratch.take<std::byte>(0);
  resources.scratch_bytes -= rest - static_cast<std::byte *>(resources.scratch);
  resources.scratch = rest;
  backend_.linear({spec_.input, {}, {}, work.input, work.latent}, resources.stream);
  if (spec_.input_norm.present()) {
    backend_.normalize({spec_.input_norm, work.latent}, resources.stream);
  }
  return work;
}

void Latent::leave(const Work &work, const Resources &resources) const {
  if (work.input.rows == 0) {
    return;
  }
  if (spec_.output_norm.present()) {
    backend_.normalize({spec_.output_norm, work.latent}, resources.stream);
  }
  backend_.linear({spec_.output, {}, {}, work.latent, shared_ ? work.projected : work.output},
                  resources.stream);
  if (shared_) {
    shared_->run(shared_call(work), resources);
    // Combine reads each value of the shared expert's before it writes that of the sum.
    backend_.combine({.input = work.projected,
                      .weights = work.ones,
                      .ids = {},
                      .output = work.output,
                      .shared = work.output},
                     resources.stream);
  }
}

} // namespace moekern
