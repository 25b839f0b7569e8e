#include "recipes.h"

#include <array>

namespace sanitized {
namespace {

constexpr size_t kWhole = MOEKERN_MAX_WIDTH;

void draw_scaled(Choices &choices, Format &format) {
  format.dtype = kE4m3;
  format.scales = choices.pick({kF32, kBf16, kF16, kE8m0});
  format.block_rows = choices.pick<size_t>({0, kScaleBlock, kWhole, 1});
  format.block_cols =
      format.block_rows == 1 ? kWhole : choices.pick<size_t>({0, kScaleBlock, kWhole});
  if (format.block_rows != kWhole && format.block_cols != kWhole && choices.flip()) {
    format.first = 112 - 16 * choices.below(7);
  }
}

// int8, MXFP8 or one of GGUF's types.
void draw_in_place(Choices &choices, Format &format) {
  constexpr std::array<size_t, 15> kBlockBytes{32,  1,   18,  20,  22, 24,  34, 84,
                                               110, 144, 176, 210, 18, 136, 17};
  const size_t index = choices.below(kBlockBytes.size());
  format.encoding = MOEKERN_ENCODING_INT8 + static_cast<int>(index);
  if (format.encoding == MOEKERN_ENCODING_MXFP8) {
    format.dtype = kE4m3;
    format.scales = choices.pick({kE8m0, kU8});
    return;
  }
  format.dtype = kU8;
  format.stored_bytes = kBlockBytes[index];
  format.stored_cols = format.stored_bytes > 34 ? 256 : 32;
  format.eight_bit_inputs = choices.flip();
  format.packs_blocks =
      !format.eight_bit_inputs && format.encoding != MOEKERN_ENCODING_GGUF_Q2_K && choices.flip();
  if (format.encoding == MOEKERN_ENCODING_INT8) {
    format.dtype = choices.pick({kI8, kU8});
    format.scales = choices.real();
    format.block_cols = choices.pick<size_t>({0, 32, 96, kWhole});
  }
}

size_t group_of(const Format &format) {
  const size_t usual =
      format.encoding == MOEKERN_ENCODING_MXFP4 || format.encoding == MOEKERN_ENCODING_MXFP8 ? 32
      : format.encoding == MOEKERN_ENCODING_NVFP4                                            ? 16
                                                  : kScaleBlock;
  return format.block_cols != 0 ? format.block_cols : usual;
}

// The tensors of one matrix, which may all leave out a single expert's dimension.
class Stacker {
public:
  Stacker(Scene &scene, size_t experts)
      : scene_(scene), experts_(experts), single_(experts == 1 && scene.choices.flip()) {}

