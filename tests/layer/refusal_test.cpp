// The rules of layers: their banks, shared expert, router and ids, and the forms of their input.
#include "support/refusal.h"

#include <array>
#include <cmath>
#include <tuple>

namespace test {
namespace {

constexpr size_t kTokens = 3;
constexpr size_t kHidden = 144;

// Two scaled banks of 4 and 2 experts and a shared one, top-2, run from the layer's router.
struct Args {
  explicit Args(Arena &memory) : arena(memory), router(arena.matrix(kBf16, {6, kHidden})) {
    first.remake(arena, kE4m3, 4, kHidden);
    second.remake(arena, kE4m3, 2, kHidden);
    shared.remake(arena, kE4m3, 1, kHidden);
    routing.top_k = 2;
    options.banks = banks.data();
    options.bank_count = 2;
    options.routing = &routing;
    options.router = &router;
    options.shared = &shared.bank;
    run.input = arena.in(kBf16, {kTokens, kHidden});
    run.output = arena.out(kBf16, {kTokens, kHidden});
  }

  void add_shared_gate() { options.shared_gate = arena.in(kBf16, {kHidden}); }
  void add_router_input() { run.router_input = arena.in(kBf16, {kTokens, router.values.shape[1]}); }
  void add_map() { options.expert_map = arena.in(kI32, {9}); }
  void add_replicas() {
    routing.replica_slots = arena.in(kI32, {5, 2});
    routing.replica_counts = arena.in(kI32, {5});
  }
  void add_static_scales() {
    first.bank.input_scale = second.bank.input_scale = shared.bank.input_scale = scalar();
  }
  void use_logits(size_t experts = 6) {
    options.router = nullptr;
    run.logits = arena.in(kF32, {kTokens, experts});
  }
  void use_ids() {
    run.ids = arena.in(kU32, {kTokens, 2});
    run.weights = arena.in(kF32, {kTokens, 2});
  }
  void use_e4m3() {
    run.input.dtype = kE4m3;
    run.input_scales = arena.in(kF32, {kTokens, 2});
    add_router_input();
  }
  void use_f32() {
    run.input = arena.in(kF32, {kTokens, kHidden});
    run.output = arena.out(kF32, {kTokens, kHidden});
  }
  void use_wide_router() {
    router = arena.matrix(kF32, {6, kHidden + 1});
    run.router_input = arena.in(kF32, {kTokens, kHidden + 1});
  }
  void use_narrow_router() {
    router = arena.matrix(kF32, {6, 7});
    router.bias = arena.in(kF32, {6});
  }
  // gpt-oss's form: the rows of gate and up alternate, and so do their biases.
  void interleave() {
    for (auto [field, fused, row] :
         {std::tuple(&moekern_matrix::values, arena.in(kE4m3, {4, 32, kHidden}), kHidden),
          std::tuple(&moekern_matrix::bias, arena.in(kBf16, {4, 32, 1}), size_t{1})}) {
      fused.shape[1] = 16;
      set_strides(fused, 32 * row, 2 * row, 1);
      first.gate.*field = fused;
      shift(fused.data, row * size_of(fused.dtype));
      first.up.*field = fused;
    }
  }
  // Gives every optional tensor of every bank, and of the layer.
  void use_everything() {
    options.bank_count = 3;
    for (OwnedBank *owned : {&first, &second, &shared}) {
      for (moekern_matrix *matrix : {&owned->gate, &owned->up, &owned->down}) {
        matrix->bias = arena.in(kF32, {matrix->values.shape[0], matrix->values.shape[1]});
      }
      owned->bank.input_scale = owned->bank.down_input_scale = scalar();
    }
    add_shared_gate();
    add_map();
    add_replicas();
    router.values.shape[0] = 5;
    router.bias = routing.bias = routing.expert_scales = arena.in(kF32, {5});
    routing.load = arena.out(kI64, {5});
    add_router_input();
    tokens.masked_scores = arena.out(kF32, {kTokens, 5});
    run.token_routing = &tokens;
    ask_for_routes();
  }
  void ask_for_routes() {
    run.chosen_ids = arena.out(kI64, {kTokens, 2});
    run.chosen_weights = arena.out(kF32, {kTokens, 2});
  }
  moekern_tensor scalar() { return arena.in(kF32, {1}); }

