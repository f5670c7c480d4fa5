// The part of an AOTInductor package that checks its arguments and calls our kernels. It is compiled into the model's
// library, and the kernels' libraries lie beside that. `kernels/packaged.py` writes the three functions left open here.
#pragma once

#include <dlfcn.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdarg>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "launch.h"

// With this note, glibc refuses to load the model on a narrower processor, before any of its instructions can run.
#if defined(__x86_64__) && defined(__linux__) && defined(__AVX2__)
#ifdef __AVX512F__
#define JF_ISA_LEVEL "8"
#else
#define JF_ISA_LEVEL "4"
#endif
asm(".pushsection .note.gnu.property, \"a\"; .p2align 3; .long 4, 16, 5; .asciz \"GNU\";"
    ".long 0xc0008002, 4, " JF_ISA_LEVEL ", 0; .popsection");
#endif

// AOTInductor puts the weights in one block from `malloc`, 16 bytes past a cache line. Each row of a table then spans
// one more line, and a lookup takes a quarter longer. So in this one source file, `malloc` aligns.
#ifdef __ELF__
extern "C" __attribute__((used, visibility("hidden"))) void* jf_aligned_malloc(size_t bytes) {
  void* block;
  return posix_memalign(&block, 64, bytes) ? nullptr : block;
}
asm(".local malloc; .set malloc, jf_aligned_malloc");
#endif

namespace jf {
namespace {  // Nothing may be shared with another package in the same process.

template <class Function>
struct AsAny {
  Function function;
  template <class Other>
  operator Other() const {
    return reinterpret_cast<Other>(function);
  }
};
#define JF_TORCH(name) AsAny<decltype(&aoti_torch_##name)>{aoti_torch_##name}
const Torch kTorch{JF_TORCH(get_data_ptr), JF_TORCH(get_dim), JF_TORCH(get_sizes), JF_TORCH(get_strides),
                   JF_TORCH(get_dtype), JF_TORCH(get_device_type), JF_TORCH(get_device_index),
                   JF_TORCH(empty_strided), JF_TORCH(copy_), JF_TORCH(delete_tensor_object)};
#undef JF_TORCH

struct Kernel {
  std::string_view key;
  std::string file, name;
  int64_t results;
  std::vector<std::string> messages;  // For each status from 1.
  int (*entry)(Call&) = nullptr;

  std::string explain(int status) const {
    if (status == kOutOfMemory) return name + " could not allocate memory";
    return status > 0 && size_t(status) <= messages.size() ? messages[status - 1] : name + " was given a wrong tensor";
  }
};

// The package's arguments. The handles are its own, so one can be pointed at a copy.
struct Given {
  const AtenTensorHandle* handles;
  int64_t count;

