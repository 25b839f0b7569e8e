// Graphs, streams and contexts of the CUDA driver.
#include "formats/codings.h"
#include "support/driver.h"
#include "support/mixture_call.h"
#include "support/scene.h"
#include "support/suite.h"

#include <future>
#include <utility>

namespace test {
namespace {

// Gives the scene new inputs and poisoned outputs, at the same addresses.
void change_inputs(Scene &scene) {
  scene.batch = batch_with_logits(scene.random, scene.shape, scene.model.experts.gate.dtype);
  scene.output = scene.stages.output = Table(kBf16, scene.shape.tokens, scene.shape.hidden);
  scene.frame.refresh();
  scene.stages.frame.refresh();
}

TEST_CASE("cuda: the very first calls can be captured in a graph", "[cuda][streams]") {
  device_or_skip(Backend::cuda);
  // No kernel has been loaded into a new context, whatever tests ran before.
  const driver::Handle context = driver::fresh_context();
  const Device device(options_for(Backend::cuda));
  const driver::Handle stream = driver::new_stream();
  std::deque<Scene> scenes;
  std::vector<driver::Handle> graphs;
  for (const int format : device.formats()) {
    for (const size_t tokens : {1, 8, 100, 3000}) {
      CAPTURE(name_of(format), tokens);
      const Scene &scene = scenes.emplace_back(device, tokens, format);
      graphs.push_back(driver::capture(stream.get(), [&] { scene.enqueue(stream.get()); }));
      REQUIRE((scene.frame.untouched() && scene.stages.frame.untouched()));
    }
  }
  for (int round = 0; round < 3; ++round) {
    for (size_t index = 0; index < scenes.size(); ++index) {
      Scene &scene = scenes[index];
      CAPTURE(round, name_of(scene.model.experts.gate.dtype), scene.shape.tokens);
      change_inputs(scene);
      for (int launch = 0; launch <= round; ++launch) {
        driver::call("cuGraphLaunch", graphs[index].get(), stream.get());
      }
      REQUIRE(scene.finish(stream.get()));
      REQUIRE(same_bits("replay, against eager", scene.output, scene.model.layer.run(scene.batch)));
    }
  }
}

TEST_CASE("cuda: the special streams work", "[cuda][streams]") {
  const Device &device = device_or_skip(Backend::cuda);
  for (void *stream : {reinterpret_cast<void *>(0x1), reinterpret_cast<void *>(0x2)}) {
    CAPTURE(stream);
    Scene scene(device, 50, kE4m3);
    scene.enqueue(stream);
    CHECK(scene.finish(stream));
  }
}

// A batch with a stream and a workspace of its own.
struct Lane {
  Lane(const Device &device, const Layer &layer, Batch tokens)
      : batch(std::move(tokens)), frame(device, false), args(layer_args(frame, batch, output)),
        workspace(device, layer.scratch_bytes(batch.input.rows)) {}

  driver::Handle stream = driver::new_stream();
  Batch batch;
  Table output;
  Frame frame;
  moekern_layer_args args;
  Workspace workspace;
};

// MXFP4 with a shared expert. For a few tokens, its blocks wait for one another on Hopper.
struct QuantizedModel {
  QuantizedModel(const Device &device, Random &random)
      : mixture(random, recipe, {0, 2, 512, 256, 0}, kBf16), placed(device, mixture),
        layer(device, placed.options) {}