  Arena &arena;
  OwnedBank first, second, shared;
  std::array<const moekern_bank *, 3> banks{&first.bank, &second.bank, &second.bank};
  moekern_matrix router;
  moekern_routing routing = sized<moekern_routing>();
  moekern_token_routing tokens = sized<moekern_token_routing>();
  moekern_layer_options options = sized<moekern_layer_options>();
  moekern_layer_args run = sized<moekern_layer_args>();
  Owned<moekern_layer, moekern_layer_destroy> layer;
};

constexpr auto plan = plan_layer<Args>;
constexpr auto run = run_layer<Args>;

// A bank that is planned and never run, so that its memory need not exist.
void claim_experts(OwnedBank &owned, size_t experts) {
  for (moekern_matrix *matrix : {&owned.gate, &owned.up, &owned.down}) {
    matrix->values.shape[0] = matrix->scales.shape[0] = experts;
  }
}

const std::vector<Change<Args>> kFaults{
    {plan, CHANGE(a.banks[1] = nullptr), "banks[1] is NULL"},
    {plan, CHANGE(a.second.gate.values.shape[2] = 128), "banks[1].gate.values.shape[2] is 128"},
    {plan, CHANGE(claim_experts(a.second, 4093)), "banks[1] brings the count of experts to 4097"},
    {plan, CHANGE(a.second.bank.gate = nullptr; a.second.up.values.shape[2] = 16),
     "up.values.shape[2] is 16"},
    {plan, CHANGE(a.second.up = a.arena.matrix(kE4m3, {16, kHidden})), "up.values.rank is 2"},
    {plan, CHANGE(a.first.bank.input_scale = a.arena.in(kF32, {4})), "input_scale.shape[0] is 4"},
    {plan, CHANGE(a.first.bank.down_input_scale = a.arena.in(kBf16, {1})),
     "down_input_scale.dtype is 2"},
    {plan,
     CHANGE(a.second.remake(a.arena, kBf16, 2, kHidden); a.second.bank.input_scale = a.scalar()),
     "banks[1].input_scale is given"},

    {plan, CHANGE(a.first.up.block_cols = 0), "up.scales.shape[2] is 1"},
    {plan, CHANGE(a.first.up.block_cols = 143), "up.block_cols is 143", kUnsupported},
    {plan, CHANGE(a.first.down.block_rows = 2), "down.block_rows is 2", kUnsupported},
    {plan, CHANGE(a.router.block_rows = 128), "router.block_rows is 128"},
    {plan, CHANGE(a.router.scales = a.scalar()), "router.scales is given"},
    {plan, CHANGE(a.first.up.bias = a.arena.in(kI32, {4, 16})), "up.bias.dtype is 5"},
    {plan, CHANGE(a.first.up.bias = a.arena.in(kF32, {16})), "up.bias.rank is 1"},
    {plan, CHANGE(a.first.down.bias = a.arena.in(kF32, {4, 16})), "down.bias.shape[1] is 16"},
    {plan, CHANGE(a.first.up.bias = a.arena.in(kF32, {4, 16, 2})), "up.bias.shape[2] is 2"},
    {plan, CHANGE(a.shared.up.values = a.arena.in(kE4m3, {16, kHidden})), "up.scales.rank is 3"},

    {plan, CHANGE(a.first.activation.function = 6), "activation.function is 6"},
    {plan, CHANGE(a.first.activation.limit = -7), "activation.limit is -7"},
    {plan, CHANGE(a.first.activation.limit = NAN), "activation.limit is nan"},
    {plan, CHANGE(a.first.activation.alpha = -1.702F), "activation.alpha is -1.702"},
    {plan, CHANGE(a.first.activation.alpha = INFINITY), "activation.alpha is inf"},
    {plan,
     CHANGE(a.first.activation.function = MOEKERN_ACTIVATION_GELU; a.first.activation.alpha = 1),
     "activation.alpha is 1"},
    {plan, CHANGE(a.first.activation.up_offset = NAN), "activation.up_offset is nan"},
    {plan, CHANGE(a.first.bank.gate = nullptr; a.first.activation.up_offset = 1), "up_offset is 1"},
    {plan, CHANGE(a.first.activation.limit = a.first.activation.softcap = 4), "softcap is 4"},
    {plan, CHANGE(a.first.activation.softcap = 70000), "activation.softcap is 70000"},
    {plan, CHANGE(a.first.activation.up_softcap = NAN), "activation.up_softcap is nan"},
    {plan, CHANGE(a.first.bank.gate = nullptr; a.first.activation.up_softcap = 1), "softcap is 1"},
    {plan,
     CHANGE(a.first.activation.function = MOEKERN_ACTIVATION_GELU; a.first.activation.softcap = 4),
     "activation.softcap is 4"},

    {plan, CHANGE(a.options.shared = &a.second.bank), "shared.gate.values.shape[0] is 2"},
    {plan, CHANGE(a.shared.gate.values.shape[2] = 16), "shared.gate.values.shape[2] is 16"},
    {plan, CHANGE(a.add_shared_gate(); a.options.shared = nullptr), "shared_gate is given"},
    {plan, CHANGE(a.add_shared_gate(); a.options.shared_gate.dtype = kF32),
     "shared_gate.dtype is 1"},
    {plan, CHANGE(a.add_shared_gate(); a.options.shared_gate.shape[0] = 16),
     "shared_gate.shape[0] is 16"},

    {plan, CHANGE(a.options.routing = nullptr), "router is 0x"},
    {plan, CHANGE(a.router = a.arena.matrix(kE4m3, {6, kHidden})), "router.encoding is 1"},
    {plan, CHANGE(a.router = a.arena.matrix(kBf16, {2, 6, kHidden})),
     "router.values.shape[0] is 2"},
    {plan, CHANGE(a.options.identity_experts = 2),
     "router.values.shape[0] is 6, but must equal the routing's expert count 8"},
    {plan, CHANGE(a.add_map(); a.options.identity_experts = 2), "routing's expert count 9"},
    {plan, CHANGE(a.add_map(); a.add_replicas()), "routing's expert count 5"},
    {plan, CHANGE(a.add_replicas(); a.routing.replica_slots.shape[0] = 4097),
     "slots.shape[0] is 4097"},
    {plan, CHANGE(a.add_map(); a.options.expert_map.dtype = kI64), "expert_map.dtype is 6"},
    {plan, CHANGE(a.add_map(); a.options.expert_map.shape[0] = 4097),
     "expert_map.shape[0] is 4097"},
    {plan, CHANGE(a.options.identity_experts = 4091), "identity_experts is 4091"},
    {plan, CHANGE(a.options.weighting = 2), "weighting is 2"},
    {plan, CHANGE(a.options.weighting = MOEKERN_WEIGHTING_INPUT; a.options.identity_experts = 1),
     "weighting is 1", kUnsupported},
    {plan,
     CHANGE(a.routing.load = a.arena.out(kI32, {6}); a.routing.load.data = a.router.values.data),
     "overlaps options.router.values"},

    {run, CHANGE(a.use_logits(4)), "logits.shape[1] is 4"},
    {run, CHANGE(a.use_logits(); a.add_router_input()), "router_input is given"},
    {run, CHANGE(a.use_ids(); a.add_router_input()), "router_input is given"},
    {run, CHANGE(a.use_ids(); a.run.token_routing = &a.tokens), "token_routing is 0x"},
    {run, CHANGE(a.use_ids(); a.run.ids = {}), "weights is given"},
    {run, CHANGE(a.ask_for_routes(); a.use_ids()), "chosen_ids is given"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_ids = {}; a.use_ids()),
     "chosen_weights is given"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_ids.dtype = kF32), "chosen_ids.dtype is 1"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_ids.shape[1] = 1), "chosen_ids.shape[1] is 1"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_weights.shape[0] = 2),
     "chosen_weights.shape[0] is 2"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_weights.dtype = kBf16),
     "chosen_weights.dtype is 2"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_ids.data = a.run.output.data),
     "overlaps args.chosen_ids"},
    {run, CHANGE(a.ask_for_routes(); a.run.chosen_weights.data = a.run.chosen_ids.data),
     "overlaps args.chosen_weights"},
    {run, CHANGE(a.use_narrow_router()), "router_input.dtype is 0"},
    {run, CHANGE(a.add_router_input(); a.use_narrow_router()), "router_input.shape[1] is 144"},
    {run, CHANGE(a.add_router_input(); a.run.router_input.dtype = kF32), "router_input.dtype is 1"},
    {run, CHANGE(a.routing.token_table = a.arena.in(kI32, {9, 2})), "token_routing is NULL"},

    {run, CHANGE(a.use_e4m3(); a.run.router_input = {}), "router_input.dtype is 0"},
    {run, CHANGE(a.use_e4m3(); a.run.input_scales = {}), "input_scales.dtype is 0"},
    {run, CHANGE(a.use_e4m3(); a.run.input_scales.shape[1] = 3), "input_scales.shape[1] is 3"},
    {run, CHANGE(a.use_e4m3(); a.run.input.dtype = kBf16), "input_scales is given"},
    {run, CHANGE(a.use_e4m3(); a.add_static_scales()), "input_scales is given"},
    {run, CHANGE(a.use_e4m3(); a.shared.bank.input_scale = a.scalar()), "input.dtype is 4"},
    {run, CHANGE(a.use_e4m3(); a.shared.remake(a.arena, kBf16, 1, kHidden)), "input.dtype is 4"},
    {run, CHANGE(a.use_e4m3(); a.add_shared_gate()), "input.dtype is 4"},
    {run, CHANGE(a.use_e4m3(); a.options.identity_experts = 1; a.router.values.shape[0] = 7),
     "input.dtype is 4"},

    {run, CHANGE(a.use_e4m3(); a.run.input.data = a.run.output.data), "overlaps args.input"},
    {run, CHANGE(a.run.router_input = a.run.output; set_strides(a.run.router_input, 160)),
     "overlaps args.router_input"},
    {run,
     CHANGE(a.use_narrow_router(); a.add_router_input();
            a.run.router_input.data = a.run.output.data),
     "overlaps args.router_input"},
    {run, CHANGE(a.use_everything(); a.run.output.data = a.shared.down.bias.data),
     "overlaps options.shared.down.bias"},
    {run, CHANGE(a.use_everything(); a.run.input.data = a.routing.load.data), "routing.load (at"},
    {run, CHANGE(a.use_everything(); a.tokens.masked_scores.data = a.options.expert_map.data),
     "overlaps options.expert_map"},
};

