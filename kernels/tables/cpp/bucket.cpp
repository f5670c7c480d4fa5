// Sorts the ids of all features by the block of `Place.stride` rows that they fall in. Padding is dropped.
//
// cells    int64; bag b of a feature's block k has cell `Place.items + k * Place.bags + b`
// With no `room`, counts into the cells. Otherwise each cell is a cursor into `sorted`, where the id goes as a row of
// its block, and into any `extras`, where its factor goes as a double, or else its place in the bag.
// Returns 1 for a bad id or offset.
#include "bags.h"
#include "chunks.h"

extern "C" int bucket_ids(jf::Call& call) {
  const auto* features = call.word<const Feature*>(0);
  const auto* operands = call.word<const Operand*>(1);
  const auto* places = call.word<const Place*>(2);
  int64_t *const cells = call.word<int64_t*>(4), *const sorted = call.word<int64_t*>(5);
  int64_t* const extras = call.word<int64_t*>(6);
  const int64_t count = call.words()[3], room = call.words()[7], threads = call.threads;
  return !for_chunks(features, operands, places, count, threads, [&](int64_t f, int64_t first, int64_t last) {
    const Place place = places[f];
    const Bags bags(features[f], operands, place.bags);
    const uint64_t rows = operands[features[f].table].size, block_rows = place.stride;
    for (int64_t bag = first, begin, end; bag < last; ++bag) {
      if (!bags.range(bag, begin, end)) return false;
      for (int64_t item = begin, seen = 0; item < end; ++item) {
        const uint64_t id = bags.ids[item];
        if (id >= rows) return false;
        if (int64_t(id) == bags.padding) continue;
        const int64_t block = id / block_rows, at = cells[place.items + block * place.bags + bag]++, order = seen++;
        if (!room) continue;
        if (at >= room) return false;
        sorted[at] = id - block * block_rows;
        if (extras)
          extras[at] = bags.weighting == Weighting_scale ? bits_as<int64_t>(double(bags.factor<Real>(item))) : order;
      }
    }
    return true;
  });
}
