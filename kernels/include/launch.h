// The one interface of every C++ kernel: `extern "C" int name(jf::Call&)`, which gives 0 or a status.
// A kernel declares its tensors through the call, which checks them, and makes its results. It reaches torch only
// through the stable C interface, so its caller may be Python or a package that runs without it.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <initializer_list>

namespace jf {

constexpr int kOutOfMemory = -1;
constexpr int kBadArgument = -4;
constexpr int kCpu = 0;

using Handle = void*;

// The functions `aoti_torch_...` of the same names. Each gives 0 if it succeeds.
struct Torch {
  int32_t (*get_data_ptr)(Handle, void**);
  int32_t (*get_dim)(Handle, int64_t*);
  int32_t (*get_sizes)(Handle, int64_t**);
  int32_t (*get_strides)(Handle, int64_t**);
  int32_t (*get_dtype)(Handle, int32_t*);
  int32_t (*get_device_type)(Handle, int32_t*);
  int32_t (*get_device_index)(Handle, int32_t*);
  int32_t (*empty_strided)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*);
  int32_t (*copy_)(Handle, Handle, int32_t);
  int32_t (*delete_tensor_object)(Handle);
};

struct Tensor {
  void* data = nullptr;
  int64_t rank = -1;  // Stays so for a tensor that has no memory to read.
  int64_t *sizes, *strides;
  int32_t dtype, device_type;

