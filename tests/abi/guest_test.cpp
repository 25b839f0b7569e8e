// What the library leaves of its host: signals, cancelled and ending threads, forks, processors.
// support/stack.h checks the stack, in every call of every test.
#include "support/driver.h"
#include "support/scene.h"
#include "support/suite.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <future>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace {

std::atomic<bool> no_thread_starts = false;

} // namespace

// Takes the C library's place, also for moekern.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t *thread,
                                                             const pthread_attr_t *attributes,
                                                             void *(*work)(void *),
                                                             void *argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  return no_thread_starts ? EAGAIN : real(thread, attributes, work, argument);
}

namespace test {
namespace {

moekern_context_options on_cpu(int threads) {
  moekern_context_options options = options_for(Backend::cpu);
  options.threads = threads;
  return options;
}

// The wait status of a child, which is 0 if `holds` gives true. One that hangs gets SIGALRM.
int status_of_child(const std::function<bool()> &holds) {
  const pid_t child = fork();
  if (child == 0) {
    for (const int fatal : {SIGABRT, SIGSEGV, SIGTERM}) { // or Catch2 would report for the child
      std::signal(fatal, SIG_DFL);
    }
    alarm(60);
    try {
      _exit(holds() ? 0 : 1);
    } catch (...) {
      _exit(2);
    }
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

std::vector<cpu_set_t> other_threads_processors() {
  std::vector<cpu_set_t> sets;
  for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
    cpu_set_t set;
    const pid_t thread = std::stoi(task.path().filename());
    if (thread != syscall(SYS_gettid) && sched_getaffinity(thread, sizeof set, &set) == 0) {
      sets.push_back(set);
    }
  }
  return sets;
}

// Of each other thread of this process.
std::vector<int> processor_counts() {
  std::vector<int> counts;
  for (const cpu_set_t &set : other_threads_processors()) {
    counts.push_back(CPU_COUNT(&set));
  }
  return counts;
}

TEST_CASE("a signal that the host blocks later waits for the host", "[host][guest]") {
  CHECK(status_of_child([] {
          const Device device(on_cpu(3));
          Scene scene(device, 300, kBf16);
          scene.enqueue();
          sigset_t set;
          sigemptyset(&set);
          sigaddset(&set, SIGTERM);
          sigset_t before;
          pthread_sigmask(SIG_BLOCK, &set, &before);
          kill(getpid(), SIGTERM);
          scene.enqueue();
          int got = 0;
          return sigismember(&before, SIGTERM) == 0 && sigwait(&set, &got) == 0 && scene.finish();
        }) == 0);
}

// A step of one rank, whose transport runs `before` and then copies.
struct LoneStep {
  explicit LoneStep(const Device &device) {
    auto options = sized<moekern_exchange_options>();
    options.ranks = options.experts = options.top_k = options.capacity = 1;
    options.hidden = 16;
    options.dtype = kBf16;
    options.transport = MOEKERN_TRANSPORT_CALLBACK;
    options.user = this;
    options.all_to_all = [](void *user, const moekern_transfer *transfer) {
      static_cast<LoneStep *>(user)->before();
      std::copy_n(static_cast<const char *>(transfer->send), transfer->send_bytes[0],
                  static_cast<char *>(transfer->receive));
      return 0;
    };
    moekern_exchange_card card;
    call(moekern_exchange_create, device.handle, &options, &exchange.handle, &card);
    call(moekern_exchange_connect, &exchange.handle, 1, &card, 1);
  }

  // On a thread of its own, which `before` may end. Gives what that thread gave.
  void *run_apart() {
    const auto work = [](void *self) -> void * {
      auto &step = *static_cast<LoneStep *>(self);
      int32_t counter = 7;
      const moekern_tensor view{&counter, kI32, 1, {1}, {}};
      const moekern_sum_args args{sizeof args, view, view};
      step.status = moekern_exchange_sum(step.exchange.handle, &args, nullptr, nullptr);
      pthread_testcancel();
      return nullptr;
    };
    pthread_t thread{};
    void *result = nullptr;
    pthread_create(&thread, nullptr, work, this);
    pthread_join(thread, &result);
    return result;
  }

  Owned<moekern_exchange, moekern_exchange_destroy> exchange;
  std::function<void()> before;
  moekern_status status = -1;
};

TEST_CASE("a thread that is cancelled in a call finishes it first", "[host][guest]") {
  CHECK(status_of_child([] {
          const Device device(on_cpu(2));
          LoneStep step(device);
          step.before = [] {
            pthread_cancel(pthread_self());
            usleep(1); // a cancellation point
          };
          return step.run_apart() == PTHREAD_CANCELED && step.status == MOEKERN_STATUS_OK;
        }) == 0);
}

TEST_CASE("a thread may end inside its transport, which fails the exchange", "[host][guest]") {
  CHECK(status_of_child([] {
          const Device device(on_cpu(1));
          LoneStep step(device);
          step.before = [&] { pthread_exit(&step); };
          const bool ended = step.run_apart() == &step && step.status == -1;
          step.before = [] {};
          step.run_apart();
          return ended && step.status == MOEKERN_STATUS_PEER_FAILED;
        }) == 0);
}

TEST_CASE("the child of a fork can use what other threads were using", "[host][guest]") {
  const Device device(on_cpu(2));
  Scene scene(device, 2, kBf16);
  const Table want = scene.model.layer.run(scene.batch);
  const auto run = [&] {
    return moekern_layer_run(scene.model.layer.handle, scene.workspace.handle, &scene.args, nullptr,
                             nullptr);
  };
  // One is mostly in the workspace, and the other in the table of handles.
  const std::jthread runner([&](const std::stop_token &stop) {
    while (!stop.stop_requested()) {
      run();
    }
  });
  const std::jthread asker([&](const std::stop_token &stop) {
    while (!stop.stop_requested()) {
      moekern_context_synchronize(device.handle, nullptr, nullptr);
    }
  });
  for (int child = 0; child < 100; ++child) {
    REQUIRE(status_of_child([&] {
              const Device own(on_cpu(2));
              const bool ran = run() == MOEKERN_STATUS_OK;
              scene.frame.finish();
              return ran && same_bits("output", scene.output, want);
            }) == 0);
  }
}

TEST_CASE("a default context makes do with the threads that start", "[host][guest]") {
  CHECK(status_of_child([] {
          no_thread_starts = true;
          moekern_context_options options = on_cpu(2);
          moekern_context context{};
          const moekern_status asked = moekern_context_create(&options, &context, nullptr);
          const Device device(on_cpu(0));
          Scene scene(device, 2, kBf16);
          scene.model.layer.enqueue(scene.workspace, scene.args);
          moekern_library_info info{};
          info.struct_size = sizeof info;
          return asked == MOEKERN_STATUS_OUT_OF_MEMORY && device.info().workers == 1 &&
                 moekern_library_describe(&info, nullptr) == MOEKERN_STATUS_OK && info.gpus == 0 &&
                 moekern_context_create(nullptr, &context, nullptr) == MOEKERN_STATUS_OK;
        }) == 0);
}

TEST_CASE("a pinned caller's context has the processors of the process", "[host][guest]") {
  const int usual = Device(on_cpu(0)).info().workers;
  if (usual < 2) {
    SKIP("this process has one processor");
  }
  for (const int threads : {0, 2}) {
    CAPTURE(threads);
    CHECK(status_of_child([&] {
            cpu_set_t one{};
            CPU_SET(sched_getcpu(), &one);
            sched_setaffinity(0, sizeof one, &one);
            const Device device(on_cpu(threads));
            const std::vector<int> counts = processor_counts();
            return device.info().workers == (threads > 0 ? threads : usual) && !counts.empty() &&
                   std::ranges::min(counts) >= usual &&
                   sched_getaffinity(0, sizeof one, &one) == 0 && CPU_COUNT(&one) == 1;
          }) == 0);
  }
}

TEST_CASE("pinned workers have a processor each, and the caller keeps its own", "[host][guest]") {
  cpu_set_t before;
  sched_getaffinity(0, sizeof before, &before);
  if (CPU_COUNT(&before) < 2) {
    SKIP("this thread has one processor");
  }
  CHECK(status_of_child([&] {
          moekern_context_options options = on_cpu(CPU_COUNT(&before));
          options.pinning = MOEKERN_PINNING_ON;
          const Device device(options);
          Scene scene(device, 300, kBf16);
          scene.enqueue();
          cpu_set_t taken{};
          for (const cpu_set_t &set : other_threads_processors()) {
            CPU_OR(&taken, &taken, &set);
          }
          cpu_set_t after;
          sched_getaffinity(0, sizeof after, &after);
          return scene.finish() && processor_counts() == std::vector(options.threads - 1, 1) &&
                 CPU_COUNT(&taken) == options.threads - 1 && CPU_EQUAL(&before, &after);
        }) == 0);
}

TEST_ON_EVERY_BACKEND(rebinds, "a workspace can be given other memory", "[abi]") {
  Scene scene(device, 20, kE4m3);
  const size_t bytes = scene.model.layer.scratch_bytes(20);
  const Workspace workspace(device, 0);
  const auto run = [&] {
    return attempt(moekern_layer_run, scene.model.layer.handle, workspace.handle, &scene.args,
                   nullptr);
  };
  CHECK(refused(run(), MOEKERN_STATUS_INVALID_ARGUMENT, "scratch_bytes is 0"));
  const Memory memory(device, bytes);
  moekern_workspace_options options{sizeof options, memory.at(0), bytes};
  call(moekern_workspace_rebind, workspace.handle, &options);
  options.scratch = memory.at(1);
  CHECK(refused(attempt(moekern_workspace_rebind, workspace.handle, &options),
                MOEKERN_STATUS_INVALID_ARGUMENT, "options.scratch is 0x"));
  CHECK(run().status == MOEKERN_STATUS_OK);
  options = {sizeof options, nullptr, 0};
  call(moekern_workspace_rebind, workspace.handle, &options); // the enqueued run keeps its memory
  scene.stages.enqueue();
  CHECK(scene.finish());
}

TEST_CASE("cuda: calls leave another thread's capture alone", "[cuda][guest]") {
  const Device &shared = device_or_skip(Backend::cuda);
  const driver::Handle context = driver::primary_context();
  const driver::Handle stream = driver::new_stream();
  Scene captured(shared, 20, kBf16);
  const auto whole_life = [&] {
    const Device device(shared.options);
    const std::deque<Workspace> many = [&] { // more than a context starts with counters for
      std::deque<Workspace> made;
      while (made.size() < 40) {
        made.emplace_back(device, 0);
      }
      return made;
    }();
    Scene scene(device, 20, kE4m3);
    scene.enqueue();
    return scene.finish();
  };
  const driver::Handle graph = driver::capture(stream.get(), [&] {
    CHECK(std::async(std::launch::async, whole_life).get());
    captured.enqueue(stream.get());
  });
  driver::call("cuGraphLaunch", graph.get(), stream.get());
  CHECK(captured.finish(stream.get()));
}

TEST_CASE("cuda: memory that a graph allocates is accepted", "[cuda][guest]") {
  const Device &device = device_or_skip(Backend::cuda);
  const driver::Handle context = driver::primary_context();
  const driver::Handle stream = driver::new_stream();
  Scene scene(device, 20, kBf16);
  const Table want = scene.model.layer.run(scene.batch);
  const size_t input_bytes = scene.batch.input.bytes.size();
  const size_t bytes = scene.model.layer.scratch_bytes(20);
  Owned<moekern_workspace, moekern_workspace_destroy> workspace;
  const driver::Handle graph = driver::capture(stream.get(), [&] {
    moekern_layer_args args = scene.args;
    moekern_workspace_options options{sizeof options, nullptr, bytes};
    driver::call("cuMemAllocAsync", &args.input.data, input_bytes, stream.get());
    driver::call("cuMemAllocAsync", &options.scratch, bytes, stream.get());
    driver::call("cuMemcpyDtoDAsync_v2", args.input.data, scene.args.input.data, input_bytes,
                 stream.get());
    call(moekern_workspace_create, device.handle, &options, &workspace.handle);
    call(moekern_layer_run, scene.model.layer.handle, workspace.handle, &args, stream.get());
    driver::call("cuMemFreeAsync", args.input.data, stream.get());
    driver::call("cuMemFreeAsync", options.scratch, stream.get());
  });
  driver::call("cuGraphLaunch", graph.get(), stream.get());
  scene.frame.finish(stream.get());
  CHECK(same_bits("output", scene.output, want));
}

TEST_CASE("cuda: memory of every allocator is accepted, until it is freed", "[cuda][guest]") {
  const Device &device = device_or_skip(Backend::cuda);
  const driver::Handle context = driver::primary_context();
  Scene scene(device, 20, kBf16);
  const Table want = scene.model.layer.run(scene.batch);
  const Bytes &input = scene.batch.input.bytes;
  const auto check = [&](const char *free, const char *allocate, auto... more) {
    CAPTURE(allocate);
    driver::call(allocate, &scene.args.input.data, size_t{64} << 20, more...);
    device.copy(scene.args.input.data, input.data(), input.size());
    scene.output = Table(kBf16, want.rows, want.cols);
    scene.frame.refresh();
    scene.model.layer.enqueue(scene.workspace, scene.args);
    scene.frame.finish();
    CHECK(same_bits("output", scene.output, want));
    driver::call(free, scene.args.input.data);
  };
  constexpr unsigned kAttachGlobal = 1;
  check("cuMemFree_v2", "cuMemAllocManaged", kAttachGlobal);
  check("cuMemFreeHost", "cuMemAllocHost_v2");
  check("cuMemFree_v2", "cuMemAllocAsync", static_cast<void *>(nullptr));
  check("cuMemFree_v2", "cuMemAlloc_v2");
  if (!driver::addresses_pageable_memory()) {
    CHECK(refused(attempt(moekern_layer_run, scene.model.layer.handle, scene.workspace.handle,
                          &scene.args, nullptr),
                  MOEKERN_STATUS_INVALID_ARGUMENT, "input.data is 0x"));
  }
}

} // namespace
} // namespace test
