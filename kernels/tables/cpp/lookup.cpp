// Pools every bag of every feature, straight into the results.
//
// tables   [rows, width] in any format, with any row stride
// ids      int32 or int64, 1-D with any stride, or contiguous [bags, size]
// factors  like ids, of Real (scale), bool (mask) or integers (order)
// Sums are kept in Real and rounded once. Returns 1 for a bad id or offset, which is never followed.
#include "bags.h"
#include "chunks.h"
#include "entry.h"

// How far ahead rows are requested. On a Zen 3, 16 rows beat 8, 32 and 64 for float and 8-bit rows of width 64.
constexpr int64_t kRowsAhead = 16, kLinesAhead = 96;
// A feature's part of a result is strided, so the hardware cannot fetch it ahead. On a Zen 3, streaming 13 MiB saved
// a tenth of the time.
constexpr int64_t kStreamedBytes = 8 << 20;

template <int format, int result_format, bool rounded, int N, class Values>
INLINE void finish(char* out, int64_t column, Values value, bool streams) {
  if constexpr (rounded && format != result_format) {
    constexpr bool quantized = format == Format_uint8 || format == Format_uint4;
    using Own = Row<quantized ? Format_float32 : format>;
    char stored[N * Own::element];
    Own::template store<N>(stored, 0, value);
    value = Own::template load<Real, N>(stored, 0);
  }
  if (streams) return stream(out + column * sizeof(float), convert<float, N>(value));
  Row<result_format>::template store<N>(out, column, value);
}

template <int format, int width, int result_format, bool rounded, bool takes_max, bool weighted>
bool pool(const Feature& feature, const Operand* operands, const Place place, int64_t first, int64_t last) {
  using Stored = Row<format>;
  constexpr int64_t row_bytes = format == Format_uint8   ? width + 8
                                : format == Format_uint4 ? (width + 1) / 2 + 4
                                                         : width * Stored::element;
  constexpr int64_t fetched = lesser(row_bytes, 32 * kCacheLine);
  constexpr int64_t ahead = lesser(kRowsAhead, kLinesAhead * kCacheLine / fetched);
  const Bags bags(feature, operands, place.bags);
  const Operand table = operands[feature.table];
  const auto row_of = [&](int64_t id) INLINED {
    return reinterpret_cast<const char*>(table.address + id * table.stride * Stored::element);
  };

  const bool whole_lines = (place.address | place.stride | width * sizeof(float)) % kCacheLine == 0;
  const bool streams = result_format == Format_float32 && whole_lines && place.bags * place.stride >= kStreamedBytes;

  int64_t begin, end;
  if (!bags.range(first, begin, end)) return false;
  for (int64_t item = begin; item < lesser(begin + ahead, bags.count); ++item)
    prefetch(row_of(bags.ids[item]), fetched);

  bool sound = true;
  for (int64_t bag = first; bag < last; ++bag) {
    if (!bags.range(bag, begin, end)) return false;
    char* const out = reinterpret_cast<char*>(place.address + bag * place.stride);
    for_tiles<width>([&](auto tile) INLINED {
      using T = decltype(tile);
      typename T::Values pooled[T::vectors];
      typename T::Orders winners[T::vectors];
      tile.each([&](int k, int64_t) INLINED {
        pooled[k] = typename T::Values{} - Real(takes_max ? __builtin_inf() : 0);
        winners[k] = typename T::Orders{} - 1;
      });
      int64_t seen = 0;
      for (int64_t item = begin; item < end; ++item) {
        if (tile.first == 0 && item + ahead < bags.count) prefetch(row_of(bags.ids[item + ahead]), fetched);
        const int64_t id = bags.ids[item];
        if (__builtin_expect(uint64_t(id) >= uint64_t(table.size), 0)) {
          sound = false;
          return;
        }
        if (id == bags.skipped || (weighted && bags.masked(item))) continue;
        const Real scale = weighted && bags.weighting == Weighting_scale ? bags.template factor<Real>(item) : 1;
        const int32_t order = takes_max ? bags.order(item, seen) : 0;
        tile.each([&](int k, int64_t column) INLINED {
          const auto value = Stored::template load<Real, T::lanes>(row_of(id), column, width);
          if constexpr (takes_max) {
            // The first item always wins, even a NaN, and no later one beats that.
            const auto wins = (value > pooled[k]) | (typename T::Flags{} - (order == 0));
            pooled[k] = wins ? value : pooled[k];
            winners[k] = convert<int32_t, T::lanes>(wins) ? order : winners[k];
          } else {
            pooled[k] += weighted ? value * scale : value;
          }
        });
        ++seen;
      }
      tile.each([&](int k, int64_t column) INLINED {
        if (takes_max && !seen) pooled[k] = typename T::Values{};
        if (takes_max && place.winners)
          write(reinterpret_cast<int32_t*>(place.winners) + bag * width + column, winners[k]);
        // The mean of no rows is zero for a bag, and NaN for an embedding followed by `mean`.
        if (bags.mode == Mode_mean) pooled[k] /= Real(greater<int64_t>(seen, !feature.reads_padding));
        finish<format, result_format, rounded, T::lanes>(out, column, pooled[k], streams);
      });
    });
  }
  if (streams) end_streaming();
  return sound;
}

using Variant = bool (*)(const Feature&, const Operand*, Place, int64_t, int64_t);
extern const Variant variants[] __attribute__((visibility("hidden")));

extern "C" int lookup_tables(jf::Call& call) {
  Group group(call);
  if (const int status = group.prepare()) return status;
  const Feature* const features = group.features;
  const Operand* const operands = group.operands.get();
  const Place* const places = group.places.get();
  return !for_chunks(features, operands, places, group.count, call.threads, [&](int64_t f, int64_t first, int64_t last) {
    return variants[features[f].variant](features[f], operands, places[f], first, last);
  });
}
