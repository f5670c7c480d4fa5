// The product of two small matrices, a tile of registers at a time. It runs on the calling thread.
#pragma once

#include <type_traits>

#include "scalar.h"

// Only a loop that is unrolled early leaves its array in registers.
#define JF_UNROLL _Pragma("GCC unroll 8")
#if defined(__clang__) || __GNUC__ >= 12
#define JF_SHUFFLE __builtin_shufflevector
#else
#define JF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a == b){__VA_ARGS__})
#endif

namespace jf {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int64_t kVectorWidth = kVectorBytes / sizeof(float);

// A loop to this bound needs no scalar tail.
JF_INLINE int64_t whole_vectors(int64_t count) { return (count + kVectorWidth - 1) & -kVectorWidth; }

// Combines the elements of a vector, by halves.
template <class T, size_t Count, class Combine>
JF_INLINE T across(const T (&vector)[Count], Combine combine) {
  if constexpr (Count == 1) {
    return vector[0];
  } else {
    T half[Count / 2];
    for (size_t at = 0; at < Count / 2; ++at) half[at] = combine(vector[at], vector[at + Count / 2]);
    return across(half, combine);
  }
}

// The room for one row of a tile: an odd number of cache lines, so that its rows fall into different cache sets.
JF_INLINE int64_t pitch(int64_t count) { return ((count + 15) & -16) | 16; }

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  JF_INLINE T& at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  JF_INLINE Matrix from(int64_t row, int64_t column) const { return {&at(row, column), row_stride, column_stride}; }
};

template <class T>
JF_INLINE Matrix<const T> matrix(const T* data, int64_t row_stride, int64_t column_stride) {
  return {data, row_stride, column_stride};
}

// Memory that is needed next. It is asked for a few lines before each tile, so that it arrives behind the arithmetic.
struct Lookahead {
  uintptr_t next = 0, end = 0, step = 0;

  Lookahead() = default;
  // The span of `rows` by `columns` elements from `corner`, over `tiles`. It is left alone if it is mostly gaps.
  template <class T>
  Lookahead(Matrix<T> corner, int64_t rows, int64_t columns, int64_t tiles) {
    const int64_t span = (rows - 1) * corner.row_stride + (columns - 1) * corner.column_stride + 1;
    if (rows <= 0 || columns <= 0 || span > 2 * rows * columns) return;
    next = uintptr_t(corner.data), end = next + span * sizeof(T), step = span * sizeof(T) / tiles + 1;
  }

  JF_INLINE void advance() {
    for (const uintptr_t stop = minimum(next + step, end); next < stop; next += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(next), 0, 2);
    }
  }
};

constexpr int64_t kTileRows = 6;
template <class T>
constexpr int kTileColumns = 2 * kVectorBytes / sizeof(T);

JF_INLINE int64_t count_tiles(int64_t rows, int64_t columns) {
  return maximum<int64_t>(rows / kTileRows, 1) * maximum<int64_t>(columns / kTileColumns<float>, 1);
}

#if !defined(__clang__)
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#endif

// Twelve sums, two vectors of `right` and one element of `left` fit the 16 registers of AVX2.
// If there are fewer than `Rows` rows, the last is computed twice and written once.
template <int Rows, int Vectors, class T>
JF_OUTLINE void multiply_tile(T* result, int64_t pitch, const T* left, int64_t row_stride, int64_t step, const T* right,
                              int64_t right_pitch, int64_t rows, int64_t depth, bool adds) {
#if defined(__clang__)
#pragma clang fp contract(fast)
#endif
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  Vector sums[Rows][Vectors] = {};
  const int64_t last = (rows - 1) * row_stride;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, left += step, right += right_pitch) {
    JF_UNROLL for (int row = 0; row < Rows; ++row) {
      const T factor = left[row + 1 < Rows ? row * row_stride : last];
      const Vector* line = reinterpret_cast<const Vector*>(right);
      JF_UNROLL for (int at = 0; at < Vectors; ++at) sums[row][at] += factor * line[at];
    }
  }
  JF_UNROLL for (int row = 0; row < Rows; ++row) {
    if (row + 1 == Rows && rows < Rows) break;
    Vector* into = reinterpret_cast<Vector*>(result + row * pitch);
    JF_UNROLL for (int at = 0; at < Vectors; ++at) into[at] = adds ? into[at] + sums[row][at] : sums[row][at];
  }
}

#if !defined(__clang__)
#pragma GCC pop_options
#endif

