// Defines the launch operators for a process that has no Python, so that an AOTInductor package can call them.
// The kernels' libraries lie beside the one that is built from this.
//
// A description starts with lines for this reader: the kernel's name, its library, its number of results, and then
// the message for each status from 1.
#pragma once

#include <dlfcn.h>
#include <omp.h>
#include <torch/csrc/stable/c/shim.h>

#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch.h"

namespace jf {

template <class Function>
struct AsAny {
  Function function;
  template <class Other>
  operator Other() const {
    return reinterpret_cast<Other>(function);
  }
};
#define JF_TORCH(name) AsAny<decltype(&aoti_torch_##name)>{aoti_torch_##name}
inline const Torch kTorch{JF_TORCH(get_data_ptr), JF_TORCH(get_dim), JF_TORCH(get_sizes), JF_TORCH(get_strides),
                          JF_TORCH(get_dtype), JF_TORCH(get_device_type), JF_TORCH(get_device_index),
                          JF_TORCH(empty_strided), JF_TORCH(copy_), JF_TORCH(delete_tensor_object)};
#undef JF_TORCH

struct Loaded {
  std::string name;
  int (*entry)(Call&);
  int64_t results;
  std::vector<std::string> messages;

  std::string explain(int status) const {
    if (status == kOutOfMemory) return name + " could not allocate memory";
    return status > 0 && size_t(status) <= messages.size() ? messages[status - 1] : name + " was given a wrong tensor";
  }
};

inline const Loaded& load(const char* description) {
  static std::mutex lock;
  static std::map<std::string, Loaded, std::less<>> known;
  const std::lock_guard<std::mutex> held(lock);
  if (const auto found = known.find(description); found != known.end()) return found->second;

  std::istringstream text(description);
  Loaded kernel;
  std::string file;
  text >> kernel.name >> file >> kernel.results >> std::ws;
  for (std::string line; text.peek() == '"' && std::getline(text, line);) kernel.messages.push_back(line);
  Dl_info own;
  dladdr(&kTorch, &own);
  const std::string path = own.dli_fname, folder = path.substr(0, path.rfind('/') + 1);
  void* library = dlopen((folder + file).c_str(), RTLD_NOW);
  kernel.entry = reinterpret_cast<int (*)(Call&)>(library ? dlsym(library, kernel.name.c_str()) : nullptr);
  if (!kernel.entry) throw std::runtime_error(dlerror());
  return known[description] = kernel;
}

// The items of a list, which this takes over.
inline std::vector<StableIValue> take_items(StableIValue value) {
  const auto list = reinterpret_cast<StableListHandle>(value);
  size_t count;
  torch_list_size(list, &count);
  std::vector<StableIValue> items(count);
  for (size_t place = 0; place < count; ++place) torch_list_get_item(list, place, &items[place]);
  torch_delete_list(list);
  return items;
}

// launch(str kernel, Tensor[] inputs, SymInt[] sizes) -> Tensor[]
inline void launch(StableIValue* stack, uint64_t, uint64_t) {
  std::vector<StableIValue> tensors = take_items(stack[1]), words = take_items(stack[2]);
  const Temporaries inputs{&kTorch, reinterpret_cast<Handle*>(tensors.data()), int64_t(tensors.size())};
  const char* description;
  torch_string_c_str(reinterpret_cast<StringHandle>(stack[0]), &description);
  const Loaded& kernel = load(description);
  torch_delete_string(reinterpret_cast<StringHandle>(stack[0]));

  std::vector<int64_t> memory{int64_t(&kTorch), omp_get_max_threads(), kernel.results, inputs.count, int64_t(words.size())};
  memory.resize(memory.size() + kernel.results);
  for (StableIValue handle : tensors) memory.push_back(*reinterpret_cast<int64_t*>(handle));
  memory.insert(memory.end(), words.begin(), words.end());
  Call& call = *reinterpret_cast<Call*>(memory.data());
  if (const int status = kernel.entry(call)) {
    const Temporaries results{&kTorch, call.results(), kernel.results};
    throw std::runtime_error(kernel.explain(status));
  }
  StableListHandle results;
  torch_new_list_reserve_size(kernel.results, &results);
  for (int64_t place = 0; place < kernel.results; ++place) torch_list_push_back(results, StableIValue(call.results()[place]));
  stack[0] = StableIValue(results);
}

// Call this once, from the library's initialiser.
inline bool define_operators(std::initializer_list<const char*> names, const char* signature) {
  TorchLibraryHandle schemas, kernels;
  aoti_torch_library_init_fragment("jagfuse", __FILE__, __LINE__, &schemas);
  aoti_torch_library_init_impl("jagfuse", "CompositeExplicitAutograd", __FILE__, __LINE__, &kernels);
  for (const char* name : names) {
    aoti_torch_library_def(schemas, (std::string(name) + signature).c_str());
    torch_library_impl(kernels, name, launch, TORCH_ABI_VERSION);
  }
  return true;
}

}  // namespace jf
