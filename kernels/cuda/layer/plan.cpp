#include "kernels/cuda/layer/plan.h"

#include "kernels/cuda/linear/plan.h"
#include "kernels/cuda/route/plan.h"

#include <bit>

namespace moekern::cuda {
namespace {

int main_bank_of(const LayerSpec &spec, const LayerShape &shape) {
  if (spec.bank_count == 1) {
    return 0;
  }
  if (spec.routing.types == 0 || spec.routing.replica_slots.present() ||
      spec.meaning.map != nullptr) {
    return -1;
  }
  const ExpertRange range = spec.routing.range_of(0);
  for (int index = 0; index < spec.bank_count; ++index) {
    const BankShape &bank = shape.banks[index];
    if (range.first >= bank.first_expert &&
        range.first + range.count <= bank.first_expert + bank.experts) {
      return index;
    }
  }
  return -1;
}

} // namespace

size_t scratch_budget(const LayerShape &shape, int top_k) {
  constexpr size_t kFixedBytes = size_t{64} << 20;
  const auto route_bytes = [&](const BankShape &bank) {
    return bank.present() ? 2 * static_cast<size_t>(shape.hidden + bank.width) : 0;
  };
  size_t routed = 0;
  for (int index = 0; index < kMostRoutedBanks; ++index) {
    routed = std::max(routed, route_bytes(shape.banks[index]));
  }
  const int own_bytes = 2 * shape.hidden + shape.router_outputs * size_of(DType::f32);
  return kBudgetedTokens * (top_k * routed + route_bytes(shape.banks[kSharedBank]) + own_bytes) +
         kFixedBytes;
}

int next_chunk(int tokens, int most, int top_k, int experts) {
  constexpr int kRoutesThatReachAll = 3; // per expert: 95% of them are then active
  const int excess = tokens - most;
  if (excess <= 0) {
    return tokens;
  }
  // A last chunk that reads all weights again hides that best behind half of the arithmetic.
  const bool halves = excess <= most && excess * top_k >= kRoutesThatReachAll * experts;
  return halves ? ceil_div(tokens, 2) : most;
}

LayerShape shape_of(const LayerSpec &spec) {
  LayerShape shape{spec.hidden(), spec.meaning.experts, spec.router.rows};
  for (int index = 0, first_expert = 0; index < kMostBanks; ++index) {
    const Bank &bank = spec.bank(index);
    int alike = 0;
    while (spec.bank(alike).input != bank.input) {
      ++alike;
    }
    shape.banks[index] = {.mainloops = bank.mainloops(),
                          .experts = bank.up.experts,
                          .width = bank.up.rows,
                          .gated = bank.gate.present(),
                          .input_of = alike,
                          .first_channel = bank.up.first_row,
                          .quantization = bank.input.quantization,
                          .first_expert = index == kSharedBank ? 0 : first_expert,
                          .formats = {bank.up.format, bank.down.format}};
    first_expert += bank.up.experts;
    shape.normalized |= bank.norm.present() ? only(index) : 0;
  }
  const Routing &routing = spec.routing;
  shape.routes_in_registers = plan_router(routing, spec.logit_count).in_registers();
  shape.routes_to_banks = !routing.token_table.present() && !routing.replica_slots.present() &&
                          spec.meaning.map == nullptr && spec.meaning.identity_experts == 0;
  shape.main_bank = main_bank_of(spec, shape);
  shape.logits = spec.logit_count;
  shape.token_types = routing.types;
  shape.router_inputs = spec.router.cols;
  shape.router_value_bytes = linear::in_pieces(spec.router) ? size_of(spec.router.dtype) : 0;
  return shape;
}

Batch batch_of(const LayerCall &call, const Routing &routing) {
  return {.tokens = call.input.rows,
          .top_k = call.top_k(routing),
          .has_router_input = call.router_input.present(),
          .has_ids = call.ids.present(),
          .has_types = call.tokens.types.present(),
          .quantized = type_of(call.input) != ActivationType::floats,
          .router_input_in_pieces = linear::in_pieces(call.router_input)};
}

bool stays_in_main_bank(const LayerShape &shape, const Batch &batch) {
  return !shape.banks[1].present() || (shape.main_bank >= 0 && !batch.has_ids && !batch.has_types);
}

float routes_per_expert(const LayerShape &shape, const Batch &batch) {
  const bool spares_a_bank = shape.banks[1].present() && stays_in_main_bank(shape, batch);
  return static_cast<float>(batch.routes()) /
         static_cast<float>(spares_a_bank ? shape.banks[shape.main_bank].experts : shape.logits);
}

BankSet banks_to_run(const LayerShape &shape, const Batch &batch) {
  BankSet banks = 0;
  for (int index = 0; index < kMostBanks; ++index) {
    banks |= shape.banks[index].present() && batch.routes_of(index) > 0 ? only(index) : 0;
  }
  return banks;
}

bool gemm_combines(const LayerShape &shape, const Batch &batch) {
  return batch.top_k == 1 && shape.routes_to_banks && !batch.has_ids && !batch.has_types &&
         !shape.banks[kSharedBank].present() && shape.normalized == 0;
}

void plan_routing(const LayerShape &shape, const Batch &batch, LayerPlan &plan) {
  if (batch.has_ids || batch.tokens == 0) {
    return;
  }
  if (batch.has_router_input) {
    plan.push_back({Kernel::router});
  }
  if (!shape.routes_in_registers) {
    plan.push_back({Kernel::route});
  }
}

void plan_sorting(const LayerShape &shape, const Batch &batch, LayerPlan &plan) {
  const BankSet running = batch.quantized ? 0 : banks_to_run(shape, batch);
  Launch sort{Kernel::sort};
  for (int index = 0; index < (batch.from_exchange ? kMostRoutedBanks : kMostBanks); ++index) {
    const BankShape &bank = shape.banks[index];
    if (!holds(running, index) || !bank.quantizes() || bank.input_of != index) {
      continue;
    }
    if (std::popcount(sort.quantizes) < kMostSortCopies) {
      sort.quantizes |= only(index);
    } else {
      plan.push_back({.kernel = Kernel::quantize, .quantizes = only(index)});
    }
  }
  plan.push_back(sort);
}

void plan_norms(const LayerShape &shape, const Batch &batch, LayerPlan &plan) {
  for (uint8_t index = 0; index < kMostBanks; ++index) {
    if (holds(shape.normalized, index) && batch.routes_of(index) > 0) {
      plan.push_back({.kernel = Kernel::norm, .bank = index});
    }
  }
}

void plan_combining(const LayerShape &shape, const Batch &batch, LayerPlan &plan) {
  plan_norms(shape, batch, plan);
  if (!batch.from_exchange && !gemm_combines(shape, batch)) {
    plan.push_back({Kernel::combine});
  }
}

} // namespace moekern::cuda
