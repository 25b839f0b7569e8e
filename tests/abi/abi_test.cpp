// Versions, contexts, the lives of handles, and structs of other releases.
#include "support/scene.h"
#include "support/suite.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <set>

extern "C" int best_expert_from_c89(float *logits, size_t experts, moekern_expert_range allowed);

namespace test {
namespace {

moekern_context_info describe(moekern_context context) {
  auto info = sized<moekern_context_info>();
  call(moekern_context_describe, context, &info);
  return info;
}

TEST_CASE("a C89 program can call the library", "[host][abi]") {
  std::array logits{0.5F, -1.0F, 2.0F, 1.0F};
  CHECK(best_expert_from_c89(logits.data(), logits.size(), {0, 4}) == 2);
  CHECK(best_expert_from_c89(logits.data(), logits.size(), {0, 2}) == 0);
}

TEST_CASE("the library knows its version and names its statuses", "[host][abi]") {
  CHECK(moekern_version() == MOEKERN_VERSION);
  std::set<std::string> names;
  for (moekern_status status = -1; status <= MOEKERN_STATUS_PEER_FAILED; ++status) {
    REQUIRE(moekern_status_name(status) != nullptr);
    CHECK(names.insert(moekern_status_name(status)).second);
  }
}

moekern_library_info describe_library() {
  auto info = sized<moekern_library_info>();
  call(moekern_library_describe, &info);
  return info;
}

TEST_CASE("the library describes its build without a context", "[host][abi]") {
  const moekern_library_info info = describe_library();
  auto options = options_for(Backend::cuda);
  options.device = info.gpus;
  moekern_context context{};
  const Outcome past_the_last = attempt(moekern_context_create, &options, &context);
  CHECK(past_the_last.status == MOEKERN_STATUS_UNAVAILABLE);

  const bool with_cuda = past_the_last.message.find("without CUDA") == std::string::npos;
  CHECK(info.backends == (1 << MOEKERN_BACKEND_CPU | (with_cuda ? 1 << MOEKERN_BACKEND_CUDA : 0)));
  CHECK((info.cuda_version >= 12050) == with_cuda);
  CHECK((std::strchr(info.gpu_architectures, '_') != nullptr) == with_cuda);

  moekern_library_info older{offsetof(moekern_library_info, gpus), 0, 0, 0, -5, "mine"};
  call(moekern_library_describe, &older);
  CHECK((older.backends == info.backends && older.gpus == -5));
  CHECK(refused(attempt(moekern_library_describe, nullptr), MOEKERN_STATUS_INVALID_ARGUMENT,
                "info is NULL"));
}

TEST_CASE("cuda: the library counts the GPUs", "[cuda][abi]") {
  device_or_skip(Backend::cuda);
  const moekern_library_info info = describe_library();
  CHECK(info.gpus > 0);
  CHECK(info.driver_version / 1000 >= info.cuda_version / 1000);
}

TEST_CASE("bad context options are refused", "[host][abi]") {
  using Options = moekern_context_options;
  const auto refuses = [](Backend backend, int Options::*field, int value, const std::string &name,
                          moekern_status status = MOEKERN_STATUS_INVALID_ARGUMENT) {
    Options options = options_for(backend);
    options.*field = value;
    moekern_context context{77};
    CHECK(refused(attempt(moekern_context_create, &options, &context), status, name));
    CHECK(context.opaque == 77);
  };
  refuses(Backend::cpu, &Options::backend, 3, "backend is 3");
  refuses(Backend::cpu, &Options::kernels, 4, "kernels is 4");
  refuses(Backend::cpu, &Options::threads, -1, "threads is -1");
  refuses(Backend::cpu, &Options::threads, MOEKERN_MAX_THREADS + 1, "threads is 1025");
  refuses(Backend::cpu, &Options::pinning, 2, "pinning is 2");
  refuses(Backend::cpu, &Options::reserved, 1, "reserved is 1");
  refuses(Backend::cuda, &Options::pdl, 2, "pdl is 2");
  refuses(Backend::cuda, &Options::max_sms, -1, "max_sms is -1");
  refuses(Backend::cuda, &Options::kernels, 4, "kernels is 4");
  refuses(Backend::cuda, &Options::device, 9999, "", MOEKERN_STATUS_UNAVAILABLE);
}

TEST_CASE("the default context falls back on the CPU", "[host][abi]") {
  auto options = sized<moekern_context_options>();
  options.device = 9999;
  options.threads = 3;
  const moekern_context_info info = describe(Device(options).handle);
  CHECK(info.backend == MOEKERN_BACKEND_CPU);
  CHECK(info.workers == 3);
}

TEST_CASE("cuda: the default context is the GPU", "[cuda][abi]") {
  device_or_skip(Backend::cuda);
  Owned<moekern_context, moekern_context_destroy> context;
  call(moekern_context_create, nullptr, &context.handle);
  CHECK(describe(context.handle).backend == MOEKERN_BACKEND_CUDA);
}

TEST_ON_EVERY_BACKEND(describes, "a context describes itself", "[abi]") {
  const moekern_context_info info = describe(device.handle);
  CHECK(info.backend == device.options.backend);
  CHECK((info.sm_version > 0) == device.is_cuda());
  CHECK(info.workers > 0);
  CHECK_FALSE(std::string(info.name).empty());
  if (device.options.kernels == MOEKERN_KERNELS_PORTABLE) {
    const std::string kernels = info.kernels;
    CHECK((device.is_cuda() ? kernels.starts_with("portable_sm_") : kernels == "portable"));
  }

  moekern_context_info older{offsetof(moekern_context_info, workers), 0, 0, 0, -5, "mine", ""};
  call(moekern_context_describe, device.handle, &older);
  CHECK(older.backend == info.backend);
  CHECK(older.workers == -5);
  CHECK(std::string(older.name) == "mine");
}

TEST_ON_EVERY_BACKEND(buffers, "buffers are aligned, and refused if they cannot be had", "[abi]") {
  moekern_buffer buffer{77};
  void *data = nullptr;
  for (const size_t bytes : {size_t{1} << 58, SIZE_MAX}) {
    CHECK(refused(attempt(moekern_buffer_create, device.handle, bytes, &buffer, &data),
                  MOEKERN_STATUS_OUT_OF_MEMORY, ""));
  }
  CHECK((buffer.opaque == 77 && data == nullptr));
  for (const size_t bytes : {0, 1}) {
    const auto address = reinterpret_cast<uintptr_t>(Memory(device, bytes).at(0));
    CHECK((address != 0 && address % 256 == 0));
  }

  Scene scene(device, 3, kBf16); // the failed allocations leave no error behind
  scene.enqueue();
  CHECK(scene.finish());
}

TEST_ON_EVERY_BACKEND(errors, "the error struct is optional, and cleared on success", "[abi]") {
  const Outcome fine = attempt(moekern_context_synchronize, device.handle, nullptr);
  CHECK(fine.status == MOEKERN_STATUS_OK);
  CHECK(fine.message.empty());
  CHECK(moekern_context_synchronize(device.handle, nullptr, nullptr) == MOEKERN_STATUS_OK);
  CHECK(moekern_context_synchronize({}, nullptr, nullptr) == MOEKERN_STATUS_INVALID_HANDLE);
}

// One handle of each kind, on a context of their own.
struct Handles {
  explicit Handles(const Scene &scene) {
    call(moekern_context_create, &scene.device.options, &context);
    auto options = sized<moekern_workspace_options>();
    options.scratch_bytes = scene.model.layer.scratch_bytes(scene.shape.tokens);
    call(moekern_buffer_create, context, options.scratch_bytes, &buffer, &options.scratch);
    call(moekern_workspace_create, context, &options, &workspace);
    call(moekern_layer_create, context, &scene.model.options.options, &layer);
  }

