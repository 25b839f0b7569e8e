// The rules of the stages' options, of the dense GEMM and of repacking.
#include "support/refusal.h"

#include <cmath>

namespace test {
namespace {

// 3 tokens, top-2 of 4 experts, whose matrices are e4m3 [16, 32].
struct Args {
  explicit Args(Arena &memory)
      : arena(memory), matrix(arena.matrix(kE4m3, {4, 16, 32})),
        dense(arena.matrix(kE4m3, {5, 130})) {
    written = {sizeof written, arena.out(kI32, {16}), arena.out(kI32, {4}), arena.out(kI32, {1}),
               4};
    align.ids = arena.in(kU32, {3, 2});
    align.experts = 4;
    align.alignment = &written;

    quantize.input = arena.in(kBf16, {3, 32});
    quantize.output = arena.out(kE4m3, {3, 32});
    quantize.scale = scalar();

    read = {sizeof read, arena.in(kI32, {16}), arena.in(kI32, {4}), arena.in(kI32, {1}), 4};
    gemm.matrix = &matrix;
    gemm.alignment = &read;
    gemm.activation = &activation;
    gemm.routes_per_row = 2;
    gemm.input = arena.in(kE4m3, {3, 32});
    gemm.output = arena.out(kE4m3, {6, 16});
    gemm.input_scale = gemm.output_scale = scalar();
    gemm.route_weights = arena.in(kF32, {3, 2});

    combine.input = arena.in(kBf16, {6, 32});
    combine.weights = gemm.route_weights;
    combine.ids = align.ids;
    combine.experts = 4;
    combine.output = arena.out(kBf16, {3, 32});
    combine.identity_experts = 2;
    combine.identity_input = combine.shared = quantize.input;
    combine.shared_weights = arena.in(kF32, {3});

    linear.matrix = &dense;
    linear.input = arena.in(kE4m3, {3, 130});
    linear.output = arena.out(kF32, {3, 5});

    repack.source = arena.in(kF16, {2, 3, 5});
    repack.destination = arena.out(kF16, {2, 5, 3});
  }

  moekern_tensor scalar() { return arena.in(kF32, {1}); }
  void add_map() { align.expert_map = arena.in(kI32, {4}); }
  void use_counts() {
    align.ids = {};
    align.counts = arena.in(kI64, {4});
    align.capacity = 3;
  }
  void use_plain(int weights, int input) {
    dense = arena.matrix(weights, {5, 130});
    linear.input = arena.in(input, {3, 130});
  }
  void add_positions() {
    linear.positions = arena.in(kI64, {3});
    linear.scaled_columns = 5;
    linear.position_period = INT32_MAX;
  }
  // Each expert's source is followed by its destination.
  void alternate_experts() {
    repack.source.data = repack.destination.data;
    shift(repack.destination.data, 15 * size_of(kF16));
    set_strides(repack.source, 30, 5, 1);
    set_strides(repack.destination, 30, 3, 1);
  }

