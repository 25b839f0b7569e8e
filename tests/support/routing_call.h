// Routing tables in a context's memory, and calls of moekern_route.
#pragma once

#include "device.h"
#include "routing_recipe.h"

namespace test {

// The router must outlive it.
class PlacedRouter {
public:
  PlacedRouter(const Device &device, const Router &router);

  // Waits, and gives the counters. Throws if another table, or a guard, was written to.
  const Table &load(void *stream = nullptr);
  // Places the router's tables anew, and leaves the counters.
  void refresh() const { tables_.refresh(); }

  moekern_routing routing;

private:
  Table load_;
  Frame tables_, counters_;
};

moekern_token_routing place(Frame &frame, const TokenRouting &tokens);

struct Routed {
  Table ids, weights;
  Table masked_scores{}, load{}; // may be absent
};

// Places the logits, and poison for the ids and weights.
moekern_route_args route_args(Frame &frame, const PlacedRouter &router, const Table &logits,
                              int ids_dtype, Routed &routed);

struct RouteStyle {
  int ids_dtype = kI32;
  bool padded = false;
  bool masked_scores = false;
};

Routed route(const Device &device, const Router &router, const Table &logits,
             const TokenRouting &tokens = {}, const RouteStyle &style = {});

} // namespace test
