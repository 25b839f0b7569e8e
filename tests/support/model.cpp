#include "model.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace test {
namespace {

constexpr size_t kUploadBytes = size_t{4} << 20;

// The values, scales or biases of one matrix per expert, and where their view belongs.
struct Plane {
  int dtype;
  size_t experts, rows, cols;
  std::function<std::span<const uint8_t>(size_t expert, size_t row)> raw;
  moekern_tensor *view;
};

// Stores planes of one shape in one allocation, each expert's rows in turn or interleaved.
void store(const Device &device, std::deque<Placed> &storage, const std::vector<Plane> &planes,
           bool interleaved, Padding padding) {
  const Plane &shape = planes.front();
  const size_t row_step = interleaved ? planes.size() : 1;
  const size_t plane_step = interleaved ? 1 : shape.rows;
  const size_t expert_rows = planes.size() * shape.rows + (padding == Padding::none ? 0 : 1);
  const Placed &placed = storage.emplace_back(device, shape.dtype, shape.experts * expert_rows,
                                              shape.cols, padding, Role::input);
  const size_t at_once = blocks_of(kUploadBytes, expert_rows * shape.cols * size_of(shape.dtype));
  Table staging;
  for (size_t first = 0; first < shape.experts; first += at_once) {
    const size_t count = std::min(at_once, shape.experts - first);
    if (staging.rows != count * expert_rows) {
      staging = Table(shape.dtype, count * expert_rows, shape.cols);
    }
    for (size_t plane = 0; plane < planes.size(); ++plane) {
      for (size_t index = 0; index < count * shape.rows; ++index) {
        const size_t expert = index / shape.rows;
        const size_t row = index % shape.rows;
        staging.set_raw(expert * expert_rows + plane * plane_step + row * row_step,
                        planes[plane].raw(first + expert, row));
      }
    }
    placed.write(staging, first * expert_rows);
  }
  for (size_t plane = 0; plane < planes.size(); ++plane) {
    moekern_tensor &view = *planes[plane].view;
    view = {placed.view(plane * plane_step, 1).data,
            shape.dtype,
            3,
            {shape.experts, shape.rows, shape.cols},
            {}};
    if (expert_rows != shape.rows) {
      view.strides[0] = expert_rows * placed.stride();
      view.strides[1] = row_step * placed.stride();
      view.strides[2] = 1;
    }
  }
}

// Each expert's rows in turn, or nothing if the table is absent.
void add_plane(std::vector<Plane> &planes, const Table &table, size_t experts,
               moekern_tensor &view) {
  if (table.present()) {
    const size_t rows = table.rows / experts;
    const auto raw = [&table, rows](size_t expert, size_t row) {
      return table.raw(expert * rows + row);
    };
    planes.push_back({table.dtype, experts, rows, table.cols, raw, &view});
  }
}

moekern_tensor store_vector(const Device &device, std::deque<Placed> &storage, const Table &row) {
  return row.present() ? flat(storage.emplace_back(device, row, Padding::none, Role::input).view())
                       : moekern_tensor{};
}

// Padded ones spell their blocks the other way: the usual size for 0, a whole side as its length.
moekern_matrix describe_blocks(const Weights &weights, bool padded) {
  auto matrix = sized<moekern_matrix>();
  const auto spell = [&](size_t block, size_t side) {
    const bool usual = block == kGroup || (weights.is_four_bit() && !weights.is_int4());
    return padded ? (block == kWhole ? side : block) : (usual ? 0 : block);
  };
  matrix.encoding = weights.encoding;
  matrix.input_dtype = weights.is_four_bit() && weights.operand == kE4m3 ? kE4m3
                       : weights.eight_bit_inputs                        ? kI8
                                                                         : 0;
  if (weights.scales.present()) {
    matrix.block_rows =
        weights.encoding == MOEKERN_ENCODING_SCALED ? spell(weights.block.rows, weights.rows) : 0;
    matrix.block_cols = spell(weights.block.cols, weights.cols);
    matrix.first_row = weights.first_row;
    matrix.first_col = weights.first_col;
  }
  return matrix;
}

using Destination = std::pair<const Weights *, moekern_matrix *>;

// What moekern_pack stands in for goes to `sources`.
void store_together(const Device &device, std::deque<Placed> &storage, std::deque<Placed> &sources,
                    const std::vector<Destination> &matrices, bool interleaved, bool padded) {
  const bool four_bit = matrices.front().first->is_four_bit();
  const bool packed = matrices.front().first->is_packed();
  const bool may_be_odd =
      matrices.front().first->is_in_integer_blocks() &&
      (!device.is_cuda() || matrices.front().first->encoding == MOEKERN_ENCODING_GGUF_MXFP4);
  const bool wide = !packed && !may_be_odd;
  std::deque<Checkpoint> checkpoints;
  std::vector<Plane> values;
  std::vector<Plane> scales;
  std::vector<Plane> zero_points;
  std::vector<Plane> biases;
  for (const Destination &destination : matrices) {
    const Weights &weights = *destination.first;
    moekern_matrix &matrix = *destination.second = describe_blocks(weights, padded);
    if (four_bit) {
      const Checkpoint &tensors = checkpoints.emplace_back(weights.checkpoint());
      add_plane(values, tensors.values, weights.experts, matrix.values);
      add_plane(scales, tensors.scales, weights.experts, matrix.scales);
      add_plane(zero_points, tensors.zero_points, weights.experts, matrix.zero_points);
      matrix.global_scales = store_vector(device, storage, weights.global_scales);
    } else {
      values.push_back({weights.dtype, weights.experts, weights.rows,
                        weights.bytes_of(weights.cols) / size_of(weights.dtype),
                        [&weights](size_t expert, size_t row) { return weights.raw(expert, row); },
                        &matrix.values});
      add_plane(scales, weights.scales, weights.experts, matrix.scales);
    }
    if (weights.bias.present()) {
      // [E, N, 1] if interleaved, else [E, 1, N].
      const size_t cols = interleaved ? 1 : weights.rows;
      const size_t bytes = cols * size_of(weights.bias.dtype);
      const auto raw = [&weights, bytes](size_t expert, size_t row) {
        return weights.bias.raw(expert).subspan(row * bytes, bytes);
      };
      biases.push_back(
          {weights.bias.dtype, weights.experts, weights.rows / cols, cols, raw, &matrix.bias});
    }
  }
  for (const std::vector<Plane> *planes : {&values, &scales, &zero_points, &biases}) {
    const Padding padding = planes == &values && wide ? Padding::wide : Padding::narrow;
    if (!planes->empty()) {
      store(device, packed && planes != &biases ? sources : storage, *planes, interleaved,
            padded ? padding : Padding::none);
    }
  }
  for (const Plane &plane : biases) {
    if (!interleaved) {
      drop_dimension(*plane.view, 1);
    }
  }
}

moekern_matrix some_experts(moekern_matrix matrix, size_t first, size_t count) {
  for (moekern_tensor *tensor : {&matrix.values, &matrix.scales, &matrix.zero_points, &matrix.bias,
                                 &matrix.global_scales, &matrix.packed}) {
    if (tensor->dtype != MOEKERN_DTYPE_NONE) {
      const size_t dense = std::reduce(tensor->shape + 1, tensor->shape + tensor->rank, size_t{1},
                                       std::multiplies());
      const size_t stride = tensor->strides[0] != 0 ? tensor->strides[0] : dense;
      tensor->data = static_cast<uint8_t *>(tensor->data) + first * stride * size_of(tensor->dtype);
      tensor->shape[0] = count;
    }
  }
  return matrix;
}

void pack(const Device &device, std::deque<Placed> &storage, moekern_matrix &matrix, bool padded) {
  const size_t experts = matrix.values.shape[0];
  size_t bytes = 0;
  call(moekern_pack_size, device.handle, &matrix, &bytes);
  if (matrix.encoding == MOEKERN_ENCODING_LOSSLESS) {
    bytes = static_cast<size_t>(std::ranges::max(measure(device, matrix)));
  }
  const Placed &packed =
      storage.emplace_back(device, kU8, experts, bytes, padded ? Padding::wide : Padding::none,
                           padded ? Role::output : Role::input);
  matrix.packed = packed.view();
  // The last first, so that a write past an expert's end is not mended by the next.
  for (size_t last = experts, count = padded ? 1 : experts; last > 0;
       count += count / 2 + last % 2) {
    count = std::min(count, last);
    last -= count;
    const moekern_matrix part = some_experts(matrix, last, count);
    call(moekern_pack, device.handle, &part, nullptr);
  }
  device.synchronize();
  if (padded) {
    packed.read(); // for its guards
  } else {
    matrix.values.data = matrix.scales.data = matrix.zero_points.data = nullptr;
    matrix.contents = MOEKERN_CONTENTS_SETTLED;
  }
}

} // namespace