template <class T, class Stored>
JF_INLINE void transpose_square(T* to, int64_t to_pitch, const Stored* from, int64_t from_pitch) {
  typedef T Quad __attribute__((vector_size(4 * sizeof(T)), may_alias));
  Quad rows[4], pairs[4];
  JF_UNROLL for (int row = 0; row < 4; ++row, from += from_pitch) {
    if constexpr (std::is_same_v<T, Stored>) std::memcpy(rows + row, from, sizeof(Quad));
    else rows[row] = Quad{from[0], from[1], from[2], from[3]};
  }
  JF_UNROLL for (int at = 0; at < 2; ++at) {
    pairs[2 * at] = JF_SHUFFLE(rows[at], rows[at + 2], 0, 4, 1, 5);
    pairs[2 * at + 1] = JF_SHUFFLE(rows[at], rows[at + 2], 2, 6, 3, 7);
  }
  JF_UNROLL for (int at = 0; at < 2; ++at) {
    *reinterpret_cast<Quad*>(to + 2 * at * to_pitch) = JF_SHUFFLE(pairs[at], pairs[at + 2], 0, 4, 1, 5);
    *reinterpret_cast<Quad*>(to + (2 * at + 1) * to_pitch) = JF_SHUFFLE(pairs[at], pairs[at + 2], 2, 6, 3, 7);
  }
}

// Copies `depth` by `columns` elements into rows of `Width`, and fills those up with zeros.
template <int Width, class T, class Stored>
JF_INLINE void pack(T* __restrict panel, Matrix<const Stored> source, int64_t depth, int64_t columns) {
  if (source.column_stride == 1 && columns == Width) {
    for (int64_t k = 0; k < depth; ++k) {
#pragma omp simd
      for (int at = 0; at < Width; ++at) panel[k * Width + at] = source.data[k * source.row_stride + at];
    }
    return;
  }
  if (columns < Width) std::memset(panel, 0, depth * Width * sizeof(T));
  const int64_t turned_depth = source.row_stride == 1 ? depth & -4 : 0, turned_columns = columns & -4;
  for (int64_t column = 0; column < turned_columns; column += 4) {
    for (int64_t k = 0; k < turned_depth; k += 4) {
      transpose_square(panel + k * Width + column, Width, &source.at(k, column), source.column_stride);
    }
  }
  for (int64_t column = turned_depth == depth ? turned_columns : 0; column < columns; ++column) {
#pragma GCC unroll 1
    for (int64_t k = column < turned_columns ? turned_depth : 0; k < depth; ++k) {
      panel[k * Width + column] = source.at(k, column);
    }
  }
}

template <int Vectors, class T>
void multiply_panel(T* result, int64_t pitch, Matrix<const T> left, const T* panel, int64_t panel_pitch, int64_t rows,
                    int64_t depth, bool adds, Lookahead (&ahead)[3]) {
  for (int64_t row = 0, count; row < rows; row += count) {
    for (Lookahead& each : ahead) each.advance();
    // Two tiles of four rows hide more latency than one of six and one of two.
    count = rows - row == 7 || rows - row == 8 ? 4 : minimum(rows - row, kTileRows);
    const auto tile = count > 4   ? multiply_tile<6, Vectors, T>
                      : count > 2 ? multiply_tile<4, Vectors, T>
                                  : multiply_tile<2, Vectors, T>;
    tile(result + row * pitch, pitch, &left.at(row, 0), left.row_stride, left.column_stride, panel, panel_pitch, count,
         depth, adds);
  }
}

// `result = left @ right`, or `result += left @ right` if it `adds`. Each row of `result` is written up to a whole vector.
template <class T, class Stored>
JF_OUTLINE void multiply(T* result, int64_t pitch, Matrix<const T> left, Matrix<const Stored> right, int64_t rows,
                         int64_t columns, int64_t depth, bool adds, Lookahead first = {}, Lookahead second = {}) {
  Lookahead ahead[3] = {first, second};
  // A panel of `right` stays in the first cache, and a block of `left` in the second.
  constexpr int kWidth = kTileColumns<T>;
  constexpr int64_t kDepth = 256, kRows = 192;
  alignas(64) T panel[kDepth * kWidth];
  // Rows that lie a multiple of 256 bytes apart would push each other out of the cache.
  const bool may_stay = std::is_same_v<T, Stored> && right.column_stride == 1 && right.row_stride * sizeof(T) % 256;
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t k = 0; k < depth || k == 0; k += kDepth) {
      for (int64_t column = 0; column < columns; column += kWidth) {
        const int64_t width = minimum<int64_t>(columns - column, kWidth), steps = minimum(depth - k, kDepth);
        const bool stays = may_stay && width % (kWidth / 2) == 0;
        if (!stays) pack<kWidth>(panel, right.from(k, column), steps, width);
        const int64_t next_width = minimum<int64_t>(columns - column - kWidth, kWidth);
        ahead[2] = Lookahead(right.from(k, column + kWidth), steps, next_width, count_tiles(minimum(rows, kRows), 0));
        (2 * width > kWidth ? multiply_panel<2, T> : multiply_panel<1, T>)(
            result + row * pitch + column, pitch, left.from(row, k),
            stays ? reinterpret_cast<const T*>(&right.at(k, column)) : panel, stays ? right.row_stride : kWidth,
            minimum(rows - row, kRows), steps, adds || k > 0, ahead);
      }
    }
  }
}

}  // namespace jf