  moekern_tensor operator()(int dtype, auto... sides) const {
    return single_ ? scene_.tensor(dtype, {sides...}) : scene_.tensor(dtype, {experts_, sides...});
  }

private:
  Scene &scene_;
  size_t experts_;
  bool single_;
};

void draw_four_bit(const Stacker &stack, const Format &format, const MatrixShape &shape,
                   moekern_matrix &matrix) {
  const size_t rows = shape.rows, cols = shape.cols;
  const size_t groups = ceil_div(shape.first_col + cols, group_of(format));
  const bool transposed = format.encoding >= MOEKERN_ENCODING_GPTQ;
  const auto side_by_side = [&](int dtype, size_t outputs, size_t inputs) {
    return transposed ? stack(dtype, inputs, outputs) : stack(dtype, outputs, inputs);
  };
  matrix.values = format.encoding == MOEKERN_ENCODING_AWQ
                      ? side_by_side(format.dtype, rows / 8, cols)
                      : side_by_side(format.dtype, rows, cols / (format.dtype == kU8 ? 2 : 8));
  matrix.scales = side_by_side(format.scales, rows, groups);
  if (format.zero_points) {
    matrix.zero_points = side_by_side(format.dtype, rows / 8, groups);
  }
}

void pack(Scene &scene, const Stacker &stack, size_t experts, moekern_matrix &matrix) {
  auto *bytes = scene.output<size_t>();
  if (!scene.call(ENTRY(pack_size), scene.context, scene.describe(matrix), bytes)) {
    return;
  }
  // Lossless weights get room for some of their exceptions, or for none.
  const bool lossless = matrix.encoding == MOEKERN_ENCODING_LOSSLESS;
  matrix.packed = stack(kU8, *bytes + (lossless ? 16 * scene.choices.below(100) : 0));
  if (!scene.choices.vast) {
    const moekern_tensor needed = scene.tensor(kI64, {experts});
    scene.call(ENTRY(pack_measure), scene.context, scene.describe(matrix),
               scene.descriptors.array(&needed, 1), kNoStream);
    scene.call(ENTRY(pack), scene.context, scene.describe(matrix), kNoStream);
  }
  if (scene.choices.flip()) {
    matrix.values.data = matrix.scales.data = matrix.zero_points.data = nullptr;
  }
}

void draw_types(Scene &scene, size_t experts, moekern_routing &routing) {
  const size_t groups = std::max<size_t>(routing.groups, 1);
  const size_t top_groups = routing.top_groups != 0 ? routing.top_groups : groups;
  std::vector<moekern_expert_range> ranges(scene.choices.from(1, 3));
  for (moekern_expert_range &range : ranges) {
    range.count =
        groups * scene.choices.from(ceil_div(routing.top_k, top_groups), experts / groups);
    range.first = scene.choices.from(0, experts - range.count);
  }
  routing.type_ranges = scene.descriptors.array(ranges.data(), ranges.size());
  routing.type_count = ranges.size();
}

} // namespace

Format draw_format(Choices &choices, int dtype) {
  Format format{.dtype = dtype};
  if (dtype == kF32) {
    return format;
  }
  if (choices.one_in(8)) {
    draw_in_place(choices, format);
    return format;
  }
  const int last = dtype == kBf16 ? MOEKERN_ENCODING_LOSSLESS : MOEKERN_ENCODING_AWQ;
  format.encoding = choices.up_to(choices.flip() ? last : MOEKERN_ENCODING_SCALED);
  if (format.is_scaled()) {
    draw_scaled(choices, format);
  } else if (format.is_four_bit() && format.encoding >= MOEKERN_ENCODING_INT4) {
    format.dtype = choices.pick({kI32, kU32});
    format.scales = choices.half();
    format.block_cols = choices.pick<size_t>({0, 32, 64, 96, 256, kWhole});
    format.zero_points = choices.flip();
    format.first = group_of(format) - 32 * choices.from(1, group_of(format) / 32);
  } else if (format.is_four_bit()) {
    format.dtype = kU8;
    format.scales = format.encoding == MOEKERN_ENCODING_NVFP4 ? kE4m3 : choices.pick({kE8m0, kU8});
    format.block_cols = choices.flip() ? group_of(format) : 0;
  }
  format.for_e4m3 =
      format.is_four_bit() && format.encoding != MOEKERN_ENCODING_NVFP4 && choices.flip();
  return format;
}

const moekern_matrix *draw_matrix(Scene &scene, const Format &format, const MatrixShape &shape) {
  Choices &choices = scene.choices;
  const Stacker stack(scene, shape.experts);
  moekern_matrix matrix{.block_rows = format.block_rows,
                        .block_cols = format.block_cols,
                        .encoding = format.encoding,
                        .contents = choices.up_to(MOEKERN_CONTENTS_SETTLED),
                        .first_row = shape.first_row,
                        .first_col = shape.first_col,
                        .input_dtype = format.for_e4m3           ? kE4m3
                                       : format.eight_bit_inputs ? kI8
                                                                 : 0};
  if (format.is_four_bit()) {
    draw_four_bit(stack, format, shape, matrix);
  } else {
    matrix.values =
        stack(format.dtype, shape.rows, shape.cols / format.stored_cols * format.stored_bytes);
  }
  if (format.is_scaled()) {
    const auto blocks = [](size_t end, size_t block) {
      return ceil_div(end, block != 0 ? block : kScaleBlock);
    };
    matrix.scales = stack(format.scales, blocks(shape.first_row + shape.rows, format.block_rows),
                          blocks(shape.first_col + shape.cols, format.block_cols));
  } else if (!format.is_four_bit() && format.scales != MOEKERN_DTYPE_NONE) {
    matrix.scales = stack(format.scales, shape.rows, ceil_div(shape.cols, group_of(format)));
  }
  if (format.is_four_bit() || format.is_lossless() || format.packs_blocks) {
    pack(scene, stack, shape.experts, matrix);
  }
  if (choices.one_in(4)) {
    const int dtype = choices.real();
    matrix.bias = choices.flip() ? stack(dtype, shape.rows, size_t{1}) : stack(dtype, shape.rows);
  }
  matrix.global_scales = tensor_if(
      scene, format.encoding == MOEKERN_ENCODING_NVFP4 && choices.flip(), kF32, {shape.experts});
  return scene.describe(matrix);
}

const moekern_activation *draw_activation(Scene &scene, bool gated) {
  Choices &choices = scene.choices;
  if (!choices.flip()) {
    return nullptr;
  }
  if (gated && choices.one_in(6)) {
    return scene.describe(moekern_activation{.softcap = choices.pick({0.0F, 4.0F}),
                                             .up_softcap = choices.pick({0.0F, 25.0F})});
  }
  const int function = choices.up_to(MOEKERN_ACTIVATION_CAPPED_SILU);
  return scene.describe(moekern_activation{
      .function = function,
      .limit = choices.pick({0.0F, 7.0F}),
      .alpha = function == MOEKERN_ACTIVATION_SILU ? choices.pick({0.0F, 1.702F}) : 0,
      .up_offset = gated ? choices.pick({0.0F, 1.0F}) : 0});
}

moekern_routing draw_routing(Scene &scene, size_t experts, size_t top_k, size_t slots) {
  Choices &choices = scene.choices;
  moekern_routing routing{.top_k = top_k,
                          .score = choices.up_to(MOEKERN_SCORE_GIVEN),
                          .group_rank = choices.up_to(MOEKERN_GROUP_RANK_MAX),
                          .renormalize = choices.up_to(MOEKERN_RENORMALIZE_FLOORED),
                          .scale = choices.pick({0.0F, 2.5F})};
  if (routing.score == MOEKERN_SCORE_SPARSEMIXER) {
    routing.sparsemixer_epsilon = choices.pick({0.0F, 0.01F, 1.0F});
  } else if (routing.score != MOEKERN_SCORE_GIVEN && choices.one_in(6)) {
    const size_t vocabulary = choices.size(5, {100}, choices.vast ? MOEKERN_MAX_VOCABULARY : 1000);
    routing.token_table = scene.tensor(choices.index(), {vocabulary, top_k}, ids_below(experts));
  } else {
    routing.bias = tensor_if(scene, choices.flip(), kF32, {experts});
    if (choices.flip()) {
      routing.groups = choices.divisor_of(experts);
      routing.top_groups = choices.from(ceil_div(top_k, experts / routing.groups), routing.groups);
    }
  }
  if (!present(routing.token_table)) {
    if (top_k == 1 && !present(routing.bias) && routing.groups <= 1) {
      routing.ties = choices.up_to(MOEKERN_TIES_HIGHER);
    }
    if (choices.one_in(4)) {
      draw_types(scene, experts, routing);
    }
  }
  if (routing.score < MOEKERN_SCORE_SPARSEMIXER && routing.ties == MOEKERN_TIES_LOWER &&
      choices.one_in(4)) {
    routing.rank_by = choices.up_to(MOEKERN_RANK_BY_LOGIT);
    routing.logit_scale = choices.pick({0.0F, 0.5F});
    routing.logit_softcap = choices.pick({0.0F, 30.0F});
    routing.renormalize_epsilon = routing.renormalize == MOEKERN_RENORMALIZE_OFF ? 0 : 1e-6F;
  }
  routing.expert_scales = tensor_if(scene, choices.one_in(4), kF32, {experts});
  if (slots != 0) {
    const size_t replicas = choices.from(1, 3);
    routing.replica_slots = scene.tensor(choices.index(), {experts, replicas}, ids_below(slots));
    routing.replica_counts = scene.tensor(choices.index(), {experts}, ids_below(replicas + 1));
  }
  routing.load = tensor_if(scene, choices.one_in(4), choices.index(), {experts});
  return routing;
}

const moekern_token_routing *draw_token_routing(Scene &scene, const moekern_routing &routing,
                                                size_t tokens, size_t experts) {
  Choices &choices = scene.choices;
  const bool table = present(routing.token_table);
  if (!table && !choices.flip()) {
    return nullptr;
  }
  const bool takes_keys = routing.score == MOEKERN_SCORE_GIVEN && !present(routing.bias) &&
                          routing.ties == MOEKERN_TIES_LOWER;
  return scene.describe(moekern_token_routing{
      .keys = tensor_if(scene, takes_keys && choices.flip(), choices.real(), {tokens, experts}),
      .types = tensor_if(scene, routing.type_count != 0, choices.index(), {tokens},
                         ids_below(routing.type_count)),
      .token_ids = tensor_if(scene, table, choices.index(), {tokens},
                             ids_below(routing.token_table.shape[0])),
      .masked_scores = tensor_if(scene, choices.flip(), kF32, {tokens, experts}),
      .replica_offset = choices.pick<size_t>({0, 1, INT32_MAX})});
}

moekern_workspace make_workspace(Scene &scene, size_t bytes) {
  const auto options = [&](size_t size) {
    return scene.describe(
        moekern_workspace_options{.scratch = scene.memory.block(size), .scratch_bytes = size});
  };
  const bool rebinds = scene.choices.one_in(3);
  const size_t first = rebinds ? scene.choices.below(256) : bytes;
  auto *made = scene.output<moekern_workspace>();
  const moekern_workspace workspace =
      scene.call(ENTRY(workspace_create), scene.context, options(first), made)
          ? *made
          : moekern_workspace{};
  if (rebinds) {
    scene.call(ENTRY(workspace_rebind), workspace, options(bytes));
  }
  return workspace;
}

} // namespace sanitized
