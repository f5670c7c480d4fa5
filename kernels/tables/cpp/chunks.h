// Shares the bags of many features among threads.
#include "rows.h"

// The fewest elements of work in a chunk: about 20 microseconds. Each chunk starts with nothing prefetched.
constexpr int64_t kChunkWork = 1 << 16, kChunksPerThread = 32;

// A feature with a small batch would otherwise wait for its offsets, then for its ids, and only then for its rows.
INLINE void fetch_inputs(const Feature& feature, const Operand* operands) {
  const auto fetch = [](const Operand& of) INLINED {
    prefetch(reinterpret_cast<const char*>(of.address), lesser(of.size * 8, 8 * kCacheLine));
  };
  if (feature.key >= 0) return;  // Its inputs follow those of the one before.
  fetch(operands[feature.ids]);
  if (feature.offsets >= 0) fetch(operands[feature.offsets]);
}

// Calls body(feature, first bag, last bag) on chunks of about equal numbers of ids. False if any call was.
template <class Body>
bool for_chunks(const Feature* features, const Operand* operands, const Place* places, int64_t count, int64_t threads,
                Body body) {
  const auto work = [&](int64_t f) {
    const Operand& ids = operands[features[f].ids];
    const int64_t keys = features[f].key < 0 ? 1 : operands[features[f].offsets].size;
    return ((keys > 1 ? ids.size / keys : ids.size * ids.inner) + places[f].bags) * greater<int64_t>(features[f].width, 16);
  };
  int64_t total = 0, next = 0;
  for (int64_t f = 0; f < count; ++f) total += work(f);
  const int64_t chunk = greater(kChunkWork, total / (threads * kChunksPerThread));
  bool sound = true;
  // Threads draw stretches of the total work, so a chunk may be part of one feature or several whole ones.
#pragma omp parallel num_threads(threads) if (total > kChunkWork) reduction(&& : sound)
  for (int64_t f = 0, passed = 0, from; (from = __atomic_fetch_add(&next, chunk, __ATOMIC_RELAXED)) < total;) {
    for (const int64_t to = from + chunk; f < count && passed < to; passed += work(f++)) {
      const int64_t own = work(f), bags = places[f].bags;
      const auto bag_at = [&](int64_t point) {
        return point <= passed ? 0 : point >= passed + own ? bags : int64_t(double(point - passed) / own * bags);
      };
      if (f + 1 < count) fetch_inputs(features[f + 1], operands);
      if (bag_at(from) < bag_at(to)) sound = body(f, bag_at(from), bag_at(to)) && sound;
      if (passed + own > to) break;
    }
  }
  return sound;
}