  Outcome destroy(size_t kind) const {
    return kind == 0   ? attempt(moekern_context_destroy, context)
           : kind == 1 ? attempt(moekern_buffer_destroy, buffer)
           : kind == 2 ? attempt(moekern_workspace_destroy, workspace)
                       : attempt(moekern_layer_destroy, layer);
  }

  moekern_context context{};
  moekern_buffer buffer{};
  moekern_workspace workspace{};
  moekern_layer layer{};
};

TEST_ON_EVERY_BACKEND(any_order, "handles can be destroyed in any order, once", "[abi]") {
  Scene scene(device, 5, kBf16);
  const Table want = scene.model.layer.run(scene.batch);
  Indices order = range(0, 4);
  do {
    CAPTURE(order);
    const Handles handles(scene);
    for (const size_t kind : order) {
      REQUIRE(handles.destroy(kind).status == MOEKERN_STATUS_OK);
      REQUIRE(refused(handles.destroy(kind), MOEKERN_STATUS_INVALID_HANDLE, "destroyed"));
      if (kind == 0 && kind == order.front()) { // the rest keep the context alive
        scene.output = Table(want.dtype, want.rows, want.cols);
        scene.frame.refresh();
        call(moekern_layer_run, handles.layer, handles.workspace, &scene.args, nullptr);
        scene.frame.finish();
        REQUIRE(same_bits("output", scene.output, want));
      }
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST_ON_EVERY_BACKEND(stale, "stale, null and foreign handles do no harm", "[abi]") {
  Scene scene(device, 5, kBf16);
  Handles old(scene);
  for (const size_t kind : range(0, 4)) {
    REQUIRE(old.destroy(kind).status == MOEKERN_STATUS_OK);
  }
  const Handles fresh(scene); // may reuse the old ones' places
  for (const Outcome &outcome : {
           attempt(moekern_layer_run, old.layer, fresh.workspace, &scene.args, nullptr),
           attempt(moekern_layer_run, fresh.layer, old.workspace, &scene.args, nullptr),
           attempt(moekern_route, old.context, &scene.stages.route, nullptr),
           attempt(moekern_context_destroy, moekern_context{fresh.layer.opaque}),
           attempt(moekern_buffer_destroy, moekern_buffer{fresh.workspace.opaque}),
           attempt(moekern_workspace_destroy, moekern_workspace{fresh.buffer.opaque}),
           attempt(moekern_layer_destroy, moekern_layer{fresh.context.opaque}),
           attempt(moekern_layer_destroy, moekern_layer{12345}),
       }) {
    CHECK(refused(outcome, MOEKERN_STATUS_INVALID_HANDLE, " is 0x"));
  }
  CHECK(scene.frame.untouched());
  old.context = {};
  old.buffer = {};
  old.workspace = {};
  old.layer = {};
  for (const size_t kind : range(0, 4)) {
    CHECK(old.destroy(kind).status == MOEKERN_STATUS_OK);
    CHECK(fresh.destroy(kind).status == MOEKERN_STATUS_OK);
  }
}

TEST_ON_EVERY_BACKEND(copies, "a layer keeps no struct of the caller's", "[abi]") {
  Scene scene(device, 5, kBf16);
  moekern_expert_range allowed{8, 8};
  moekern_activation activation{sizeof activation, MOEKERN_ACTIVATION_RELU, 0, 0, 0, 0, 0};
  moekern_routing &routing = scene.model.placed_router.routing;
  routing.type_ranges = &allowed;
  routing.type_count = 1;
  scene.model.options.bank.activation = &activation;
  const Layer layer(device, scene.model.options);
  const Table want = layer.run(scene.batch);

  allowed.first = 0;
  CHECK_FALSE(same_bits("output", Layer(device, scene.model.options).run(scene.batch), want));
  activation.function = MOEKERN_ACTIVATION_GELU;
  routing = {};
  CHECK(same_bits("output", layer.run(scene.batch), want));
}

// A struct as a later release might define it.
template <class Struct> struct Longer {
  explicit Longer(const Struct &today) : known(today) { known.struct_size = sizeof *this; }

  Struct known;
  std::array<size_t, 3> added{};
};

TEST_ON_EVERY_BACKEND(versions, "structs of other releases work or are refused", "[abi]") {
  Scene scene(device, 5, kBf16);
  const Table want = scene.model.layer.run(scene.batch);
  const auto run = [&](const moekern_layer_args &args) {
    return attempt(moekern_layer_run, scene.model.layer.handle, scene.workspace.handle, &args,
                   nullptr);
  };
  const auto ran_right = [&](const Outcome &outcome) {
    scene.frame.finish();
    return outcome.message.empty() ? same_bits("output", scene.output, want)
                                   : Verdict{outcome.message};
  };
  SECTION("a shorter one is not read past its size") {
    moekern_layer_args args = scene.args;
    args.struct_size = offsetof(moekern_layer_args, ids);
    args.ids.dtype = args.weights.dtype = -1;
    CHECK(ran_right(run(args)));
  }
  SECTION("a shorter one takes defaults for the rest") {
    scene.model.placed_router.routing.struct_size = offsetof(moekern_routing, groups);
    scene.stages.enqueue();
    scene.stages.finish();
    const Router plain{{}, scene.shape.top_k, scene.model.router.bias};
    CHECK(obeys_route(plain, scene.batch.logits, scene.stages.routed.ids,
                      scene.stages.routed.weights));
  }
  SECTION("a longer one works while its new fields are zero") {
    Longer args(scene.args);
    args.added.back() = 1;
    CHECK(refused(run(args.known), MOEKERN_STATUS_UNSUPPORTED, text("is ", sizeof args)));
    CHECK(scene.frame.untouched());
    args.added.back() = 0;
    CHECK(ran_right(run(args.known)));
  }
  SECTION("so does a nested one") {
    Longer down(scene.model.options.down);
    scene.model.options.bank.down = &down.known;
    CHECK(same_bits("output", Layer(device, scene.model.options).run(scene.batch), want));
    down.added.front() = 1;
    moekern_layer layer{};
    CHECK(
        refused(attempt(moekern_layer_create, device.handle, &scene.model.options.options, &layer),
                MOEKERN_STATUS_UNSUPPORTED, "down.struct_size"));
  }
  SECTION("a reserved field must be zero") {
    moekern_quantize_args args{};
    args.struct_size = sizeof args;
    args.reserved = 3;
    CHECK(refused(attempt(moekern_quantize, device.handle, &args, nullptr),
                  MOEKERN_STATUS_INVALID_ARGUMENT, "reserved is 3"));
  }
}

TEST_ON_EVERY_BACKEND(sizes, "scratch sizes suffice for less work", "[abi]") {
  for (const int format : device.formats()) {
    const Scene scene(device, 1, format);
    Indices counts = range(0, 600);
    for (size_t power = 1024; power < MOEKERN_MAX_TOKENS; power *= 2) {
      counts.insert(counts.end(), {power - 1, power, power + 1});
    }
    counts.push_back(MOEKERN_MAX_TOKENS);
    const auto never_shrinks = [](const Indices &amounts, auto bytes_for) {
      return std::ranges::is_sorted(amounts, {}, bytes_for);
    };
    const Layer &layer = scene.model.layer;
    for (const size_t top_k : {1, 4, MOEKERN_MAX_TOP_K}) {
      CAPTURE(format, top_k);
      CHECK(never_shrinks(counts, [&](size_t count) { return layer.scratch_bytes(count, top_k); }));
      CHECK(never_shrinks(counts, [&](size_t count) {
        moekern_align_args args = scene.stages.align;
        args.ids = {nullptr, kI32, 2, {count, top_k}, {}};
        return scratch_bytes(device, args);
      }));
    }
    for (const size_t count : {1, 16, 17, 100, 20'000}) {
      CAPTURE(format, count);
      CHECK(never_shrinks(range(1, MOEKERN_MAX_TOP_K + 1),
                          [&](size_t top_k) { return layer.scratch_bytes(count, top_k); }));
    }
    CHECK(never_shrinks(counts, [&](size_t count) {
      moekern_gemm_args args = scene.stages.down;
      for (moekern_tensor *tensor : {&args.input, &args.input_scales, &args.output}) {
        tensor->data = nullptr;
        tensor->shape[0] = tensor->rank > 0 ? count : 0;
      }
      return scratch_bytes(device, args);
    }));
  }
}

} // namespace
} // namespace test
