// The gradient of each sample weight: its row times its bag's gradient, as contiguous Real in `items`.
// Ids that are left out keep the zero that the launcher put there. Returns 1 for a bad id or offset.
#include "bags.h"
#include "chunks.h"

template <int format, int width>
bool dot_rows(const Feature& feature, const Operand* operands, const Place place, int64_t first, int64_t last) {
  const Bags bags(feature, operands, place.bags);
  const Operand table = operands[feature.table];
  for (int64_t bag = first, begin, end; bag < last; ++bag) {
    if (!bags.range(bag, begin, end)) return false;
    const auto* gradient = reinterpret_cast<const Real*>(place.address + bag * place.stride);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t id = bags.ids[item];
      if (uint64_t(id) >= uint64_t(table.size)) return false;
      if (id == bags.skipped) continue;
      const char* row = reinterpret_cast<const char*>(table.address + id * table.stride * Row<format>::element);
      Vec<Real, kLanes> products = {};
      Real sum = 0;
      for (int64_t column = 0; column + kLanes <= width; column += kLanes)
        products +=
            Row<format>::template load<Real, kLanes>(row, column, width) * read<decltype(products)>(gradient + column);
      for (int64_t column = width / kLanes * kLanes; column < width; ++column)
        sum += Row<format>::template load<Real, 1>(row, column, width)[0] * gradient[column];
      for (int k = 0; k < kLanes; ++k) sum += products[k];
      reinterpret_cast<Real*>(place.items)[item] = sum;
    }
  }
  return true;
}

using Variant = bool (*)(const Feature&, const Operand*, Place, int64_t, int64_t);
extern const Variant variants[] __attribute__((visibility("hidden")));

extern "C" int factor_gradients(jf::Call& call) {
  const auto* features = call.word<const Feature*>(0);
  const auto* operands = call.word<const Operand*>(1);
  const auto* places = call.word<const Place*>(2);
  const int64_t count = call.words()[3], threads = call.threads;
  return !for_chunks(features, operands, places, count, threads, [&](int64_t f, int64_t first, int64_t last) {
    const bool wanted = places[f].address && places[f].items;
    return !wanted || variants[features[f].variant](features[f], operands, places[f], first, last);
  });
}