const std::vector<Change<Args>> kCpuFaults{
    {plan, CHANGE(a.second.down = a.arena.matrix(kF32, {2, kHidden, 16})),
     "down.values.dtype is 1"},
    {plan, CHANGE(a.second.remake(a.arena, kF32, 2, kHidden)), "banks[1].gate.values.dtype is 1"},
    {plan, CHANGE(a.first.remake(a.arena, kF32, 1, kHidden)), "banks[1].gate.encoding is 1"},
    {run, CHANGE(a.use_f32(); a.add_router_input()), "router_input.dtype is 2"},
};

const std::vector<Change<Args>> kCudaFaults{
    {plan, CHANGE(a.add_shared_gate(); shift(a.options.shared_gate.data, 2)),
     "shared_gate.data is 0x"},
    {run, CHANGE(a.use_f32(); a.use_wide_router()), "args.router_input.dtype is 1 (f32), but the",
     kUnsupported},
};

const std::vector<Change<Args>> kVariants{
    {run, CHANGE(a.use_everything()), "every tensor at once"},
    {run, CHANGE(a.interleave()), "interleaved gate and up"},
    {run,
     CHANGE(a.shared.up = a.arena.matrix(kE4m3, {16, kHidden});
            a.shared.up.bias = a.arena.in(kF32, {16, 1})),
     "a matrix without its experts' dimension"},
    {run, CHANGE(a.second.remake(a.arena, kBf16, 2, kHidden); a.second.bank.gate = nullptr),
     "mixed banks"},
    {run, CHANGE(a.add_map(); a.use_logits(9)), "logits for the map's ids"},
    {run, CHANGE(a.options.identity_experts = 4090; a.use_logits(4096)), "the most ids"},
    {run, CHANGE(a.routing.token_table = a.arena.in(kI32, {9, 2}); a.use_ids()),
     "ids past a table"},
    {run, CHANGE(a.use_narrow_router(); a.add_router_input()), "an f32 router of any K"},
    {run, CHANGE(a.run.router_input = a.run.output), "output in place of the router's input"},
    {run, CHANGE(a.run.input = a.run.router_input = a.run.output), "output in place of both"},
    {run, CHANGE(a.use_e4m3()), "e4m3 input with its scales"},
    {run, CHANGE(a.use_e4m3(); a.add_static_scales(); a.run.input_scales = {}), "static scales"},
};

