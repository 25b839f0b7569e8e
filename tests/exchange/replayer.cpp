#include "replayer.h"

#include "../support/stages.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace test {
namespace {

constexpr size_t kTokens = 12, kRoutes = 4, kWidth = 128, kLocalExperts = 4, kScenes = 24;
constexpr std::array<size_t, 4> kGraphTokens{kTokens, 0, 5, 1};

// A scene is what one replay finds on the stage: its inputs, and poison for its outputs.
constexpr size_t kRowsBytes = kTokens * kWidth * 2, kRoutesBytes = kTokens * kRoutes * 4;
constexpr size_t kIdsAt = kRowsBytes, kWeightsAt = kIdsAt + kRoutesBytes;
constexpr size_t kOutputAt = kWeightsAt + kRoutesBytes, kSumAt = kOutputAt + kRowsBytes;
constexpr size_t kSceneBytes = kSumAt + kRoutesBytes, kResultBytes = kSceneBytes - kOutputAt;

size_t graph_of(size_t scene) { return scene % kGraphTokens.size(); }

// With NCCL all ranks replay the same graph, though with tokens of their own.
size_t scene_of(size_t replay, const Team &team, size_t rank) {
  const auto drawn = [&](size_t by) {
    return Random(replay * MOEKERN_MAX_EXCHANGE_RANKS + by).below(kScenes);
  };
  const size_t own = drawn(rank);
  return team.transport == MOEKERN_TRANSPORT_NCCL ? own - graph_of(own) + graph_of(drawn(0)) : own;
}

// At uneven gaps, so that both kinds of step meet both halves of what they use in turn.
bool sums(size_t replay) { return replay % 3 == 2; }

Shape shape_of(const Rank &rank) {
  return {kScenes * kTokens, kLocalExperts * rank.team.ranks, kRoutes, kWidth, 64};
}

// The tokens of all scenes. Each has its own count, and ids of -1 for the tokens past it.
Batch draw_scenes(const Shape &shape, size_t rank) {
  Random random(rank);
  Batch batch = batch_with_ids(random, shape, kBf16, rank % 2 == 0 ? Load::uniform : Load::skewed);
  for (size_t scene = 0; scene < kScenes; ++scene) {
    const size_t most = kGraphTokens.at(graph_of(scene));
    const size_t count = scene < kGraphTokens.size() ? most : random.below(most + 1);
    for (size_t route = count * kRoutes; route < kTokens * kRoutes; ++route) {
      batch.ids.set(scene * kTokens + route / kRoutes, route % kRoutes, -1);
    }
  }
  return batch;
}

Experts draw_share(Random random, const Rank &rank, int format) {
  Experts experts(random, shape_of(rank), format);
  keep(experts, share_of(range(0, shape_of(rank).experts), rank));
  return experts;
}

size_t scratch_for(const Layer &layer, const Exchange &exchange) {
  const moekern_batch_limits limits{sizeof limits, kTokens, kRoutes, exchange.handle};
  size_t bytes = 0;
  call(moekern_layer_scratch_size, layer.handle, &limits, &bytes);
  return bytes;
}

moekern_tensor view(uint8_t *data, int dtype, size_t rows, size_t cols) {
  return {rows > 0 ? data : nullptr, dtype, 2, {rows, cols}, {}};
}

Table table_at(const uint8_t *data, int dtype, size_t cols) {
  Table table(dtype, kTokens, cols);
  std::copy_n(data, table.bytes.size(), table.bytes.begin());
  return table;
}

} // namespace

moekern_exchange_options Replayer::options(Rank &rank, int format) {
  moekern_exchange_options options = rank.options(shape_of(rank).experts, kRoutes, kWidth, kTokens);
  options.payload = format;
  options.payload_scales = format == kE4m3 ? blocks_of(kWidth, kGroup) : 0;
  return options;
}

Replayer::Replayer(const Rank &rank, const Exchange &exchange, int format)
    : rank_(rank), exchange_(exchange), own_(draw_share(random_, rank, format)),
      bank_(rank.device, own_), options_(bank_, nullptr),
      layer_(rank.device, over_ranks(options_.options, rank)),
      workspace_(rank.device, scratch_for(layer_, exchange)),
      scenes_(rank.device, kScenes * kSceneBytes), stage_(rank.device, kSceneBytes),
      log_(rank.device, kLogged * kResultBytes) {
  stock(Model(rank.device, random_, shape_of(rank), format));
  for (const size_t tokens : kGraphTokens) {
    layers_.push_back(capture(
        [this, args = layer_args(tokens)] { layer_.enqueue(workspace_, args, rank_.stream); }));
  }
  const moekern_sum_args args{sizeof args, view(stage_.at(kIdsAt), kI32, kTokens, kRoutes),
                              view(stage_.at(kSumAt), kI32, kTokens, kRoutes)};
  sum_ =
      capture([this, args] { call(moekern_exchange_sum, exchange_.handle, &args, rank_.stream); });
  load(0);
  rank.device.synchronize(rank.stream);
}

