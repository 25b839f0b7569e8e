// Bad arguments: each is refused with the right status and a message that names the argument and
// its value, nothing is written, and every handle works afterwards.
#include "support/refusal.h"
#include "support/scene.h"

#include <cmath>
#include <cstdint>

namespace test {
namespace {

// Copies of a scene's valid arguments, to be spoiled.
struct Args {
  explicit Args(const Scene &scene)
      : context(scene.device.handle), layer(scene.model.layer.handle),
        workspace(scene.workspace.handle), stage_workspace(scene.stages.workspace->handle),
        routing(scene.model.placed_router.routing), alignment(scene.stages.alignment),
        plan(scene.model.bank, &routing), run(scene.args), route(scene.stages.route),
        align(scene.stages.align), quantize(scene.stages.quantize), gemm(scene.stages.gate_up),
        combine(scene.stages.combine), limits{sizeof limits, 10, 0, {}}, scratch{sizeof scratch,
                                                                                 run.output.data,
                                                                                 64} {
    route.routing = &routing;
    align.alignment = gemm.alignment = &alignment;
    gemm.matrix = &plan.gate;
    gemm.up = &plan.up;
  }

  void use_ids() {
    run.logits = {};
    run.ids = route.ids;
    run.weights = route.weights;
  }

  moekern_context context;
  moekern_layer layer;
  moekern_workspace workspace, stage_workspace;
  void *stream = nullptr;
  moekern_routing routing;
  moekern_alignment alignment;
  LayerOptions plan;
  moekern_layer_args run;
  moekern_route_args route;
  moekern_align_args align;
  moekern_quantize_args quantize;
  moekern_gemm_args gemm;
  moekern_combine_args combine;
  moekern_batch_limits limits;
  moekern_workspace_options scratch;
  size_t answer = 77; // a refused call leaves this, and the new handles, as they are
  moekern_layer new_layer{77};
  moekern_workspace new_workspace{77};
};

Outcome run(Args &a) { return attempt(moekern_layer_run, a.layer, a.workspace, &a.run, a.stream); }
Outcome route(Args &a) { return attempt(moekern_route, a.context, &a.route, a.stream); }
Outcome align(Args &a) { return attempt(moekern_align, a.stage_workspace, &a.align, a.stream); }
Outcome quantize(Args &a) { return attempt(moekern_quantize, a.context, &a.quantize, a.stream); }
Outcome gemm(Args &a) { return attempt(moekern_gemm, a.stage_workspace, &a.gemm, a.stream); }
Outcome combine(Args &a) { return attempt(moekern_combine, a.context, &a.combine, a.stream); }
Outcome plan(Args &a) {
  return attempt(moekern_layer_create, a.context, &a.plan.options, &a.new_layer);
}
Outcome size(Args &a) { return attempt(moekern_layer_scratch_size, a.layer, &a.limits, &a.answer); }
Outcome lengths(Args &a) { return attempt(moekern_align_lengths, &a.align, &a.answer, &a.answer); }
Outcome wrap(Args &a) {
  return attempt(moekern_workspace_create, a.context, &a.scratch, &a.new_workspace);
}

constexpr moekern_status kBadHandle = MOEKERN_STATUS_INVALID_HANDLE;

const std::vector<Change<Args>> kFaults{
    {run, CHANGE(a.layer = {}), "layer is the null handle", kBadHandle},
    {run, CHANGE(a.layer = {a.workspace.opaque}), "layer is 0x", kBadHandle},
    {run, CHANGE(a.workspace = {}), "workspace is the null handle", kBadHandle},
    {run, CHANGE(a.workspace = {SIZE_MAX}), "workspace is 0xffff", kBadHandle},
    {run, CHANGE(a.run.struct_size = 0), "struct_size is 0"},
    {run, CHANGE(a.run.input.data = nullptr), "input.data is NULL"},
    {run, CHANGE(shift(a.run.input.data, 1)), "input.data is 0x"},
    {run, CHANGE(a.run.input.dtype = kF32), "input.dtype is 1"},
    {run, CHANGE(a.run.input.dtype = 99), "input.dtype is 99"},
    {run, CHANGE(a.run.input.rank = 5), "input.rank is 5"},
    {run, CHANGE(a.run.input.rank = -1), "input.rank is -1"},
    {run, CHANGE(a.run.input.shape[0] = MOEKERN_MAX_TOKENS + 1), "input.shape[0] is 131073"},
    {run, CHANGE(a.run.input.shape[0] += size_t{1} << 32), "input.shape[0] is 4294967306"},
    {run, CHANGE(a.run.input.shape[1] = 128), "input.shape[1] is 128"},
    {run, CHANGE(set_strides(a.run.input, 128)), "input.strides[0] is 128"},
    {run, CHANGE(set_strides(a.run.input, 288, 2)), "input.strides[1] is 2"},
    {run, CHANGE(set_strides(a.run.input, size_t{1} << 63)), "input.strides[0] is 92233720368547"},
    {run, CHANGE(a.run.output = {}), "output.dtype is 0"},
    {run, CHANGE(a.run.output.shape[0] = 9), "output.shape[0] is 9"},
    {run, CHANGE(a.run.output.data = a.run.input.data; shift(a.run.output.data, 288)), "overlaps"},
    {run, CHANGE(a.run.output.data = a.plan.down.values.data), "overlaps"},
    {run, CHANGE(a.run.logits.shape[1] = 15), "logits.shape[1] is 15"},
    {run, CHANGE(a.run.logits.dtype = kI32), "logits.dtype is 5"},
    {run, CHANGE(a.run.logits = {}), "both absent"},
    {run, CHANGE(a.run.ids = a.route.ids), "ids is given"},
    {run, CHANGE(a.use_ids(); a.run.weights = {}), "weights.dtype is 0"},
    {run, CHANGE(a.use_ids(); a.run.ids.dtype = kF32), "ids.dtype is 1"},
    {run, CHANGE(a.use_ids(); a.run.ids.shape[1] = 33), "ids.shape[1] is 33"},
    {run, CHANGE(a.use_ids(); a.run.ids.shape[1] = 0), "ids.shape[1] is 0"},
    {run, CHANGE(a.use_ids(); a.run.weights.shape[1] = 3), "weights.shape[1] is 3"},

    {plan, CHANGE(a.context = {a.layer.opaque}), "context is 0x", kBadHandle},
    {plan, CHANGE(a.plan.options.bank_count = 0), "bank_count is 0"},
    {plan, CHANGE(a.plan.options.bank_count = 4), "bank_count is 4"},
    {plan, CHANGE(a.plan.options.banks = nullptr), "banks is NULL"},
    {plan, CHANGE(a.plan.bank_pointer = nullptr), "banks[0] is NULL"},
    {plan, CHANGE(a.plan.bank.up = nullptr), "up is NULL"},
    {plan, CHANGE(a.plan.bank.down = a.plan.bank.up), "down.values.shape[1] is 48"},
    {plan, CHANGE(a.plan.gate.values.shape[0] = 0), "gate.values.shape[0] is 0"},
    {plan, CHANGE(a.plan.gate.values.shape[0] = 4097), "gate.values.shape[0] is 4097"},
    {plan, CHANGE(a.plan.gate.values.shape[1] = 40), "gate.values.shape[1] is 40"},
    {plan, CHANGE(a.plan.gate.values.shape[2] = 65552), "gate.values.shape[2] is 65552"},
    {plan, CHANGE(a.plan.up.values.shape[0] = 15), "up.values.shape[0] is 15"},
    {plan, CHANGE(a.plan.up.values.strides[0] = 144), "up.values.strides[0] is 144"},
    {plan, CHANGE(a.plan.up.values.dtype = kBf16), "up.values.dtype is 2"},
    {plan, CHANGE(a.plan.gate.encoding = MOEKERN_ENCODING_PLAIN), "gate.encoding is 0"},
    {plan, CHANGE(a.plan.gate.encoding = 9), "gate.encoding is 9"},
    {plan, CHANGE(a.plan.down.scales = {}), "down.scales.dtype is 0"},
    {plan, CHANGE(std::swap(a.plan.down.scales.shape[1], a.plan.down.scales.shape[2])),
     "down.scales.shape[1] is 1"},
    {plan, CHANGE(a.plan.down.block_cols = 32), "down.block_cols is 32", kUnsupported},
    {plan, CHANGE(a.routing.top_k = 0), "routing.top_k is 0"},

    {size, CHANGE(a.layer = {a.context.opaque}), "layer is 0x", kBadHandle},
    {size, CHANGE(a.limits.tokens = MOEKERN_MAX_TOKENS + 1), "tokens is 131073"},
    {size, CHANGE(a.limits.top_k = 33), "top_k is 33"},

    {wrap, CHANGE(a.context = {}), "context is the null handle", kBadHandle},
    {wrap, CHANGE(a.scratch.scratch = nullptr), "scratch is NULL"},
    {wrap, CHANGE(shift(a.scratch.scratch, 8)), "scratch is 0x"},

    {route, CHANGE(a.context = {}), "context is the null handle", kBadHandle},
    {route, CHANGE(a.route.routing = nullptr), "routing is NULL"},
    {route, CHANGE(a.routing.top_k = (size_t{1} << 32) + 2), "top_k is 4294967298"},
    {route, CHANGE(a.routing.top_k = 33), "top_k is 33"},
    {route, CHANGE(a.routing.top_groups = 1), "top_k is 4"},
    {route, CHANGE(a.routing.score = 5), "score is 5"},
    {route, CHANGE(a.routing.groups = 5), "groups is 5"},
    {route, CHANGE(a.routing.groups = (size_t{1} << 32) + 8), "groups is 4294967304"},
    {route, CHANGE(a.routing.top_groups = 9), "top_groups is 9"},
    {route, CHANGE(a.routing.group_rank = 2), "group_rank is 2"},
    {route, CHANGE(a.routing.renormalize = -1), "renormalize is -1"},
    {route, CHANGE(a.routing.scale = NAN), "scale is nan"},
    {route, CHANGE(a.routing.scale = INFINITY), "scale is inf"},
    {route, CHANGE(a.routing.bias.shape[0] = 8), "bias.shape[0] is 8"},
    {route, CHANGE(a.routing.bias.dtype = kBf16), "bias.dtype is 2"},
    {route, CHANGE(a.route.logits.shape[1] = 4104), "logits.shape[1] is 4104"},
    {route, CHANGE(a.route.ids.shape[1] = 3), "ids.shape[1] is 3"},
    {route, CHANGE(a.route.weights.dtype = kBf16), "weights.dtype is 2"},
    {route, CHANGE(a.route.weights.data = a.route.ids.data), "overlaps"},

    {align, CHANGE(a.stage_workspace = {a.context.opaque}), "workspace is 0x", kBadHandle},
    {align, CHANGE(a.align.alignment = nullptr), "alignment is NULL"},
    {align, CHANGE(a.align.experts = 0), "experts is 0"},
    {align, CHANGE(a.align.experts = 4097), "experts is 4097"},
    {align, CHANGE(a.alignment.block_size = 0), "block_size is 0"},
    {align, CHANGE(a.alignment.sorted_ids.shape[0] -= 1), "sorted_ids.shape[0] is 151"},
    {align, CHANGE(a.alignment.block_experts.shape[0] -= 1), "block_experts.shape[0] is 18"},
    {align, CHANGE(a.alignment.padded_count.dtype = kI64), "padded_count.dtype is 6"},
    {lengths, CHANGE(a.alignment.block_size = 65537), "block_size is 65537"},
    {lengths, CHANGE(a.align.ids.shape[0] = SIZE_MAX), "ids.shape[0] is 18446744073709551615"},

    {quantize, CHANGE(a.context = {}), "context is the null handle", kBadHandle},
    {quantize, CHANGE(a.quantize.input.shape[0] = 4194305), "input.shape[0] is 4194305"},
    {quantize, CHANGE(a.quantize.input.shape[1] = 24), "input.shape[1] is 24"},
    {quantize, CHANGE(a.quantize.output.dtype = kBf16), "output.dtype is 2"},
    {quantize, CHANGE(a.quantize.scales.shape[1] = 1), "scales.shape[1] is 1"},

    {gemm, CHANGE(a.stage_workspace = {}), "workspace is the null handle", kBadHandle},
    {gemm, CHANGE(a.gemm.matrix = nullptr), "matrix is NULL"},
    {gemm, CHANGE(a.gemm.up = &a.plan.down), "up.values.shape[1] is 144"},
    {gemm, CHANGE(a.gemm.up = nullptr), "output.dtype is 4"},
    {gemm, CHANGE(a.gemm.input.dtype = kBf16), "input_scales is given"},
    {gemm, CHANGE(a.gemm.input_scales = {}), "input_scales.dtype is 0"},
    {gemm, CHANGE(a.gemm.output_scales.shape[0] = 10), "output_scales.shape[0] is 10"},
    {gemm, CHANGE(a.gemm.routes_per_row = 33), "routes_per_row is 33"},
    {gemm, CHANGE(a.gemm.routes_per_row = 3), "output.shape[0] is 40"},
    {gemm, CHANGE(a.alignment.block_size = 4), "block_experts.shape[0] is 19"},

    {combine, CHANGE(a.context = {}), "context is the null handle", kBadHandle},
    {combine, CHANGE(a.combine.input.shape[0] = 39), "input.shape[0] is 39"},
    {combine, CHANGE(a.combine.experts = 0), "experts is 0"},
    {combine, CHANGE(a.combine.ids.shape[1] = 2), "ids.shape[1] is 2"},
    {combine, CHANGE(a.combine.output.shape[1] = 16), "output.shape[1] is 16"},
    {combine, CHANGE(a.combine.output.data = a.combine.input.data), "overlaps"},
};

const std::vector<Change<Args>> kCpuFaults{
    {run, CHANGE(a.stream = &a), "stream is 0x"},
    {route, CHANGE(a.stream = &a), "stream is 0x"},
    {align, CHANGE(a.stream = &a), "stream is 0x"},
    {gemm, CHANGE(a.stream = &a), "stream is 0x"},
    {combine, CHANGE(a.stream = &a), "stream is 0x"},
    {quantize, CHANGE(a.stream = &a), "stream is 0x"},
};

const std::vector<Change<Args>> kCudaFaults{
    {run, CHANGE(shift(a.run.input.data, 8)), "input.data is 0x"},
    {run, CHANGE(set_strides(a.run.output, 148)), "output.strides[0] is 148"},
    {run, CHANGE(set_strides(a.run.input, size_t{1} << 30)), "input.strides[0] is 1073741824"},
    {plan, CHANGE(shift(a.plan.down.values.data, 8)), "down.values.data is 0x"},
    {plan,
     CHANGE(a.plan.gate.values.dtype = kF32; a.plan.gate.scales = {}; a.plan.gate.encoding = 0),
     "gate.values.dtype is 1", kUnsupported},
    {quantize, CHANGE(a.quantize.input.dtype = kF32), "input.dtype is 1", kUnsupported},
    {combine, CHANGE(a.combine.input.dtype = a.combine.output.dtype = kF32), "input.dtype is 1",
     kUnsupported},
};

TEST_ON_EVERY_BACKEND(faults, "bad arguments are refused", "[abi]") {
  Scene scene(device, 10, kE4m3);
  for (const auto *table : {&kFaults, device.is_cuda() ? &kCudaFaults : &kCpuFaults}) {
    for (const Change<Args> &fault : *table) {
      CAPTURE(fault.words);
      Args args(scene);
      fault.apply(args);
      CHECK(refused(fault.call(args), fault.status, fault.words));
      CHECK((args.answer == 77 && args.new_layer.opaque == 77 && args.new_workspace.opaque == 77));
      REQUIRE((scene.frame.untouched() && scene.stages.frame.untouched()));
    }
  }
  scene.enqueue();
  CHECK(scene.finish());
}

TEST_ON_EVERY_BACKEND(mismatched, "a workspace or layer unfit for the call is refused", "[abi]") {
  Scene scene(device, 300, kBf16);
  Args args(scene);
  SECTION("too little scratch") {
    const size_t bytes = scene.model.layer.scratch_bytes(300) - 1;
    const Workspace small(device, bytes);
    args.workspace = small.handle;
    CHECK(refused(run(args), MOEKERN_STATUS_INVALID_ARGUMENT, text("scratch_bytes is ", bytes)));
  }
  SECTION("a workspace of another context") {
    const Workspace foreign(twins_of(device).front(), scene.model.layer.scratch_bytes(300));
    args.workspace = foreign.handle;
    CHECK(refused(run(args), MOEKERN_STATUS_INVALID_ARGUMENT, "workspace is 0x"));
  }
  SECTION("a layer with no routing") {
    const Layer unrouted(device, {scene.model.bank, nullptr});
    args.layer = unrouted.handle;
    CHECK(refused(run(args), MOEKERN_STATUS_INVALID_ARGUMENT, "logits is given"));
    CHECK(refused(size(args), MOEKERN_STATUS_INVALID_ARGUMENT, "top_k is 0"));
  }
  CHECK(scene.frame.untouched());
  scene.enqueue();
  CHECK(scene.finish());
}

TEST_ON_EVERY_BACKEND(null_pointers, "null pointers are refused", "[abi]") {
  const Scene scene(device, 10, kBf16);
  Args a(scene);
  moekern_buffer buffer{};
  void *data = nullptr;
  for (const Outcome &outcome : {
           attempt(moekern_context_create, &device.options, nullptr),
           attempt(moekern_context_describe, a.context, nullptr),
           attempt(moekern_context_copy, a.context, nullptr, &data, 1, nullptr),
           attempt(moekern_context_copy, a.context, &data, nullptr, 1, nullptr),
           attempt(moekern_buffer_create, a.context, 1, nullptr, &data),
           attempt(moekern_buffer_create, a.context, 1, &buffer, nullptr),
           attempt(moekern_workspace_create, a.context, nullptr, &a.new_workspace),
           attempt(moekern_workspace_create, a.context, &a.scratch, nullptr),
           attempt(moekern_layer_create, a.context, nullptr, &a.new_layer),
           attempt(moekern_layer_create, a.context, &a.plan.options, nullptr),
           attempt(moekern_layer_scratch_size, a.layer, nullptr, &a.answer),
           attempt(moekern_layer_scratch_size, a.layer, &a.limits, nullptr),
           attempt(moekern_layer_run, a.layer, a.workspace, nullptr, nullptr),
           attempt(moekern_route, a.context, nullptr, nullptr),
           attempt(moekern_align_lengths, nullptr, &a.answer, &a.answer),
           attempt(moekern_align_lengths, &a.align, &a.answer, nullptr),
           attempt(moekern_align_scratch_size, a.context, &a.align, nullptr),
           attempt(moekern_align, a.workspace, nullptr, nullptr),
           attempt(moekern_quantize, a.context, nullptr, nullptr),
           attempt(moekern_gemm_scratch_size, a.context, &a.gemm, nullptr),
           attempt(moekern_gemm, a.workspace, nullptr, nullptr),
           attempt(moekern_combine, a.context, nullptr, nullptr),
           attempt(moekern_linear, a.context, nullptr, nullptr),
           attempt(moekern_repack, a.context, nullptr, nullptr),
       }) {
    CHECK(refused(outcome, MOEKERN_STATUS_INVALID_ARGUMENT, " is NULL"));
  }
  CHECK(a.answer == 77);
}

} // namespace
} // namespace test
