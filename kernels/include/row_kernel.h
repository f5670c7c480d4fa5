// What generated row kernels share: bounds checks, scratch memory, and the loop over rows.
// A row returns 0, or a status that the launcher turns into an exception once every thread has stopped.
#pragma once

#include <cstdlib>
#include <initializer_list>

#include "scalar.h"

namespace jf {

constexpr int kOutOfMemory = -1;

JF_INLINE bool fits(int64_t index, int64_t bound) { return uint64_t(index) < uint64_t(bound); }

JF_INLINE bool fits(int64_t start, int64_t count, int64_t bound) {
  return count == 0 || (count > 0 && start >= 0 && start <= bound - count);
}

// Past a few cache lines, the hardware sees the stream by itself.
template <class T>
JF_INLINE void prefetch(const T* row, int64_t count) {
  const int64_t bytes = minimum<int64_t>(count * sizeof(T), 512);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
}

// One thread's buffers. Each grows to the longest row that it has met.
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
    bytes = maximum<int64_t>(bytes, 4096);
    void* memory = std::malloc(bytes);
    slots_[slot] = {memory, memory ? bytes : 0};
    return memory;
  }

  Slot* slots_ = nullptr;
  int count_ = 0;
};

// The runs of a buffer that rows write, seen in the order of the rows.
struct Runs {
  int64_t end = 0;
  bool in_order = true;
  bool gapless = true;

  JF_INLINE void add(int64_t start, int64_t count) {
    if (count == 0) return;
    in_order &= start >= end;
    gapless &= start == end;
    end = start + count;
  }
  JF_INLINE bool cover(int64_t size) const { return gapless && end == size; }
};

// What one quick pass over the rows finds out before they run at once: prefix sums, and where they write.
template <int Prefixes, int Written>
struct Survey {
  Runs runs[Written + 1];

  template <auto SurveyRow>
  int take(const int64_t* arguments, int64_t rows) {
    if (Prefixes + Written == 0) return 0;
    prefixes_ = memory_.get<int64_t>(0, {rows + 1, Prefixes});
    if (!prefixes_) return kOutOfMemory;
    for (int which = 0; which < Prefixes; ++which) prefixes_[which] = 0;
    Scratch scratch;
    for (int64_t row = 0; row < rows; ++row) {
      if (int status = SurveyRow(arguments, *this, row, scratch)) return status;
    }
    return 0;
  }
  JF_INLINE int64_t prefix(int which, int64_t row) const { return prefixes_[row * Prefixes + which]; }
  JF_INLINE void extend(int which, int64_t row, int64_t value) {
    prefixes_[(row + 1) * Prefixes + which] = prefix(which, row) + value;
  }
  bool in_order() const {
    for (const Runs& each : runs) {
      if (!each.in_order) return false;
    }
    return true;
  }

 private:
  Scratch memory_;
  int64_t* prefixes_ = nullptr;
};

template <class T>
void zero(T* data, int64_t count, int threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : threads > 1)
  for (int64_t place = 0; place < count; ++place) data[place] = 0;
}

// Threads draw small blocks of rows as they finish, which balances them by items and not by rows.
// The status returned is that of the first row to fail, whatever the timing.
template <auto RunRow, class RowSurvey>
int for_rows(const int64_t* arguments, const RowSurvey& survey, int64_t rows, int threads) {
  constexpr int64_t kBlocksPerThread = 16;
  const int64_t block = maximum<int64_t>(1, rows / (threads * kBlocksPerThread));
  int64_t first_failure = rows;
  int result = 0;
#pragma omp parallel num_threads(threads) if (threads > 1 && rows > 1)
  {
    Scratch scratch;
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = 0; first < rows; first += block) {
      for (int64_t row = first, stop = minimum(rows, first + block); row < stop; ++row) {
        if (const int status = RunRow(arguments, survey, row, scratch)) {
#pragma omp critical
          if (row < first_failure) first_failure = row, result = status;
          break;
        }
      }
    }
  }
  return result;
}

}  // namespace jf
