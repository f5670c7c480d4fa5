// The gradients of all tables, in one pass.
//
// A table's ids are sorted, stably, and each run of one id is summed in registers and stored once. There are
// no atomics, so the result is the same on every run and for any thread count, and a hot id costs least.
// Result gradients are Real. Returns 1 for a bad id or offset, and 2 when memory runs out.
#include <stdlib.h>
#include "bags.h"

// What an id adds to its row: `scale * gradient`, in the columns that it won if there are winners.
struct Share {
  const Real* gradient;  // Null for a masked id, whose row is touched but gains nothing.
  const int32_t* winners;
  Real scale;
  int32_t order;
};

struct Sorted {
  const uint64_t* keys;  // The row, above the number of its share.
  const Share* shares;
  int64_t count;
  int shift;

  INLINE int64_t row(int64_t k) const { return keys[k] >> shift; }
  INLINE const Share& share(int64_t k) const { return shares[keys[k] & ((uint64_t(1) << shift) - 1)]; }
  INLINE bool starts_run(int64_t k) const { return k == 0 || k == count || row(k) != row(k - 1); }
};

inline int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

inline bool wins_a_column(const int32_t* winners, int64_t width, int32_t order) {
  int wins = 0;
  for (int64_t column = 0; column < width; ++column) wins |= winners[column] == order;
  return wins;
}

bool collect(const Feature& feature, const Operand* operands, const Place place, int shift, uint64_t* keys,
             Share* shares, int64_t& key_count, int64_t& share_count) {
  const Bags bags(feature, operands, place.bags);
  const uint64_t rows = operands[feature.table].size;
  int64_t count = key_count, made = share_count;
  // Ids that add alike have one share, which leaves more of the cache to the gradient.
  const bool is_alike = bags.weighting == Weighting_none && !place.winners;
  // Bags that each start where the last one stopped hold at most `bags.count` ids, which is the room there is.
  for (int64_t bag = 0, stop = 0, begin, end; bag < place.bags; ++bag, stop = end) {
    if (!bags.range(bag, begin, end) || begin != stop) return false;
    const auto* gradient = reinterpret_cast<const Real*>(place.address + bag * place.stride);
    const auto* winners = place.winners ? reinterpret_cast<int32_t*>(place.winners) + bag * feature.width : nullptr;
    int64_t size = end - begin, seen = 0;
    if (bags.mode == Mode_mean && bags.skipped >= 0)
      for (int64_t item = begin; item < end; ++item) size -= bags.ids[item] == bags.skipped;
    const Real mean = bags.mode == Mode_mean ? Real(1) / size : 1;
    if (is_alike && begin < end) shares[made++] = {gradient, nullptr, mean, 0};
    for (int64_t item = begin; item < end; ++item) {
      const int64_t id = bags.ids[item];
      if (uint64_t(id) >= rows) return false;
      if (id == bags.padding) continue;
      if (!is_alike) {
        const int32_t order = bags.order(item, seen++);
        if (winners && !wins_a_column(winners, feature.width, order)) continue;
        const Real scale = bags.weighting == Weighting_scale ? bags.factor<Real>(item) : mean;
        shares[made++] = {bags.masked(item) ? nullptr : gradient, winners, scale, order};
      }
      keys[count++] = uint64_t(id) << shift | (made - 1);
    }
  }
  key_count = count, share_count = made;
  return true;
}

// A radix sort on bits [low, low + bits), with digits no larger than the keys can fill. Returns the sorted array.
uint64_t* sort_keys(uint64_t* keys, uint64_t* spare, int64_t count, int low, int bits) {
  constexpr int kWidestDigit = 11;
  const int widest = lesser(kWidestDigit, greater(4, bit_length(count))), passes = (bits + widest - 1) / widest;
  for (int pass = 0; pass < passes; ++pass) {
    const int digit = (bits + passes - 1) / passes, shift = low + pass * digit;
    const uint64_t mask = (uint64_t(1) << digit) - 1;
    int64_t starts[1 << kWidestDigit];
    __builtin_memset(starts, 0, sizeof(int64_t) << digit);
    for (int64_t k = 0; k < count; ++k) ++starts[keys[k] >> shift & mask];
    for (int64_t bin = 0, before = 0; bin <= int64_t(mask); ++bin)
      before += starts[bin], starts[bin] = before - starts[bin];
    for (int64_t k = 0; k < count; ++k) spare[starts[keys[k] >> shift & mask]++] = keys[k];
    uint64_t* const filled = spare;
    spare = keys, keys = filled;
  }
  return keys;
}