TEST_ON_EVERY_BACKEND(layer_faults, "bad layers and runs are refused", "[abi]") {
  Arena arena(device);
  check_refused(arena, kFaults);
  check_refused(arena, device.is_cuda() ? kCudaFaults : kCpuFaults);
  check_accepted(arena, kVariants);
}

TEST_ON_EVERY_BACKEND(weightless, "a layer is checked without its weights", "[abi]") {
  Arena arena(device);
  Args a(arena);
  const auto check = [&] { return attempt(moekern_layer_check, device.handle, &a.options); };
  const auto shape = [](int dtype, size_t experts, size_t rows, size_t cols) {
    return moekern_tensor{nullptr, dtype, 3, {experts, rows, cols}, {}};
  };
  a.options.bank_count = 1;
  a.options.shared = nullptr;
  a.options.expert_map = {nullptr, kI32, 1, {384}, {}};
  a.router.values = {nullptr, kBf16, 2, {384, 7168}, {}};
  for (moekern_matrix *matrix : {&a.first.gate, &a.first.up, &a.first.down}) {
    const size_t rows = matrix == &a.first.down ? 7168 : 2048;
    const size_t cols = matrix == &a.first.down ? 2048 : 7168;
    *matrix = sized<moekern_matrix>();
    matrix->encoding = MOEKERN_ENCODING_MXFP4;
    matrix->values = shape(MOEKERN_DTYPE_U8, 48, rows, cols / 2);
    matrix->scales = shape(MOEKERN_DTYPE_U8, 48, rows, cols / 32);
  }
  CHECK(check().message.empty());
  CHECK(refused(plan(a), MOEKERN_STATUS_INVALID_ARGUMENT, "gate.packed"));
  a.router.values.shape[0] = 48;
  CHECK(refused(check(), MOEKERN_STATUS_INVALID_ARGUMENT, "router.values.shape[0] is 48"));
  a.first.down.block_cols = 64;
  CHECK(refused(check(), kUnsupported, "down.block_cols is 64"));
  CHECK(refused(attempt(moekern_layer_check, device.handle, nullptr),
                MOEKERN_STATUS_INVALID_ARGUMENT, "options"));
  CHECK(refused(attempt(moekern_layer_check, moekern_context{}, &a.options),
                MOEKERN_STATUS_INVALID_HANDLE, "context"));
}

} // namespace
} // namespace test