  int64_t elements() const {
    int64_t count = 1;
    for (int64_t dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  // 0 for a type that is not a plain real number or flag.
  int64_t element_bytes() const {
    constexpr int8_t kByNumber[] = {1, 1, 2, 4, 8, 2, 4, 8, 0, 0, 0, 1, 0, 0, 0, 2};
    return uint32_t(dtype) < sizeof kByNumber ? kByNumber[dtype] : 0;
  }
  int64_t bytes() const { return elements() * element_bytes(); }

  // Whether its elements are the `bytes()` at `data`, in order.
  bool can_be_copied() const { return rank >= 0 && device_type == kCpu && element_bytes() && is_contiguous(); }

  bool is_contiguous() const {
    for (int64_t dim = rank - 1, stride = 1; dim >= 0; stride *= sizes[dim--]) {
      if (sizes[dim] != 1 && strides[dim] != stride) return !elements();
    }
    return true;
  }
};

// In memory, this is followed by room for the results, by the tensors, and by the words.
// The caller owns the results that are made, also if the kernel fails.
struct Call {
  const Torch* torch;
  int64_t threads, result_count, tensor_count, word_count;

  Handle* results() { return reinterpret_cast<Handle*>(this + 1); }
  // A handle is the address of a pointer to the tensor's implementation, and the call holds those pointers.
  Handle handle(int64_t place) { return results() + result_count + place; }
  int64_t* words() { return reinterpret_cast<int64_t*>(results() + result_count + tensor_count); }
  template <class T>
  T word(int64_t place) {
    return T(words()[place]);
  }

  __attribute__((noinline)) Tensor describe(Handle of) const {
    Tensor found;
    if (torch->get_data_ptr(of, &found.data) || torch->get_dim(of, &found.rank) || torch->get_sizes(of, &found.sizes) ||
        torch->get_strides(of, &found.strides) || torch->get_dtype(of, &found.dtype) ||
        torch->get_device_type(of, &found.device_type) || (!found.data && found.elements()))
      found.rank = -1;
    return found;
  }

  // A new tensor, contiguous but that dimension `inner` is innermost. Its rank is -1 if there is no memory for it.
  __attribute__((noinline)) Tensor make(Handle& made, int32_t dtype, int64_t rank, const int64_t* sizes, int64_t inner) const {
    int64_t strides[rank + 1], stride = 1;
    for (int64_t at = rank; at >= 0 && rank; --at) {
      const int64_t dim = at == rank ? inner : at;
      if (at != inner) strides[dim] = stride, stride *= sizes[dim] > 1 ? sizes[dim] : 1;
    }
    if (torch->empty_strided(rank, sizes, strides, dtype, kCpu, -1, &made)) return {};
    const Tensor tensor = describe(made);
    if (tensor.rank > 0) prefer_huge_pages(tensor);
    return tensor;
  }

  Tensor make_result(int64_t place, int32_t dtype, std::initializer_list<int64_t> sizes) {
    return make(results()[place], dtype, sizes.size(), sizes.begin(), int64_t(sizes.size()) - 1);
  }

  // A copy of the tensor at `place`, laid out as by `make`.
  Tensor make_copy(Handle& made, int64_t place, int32_t dtype, int64_t inner) {
    const Tensor source = describe(handle(place)), copy = make(made, dtype, source.rank, source.sizes, inner);
    return copy.rank < 0 || torch->copy_(made, handle(place), 0) ? Tensor{} : copy;
  }

 private:
  // glibc often gives a large result fresh pages, and their faults can cost more than the kernel. NumPy does the same.
  static void prefer_huge_pages(const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
    constexpr int64_t kPage = 1 << 21, kLarge = 1 << 22;
    const int64_t address = int64_t(tensor.data), bytes = tensor.bytes();
    const int64_t start = (address + kPage - 1) / kPage * kPage;
    if (bytes >= kLarge) madvise(reinterpret_cast<void*>(start), (address + bytes - start) / kPage * kPage, MADV_HUGEPAGE);
#endif
  }
};

// Tensors that last as long as one launch. `slots` start as null.
struct Temporaries {
  const Torch* torch;
  Handle* slots;
  int64_t count;

  ~Temporaries() {
    for (int64_t place = 0; place < count; ++place) {
      if (slots[place]) torch->delete_tensor_object(slots[place]);
    }
  }
};

// Packs the arguments of a generated kernel, in the order in which it declares them. After a fault, it does nothing.
class Arguments {
 public:
  int status = 0;

  Arguments(Call& call, int64_t* packed, Handle* copies, int inputs)
      : call_(call), next_(packed), copies_{call.torch, copies, inputs} {}

  __attribute__((noinline)) int64_t size(int place) {
    if (place >= call_.word_count) status = kBadArgument;
    return status ? 0 : *next_++ = call_.words()[place];
  }

  // Its address, and its strides but that of `unit_dim`, which the kernel takes to be 1. That may be -1 for none.
  __attribute__((noinline)) void input(int place, int32_t dtype, int rank, int unit_dim) {
    Tensor tensor = place < call_.tensor_count ? call_.describe(call_.handle(place)) : Tensor{};
    if (tensor.rank != rank || tensor.dtype != dtype || tensor.device_type != kCpu) status = kBadArgument;
    if (status) return;
    // Inductor may choose another layout than the one that was traced.
    if (unit_dim >= 0 && tensor.strides[unit_dim] != 1) tensor = call_.make_copy(copies_.slots[place], place, dtype, unit_dim);
    add(tensor);
    for (int dim = 0; dim < tensor.rank; ++dim) {
      if (dim != unit_dim) *next_++ = tensor.strides[dim];
    }
  }

  // As `input`, for a stack of `count` contiguous tensors: the one at `place`, and those from `others` on.
  // Its first stride is `offsets`, which says how many elements from the first each of them lies.
  __attribute__((noinline)) void stack(int place, int32_t dtype, int rank, int unit_dim, int others, int64_t* offsets, int count) {
    Tensor first;
    for (int at = 0; at < count && !status; ++at) {
      const int own = at ? others + at - 1 : place;
      const Tensor member = own < call_.tensor_count ? call_.describe(call_.handle(own)) : Tensor{};
      if (!at) first = member;
      if (member.rank != rank - 1 || member.dtype != dtype || !member.can_be_copied()) status = kBadArgument;
      for (int dim = 0; !status && dim < member.rank; ++dim) status = member.sizes[dim] == first.sizes[dim] ? 0 : kBadArgument;
      if (!status) offsets[at] = (int64_t(member.data) - int64_t(first.data)) / member.element_bytes();
    }
    if (status) return;
    add(first);
    largest_ |= first.elements() * count;
    *next_++ = int64_t(offsets);
    for (int dim = 1; dim < rank; ++dim) {
      if (dim != unit_dim) *next_++ = first.strides[dim - 1];
    }
  }

  // A contiguous result, which starts as a copy of the input `source` unless that is -1.
  __attribute__((noinline)) void result(int place, int32_t dtype, std::initializer_list<int64_t> sizes, int source) {
    if (place >= call_.result_count) status = kBadArgument;
    if (status) return;
    add(call_.make_result(place, dtype, sizes));
    if (!status && source >= 0 && call_.torch->copy_(call_.results()[place], call_.handle(source), 0)) status = kBadArgument;
  }

  // A second thread pays only if some tensor has `grain` elements, which is a power of two.
  int threads(int64_t grain) const { return largest_ < grain ? 1 : call_.threads; }

 private:
  void add(const Tensor& tensor) {
    if (tensor.rank < 0) status = kOutOfMemory;
    *next_++ = int64_t(tensor.data);
    largest_ |= tensor.elements();
  }

  Call& call_;
  int64_t* next_;
  Temporaries copies_;
  int64_t largest_ = 0;
};

}  // namespace jf
