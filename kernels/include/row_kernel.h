// What generated row kernels share: bounds checks, the survey, and the loop over rows.
// A row returns 0, or a status that the launcher turns into an exception once every thread has stopped.
#pragma once

#include <omp.h>

#include "product.h"
#include "team.h"

namespace jf {

JF_INLINE bool fits(int64_t index, int64_t bound) { return uint64_t(index) < uint64_t(bound); }

JF_INLINE bool fits(int64_t start, int64_t count, int64_t bound) {
  return count == 0 || (count > 0 && start >= 0 && start <= bound - count);
}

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

// Finds out whether a scatter writes each place of its buffer exactly once. Its places are in bounds.
class Places {
 public:
  JF_INLINE int add(int64_t place, int64_t size) {
    if (!seen_ && !(seen_ = memory_.get<bool>(0, {size}))) return kOutOfMemory;
    ++writes_, distinct_ += !seen_[place];
    seen_[place] = true;
    return 0;
  }
  JF_INLINE bool cover(int64_t size) const { return writes_ == size && distinct_ == size; }

 private:
  Scratch memory_;
  bool* seen_ = nullptr;
  int64_t writes_ = 0, distinct_ = 0;
};

// What one quick pass over the rows finds out before they run at once: totals, prefix sums, and where they write.
template <int Prefixes, int Written, int Totals>
struct Survey {
  Runs runs[Written + 1];
  Places places;
  int64_t totals[Totals + 1];

  template <auto SurveyRow>
  int take(const int64_t* arguments, int64_t rows) {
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

template <class T, class Value>
void fill(T* data, int64_t count, Value value, int threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : threads > 1)
  for (int64_t place = 0; place < count; ++place) data[place] = value;
}

template <class T, class Value>
JF_INLINE void clear(T* data, int64_t count, Value value) {
#pragma omp simd
  for (int64_t place = 0; place < count; ++place) data[place] = value;
}

// The status of the first row to fail.
struct Outcome {
  int64_t row = INT64_MAX;
  int status = 0;

  __attribute__((noinline)) void note(int64_t failed, int cause) {
#pragma omp critical
    if (failed < row && cause != kAbandoned) row = failed, status = cause;
  }
};

// Each thread draws blocks from its own stretch of the rows, whose data its caches are likely to hold from torch's
// last operator. Then it helps the others, which balances the threads by items and not by rows.
template <class Body>
JF_INLINE void draw_rows(int64_t rows, int64_t block, int threads, Outcome& outcome, Body body) {
  struct alignas(64) Stretch {
    int64_t next, stop;
  } stretches[kLargestTeam];
  const int count = minimum(threads, kLargestTeam);
  for (int at = 0; at < count; ++at) stretches[at] = {rows * at / count, rows * (at + 1) / count};
  const auto work = [&] {
    Scratch scratch;
    for (int own = omp_get_thread_num(), done = 0; done < count;) {
      Stretch& from = stretches[(own + done) % count];
      const int64_t first = __atomic_fetch_add(&from.next, block, __ATOMIC_RELAXED);
      done += first + block >= from.stop;
      for (int64_t row = first, stop = minimum(from.stop, first + block); row < stop; ++row) {
        if (const int status = body(row, scratch)) {
          outcome.note(row, status);
          break;
        }
      }
    }
    end_streaming();
  };
  if (threads == 1) return work();
#pragma omp parallel num_threads(threads)
  work();
}

template <class Body>
JF_INLINE void share_rows(const int64_t* rows, int64_t count, int threads, Outcome& outcome, Body body) {
  Team team;
#pragma omp parallel num_threads(minimum(threads, kLargestTeam))
  {
    Scratch scratch, outbox;
    const Share share{&team, &outbox, omp_get_thread_num(), omp_get_num_threads()};
    for (int64_t at = 0; at < count; ++at) {
      if (const int status = body(rows[at], scratch, share)) {
        outcome.note(rows[at], status);
        team.leave();
        break;
      }
    }
    end_streaming();
  }
}

// Long rows wait until the end. If they are too few to keep the threads busy, all threads work on each.
template <auto RunRow, bool kSplits, class RowSurvey>
int for_rows(const int64_t* arguments, const RowSurvey& survey, int64_t rows, int threads) {
  constexpr int64_t kBlocksPerThread = 16, kLongRowsPerThread = 4;
  const auto run = [&](int64_t row, Scratch& scratch, const Share& share) {
    return RunRow(arguments, survey, row, scratch, share);
  };
  Outcome outcome;
  Scratch memory;
  int64_t long_count = 0, *long_rows = kSplits && threads > 1 ? memory.get<int64_t>(0, {rows}) : nullptr;
  const Share trial{nullptr, nullptr, 0, 1, long_rows != nullptr};
  const int64_t block = maximum<int64_t>(1, rows / (threads * kBlocksPerThread));
  draw_rows(rows, block, threads, outcome, [&](int64_t row, Scratch& scratch) {
    const int status = run(row, scratch, trial);
    if (!kSplits || status != kDeferred) return status;
    long_rows[__atomic_fetch_add(&long_count, 1, __ATOMIC_RELAXED)] = row;
    return 0;
  });
  if (!kSplits || !long_count || outcome.status) return outcome.status;
  if (long_count < kLongRowsPerThread * threads) {
    share_rows(long_rows, long_count, threads, outcome, run);
  } else {
    draw_rows(long_count, 1, threads, outcome, [&](int64_t at, Scratch& scratch) {
      return run(long_rows[at], scratch, Share{});
    });
  }
  return outcome.status;
}

// Every thread runs every row, and writes only the places that it owns. So each place is written in the rows' order.
template <auto RunRow, class RowSurvey>
int for_rows_together(const int64_t* arguments, const RowSurvey& survey, int64_t rows, int threads) {
  Outcome outcome;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    Scratch scratch;
    const Share share{nullptr, nullptr, omp_get_thread_num(), omp_get_num_threads()};
    for (int64_t row = 0, status = 0; row < rows && !status; ++row) {
      if ((status = RunRow(arguments, survey, row, scratch, share))) outcome.note(row, status);
    }
    end_streaming();
  }
  return outcome.status;
}

struct Private {
  int argument;
  int64_t elements;
};

// Each part of the rows but the first adds to copies of some results. Their sum does not depend on who ran which part.
template <auto RunRow, int kArguments, class T, class RowSurvey>
int for_parts(const int64_t* arguments, const RowSurvey& survey, int64_t rows, int threads,
              std::initializer_list<Private> results) {
  constexpr int64_t kPartsPerThread = 4;
  const int64_t parts = threads > 1 ? maximum<int64_t>(minimum(rows, kPartsPerThread * threads), 1) : 1;
  int64_t room = 0;
  for (const Private& each : results) room += pitch(each.elements);
  Scratch memory;
  T* copies = memory.get<T>(0, {parts - 1, room});
  if (!copies) return kOutOfMemory;
  Outcome outcome;
  draw_rows(parts, 1, threads, outcome, [&](int64_t part, Scratch& scratch) {
    int64_t own[kArguments], place = (part - 1) * room;
    std::memcpy(own, arguments, sizeof own);
    for (const Private& each : results) {
      if (part) own[each.argument] = int64_t(copies + place), place += pitch(each.elements);
    }
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      if (const int status = RunRow(own, survey, row, scratch, Share{})) return status;
    }
    return 0;
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (const Private& each : results) {
      for (int64_t at = 0; at < each.elements; ++at) reinterpret_cast<T*>(arguments[each.argument])[at] += copies[at];
      copies += pitch(each.elements);
    }
  }
  return outcome.status;
}

}  // namespace jf
