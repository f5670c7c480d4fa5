// Lets all threads work on one long row. Each runs the row's whole code on its own stretch of the items, and
// they meet after every reduction over those.
#pragma once

#include <sched.h>

#include "memory.h"

namespace jf {

constexpr int kDeferred = -2;   // The row is long, and nothing that matters has been written yet.
constexpr int kAbandoned = -3;  // Another thread has failed on this row.
constexpr int kLargestTeam = 256;

class Team {
 public:
  const void* posted[kLargestTeam];

  // False if a member has left. OpenMP's own barrier would wait for it for ever.
  __attribute__((noinline)) bool meet(int size) {
    const int64_t goal = (__atomic_fetch_add(&arrivals_, 1, __ATOMIC_ACQ_REL) / size + 1) * size;
    while (__atomic_load_n(&arrivals_, __ATOMIC_ACQUIRE) < goal) {
      if (is_broken()) return false;
      sched_yield();
    }
    return true;
  }
  void leave() { __atomic_store_n(&is_broken_, true, __ATOMIC_RELEASE); }
  bool is_broken() const { return __atomic_load_n(&is_broken_, __ATOMIC_ACQUIRE); }

 private:
  int64_t arrivals_ = 0;
  bool is_broken_ = false;
};

// One thread's part in a row.
struct Share {
  Team* team = nullptr;
  Scratch* outbox = nullptr;
  int rank = 0, size = 1;
  bool may_defer = false;

  JF_INLINE bool leads() const { return rank == 0; }
  // Places are dealt by a hash, so that frequent ids, which are often neighbours, are spread.
  JF_INLINE bool owns(int64_t place) const { return int(uint64_t(uint32_t(place) * 0x9e3779b1u) * size >> 32) == rank; }
  JF_INLINE int64_t first(int64_t items) const { return rank ? boundary(items, rank) : 0; }
  JF_INLINE int64_t stop(int64_t items) const { return rank + 1 < size ? boundary(items, rank + 1) : items; }

  // Gives every member the combination of all members' `values`, in the order of their ranks.
  template <class T, class Combine>
  JF_INLINE int merge(T* values, int64_t count, Combine combine) const {
    if (__builtin_expect(size == 1, 1)) return 0;
    // A copy is posted, so that the compiler may still keep `values` in registers.
    T* copy = outbox->get<T>(0, {count});
    if (!copy) return kOutOfMemory;
    std::memcpy(copy, values, count * sizeof(T));
    if (!combine_posted(copy, count, combine)) return kAbandoned;
    std::memcpy(values, team->posted[0], count * sizeof(T));
    return team->meet(size) ? 0 : kAbandoned;
  }

 private:
  JF_INLINE int64_t boundary(int64_t items, int at) const { return items / size * at; }

  template <class T, class Combine>
  __attribute__((noinline, cold)) bool combine_posted(T* own, int64_t count, Combine combine) const {
    team->posted[rank] = own;
    if (!team->meet(size)) return false;
    for (int other = 1; leads() && other < size; ++other) {
      for (int64_t at = 0; at < count; ++at) own[at] = combine(own[at], static_cast<const T*>(team->posted[other])[at]);
    }
    return team->meet(size);
  }
};

}  // namespace jf
