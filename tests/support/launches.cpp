#include "launches.h"

#include <array>
#include <cxxabi.h>

namespace test {
namespace {

// With its template arguments.
std::string name_of_function(void *function) {
  const char *mangled = nullptr;
  driver::call("cuFuncGetName", &mangled, function);
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  std::string shortened = name ? name.get() : mangled;
  for (const std::string_view noise : {"(anonymous namespace)::", "cuda::", "void "}) {
    for (size_t at = 0; (at = shortened.find(noise)) != std::string::npos;) {
      shortened.erase(at, noise.size());
    }
  }
  return shortened;
}

} // namespace

Launches::Launches(const Device &device) {
  if (!device.is_cuda()) {
    return;
  }
  context_ = driver::primary_context();
  stream_ = driver::new_stream();
  observer = [this](const Enqueue &enqueue) {
    const driver::Handle graph =
        driver::capture_graph(stream_.get(), [&] { enqueue(stream_.get()); });
    std::array<void *, 64> nodes{};
    size_t count = nodes.size();
    driver::call("cuGraphGetNodes", graph.get(), nodes.data(), &count);
    latest.clear();
    for (size_t index = 0; index < count; ++index) {
      note(nodes.at(index));
    }
  };
}

void Launches::note(void *node) {
  std::array<void *, 16>
      params{}; // room for CUDA_KERNEL_NODE_PARAMS, which starts with the function
  driver::call("cuGraphKernelNodeGetParams_v2", node, params.data());
  void *module = nullptr;
  driver::call("cuFuncGetModule", &module, params[0]);
  modules_.insert(module);
  const std::string name = name_of_function(params[0]);
  launched_.insert(name);
  const std::string qualified = name.substr(0, name.find_first_of("<("));
  all.insert(*latest.insert(qualified.substr(qualified.rfind(':') + 1)));
}

std::set<std::string> Launches::missed() const {
  std::set<std::string> names;
  for (void *module : modules_) {
    unsigned count = 0;
    driver::call("cuModuleGetFunctionCount", &count, module);
    std::vector<void *> functions(count);
    driver::call("cuModuleEnumerateFunctions", functions.data(), count, module);
    for (void *function : functions) {
      const std::string name = name_of_function(function);
      if (name.starts_with("moekern::") && !launched_.contains(name)) {
        names.insert(name);
      }
    }
  }
  return names;
}

} // namespace test
