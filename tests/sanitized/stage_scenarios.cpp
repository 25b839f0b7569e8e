// The scenarios of the calls that need neither a layer nor an exchange.
#include "scenarios.h"

namespace sanitized {
namespace {

moekern_alignment draw_alignment(Scene &scene, size_t cells, size_t block_size, size_t routes,
                                 size_t experts) {
  const size_t blocks = ceil_div(cells, block_size) + scene.choices.below(2);
  return {.sorted_ids = scene.tensor(kI32, {cells}, ids_below(routes + 1)),
          .block_experts = scene.tensor(kI32, {blocks}, ids_below(experts)),
          .padded_count = scene.tensor(kI32, {1}, ids_below(2 * cells + 1)),
          .block_size = block_size};
}

size_t draw_block_size(Choices &choices) {
  return choices.size(choices.from(1, 8), {16, 128}, choices.vast ? MOEKERN_MAX_BLOCK_SIZE : 4096);
}

// Gives null if a call failed.
const moekern_alignment *align(Scene &scene, moekern_align_args args, size_t routes) {
  const size_t block_size = draw_block_size(scene.choices);
  args.alignment = scene.describe(moekern_alignment{.block_size = block_size});
  args.tail = scene.choices.up_to(MOEKERN_TAIL_ZERO);
  auto *cells = scene.output<size_t>(), *bytes = scene.output<size_t>();
  if (!scene.call(ENTRY(align_lengths), scene.describe(args), cells, scene.output<size_t>()) ||
      !scene.call(ENTRY(align_scratch_size), scene.context, scene.describe(args), bytes)) {
    return nullptr;
  }
  require(*cells <= MOEKERN_MAX_ALIGNMENT_LENGTH, "align_lengths", "they are within the limit");
  args.alignment = scene.describe(
      draw_alignment(scene, *cells + scene.choices.below(2), block_size, routes, args.experts));
  if (!scene.choices.vast) {
    const moekern_workspace workspace = make_workspace(scene, *bytes);
    meddle(scene);
    scene.call(ENTRY(align), workspace, scene.describe(args), kNoStream);
  }
  return args.alignment;
}

// With e4m3 input, the output may be e4m3 too.
void draw_gemm_scales(Scene &scene, moekern_gemm_args &args, const MatrixShape &shape) {
  Choices &choices = scene.choices;
  const size_t rows = args.input.shape[0], routes = args.output.shape[0];
  if (choices.flip()) {
    args.input_scale = scene.tensor(kF32, {1});
  } else {
    const size_t groups = choices.flip() ? 1 : ceil_div(shape.first_col + shape.cols, kScaleBlock);
    args.input_scales = scene.tensor(kF32, {rows, groups});
  }
  if ((args.up == nullptr && args.activation == nullptr) || !choices.flip()) {
    return;
  }
  args.output = scene.tensor(kE4m3, {routes, shape.rows});
  if (choices.flip()) {
    args.output_scale = scene.tensor(kF32, {1});
  } else {
    args.output_scales =
        scene.tensor(kF32, {routes, ceil_div(shape.first_row + shape.rows, kScaleBlock)});
    args.quantization = choices.up_to(MOEKERN_QUANTIZATION_POWER_OF_TWO);
  }
}

} // namespace

void route_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const size_t experts = choices.size(choices.from(1, 12), {64, 257}, MOEKERN_MAX_EXPERTS);
  const size_t tokens = choices.tokens(), top_k = std::min(choices.top_k(), experts);
  const moekern_routing routing = draw_routing(scene, experts, top_k, choices.one_in(3) ? 20 : 0);
  const moekern_route_args args{.routing = scene.describe(routing),
                                .logits = scene.tensor(choices.real(), {tokens, experts}),
                                .ids = scene.tensor(choices.index(), {tokens, top_k}),
                                .weights = scene.tensor(kF32, {tokens, top_k}),
                                .token_routing =
                                    draw_token_routing(scene, routing, tokens, experts)};
  scene.call(ENTRY(route), scene.context, scene.describe(args), kNoStream);
}

