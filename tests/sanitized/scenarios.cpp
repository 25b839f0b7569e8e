#include "scenarios.h"

#include <array>

namespace sanitized {
namespace {

void make_context(Scene &scene) {
  Choices &choices = scene.choices;
  const moekern_context_options options{.backend = choices.up_to(MOEKERN_BACKEND_CPU),
                                        .kernels = choices.up_to(MOEKERN_KERNELS_AVX512),
                                        .threads = static_cast<int>(choices.size(1, {2, 3}, 0)),
                                        .pinning = choices.one_in(16) ? MOEKERN_PINNING_ON
                                                                      : MOEKERN_PINNING_OFF};
  auto *context = scene.output<moekern_context>();
  const bool made = scene.call(ENTRY(context_create), scene.describe(options), context);
  scene.context = made ? *context : moekern_context{};
}

void memory_scenario(Scene &scene) {
  const size_t bytes = scene.choices.below(256);
  auto *buffer = scene.output<moekern_buffer>();
  auto **data = scene.output<void *>();
  void *destination = scene.memory.block(bytes);
  const void *source = scene.memory.block(bytes);
  if (scene.call(ENTRY(buffer_create), scene.context, bytes, buffer, data) && !scene.astray) {
    require(*data != nullptr && reinterpret_cast<uintptr_t>(*data) % 256 == 0, "buffer_create",
            "its memory is aligned");
    destination = *data;
  }
  scene.call(ENTRY(context_copy), scene.context, destination, source, bytes, kNoStream);
  meddle(scene);
  scene.call(ENTRY(context_synchronize), scene.context, kNoStream);
}

void descriptions_scenario(Scene &scene) {
  meddle(scene);
  scene.call(ENTRY(context_describe), scene.context,
             scene.memory.copy(sized(moekern_context_info{})));
  scene.call(ENTRY(library_describe), scene.memory.copy(sized(moekern_library_info{})));
  const auto status = static_cast<moekern_status>(scene.choices.below(13)) - 1;
  require(*moekern_status_name(status) != 0, "status_name", "every status has a name");
  require(moekern_version() == MOEKERN_VERSION, "version", "it is that of the header");
}

void handles_scenario(Scene &scene) {
  for (size_t turns = scene.choices.from(1, 3); turns > 0; --turns) {
    scene.choices.flip() ? make_context(scene) : scene.destroy_any();
  }
}

void vast_scenario(Scene &scene) {
  scene.choices.vast = true;
  scene.astray = true; // address space may run out
  scene.choices.pick({layer_scenario, gemm_scenario, align_scenario})(scene);
}

// Lets the library set up what it keeps for good.
void warm_up() {
  moekern_context context{};
  const auto options = sized(moekern_context_options{.threads = 1});
  moekern_context_create(&options, &context, nullptr);
  moekern_context_destroy(context, nullptr);
}

} // namespace

void meddle(Scene &scene) {
  if (scene.choices.one_in(16)) {
    scene.destroy_any();
  }
}

void perform(std::span<const uint8_t> bytes, Starving starving) {
  static constexpr std::array kScenarios{
      layer_scenario,     gemm_scenario,    route_scenario,        align_scenario,
      quantize_scenario,  combine_scenario, linear_scenario,       repack_scenario,
      rebalance_scenario, memory_scenario,  descriptions_scenario, handles_scenario,
      exchange_scenario,  layer_scenario,   gemm_scenario,         route_scenario,
      vast_scenario};
  [[maybe_unused]] static const bool warm = (warm_up(), true);
  const long blocks = live_blocks();
  {
    Scene scene(bytes, starving);
    make_context(scene);
    // A vast layer must never run, so no scenario follows one.
    for (int scenarios = 0;
         scenarios == 0 || (scenarios < 3 && !scene.choices.vast && scene.choices.one_in(8));
         ++scenarios) {
      scene.astray = false;
      kScenarios[scene.choices.below(kScenarios.size())](scene);
      scene.descriptors.clear();
    }
    scene.destroy_all();
  }
  require(live_blocks() == blocks, "*_destroy", "handles give back their memory");
}

} // namespace sanitized
