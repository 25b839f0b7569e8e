// A small valid call of every kind, for tests of behaviour and not of arithmetic.
#pragma once

#include "stages.h"

namespace test {

struct Scene {
  // 16 experts, top-4, H = 144, I = 48, routed in groups.
  Scene(const Device &chosen, size_t tokens, int format, uint64_t seed = 1)
      : device(chosen), random(seed), shape{tokens, 16, 4, 144, 48},
        model(device, random, shape, format, kDeepSeekV3),
        batch(batch_with_logits(random, shape, format)), stages(device, model, batch, 8),
        frame(device, false), args(layer_args(frame, batch, output)),
        workspace(device, model.layer.scratch_bytes(tokens)) {}

  // The layer and its stages, with no wait.
  void enqueue(void *stream = nullptr) const {
    model.layer.enqueue(workspace, args, stream);
    stages.enqueue(stream);
  }

  // Waits for `enqueue`, and judges its results.
  Verdict finish(void *stream = nullptr) {
    frame.finish(stream);
    stages.finish(stream);
    const Verdict verdict = stages.obeys_contract();
    return verdict ? same_bits("the layer, against its stages", output, stages.output) : verdict;
  }

  const Device &device;
  Random random;
  Shape shape;
  Model model;
  Batch batch;
  Pipeline stages;
  Table output;
  Frame frame;
  moekern_layer_args args;
  Workspace workspace;
};

} // namespace test