void align_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const size_t experts = choices.experts(), tokens = choices.tokens(), top_k = choices.top_k();
  moekern_align_args args{.experts = experts};
  if (choices.one_in(3)) {
    args.capacity = std::min(tokens, size_t{MOEKERN_MAX_TOKENS} * MOEKERN_MAX_TOP_K / experts);
    args.counts = scene.tensor(choices.index(), {experts}, ids_below(args.capacity + 2));
  } else {
    args.ids = scene.tensor(choices.index(), {tokens, top_k}, ids_below(experts));
    if (choices.flip()) {
      args.expert_map = scene.tensor(kI32, {experts}, ids_below(experts));
      args.map_mode = choices.up_to(MOEKERN_MAP_IDS);
    }
  }
  align(scene, args, tokens * top_k);
}

void quantize_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const size_t rows = choices.tokens(), cols = choices.width();
  moekern_quantize_args args{.input = scene.tensor(choices.real(), {rows, cols}),
                             .output = scene.tensor(kE4m3, {rows, cols})};
  if (choices.one_in(4)) {
    args.scale = scene.tensor(kF32, {1});
  } else {
    args.quantization = choices.up_to(MOEKERN_QUANTIZATION_TOKENS);
    const bool by_token = args.quantization == MOEKERN_QUANTIZATION_TOKENS;
    args.scales = scene.tensor(kF32, {rows, by_token ? 1 : ceil_div(cols, kScaleBlock)});
  }
  scene.call(ENTRY(quantize), scene.context, scene.describe(args), kNoStream);
}

void gemm_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const int dtype = choices.real();
  const Format format = draw_format(choices, dtype);
  const MatrixShape shape{choices.experts(), choices.width(), format.fit(choices.width()),
                          format.is_scaled() && choices.flip() ? format.first : 0, format.first};
  const size_t tokens = choices.tokens(), top_k = choices.top_k(), routes = tokens * top_k;
  const bool gated = choices.flip();
  const bool quantized = format.for_e4m3 || (format.is_scaled() && !choices.one_in(4));
  moekern_gemm_args args{.matrix = draw_matrix(scene, format, shape),
                         .up = gated ? draw_matrix(scene, format, shape) : nullptr,
                         .input = scene.tensor(quantized ? kE4m3 : dtype, {tokens, shape.cols}),
                         .output = scene.tensor(dtype, {routes, shape.rows}),
                         .routes_per_row = top_k,
                         .activation = draw_activation(scene, gated),
                         .route_weights =
                             tensor_if(scene, choices.one_in(4), kF32, {tokens, top_k})};
  if (!gated && args.activation == nullptr && present(args.route_weights)) {
    args.weight_order = choices.up_to(MOEKERN_WEIGHT_AFTER_BIAS);
  }
  if (quantized) {
    draw_gemm_scales(scene, args,
                     format.for_e4m3 ? MatrixShape{shape.experts, shape.rows, shape.cols} : shape);
  }
  if (choices.one_in(3)) {
    const moekern_tensor ids = scene.tensor(kI32, {tokens, top_k}, ids_below(shape.experts));
    args.alignment = align(scene, {.ids = ids, .experts = shape.experts}, routes);
  } else { // from elsewhere, in no order at all
    args.alignment = scene.describe(draw_alignment(
        scene, routes + choices.below(4), draw_block_size(choices), routes, shape.experts));
  }
  auto *bytes = scene.output<size_t>();
  if (args.alignment != nullptr &&
      scene.call(ENTRY(gemm_scratch_size), scene.context, scene.describe(args), bytes) &&
      !choices.vast) {
    const moekern_workspace workspace = make_workspace(scene, *bytes);
    meddle(scene);
    scene.call(ENTRY(gemm), workspace, scene.describe(args), kNoStream);
  }
}

moekern_combine_args draw_combine(Scene &scene, int dtype, size_t tokens, size_t top_k,
                                  size_t hidden, size_t experts) {
  Choices &choices = scene.choices;
  moekern_combine_args args{.weights = scene.tensor(kF32, {tokens, top_k}),
                            .output = scene.tensor(dtype, {tokens, hidden})};
  if (choices.flip()) {
    args.experts = experts;
    args.identity_experts = experts < MOEKERN_MAX_EXPERTS ? choices.below(2) : 0;
    args.ids = scene.tensor(choices.index(), {tokens, top_k}, ids_below(experts + 1));
    args.identity_input = tensor_if(scene, args.identity_experts != 0, dtype, {tokens, hidden});
  }
  if (choices.flip()) {
    args.shared = scene.tensor(dtype, {tokens, hidden});
    args.shared_weights = tensor_if(scene, choices.flip(), kF32, {tokens});
  }
  return args;
}

