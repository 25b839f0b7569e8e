// A layer returns the ids and weights that it chose, whichever kernel does the choosing.
#include "formats/codings.h"
#include "support/mixture_call.h"
#include "support/replay.h"
#include "support/suite.h"

#include <array>

namespace test {
namespace {

// What a call asks for.
struct Request {
  int ids; // their dtype, or none
  bool weights, padded;
};

constexpr std::array kRequests{Request{kI32, true, false}, Request{kI64, true, true},
                               Request{kU32, false, true},
                               Request{MOEKERN_DTYPE_NONE, true, false}};

// `batch` has the first tokens of `staged`.
void check_request(const Device &device, const Layer &layer, const Batch &batch,
                   const Staged &staged, const Request &request, bool in_graph) {
  CAPTURE(request.ids, request.weights, request.padded, in_graph);
  const size_t tokens = batch.input.rows;
  const Batch routed = staged.by_ids.select(range(0, tokens));
  const size_t top_k = routed.ids.cols;
  Table output;
  Table ids = request.ids != MOEKERN_DTYPE_NONE ? Table(request.ids, tokens, top_k) : Table{};
  Table weights = request.weights ? Table(kF32, tokens, top_k) : Table{};
  Frame frame(device, request.padded);
  moekern_layer_args args = layer_args(frame, batch, output);
  const moekern_token_routing token_routing = place(frame, batch.routing);
  args.token_routing = &token_routing;
  args.chosen_ids = frame.out(ids);
  args.chosen_weights = frame.out(weights);
  const Workspace workspace(device, layer.scratch_bytes(tokens));
  if (in_graph) {
    const Replay replay(device, [&](void *stream) { layer.enqueue(workspace, args, stream); });
    replay.run();
    frame.finish(replay.stream());
  } else {
    layer.enqueue(workspace, args);
    frame.finish();
  }
  workspace.check_guards();
  CHECK(same_bits("output", output, staged.output.select(range(0, tokens))));
  if (ids.present()) {
    ids.dtype = ids.dtype == kU32 ? kI32 : ids.dtype;
    CHECK(same_bits("ids", ids, Table(ids.dtype, tokens, top_k, routed.ids.values())));
  }
  if (weights.present()) {
    CHECK(same_bits("weights", weights, routed.weights));
  }
}

// `counts` ascend.
void check_chosen(const Device &device, const LayerRecipe &recipe, const Geometry &geometry,
                  const Indices &counts, int format = kBf16) {
  CAPTURE(recipe.name);
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, format);
  mixture.suit(device);
  const PlacedMixture placed(device, mixture);
  const Layer layer(device, placed.options);
  const Batch whole = mixture.draw_batch(random, counts.back());
  const Staged staged = placed.run_stages(whole);
  for (const size_t count : counts) {
    const Batch batch = whole.select(range(0, count));
    CAPTURE(count, layer.plan(batch));
    for (const Request &request : kRequests) {
      check_request(device, layer, batch, staged, request,
                    device.is_cuda() && count > 0 && !request.weights);
    }
  }
}

const BankRecipe kFp8{fp8(kByGroups)};
const BankRecipe kFourBit{mxfp4()};

// On Hopper the counts reach each decode kernel, the small sort and the large one.
TEST_ON_EVERY_BACKEND(any_plan, "a layer returns the routes that it chose", "[layer][memcheck]") {
  const std::vector<LayerRecipe> recipes{
      {"logits", 2},
      {"a router and fp8", 4, kRouter, {.score = kSigmoid, .bias_deviation = 0.1}, {kFp8}},
      {"four bits", 2, 0, {}, {kFourBit}},
      {"four bits beside a plain shared expert", 2, kRouter, {}, {kFourBit}, BankRecipe{}},
      {"top-1, which down's GEMM combines", 1, 0, {.score = kSigmoid, .renormalize = kRaw}},
      {"types in two banks", 2, kRouter | kTypes, {}, {BankRecipe{}, BankRecipe{}}},
      {"replicas and a map", 3, kExpertMap | kIdentityExperts, {.replicas = 2, .slots = 32}},
      {"input weighting", 1, kInputWeighting, {.score = kSigmoid, .renormalize = kRaw}}};
  for (const LayerRecipe &recipe : recipes) {
    const size_t most = device.is_cuda() ? 1500 : 40;
    check_chosen(device, recipe, {most, 2, 256, 128, 0}, {0, 1, 3, 16, most / 5, most});
  }
  check_chosen(device, {"f16", 2}, {300, 2, 32, 16, 0}, {2, 300}, kF16);
  check_chosen(device, {"routing in shared memory", 8}, {70, 128, 32, 16, 0}, {1, 70});
}

TEST_ON_EVERY_BACKEND(chunks, "a batch of several chunks returns all its routes", "[layer]") {
  const size_t tokens = device.is_cuda() ? 20490 : 2100;
  for (const size_t top_k : {1, 2}) {
    check_chosen(device, {"chunks", top_k, kRouter, {.renormalize = kRaw}}, {tokens, 1, 16, 16, 0},
                 {tokens});
  }
}

} // namespace
} // namespace test
