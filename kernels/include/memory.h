// How row kernels reach memory: prefetches, streaming stores, and buffers of their own.
#pragma once

#include <cstdlib>
#include <initializer_list>

#include "launch.h"
#include "scalar.h"

namespace jf {

// Past a few cache lines, the hardware sees the stream by itself.
template <class T>
JF_INLINE void prefetch(const T* table, int64_t offset, int64_t count) {
  const uintptr_t row = uintptr_t(table) + uintptr_t(offset) * sizeof(T);  // It may lie anywhere, and is never read.
  const int64_t bytes = minimum<int64_t>(count * sizeof(T), 512);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(row + at));
  if (bytes % 64) __builtin_prefetch(reinterpret_cast<const char*>(row + bytes - 1));
}

template <class T>
JF_INLINE void prefetch_next_page(const T* data, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(data) + uintptr_t(offset) * sizeof(T) + 4096));
}

// Writes whole cache lines, at an address that is a multiple of their size. With `streams` they go past the caches,
// which saves reading each line first, and `end_streaming` must follow.
template <class T, int Count>
JF_INLINE void write_lines(void* to, const T (&from)[Count], bool streams) {
#if defined(__AVX__)
  typedef float Piece __attribute__((vector_size(32), may_alias));
  if (streams) {
    for (unsigned at = 0; at < sizeof from / sizeof(Piece); ++at) {
      asm("vmovntps %1, %0" : "=m"(static_cast<Piece*>(to)[at]) : "x"(reinterpret_cast<const Piece*>(from)[at]));
    }
    return;
  }
#endif
  std::memcpy(to, from, sizeof from);
}

JF_INLINE void end_streaming() {
#if defined(__AVX__)
  asm volatile("sfence" ::: "memory");
#endif
}

// One thread's buffers. Each grows to the longest row that it has met, and is then all zeros.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    for (int slot = 0; slot < count_; ++slot) std::free(slots_[slot].memory);
    std::free(slots_);
  }

  template <class T>
  JF_INLINE T* get(int slot, std::initializer_list<int64_t> extents) {
    int64_t bytes = sizeof(T);
    for (int64_t extent : extents) {
      if (__builtin_mul_overflow(bytes, maximum<int64_t>(extent, 1), &bytes)) return nullptr;
    }
    return static_cast<T*>(slot < count_ && bytes <= slots_[slot].bytes ? slots_[slot].memory : grow(slot, bytes));
  }

 private:
  struct Slot {
    void* memory;
    int64_t bytes;
  };

  __attribute__((noinline)) void* grow(int slot, int64_t bytes) {
    if (slot >= count_) {
      auto* slots = static_cast<Slot*>(std::realloc(slots_, (slot + 1) * sizeof(Slot)));
      if (!slots) return nullptr;
      for (slots_ = slots; count_ <= slot; ++count_) slots_[count_] = {nullptr, 0};
    }
    std::free(slots_[slot].memory);
    bytes = (maximum<int64_t>(minimum(bytes, INT64_MAX - 63), 4096) + 63) & -64;
    void* memory = std::aligned_alloc(64, bytes);
    if (memory) std::memset(memory, 0, bytes);  // A tile's margin is computed with, and subnormal numbers are slow.
    slots_[slot] = {memory, memory ? bytes : 0};
    return memory;
  }

  Slot* slots_ = nullptr;
  int count_ = 0;
};

}  // namespace jf