moekern_activation describe(const Activation &activation) {
  return {sizeof(moekern_activation), activation.function, activation.limit,     activation.alpha,
          activation.up_offset,       activation.softcap,  activation.up_softcap};
}

Values measure(const Device &device, const moekern_matrix &matrix) {
  Table bytes(kI64, 1, matrix.values.shape[0]);
  Frame frame(device, true);
  const moekern_tensor view = flat(frame.out(bytes));
  call(moekern_pack_measure, device.handle, &matrix, &view, nullptr);
  frame.finish();
  return bytes.values();
}

Bank::Bank(const Device &device, const Experts &experts, Layout layout, bool padded)
    : gated_(experts.style.gated), quantization_(experts.style.coding.quantization) {
  if (padded || experts.style.activation != Activation{}) {
    activation_ = test::describe(experts.style.activation);
  }
  input_scale_ = store_vector(device, storage_, experts.input_scale);
  down_input_scale_ = store_vector(device, storage_, experts.down_input_scale);
  std::deque<Placed> sources;
  std::vector<Destination> pair{{&experts.gate, &gate}, {&experts.up, &up}};
  if (layout == Layout::up_first) {
    std::swap(pair[0], pair[1]);
  } else if (layout == Layout::separate) {
    // Padding only one of them gives gate and up different strides.
    store_together(device, storage_, sources, {pair.back()}, false, false);
    pair.pop_back();
  }
  store_together(device, storage_, sources, pair, layout == Layout::interleaved, padded);
  store_together(device, storage_, sources, {{&experts.down, &down}}, false, padded);
  if (experts.up.is_packed()) {
    up.block_cols = gate.block_cols;
    pack(device, storage_, gate, padded);
    pack(device, storage_, up, padded);
  }
  if (experts.down.is_packed()) {
    pack(device, storage_, down, padded);
  }
  if (padded) {
    for (const Placed &source : sources) {
      source.poison(source.view().shape[0]);
    }
    overwritten_ = std::move(sources);
  }
}

