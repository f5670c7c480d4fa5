// Sorts the ids of all features by the rank that holds their row. Padding is dropped.
//
// cells    int64 [ranks, cell_count]; a feature's bag b has cell `Place.items + b`
// With no `words`, counts into the cells. Otherwise each cell is a cursor into `words`, where the id goes as a
// row of its block, and `gaps[rank]` further on, if that is not 0, its factor as a double or its place in the bag.
// Returns 1 for a bad id or offset.
#include "bags.h"
#include "chunks.h"

extern "C" int bucket_ids(jf::Call& call) {
  const auto* features = call.word<const Feature*>(0);
  const auto* operands = call.word<const Operand*>(1);
  const auto* places = call.word<const Place*>(2);
  int64_t *const cells = call.word<int64_t*>(4), *const words = call.word<int64_t*>(7);
  const auto* gaps = call.word<const int64_t*>(8);
  const int64_t count = call.words()[3], cell_count = call.words()[5], ranks = call.words()[6];
  const int64_t word_count = call.words()[9], threads = call.threads;
  return !for_chunks(features, operands, places, count, threads, [&](int64_t f, int64_t first, int64_t last) {
    const Bags bags(features[f], operands, places[f].bags);
    const uint64_t rows = operands[features[f].table].size, block = (rows + ranks - 1) / ranks;
    for (int64_t bag = first, begin, end; bag < last; ++bag) {
      if (!bags.range(bag, begin, end)) return false;
      for (int64_t item = begin, seen = 0; item < end; ++item) {
        const uint64_t id = bags.ids[item];
        if (id >= rows) return false;
        if (int64_t(id) == bags.padding) continue;
        const int64_t rank = id / block, at = cells[rank * cell_count + places[f].items + bag]++, order = seen++;
        if (!words) continue;
        if (at + gaps[rank] >= word_count) return false;
        words[at] = id - rank * block;
        if (gaps[rank])
          words[at + gaps[rank]] =
              bags.weighting == Weighting_scale ? bits_as<int64_t>(double(bags.factor<Real>(item))) : order;
      }
    }
    return true;
  });
}