void Replayer::stock(const Model &whole) {
  for (size_t rank = 0; rank < rank_.team.ranks; ++rank) {
    ids_.push_back(draw_scenes(shape_of(rank_), rank).ids);
  }
  const Batch batch = draw_scenes(shape_of(rank_), rank_.index);
  const Table output = whole.layer.run(batch);
  Bytes bytes;
  for (size_t scene = 0; scene < kScenes; ++scene) {
    const Batch own = batch.select(range(scene * kTokens, (scene + 1) * kTokens));
    for (const Table &table : {own.input, own.ids, own.weights, Table(kBf16, kTokens, kWidth),
                               Table(kI32, kTokens, kRoutes)}) {
      bytes.insert(bytes.end(), table.bytes.begin(), table.bytes.end());
    }
    Table &want = outputs_.emplace_back(kBf16, kTokens, kWidth);
    for (size_t token = 0; token < kGraphTokens.at(graph_of(scene)); ++token) {
      want.set_raw(token, output.raw(scene * kTokens + token));
    }
  }
  scenes_.write(0, bytes);
}

moekern_layer_args Replayer::layer_args(size_t tokens) const {
  auto args = sized<moekern_layer_args>();
  args.input = view(stage_.at(0), kBf16, tokens, kWidth);
  args.ids = view(stage_.at(kIdsAt), kI32, tokens, kRoutes);
  args.weights = view(stage_.at(kWeightsAt), kF32, tokens, kRoutes);
  args.output = view(stage_.at(kOutputAt), kBf16, tokens, kWidth);
  args.exchange = exchange_.handle;
  return args;
}

// Left to its first launch, the upload might wait for a peer that waits for this rank.
Replayer::Graph Replayer::capture(std::function<void()> enqueue) const {
  Graph graph{std::move(enqueue), {}};
  if (rank_.device.is_cuda()) {
    graph.captured = driver::capture(rank_.stream, graph.enqueue);
    driver::call("cuGraphUpload", graph.captured.get(), rank_.stream);
  }
  return graph;
}

void Replayer::run(const Graph &graph) const {
  if (graph.captured) {
    driver::call("cuGraphLaunch", graph.captured.get(), rank_.stream);
  } else {
    graph.enqueue();
  }
}

void Replayer::copy(uint8_t *to, const uint8_t *from, size_t bytes) const {
  if (rank_.device.is_cuda()) {
    driver::call("cuMemcpyDtoDAsync_v2", to, from, bytes, rank_.stream);
  } else {
    rank_.device.copy(to, from, bytes);
  }
}

void Replayer::load(size_t replay) const {
  copy(stage_.at(0), scenes_.at(scene_of(replay, rank_.team, rank_.index) * kSceneBytes),
       kSceneBytes);
}

void Replayer::launch(size_t replay) const {
  run(layers_[graph_of(scene_of(replay, rank_.team, rank_.index))]);
  if (sums(replay)) {
    run(sum_);
  }
}

void Replayer::log(size_t replay) const {
  copy(log_.at(replay % kLogged * kResultBytes), stage_.at(kOutputAt), kResultBytes);
}

Table Replayer::expected_sum(size_t replay) const {
  Values total(kTokens * kRoutes);
  for (size_t rank = 0; rank < ids_.size(); ++rank) {
    const size_t first = scene_of(replay, rank_.team, rank) * kTokens;
    std::ranges::transform(total, ids_[rank].select(range(first, first + kTokens)).values(),
                           total.begin(), std::plus());
  }
  return {kI32, kTokens, kRoutes, total};
}

void Replayer::check(size_t first, size_t count, bool failed) const {
  rank_.device.synchronize(rank_.stream);
  require(exchange_.status(), failed ? MOEKERN_STATUS_PEER_FAILED : MOEKERN_STATUS_OK);
  Bytes logged(kLogged * kResultBytes);
  log_.read(0, logged);
  for (size_t replay = first; replay < first + count; ++replay) {
    const size_t scene = scene_of(replay, rank_.team, rank_.index);
    const size_t tokens = kGraphTokens.at(graph_of(scene));
    Table output = outputs_[scene];
    Table sum = sums(replay) ? expected_sum(replay) : Table(kI32, kTokens, kRoutes);
    if (failed) {
      std::fill_n(output.bytes.begin(), tokens * output.row_bytes(), 0);
      std::fill_n(sum.bytes.begin(), sums(replay) ? kRoutesBytes : 0, 0);
    }
    const uint8_t *got = &logged[replay % kLogged * kResultBytes];
    if (std::memcmp(got, output.bytes.data(), kRowsBytes) != 0 ||
        std::memcmp(got + kRowsBytes, sum.bytes.data(), kRoutesBytes) != 0) {
      const std::string where = text("rank ", rank_.index, " of ", rank_.team.ranks, ", replay ",
                                     replay, " of ", tokens, " tokens");
      require(same_bits("output", table_at(got, kBf16, kWidth), output), where);
      require(same_bits("sum", table_at(got + kRowsBytes, kI32, kRoutes), sum), where);
    }
  }
  workspace_.check_guards();
}

} // namespace test