moekern_bank Bank::describe() const {
  return {sizeof(moekern_bank),
          gated_ ? &gate : nullptr,
          &up,
          &down,
          activation_ ? &*activation_ : nullptr,
          input_scale_,
          down_input_scale_,
          quantization_,
          0,
          nullptr};
}

LayerOptions::LayerOptions(const Bank &weights, const moekern_routing *routing)
    : gate(weights.gate), up(weights.up), down(weights.down), bank(weights.describe()),
      options(sized<moekern_layer_options>()) {
  bank.gate = bank.gate != nullptr ? &gate : nullptr;
  bank.up = &up;
  bank.down = &down;
  options.banks = &bank_pointer;
  options.bank_count = 1;
  options.routing = routing;
}

Layer::Layer(const Device &device, const moekern_layer_options &options) : device_(device) {
  call(moekern_layer_create, device.handle, &options, &handle);
}

size_t Layer::scratch_bytes(size_t tokens, size_t top_k) const {
  const moekern_batch_limits limits{sizeof limits, tokens, top_k, {}};
  size_t bytes = 0;
  call(moekern_layer_scratch_size, handle, &limits, &bytes);
  return bytes;
}

std::string Layer::plan(const Batch &batch) const {
  Table output;
  Frame frame(device_, false);
  moekern_layer_args args = layer_args(frame, batch, output);
  const moekern_token_routing token_routing = place(frame, batch.routing);
  args.token_routing = batch.ids.present() ? nullptr : &token_routing;
  args.input.data = args.output.data = nullptr;
  auto answer = sized<moekern_plan>();
  call(moekern_layer_plan, handle, &args, &answer);
  return answer.kernels;
}

void Layer::enqueue(const Workspace &workspace, const moekern_layer_args &args,
                    void *stream) const {
  call(moekern_layer_run, handle, workspace.handle, &args, stream);
}

Table Layer::run(const Batch &batch, const RunStyle &style) const {
  Table output;
  Frame frame(device_, style.padded);
  const moekern_layer_args args = layer_args(frame, batch, output, style.in_place);
  const Workspace workspace(device_, scratch_bytes(batch.input.rows, args.ids.shape[1]),
                            style.dirt);
  enqueue(workspace, args, style.stream);
  frame.finish(style.stream);
  workspace.check_guards();
  return output;
}

moekern_layer_args layer_args(Frame &frame, const Batch &batch, Table &output, bool in_place) {
  const Table &input = batch.input;
  const bool over_router_input = in_place && batch.router_input.cols == input.cols;
  const bool over_input = in_place && !over_router_input && input.dtype != kE4m3;
  output = over_input ? input
           : over_router_input
               ? batch.router_input
               : Table(input.dtype == kE4m3 ? batch.half : input.dtype, input.rows, input.cols);
  auto args = sized<moekern_layer_args>();
  args.output = frame.out(output, Padding::wide);
  args.input = over_input ? args.output : frame.in(input, Padding::wide);
  args.router_input = over_router_input ? args.output : frame.in(batch.router_input);
  args.input_scales = frame.in(batch.input_scales);
  if (batch.logits.present()) {
    args.logits = frame.in(batch.logits);
  } else {
    args.ids = frame.in(batch.ids);
    args.weights = frame.in(batch.weights);
  }
  return args;
}

Model::Model(const Device &device, Random &random, const Shape &shape, int format,
             const Recipe &recipe, Layout layout, bool padded, const ExpertStyle &style)
    : experts(random, shape, format, style), router(make_router(random, shape, recipe)),
      bank(device, experts, layout, padded), placed_router(device, router),
      options(bank, shape.top_k <= shape.experts ? &placed_router.routing : nullptr),
      layer(device, options) {}

} // namespace test
