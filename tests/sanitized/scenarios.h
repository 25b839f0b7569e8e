// A scenario is a short series of valid calls, which the scene mutates and starves as they are
// made.
#pragma once

#include "recipes.h"

namespace sanitized {

// A whole run: a context and a scenario or more, of which nothing may be left in the end.
void perform(std::span<const uint8_t> bytes, Starving starving);

// Now and then destroys a handle between two calls.
void meddle(Scene &scene);

void route_scenario(Scene &scene);
void align_scenario(Scene &scene);
void quantize_scenario(Scene &scene);
void gemm_scenario(Scene &scene);
void combine_scenario(Scene &scene);
void linear_scenario(Scene &scene);
void repack_scenario(Scene &scene);
void rebalance_scenario(Scene &scene);
void layer_scenario(Scene &scene);
void exchange_scenario(Scene &scene);

// All but `input`.
moekern_combine_args draw_combine(Scene &scene, int dtype, size_t tokens, size_t top_k,
                                  size_t hidden, size_t experts);

// One rank of an exchange whose peers mirror it, and what is known of its state.
class Rank {
public:
  // `options` has the fields that a layer decides; the others are drawn.
  Rank(Scene &scene, moekern_exchange_options options);

  moekern_exchange handle() const { return handle_; }
  const moekern_exchange_options &options() const { return options_; }
  bool has_dispatched() const { return dispatched_; }

  void connect();
  void ask_status();

  enum class Step { dispatch, combine, other };
  // These go around the call.
  void expect(Step step);
  void note(Step step);

private:
  Scene &scene_;
  moekern_exchange_options options_;
  moekern_exchange handle_{};
  std::vector<moekern_exchange> handles_;
  std::vector<moekern_exchange_card> cards_;
  bool connected_ = false;
  bool dispatched_ = false;
  moekern_status failure_ = MOEKERN_STATUS_OK;
};

} // namespace sanitized