void combine_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const int dtype = choices.real();
  const size_t tokens = choices.tokens(), top_k = choices.top_k(), hidden = choices.width();
  moekern_combine_args args = draw_combine(scene, dtype, tokens, top_k, hidden, choices.experts());
  args.input = scene.tensor(dtype, {tokens * top_k, hidden});
  scene.call(ENTRY(combine), scene.context, scene.describe(args), kNoStream);
}

void linear_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const int half = choices.half();
  const bool scaled = choices.one_in(3), gated = choices.flip();
  const Format format =
      scaled ? Format{MOEKERN_ENCODING_SCALED, kE4m3, kF32, MOEKERN_MAX_WIDTH, MOEKERN_MAX_WIDTH}
             : Format{.dtype = choices.pick({half, kF32})};
  const MatrixShape shape{1, choices.any_width(), choices.any_width()};
  const size_t tokens = choices.tokens();
  const int input = scaled ? kE4m3 : choices.pick({half, kF32});
  const int output = choices.pick({kF32, half, kE4m3});
  moekern_linear_args args{.matrix = draw_matrix(scene, format, shape),
                           .up = gated ? draw_matrix(scene, format, shape) : nullptr,
                           .activation = draw_activation(scene, gated),
                           .input = scene.tensor(input, {tokens, shape.cols}),
                           .input_scale = tensor_if(scene, scaled && choices.flip(), kF32, {1}),
                           .output = scene.tensor(output, {tokens, shape.rows}),
                           .output_scale =
                               tensor_if(scene, output == kE4m3 && choices.flip(), kF32, {1})};
  if (choices.one_in(3)) {
    args.positions = scene.tensor(choices.index(), {tokens}, ids_below(100000));
    args.scaled_columns = choices.from(1, shape.rows);
    args.position_period = choices.pick<size_t>({8192, 1, INT32_MAX});
    args.position_scale = 0.1F;
  }
  scene.call(ENTRY(linear), scene.context, scene.describe(args), kNoStream);
}

void repack_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  const int dtype = choices.pick({kBf16, kF32, kE4m3, kF16});
  const size_t experts = choices.experts(), rows = choices.any_width(), cols = choices.any_width();
  const bool single = choices.one_in(4);
  const auto stack = [&](size_t first, size_t second) {
    return single ? scene.tensor(dtype, {first, second})
                  : scene.tensor(dtype, {experts, first, second});
  };
  const moekern_repack_args args{.source = stack(cols, rows), .destination = stack(rows, cols)};
  scene.call(ENTRY(repack), scene.context, scene.describe(args), kNoStream);
}

void rebalance_scenario(Scene &scene) {
  Choices &choices = scene.choices;
  if (scene.starving() == Starving::each_in_turn) {
    choices.keep_small(); // the search allocates as it goes, so trying each takes its time squared
  }
  const size_t layers = choices.pick<size_t>({1, 1, 1, 2, 0});
  const size_t experts = choices.size(choices.from(1, 6), {8, 12, 16}, 64);
  const size_t gpus = choices.size(choices.from(1, 3), {4, 6, 8}, 32);
  const size_t slots = gpus * (ceil_div(experts, gpus) + choices.below(2));
  const bool single = layers == 1 && choices.flip();
  const auto stack = [&](int dtype, Fill fill, auto... sides) {
    return single ? scene.tensor(dtype, {sides...}, fill)
                  : scene.tensor(dtype, {layers, sides...}, fill);
  };
  const Fill placement{Fill::cycle, experts};
  moekern_rebalance_args args{
      .load = stack(choices.pick({kI32, kF32, kI64, kU32}), {Fill::counts}, experts),
      .groups = choices.divisor_of(experts),
      .nodes = choices.divisor_of(gpus),
      .gpus = gpus,
      .slot_experts = stack(choices.index(), placement, slots),
      .replica_slots = stack(choices.index(), {}, experts, slots - experts + 1),
      .replica_counts = stack(choices.index(), {}, experts),
      .slack = choices.pick({0.0F, 0.1F, 10.0F}),
      .policy = choices.up_to(MOEKERN_BALANCE_REFINED)};
  if (choices.flip()) {
    args.previous = choices.flip() ? args.slot_experts : stack(choices.index(), placement, slots);
  }
  scene.call(ENTRY(rebalance), scene.describe(args));
}

} // namespace sanitized