  Arena &arena;
  moekern_matrix matrix, dense;
  moekern_alignment written{}, read{};
  moekern_activation activation = sized<moekern_activation>();
  moekern_align_args align = sized<moekern_align_args>();
  moekern_quantize_args quantize = sized<moekern_quantize_args>();
  moekern_gemm_args gemm = sized<moekern_gemm_args>();
  moekern_combine_args combine = sized<moekern_combine_args>();
  moekern_linear_args linear = sized<moekern_linear_args>();
  moekern_repack_args repack = sized<moekern_repack_args>();
};

Outcome align(Args &a) {
  return attempt(moekern_align, a.arena.workspace.handle, &a.align, nullptr);
}
Outcome quantize(Args &a) {
  return attempt(moekern_quantize, a.arena.device.handle, &a.quantize, nullptr);
}
Outcome gemm(Args &a) { return attempt(moekern_gemm, a.arena.workspace.handle, &a.gemm, nullptr); }
Outcome combine(Args &a) {
  return attempt(moekern_combine, a.arena.device.handle, &a.combine, nullptr);
}
Outcome linear(Args &a) {
  return attempt(moekern_linear, a.arena.device.handle, &a.linear, nullptr);
}
Outcome repack(Args &a) {
  return attempt(moekern_repack, a.arena.device.handle, &a.repack, nullptr);
}

const std::vector<Change<Args>> kFaults{
    {align, CHANGE(a.align.tail = 2), "tail is 2"},
    {align, CHANGE(a.align.map_mode = MOEKERN_MAP_IDS), "map_mode is 1"},
    {align, CHANGE(a.add_map(); a.align.map_mode = 2), "map_mode is 2"},
    {align, CHANGE(a.add_map(); a.align.expert_map.shape[0] = 3), "expert_map.shape[0] is 3"},
    {align, CHANGE(a.add_map(); a.align.expert_map.dtype = kU32), "expert_map.dtype is 7"},
    {align, CHANGE(a.add_map(); a.align.expert_map.data = a.written.sorted_ids.data),
     "overlaps args.expert_map"},
    {align, CHANGE(a.align.ids = {}), "ids.rank is 0"},
    {align, CHANGE(a.align.capacity = 3), "capacity is 3"},
    {align, CHANGE(a.use_counts(); a.align.ids = a.combine.ids), "ids is given"},
    {align, CHANGE(a.use_counts(); a.add_map()), "expert_map is given"},
    {align, CHANGE(a.use_counts(); a.align.counts.shape[0] = 5), "counts.shape[0] is 5"},
    {align, CHANGE(a.use_counts(); a.align.counts.dtype = kF32), "counts.dtype is 1"},
    {align, CHANGE(a.use_counts(); a.align.capacity = 1048577), "capacity is 1048577"},
    {align, CHANGE(a.use_counts(); a.align.capacity = 5), "sorted_ids.shape[0] is 16"},

    {quantize, CHANGE(a.quantize.scale = {}), "scales.dtype is 0"},
    {quantize, CHANGE(a.quantize.scales = a.arena.out(kF32, {3, 1})), "scales is given"},
    {quantize, CHANGE(a.quantize.scale.shape[0] = 3), "scale.shape[0] is 3"},
    {quantize, CHANGE(a.quantize.scale.data = a.quantize.output.data), "overlaps args.scale"},

    {gemm, CHANGE(a.gemm.input_scales = a.arena.in(kF32, {3, 1})), "input_scales is given"},
    {gemm, CHANGE(a.gemm.output_scales = a.arena.out(kF32, {6, 1})), "output_scales is given"},
    {gemm, CHANGE(a.gemm.output_scale = {}), "output_scales.dtype is 0"},
    {gemm, CHANGE(a.gemm.output.dtype = kBf16), "output_scale is given"},
    {gemm, CHANGE(a.gemm.activation = nullptr), "output.dtype is 4"},
    {gemm, CHANGE(a.activation.up_offset = 1), "activation.up_offset is 1"},
    {gemm, CHANGE(a.gemm.weight_order = 2), "weight_order is 2"},
    {gemm, CHANGE(a.gemm.weight_order = MOEKERN_WEIGHT_AFTER_BIAS), "with an activation"},
    {gemm, CHANGE(a.gemm.route_weights.shape[1] = 1), "route_weights.shape[1] is 1"},
    {gemm, CHANGE(a.gemm.route_weights.data = a.gemm.output.data), "overlaps args.route_weights"},

    {combine, CHANGE(a.combine.ids = {}), "identity_experts is 2"},
    {combine, CHANGE(a.combine.identity_experts = 4093), "identity_experts is 4093"},
    {combine, CHANGE(a.combine.identity_experts = 0), "identity_input is given"},
    {combine, CHANGE(a.combine.identity_input = {}), "identity_input.dtype is 0"},
    {combine, CHANGE(a.combine.identity_input.shape[0] = 6), "identity_input.shape[0] is 6"},
    {combine, CHANGE(a.combine.shared.dtype = kF32), "shared.dtype is 1"},
    {combine, CHANGE(a.combine.shared = {}), "shared_weights is given"},
    {combine, CHANGE(a.combine.shared_weights.shape[0] = 1), "shared_weights.shape[0] is 1"},
    {combine, CHANGE(a.combine.shared = a.combine.output), "overlaps args.shared"},

    {linear, CHANGE(a.linear.matrix = nullptr), "matrix is NULL"},
    {linear, CHANGE(a.linear.matrix = &a.matrix), "matrix.values.shape[0] is 4"},
    {linear, CHANGE(a.dense.values.shape[0] = 0), "matrix.values.shape[0] is 0"},
    {linear, CHANGE(a.dense.values.shape[1] = 65537), "matrix.values.shape[1] is 65537"},
    {linear, CHANGE(a.dense.block_cols = 0; a.dense.scales.shape[1] = 2), "matrix.scales has 1 x 2",
     kUnsupported},
    {linear, CHANGE(a.matrix = a.arena.matrix(kE4m3, {6, 130}); a.linear.up = &a.matrix),
     "up.values.shape[0] is 6"},
    {linear, CHANGE(a.linear.activation = &a.activation; a.activation.up_offset = 1),
     "up_offset is 1"},
    {linear, CHANGE(a.linear.input.dtype = kBf16), "input.dtype is 2"},
    {linear, CHANGE(a.use_plain(kBf16, kE4m3)), "input.dtype is 4"},
    {linear, CHANGE(a.linear.input.shape[1] = 128), "input.shape[1] is 128"},
    {linear, CHANGE(a.linear.input.shape[0] = MOEKERN_MAX_TOKENS + 1), "input.shape[0] is 131073"},
    {linear, CHANGE(a.use_plain(kBf16, kBf16); a.linear.input_scale = a.scalar()),
     "input_scale is given"},
    {linear, CHANGE(a.linear.output_scale = a.scalar()), "output_scale is given"},
    {linear, CHANGE(a.linear.output.dtype = kI32), "output.dtype is 5"},
    {linear, CHANGE(a.linear.output.shape[1] = 4), "output.shape[1] is 4"},
    {linear, CHANGE(a.linear.output.data = a.linear.input.data), "overlaps args.input"},
    {linear, CHANGE(a.linear.scaled_columns = 1), "scaled_columns is 1"},
    {linear, CHANGE(a.linear.position_period = 8192), "position_period is 8192"},
    {linear, CHANGE(a.linear.position_scale = 0.1F), "position_scale is 0.1"},
    {linear, CHANGE(a.add_positions(); a.linear.positions.shape[0] = 2), "positions.shape[0] is 2"},
    {linear, CHANGE(a.add_positions(); a.linear.scaled_columns = 0), "scaled_columns is 0"},
    {linear, CHANGE(a.add_positions(); a.linear.scaled_columns = 6), "scaled_columns is 6"},
    {linear, CHANGE(a.add_positions(); a.linear.position_period = 0), "position_period is 0"},
    {linear, CHANGE(a.add_positions(); ++a.linear.position_period), "period is 2147483648"},
    {linear, CHANGE(a.add_positions(); a.linear.position_scale = NAN), "position_scale is nan"},
    {linear, CHANGE(a.linear.reserved = 1), "reserved is 1"},
    {linear, CHANGE(a.dense.contents = 2), "contents is 2"},

    {repack, CHANGE(a.repack.layout = 1), "layout is 1"},
    {repack, CHANGE(a.repack.source.dtype = kI32), "source.dtype is 5"},
    {repack, CHANGE(a.repack.source.shape[0] = 4097), "source.shape[0] is 4097"},
    {repack, CHANGE(a.repack.source.shape[1] = 0), "source.shape[1] is 0"},
    {repack, CHANGE(a.repack.source.shape[2] = 131073), "source.shape[2] is 131073"},
    {repack, CHANGE(a.repack.destination.dtype = kBf16), "destination.dtype is 2"},
    {repack, CHANGE(a.repack.destination = a.arena.out(kF16, {2, 3, 5})),
     "destination.shape[1] is 3"},
    {repack, CHANGE(a.repack.source = a.arena.in(kF16, {3, 5})), "destination.rank is 3"},
    {repack, CHANGE(a.repack.source.data = a.repack.destination.data), "overlaps args.source"},
    // Only the last expert's destination is in the way.
    {repack,
     CHANGE(a.repack.source.data = a.repack.destination.data; shift(a.repack.source.data, 58)),
     "overlaps args.source"},
};

const std::vector<Change<Args>> kCudaFaults{
    {linear, CHANGE(a.use_plain(kF32, kF32)), "input.dtype is 1", kUnsupported},
    {combine, CHANGE(shift(a.combine.shared.data, 2)), "shared.data is 0x"},
};

const std::vector<Change<Args>> kVariants{
    {align, CHANGE(a.add_map(); a.align.map_mode = MOEKERN_MAP_IDS), "mapped ids"},
    {align, CHANGE(a.use_counts()), "counts"},
    {align, CHANGE(a.use_counts(); a.align.capacity = 0), "no capacity"},
    {quantize, CHANGE(), "a static scale"},
    {gemm, CHANGE(), "ungated, to e4m3"},
    {combine, CHANGE(), "identity and shared experts"},
    {linear, CHANGE(a.add_positions(); shift(a.linear.input.data, 1)), "an input that is not wide"},
    {linear, CHANGE(a.use_plain(kF32, kBf16)), "f32 weights"},
    {linear, CHANGE(a.dense = a.arena.matrix(kE4m3, {1, 5, 130}); a.linear.up = &a.dense),
     "a stack of one"},
    {linear,
     CHANGE(a.linear.input.shape[0] = a.linear.output.shape[0] = 0;
            a.linear.input.data = a.linear.output.data = nullptr),
     "no tokens"},
    {repack, CHANGE(a.alternate_experts()), "tensors that interleave"},
};

TEST_ON_EVERY_BACKEND(stage_faults, "bad options of the stages are refused", "[abi]") {
  Arena arena(device);
  check_refused(arena, kFaults);
  if (device.is_cuda()) {
    check_refused(arena, kCudaFaults);
  }
  check_accepted(arena, kVariants);
}

} // namespace
} // namespace test