  LayerRecipe recipe{"mxfp4", 4, 0, {}, {{mxfp4()}}, BankRecipe{mxfp4()}};
  Mixture mixture;
  PlacedMixture placed;
  Layer layer;
};

// The batch has 2000 tokens.
void check_two_streams(const Device &device, const Layer &layer, const Batch &batch) {
  const Table want = layer.run(batch);
  for (const Indices &counts :
       {Indices{1, 1}, Indices{4, 4}, Indices{8, 1000}, Indices{1000, 1000}}) {
    CAPTURE(counts);
    const std::vector<Indices> tokens{range(0, counts[0]), range(1000, 1000 + counts[1])};
    std::deque<Lane> lanes;
    for (const Indices &own : tokens) {
      lanes.emplace_back(device, layer, batch.select(own));
    }
    for (int round = 0; round < 30; ++round) {
      for (const Lane &lane : lanes) {
        layer.enqueue(lane.workspace, lane.args, lane.stream.get());
      }
    }
    for (size_t index = 0; index < lanes.size(); ++index) {
      lanes[index].frame.finish(lanes[index].stream.get());
      CHECK(same_bits(text("stream ", index), lanes[index].output, want.select(tokens[index])));
    }
  }
}

TEST_CASE("cuda: two streams can run one layer at once", "[cuda][streams]") {
  const Device &device = device_or_skip(Backend::cuda);
  const driver::Handle context = driver::primary_context();
  Random random("two streams");
  const Shape shape{2000, 64, 4, 1024, 256};
  for (const int format : device.formats()) {
    CAPTURE(name_of(format));
    const Model model(device, random, shape, format);
    check_two_streams(device, model.layer, batch_with_logits(random, shape, format));
  }
  const QuantizedModel quantized(device, random);
  CAPTURE(quantized.recipe.name);
  check_two_streams(device, quantized.layer, quantized.mixture.draw_batch(random, shape.tokens));
}

TEST_CASE("cuda: a layer ends while another holds nearly all SMs", "[cuda][streams]") {
  const Device &device = device_or_skip(Backend::cuda);
  const driver::Handle context = driver::primary_context();
  moekern_context_options options = device.options;
  options.max_sms = device.info().workers - 4;
  const Device greedy(options);

  Random random("nearly all SMs");
  const Shape shape{16'000, 64, 4, 1024, 512};
  const Model model(device, random, shape, kBf16);
  const Layer long_layer(greedy, model.options);
  const Batch batch = batch_with_logits(random, shape, kBf16);
  const Table want = model.layer.run(batch);
  const auto check_beside = [&](const Layer &layer, const Batch &tokens, const Table &expected) {
    Lane holder(greedy, long_layer, batch);
    Lane lane(device, layer, tokens);
    for (int round = 0; round < 10; ++round) {
      long_layer.enqueue(holder.workspace, holder.args, holder.stream.get());
      for (int repeat = 0; repeat < 8; ++repeat) {
        layer.enqueue(lane.workspace, lane.args, lane.stream.get());
      }
    }
    lane.frame.finish(lane.stream.get());
    holder.frame.finish(holder.stream.get());
    CHECK(same_bits("on the free SMs", lane.output, expected));
    CHECK(same_bits("on the others", holder.output, want));
  };
  // One launch (twice), unpaired tiles, and paired tiles after a sort whose blocks meet.
  for (const size_t count : {1, 4, 40, 2500}) {
    CAPTURE(count);
    check_beside(model.layer, batch.select(range(0, count)), want.select(range(0, count)));
  }
  const QuantizedModel quantized(device, random);
  for (const size_t count : {1, 16}) {
    CAPTURE(quantized.recipe.name, count);
    const Batch tokens = quantized.mixture.draw_batch(random, count);
    check_beside(quantized.layer, tokens, quantized.layer.run(tokens));
  }
}

TEST_CASE("cuda: calls restore the caller's current context", "[cuda][streams]") {
  const Device &shared = device_or_skip(Backend::cuda);
  const auto use_library = [](const Device &device) {
    Scene scene(device, 20, kE4m3);
    scene.enqueue();
    return scene.finish();
  };
  SECTION("another one") {
    const driver::Handle context = driver::fresh_context();
    CHECK(use_library(shared));
    CHECK(driver::current_context() == context.get());
  }
  SECTION("none, on a new thread") {
    Verdict verdict;
    const auto context_after_use = [&] {
      verdict = use_library(Device(shared.options));
      return driver::current_context();
    };
    CHECK(std::async(std::launch::async, context_after_use).get() == nullptr);
    CHECK(verdict);
  }
}

TEST_CASE("cuda: host memory is refused unless the GPU can address it", "[cuda][abi]") {
  Scene scene(device_or_skip(Backend::cuda), 20, kBf16);
  moekern_layer_args args = scene.args;
  args.logits.data = scene.batch.logits.bytes.data();
  const Outcome outcome =
      attempt(moekern_layer_run, scene.model.layer.handle, scene.workspace.handle, &args, nullptr);
  if (outcome.status == MOEKERN_STATUS_OK && driver::addresses_pageable_memory()) {
    scene.stages.enqueue();
  } else {
    CHECK(refused(outcome, MOEKERN_STATUS_INVALID_ARGUMENT, "logits.data is 0x"));
    CHECK(scene.frame.untouched());
    scene.enqueue();
  }
  CHECK(scene.finish());
}

TEST_CASE("cuda: no call takes host memory that the GPU cannot address", "[cuda][abi]") {
  const Device &device = device_or_skip(Backend::cuda);
  if (driver::addresses_pageable_memory()) {
    SKIP("this GPU can address all host memory");
  }
  Scene scene(device, 20, kE4m3);
  Pipeline &stages = scene.stages;
  const Memory host(shared_device(Backend::cpu), size_t{1} << 20);
  const auto check_refused = [&](void *&data, const char *name, auto function, auto... args) {
    void *const kept = std::exchange(data, host.at(0));
    CHECK(
        refused(attempt(function, args...), MOEKERN_STATUS_INVALID_ARGUMENT, text(name, " is 0x")));
    data = kept;
  };
  const auto check_run = [&](moekern_tensor &tensor, const char *name) {
    check_refused(tensor.data, name, moekern_layer_run, scene.model.layer.handle,
                  scene.workspace.handle, &scene.args, nullptr);
  };
  check_run(scene.args.input, "input.data");
  check_run(scene.args.output, "output.data");
  check_refused(stages.route.ids.data, "ids.data", moekern_route, device.handle, &stages.route,
                nullptr);
  check_refused(stages.alignment.sorted_ids.data, "sorted_ids.data", moekern_align,
                stages.workspace->handle, &stages.align, nullptr);
  check_refused(stages.quantize.scales.data, "scales.data", moekern_quantize, device.handle,
                &stages.quantize, nullptr);
  check_refused(stages.down.input.data, "input.data", moekern_gemm, stages.workspace->handle,
                &stages.down, nullptr);
  check_refused(stages.combine.weights.data, "weights.data", moekern_combine, device.handle,
                &stages.combine, nullptr);
  moekern_layer layer{};
  check_refused(scene.model.options.down.values.data, "values.data", moekern_layer_create,
                device.handle, &scene.model.options.options, &layer);
  moekern_workspace_options options{sizeof options, nullptr, 1024};
  moekern_workspace workspace{};
  check_refused(options.scratch, "scratch", moekern_workspace_create, device.handle, &options,
                &workspace);
  CHECK((scene.frame.untouched() && stages.frame.untouched()));
  scene.enqueue();
  CHECK(scene.finish());
}

} // namespace
} // namespace test