  // A `dtype` of -1 is one that torch's C interface has no fixed number for.
  void take(int place, int32_t dtype, int64_t rank, int32_t device_type, const char* expected) {
    const Tensor found = Call{&kTorch}.describe(handles[place]);
    if (found.rank != rank || (dtype >= 0 && found.dtype != dtype) || found.device_type != device_type)
      throw std::runtime_error(expected);
    if (found.is_contiguous()) return;
    int32_t device_index;
    Handle copy = nullptr;
    const Temporaries made{&kTorch, &copy, 1};
    std::vector<int64_t> strides(rank, 1);
    for (int64_t dim = rank - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * found.sizes[dim];
    if (kTorch.get_device_index(handles[place], &device_index) ||
        kTorch.empty_strided(rank, found.sizes, strides.data(), found.dtype, device_type, device_index, &copy) ||
        kTorch.copy_(copy, handles[place], 0) || aoti_torch_assign_tensors(AtenTensorHandle(copy), handles[place]))
      throw std::runtime_error("an argument could not be made contiguous");
  }

  // For an argument that the model changes. A copy would hide that from the caller, or from a view among the others.
  void require_writable(int place, const char* expected) const {
    const Tensor found = Call{&kTorch}.describe(handles[place]);
    if (found.rank < 0 || !found.elements()) return;
    if (!found.is_contiguous()) throw std::runtime_error(expected);
    for (int other = 0; other < count; ++other) {
      if (other != place && storage(other) == storage(place)) throw std::runtime_error(expected);
    }
  }

  const char* storage(int place) const {
    const Tensor found = Call{&kTorch}.describe(handles[place]);
    int64_t offset = 0;
    if (found.rank < 0 || !found.data || aoti_torch_get_storage_offset(handles[place], &offset)) return nullptr;
    return static_cast<const char*>(found.data) - offset * found.element_bytes();
  }

  int64_t size(int place, int dim) const {
    int64_t* sizes;
    kTorch.get_sizes(handles[place], &sizes);
    return sizes[dim];
  }
};

[[noreturn, maybe_unused]] void refuse_sizes(const char* needed, std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  std::string message = std::string("the package needs ") + needed + ", but";
  for (const auto& [name, size] : sizes) message += std::string(" ") + name + " is " + std::to_string(size) + ",";
  throw std::runtime_error(message.substr(0, message.size() - 1));
}

const char* missing_extension();
std::vector<Kernel> listed_kernels();
void check_arguments(Given& given);

std::unordered_map<std::string_view, Kernel> load_kernels() {
  if (const char* name = missing_extension())
    throw std::runtime_error(std::string("the package was built for a vector unit with ") + name +
                             ", which this processor lacks; build it again for this one");
  Dl_info own;
  dladdr(&kTorch, &own);
  const std::string path = own.dli_fname, folder = path.substr(0, path.rfind('/') + 1);
  std::unordered_map<std::string_view, Kernel> loaded;
  for (Kernel& kernel : listed_kernels()) {
    // It is never closed. To do that as the process ends can unload the model under its own destructor.
    void* library = dlopen((folder + kernel.file).c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    kernel.entry = reinterpret_cast<int (*)(Call&)>(dlsym(library, kernel.name.c_str()));
    loaded.emplace(kernel.key, kernel);
  }
  return loaded;
}

const std::unordered_map<std::string_view, Kernel>& kernels() {
  static const auto loaded = load_kernels();
  return loaded;
}

// After `word_count` comes the address of a handle for each result. Inductor passes one even if there are none.
[[maybe_unused]] AOTITorchError launch(const char* key, const AtenTensorHandle* inputs, int64_t input_count,
                                       const int64_t* words, int64_t word_count, ...) {
  const Kernel& kernel = kernels().at(key);
  std::vector<int64_t> memory{int64_t(&kTorch), omp_get_max_threads(), kernel.results, input_count, word_count};
  memory.reserve(memory.size() + kernel.results + input_count + word_count);
  memory.resize(memory.size() + kernel.results);
  for (int64_t place = 0; place < input_count; ++place) memory.push_back(*reinterpret_cast<int64_t*>(inputs[place]));
  memory.insert(memory.end(), words, words + word_count);
  Call& call = *reinterpret_cast<Call*>(memory.data());
  if (const int status = kernel.entry(call)) {
    const Temporaries results{&kTorch, call.results(), kernel.results};
    throw std::runtime_error(kernel.explain(status));
  }
  va_list places;
  va_start(places, word_count);
  if (!kernel.results) *va_arg(places, Handle*) = nullptr;
  for (int64_t place = 0; place < kernel.results; ++place) *va_arg(places, Handle*) = call.results()[place];
  va_end(places);
  return AOTI_TORCH_SUCCESS;
}

[[maybe_unused]] AOTITorchError accept(const AtenTensorHandle* handles, int64_t count, AtenTensorHandle* no_result) {
  *no_result = nullptr;
  kernels();
  Given given{handles, count};
  check_arguments(given);
  return AOTI_TORCH_SUCCESS;
}

}  // namespace
}  // namespace jf

// The names by which AOTInductor calls the operators.
#define aoti_torch_cpu_packaged_call jf::launch
#define aoti_torch_cpu_packaged_check jf::launch
#define aoti_torch_cpu_packaged_accept jf::accept
#define aoti_torch_cuda_packaged_accept jf::accept
