#include "kernels/cuda/experts/decode/decode.h"

#include "kernels/cuda/experts/passes.h"
#include "kernels/formats/packing.h"

#include <algorithm>

namespace moekern::cuda::decode {
namespace {

ByteRows bytes_of(const void *data, DType dtype, int64_t stride, int cols) {
  return {static_cast<const char *>(data), stride * size_of(dtype), cols * size_of(dtype)};
}

RouterJob make_router_job(const Matrix &router, const Rows &input, const Plan &plan) {
  return {.tiles = plan.router,
          .weights = bytes_of(router.data, router.dtype, router.row_stride, router.cols),
          .input = bytes_of(input.data, input.dtype, input.stride, input.cols),
          .outputs = router.rows,
          .tokens = plan.tokens,
          .staging_bytes = plan.staging_bytes,
          .f16 = input.dtype == DType::f16,
          .f32_weights = router.dtype == DType::f32,
          .bias = router.bias};
}

// At most one f32 factor may adjust all rows of an expert. Lossless weights leave no registers for
// it, nor do blocks on some GPUs.
bool down_runs_on(const GemmBank &bank, int architecture) {
  const Weights &down = bank.weights[kDownMatrix];
  const Table &factors = down.factors;
  const Pass &pass = bank.passes[kDown];
  return pass.format.layout != layouts::kLossless &&
         (pass.mainloop != Mainloop::blocks || unrolls_blocks(architecture)) &&
         !down.bias.present() &&
         (!factors.present() || (factors.dtype == DType::f32 && factors.row_stride == 0));
}

} // namespace

void load_builds(Kernels &kernels, Build own, int shared_bytes) {
  kernels.load(own, shared_bytes);
  // The limit belongs to the kernel, which a context of another set may be using.
  kernels.load(blocks_build(),
               is_roomy(kernels.architecture()) ? kMostSharedBytes : kPortableSharedBytes);
}

Decoder::Decoder(const LayerSetup &layer, Build build, const Room &room)
    : layer_(layer), build_(layer.shape.has(Mainloop::blocks) ? blocks_build() : build),
      room_(room) {
  constexpr int kGuessedBytes = 24 << 20; // what memory can fetch until the experts are chosen
  const LayerSpec &spec = layer.spec;
  const std::array matrices{&spec.shared.gate, &spec.shared.up, &spec.shared.down,
                            &spec.banks[0].up};
  std::ranges::transform(matrices, guesses_.begin(), [](const Matrix *matrix) {
    return matrix->present() ? guess_weights(*matrix, kGuessedBytes) : WeightGuess{};
  });
}

// For the first tokens that are likely to keep some eight routes here, unless loads start at once.
HeadStart Decoder::head_start(const Plan &plan) const {
  constexpr int kBytes = 48 * 1024; // over all blocks, what some 2 us can fetch
  constexpr int kRoutes = 8;
  constexpr int kLine = 128;
  const LayerShape &shape = layer_.shape;
  const Matrix &up = layer_.spec.banks[0].up;
  const int tokens =
      std::min(ceil_div(kRoutes * shape.logits, plan.top_k * shape.experts), plan.tokens);
  return {.data = guesses_.back().data,
          .expert_stride = guesses_.back().expert_stride,
          .experts = up.experts,
          .stride = static_cast<int>(prefetchable_bytes(up) / room_.sms / kLine * kLine),
          .tokens = plan.by_route ? 0 : tokens,
          .bytes = kBytes / tokens};
}

size_t Decoder::scratch_bytes(ScratchCarver carver, int tokens, int top_k) const {
  const Load load = largest_load(layer_.shape, tokens, top_k);
  carve_decode(carver, layer_.shape, load.tokens, load.routes);
  return carver.bytes_needed();
}

// Out of line, or the caller's stack would hold these parameters beside those of other kernels.
[[gnu::noinline]] void Decoder::run(const Launch &launch, const Chunk &chunk,
                                    const LayerScratch &scratch) const {
  const LayerSpec &spec = layer_.spec;
  const LayerCall &call = chunk.call;
  const GemmJob gemm = layer_.make_job(launch, chunk, scratch);
  const Plan plan = *plan_decode(layer_.shape, chunk.batch, room_);
  auto *blanks = static_cast<uint4 *>(scratch.banks[0].activations.data);
  const std::byte *blanks_end = scratch.outputs.start_of(plan.combines ? scratch.outputs.rows : 0);
  Params params{
      {.router = make_router_job(spec.router, call.router_input, plan),
       .counters = chunk.counters,
       .plan = plan,
       .f16 = gemm.f16,
       .weighs_terms = spec.combine_weighs(call.output.dtype),
       .has_shared = spec.shared.present(),
       .meaning = spec.meaning,
       .head_start = head_start(plan),
       .route = chunk.route,
       .input = call.input,
       .output = call.output,
       .outputs = scratch.outputs,
       .positions = scratch.positions,
       .blanks = blanks,
       .blank_count = static_cast<int>(reinterpret_cast<const uint4 *>(blanks_end) - blanks),
       .shared_gate = chunk.shared_gate}};
  // Enough routed experts must be active.
  const bool guesses_routed = plan.routes() >= layer_.shape.logits / 8;
  std::copy_n(guesses_.begin(), guesses_.size() - (guesses_routed ? 0 : 1), params.guesses);
  for (int place = 0; place < kMostBanks; ++place) {
    const int index = (kSharedBank + place) % kMostBanks;
    const BankShape &shape = layer_.shape.banks[index];
    if (!shape.present()) {
      continue;
    }
    GemmBank &bank = params.banks[params.bank_count];
    BankPlan &passes = params.plan.passes[params.bank_count++];
    bank = layer_.make_bank(gemm, index, chunk, scratch);
    passes = plan.passes[index];
    passes[kDown].runs_on = down_runs_on(bank, chunk.stream.kernels.architecture());
    if (shape.quantizes() && shape.input_of == index && !chunk.batch.quantized) {
      params.copies[params.copy_count++] = layer_.copy_for(index, chunk, scratch);
    }
  }
  cuda::launch(build_,
               {.blocks = plan.shares,
                .threads = kThreads,
                .shared_bytes = static_cast<size_t>(plan.shared_bytes)},
               chunk.stream, params);
}

} // namespace moekern::cuda::decode
