// One feature's bags, read with every bound checked, and the tiles that keep a row's sums in registers.
#include "rows.h"

struct Integers {
  const void* data = nullptr;
  int64_t step = 0;
  bool wide = false;

  Integers() = default;
  // Launchers make 2-D operands contiguous, so those are read as if flat.
  explicit Integers(const Operand& of)
      : data(reinterpret_cast<void*>(of.address)),
        step(of.inner == 1 ? of.stride : 1),
        wide(of.dtype == Format_int64) {}
  // One row of a matrix of int64, or all of a vector if `row` is negative.
  Integers(const Operand& of, int64_t row) : Integers(of) {
    if (row >= 0) data = static_cast<const int64_t*>(data) + row * of.stride, step = 1;
  }
  INLINE int64_t operator[](int64_t k) const {
    return wide ? static_cast<const int64_t*>(data)[k * step] : static_cast<const int32_t*>(data)[k * step];
  }
};

struct Bags {
  Integers ids, offsets, factors;
  int64_t count, bags, bag_size, offset_count;
  int64_t mode, weighting, padding, skipped;
  bool is_keyed;

  Bags(const Feature& feature, const Operand* operands, int64_t bag_count)
      : ids(operands[feature.ids]),
        offsets(feature.offsets < 0 ? Integers() : Integers(operands[feature.offsets], feature.key)),
        factors(feature.factors < 0 ? Integers() : Integers(operands[feature.factors])),
        count(operands[feature.ids].size * operands[feature.ids].inner),
        bags(bag_count),
        bag_size(operands[feature.ids].inner),
        offset_count(feature.offsets < 0 ? 0 : bag_count + feature.closed),
        mode(feature.mode),
        weighting(feature.weighting),
        padding(feature.padding),
        skipped(feature.reads_padding ? -1 : feature.padding),
        is_keyed(feature.key >= 0) {}

  // False if the offsets fall, overrun the ids, or start after 0 in ids that are all its own.
  INLINE bool range(int64_t bag, int64_t& begin, int64_t& end) const {
    begin = offset_count ? offsets[bag] : bag * bag_size;
    end = !offset_count ? begin + bag_size : bag + 1 < offset_count ? offsets[bag + 1] : count;
    return 0 <= begin && begin <= end && end <= count && (bag > 0 || begin == 0 || is_keyed);
  }
  template <class T>
  INLINE T factor(int64_t item) const {
    return static_cast<const T*>(factors.data)[item * factors.step];
  }
  INLINE bool masked(int64_t item) const { return weighting == Weighting_mask && !factor<uint8_t>(item); }
  INLINE int32_t order(int64_t item, int64_t seen) const { return weighting == Weighting_order ? factors[item] : seen; }
};

constexpr int kLanes = kVectorBytes / sizeof(Real);
constexpr int kTileWidth = 8 * kLanes;

// Covers `width` columns with whole vectors. The last one overlaps its neighbour, so no load needs a mask.
template <int width> struct Tile {
  static constexpr int lanes = lesser(kLanes, 1 << (31 - __builtin_clz(width)));
  static constexpr int vectors = (width + lanes - 1) / lanes;
  using Values = Vec<Real, lanes>;
  using Orders = Vec<int32_t, lanes>;
  using Flags = decltype(Values{} < Values{});

  int64_t first;
  template <class Body> INLINE void each(Body body) const {
#pragma GCC unroll 8
    for (int k = 0; k < vectors; ++k) body(k, first + lesser(k * lanes, width - lanes));
  }
};

template <int width, class Body> INLINE void for_tiles(Body body) {
  for (int64_t first = 0; first + kTileWidth <= width; first += kTileWidth) body(Tile<kTileWidth>{first});
  if constexpr (width % kTileWidth) body(Tile<width % kTileWidth>{width / kTileWidth * kTileWidth});
}