// Sums the runs in [first, last). A sparse gradient's rows go to `slot` onwards. Returns the slot after them.
template <int format, int width>
int64_t sum_runs(const Sorted sorted, const Sink sink, int64_t first, int64_t last, int64_t slot) {
  constexpr int64_t kSharesAhead = 20, kBytesWorthStreaming = 1 << 20;
  constexpr bool whole_lines = Row<format>::element == sizeof(Real) && width * sizeof(Real) % kCacheLine == 0;
  const bool streams =
      whole_lines && sink.address % kCacheLine == 0 && sorted.count * width * sizeof(Real) > kBytesWorthStreaming;
  for (int64_t begin = first, end; begin < last; begin = end, ++slot) {
    const int64_t row = sorted.row(begin);
    for (end = begin + 1; end < last && sorted.row(end) == row;) ++end;
    if (sink.rows) reinterpret_cast<int64_t*>(sink.rows)[slot] = row;
    char* const out = reinterpret_cast<char*>(sink.address) + (sink.rows ? slot : row) * width * Row<format>::element;
    for_tiles<width>([&](auto tile) INLINED {
      using T = decltype(tile);
      typename T::Values sum[T::vectors] = {};
      for (int64_t item = begin; item < end; ++item) {
        if (tile.first == 0 && item + kSharesAhead < last)
          prefetch(reinterpret_cast<const char*>(sorted.share(item + kSharesAhead).gradient),
                   lesser(width, 256) * sizeof(Real));
        const Share share = sorted.share(item);
        if (!share.gradient) continue;
        tile.each([&](int k, int64_t column) INLINED {
          auto value = read<typename T::Values>(share.gradient + column);
          if (share.winners) {
            const auto won = read<typename T::Orders>(share.winners + column) == share.order;
            value = __builtin_convertvector(won, typename T::Flags) ? value : 0;
          }
          sum[k] += value * share.scale;
        });
      }
      tile.each([&](int k, int64_t column) INLINED {
        if (streams) stream(out + column * sizeof(Real), sum[k]);
        else Row<format>::template store<T::lanes>(out, column, sum[k]);
      });
    });
  }
  if (streams) end_streaming();
  return slot;
}

using Variant = int64_t (*)(Sorted, Sink, int64_t, int64_t, int64_t);
extern const Variant variants[] __attribute__((visibility("hidden")));

int64_t sum_runs_in_parts(Variant variant, const Sorted sorted, const Sink sink, int64_t parts) {
  if (parts == 1) return variant(sorted, sink, 0, sorted.count, 0);
  int64_t cuts[parts + 1], slots[parts + 1];
  for (int64_t part = 0, k = 0, runs = 0; part <= parts; ++part) {
    while (k < sorted.count * part / parts || !sorted.starts_run(k)) runs += sorted.starts_run(k++);
    cuts[part] = k, slots[part] = runs;
  }
#pragma omp parallel for num_threads(parts)
  for (int64_t part = 0; part < parts; ++part) variant(sorted, sink, cuts[part], cuts[part + 1], slots[part]);
  return slots[parts];
}

extern "C" int table_gradients(jf::Call& call) {
  const auto* features = call.word<const Feature*>(0);
  const auto* operands = call.word<const Operand*>(1);
  const auto* places = call.word<const Place*>(2);
  const auto* members = call.word<const int64_t*>(3);
  Sink* const sinks = call.word<Sink*>(4);
  const int64_t tables = call.words()[5], threads = call.threads;
  constexpr int64_t kIdsWorthThreads = 4096;
  const auto ids_of = [&](const Sink& sink) {
    int64_t count = 0;
    for (int64_t k = sink.first; sink.address && k < sink.first + sink.features; ++k)
      count += operands[features[members[k]].ids].size * operands[features[members[k]].ids].inner;
    return count;
  };
  int64_t total = 0, largest = 0, status = 0;
  for (int64_t t = 0; t < tables; ++t) total += ids_of(sinks[t]), largest = greater(largest, ids_of(sinks[t]));
  // Threads take whole tables, unless one table is most of the work.
  const bool by_table = total > kIdsWorthThreads && 3 * largest < 2 * total;

#pragma omp parallel for schedule(dynamic) num_threads(threads) if (by_table) reduction(max : status)
  for (int64_t t = 0; t < tables; ++t) {
    Sink& sink = sinks[t];
    const int64_t room = ids_of(sink);
    const int shift = bit_length(room), row_bits = bit_length(greater<int64_t>(operands[t].size, 1) - 1);
    if (!room) continue;
    auto* keys = static_cast<uint64_t*>(shift + row_bits < 64 ? malloc(room * (16 + sizeof(Share))) : nullptr);
    if (!keys) {
      status = 2;
      continue;
    }
    Share* const shares = reinterpret_cast<Share*>(keys + 2 * room);
    int64_t count = 0, share_count = 0;
    for (int64_t k = sink.first; k < sink.first + sink.features; ++k)
      if (const int64_t f = members[k];
          places[f].address && !collect(features[f], operands, places[f], shift, keys, shares, count, share_count))
        status = greater<int64_t>(status, 1);
    const Sorted sorted{sort_keys(keys, keys + room, count, shift, row_bits), shares, count, shift};
    const int64_t parts = by_table || count < kIdsWorthThreads ? 1 : threads;
    sink.count = sum_runs_in_parts(variants[features[members[sink.first]].variant], sorted, sink, parts);
    free(keys);
  }
  return status == 2 ? jf::kOutOfMemory : status;
}
