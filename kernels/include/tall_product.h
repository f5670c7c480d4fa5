// The product of two matrices, of which only one dimension is long: the items times a small weight, or the weight's
// gradient. The threads share the long dimension. Sums are taken in float32, and in a fixed order.
#pragma once

#include <omp.h>

#include "memory.h"
#include "product.h"

namespace jf {

// A block of the long dimension stays in the second cache.
constexpr int64_t kTallBlock = 96;

template <class T>
struct TallProduct {
  T* result;
  Matrix<const T> left, right;
  int64_t rows, columns, depth;
  int threads;

  bool by_rows() const {
    Scratch shared;
    const int64_t room = pitch(columns), left_room = std::is_same_v<T, float> ? 0 : pitch(depth);
    float* weight = shared.get<float>(0, {depth, room});
    float* blocks = shared.get<float>(1, {threads, kTallBlock, room + left_room});
    if (!weight || !blocks) return false;
    copy_block(weight, room, right, depth, columns);
    const bool may_skip = is_finite(weight, depth * room);
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (int64_t first = 0; first < rows; first += kTallBlock) {
      float* block = blocks + omp_get_thread_num() * kTallBlock * (room + left_room);
      const int64_t count = minimum(rows - first, kTallBlock), tiles = count_tiles(count, columns);
      const Matrix<const float> items = as_floats(left.from(first, 0), count, block + kTallBlock * room);
      if (may_skip && items.column_stride == 1 && is_sparse(items.data, items.row_stride, count, depth)) {
        std::memset(block, 0, count * room * sizeof(float));
        for_nonzeros(items.data, items.row_stride, count, depth, [&](int64_t item, int64_t k, float factor) {
          add_scaled(block + item * room, factor, weight + k * room);
        });
      } else {
        multiply(block, room, items, matrix(weight, room, 1), count, whole_vectors(columns), depth, false,
                 {left.from(first + count, 0), count, depth, tiles},
                 {matrix(result + first * columns, columns, 1), count, columns, tiles});
      }
      copy_block(result + first * columns, columns, matrix(block, room, 1), count, columns);
    }
    return true;
  }

  bool by_depth() const {
    Scratch shared;
    const int64_t room = pitch(columns), left_room = pitch(rows), tiles = count_tiles(rows, columns);
    // With more parts than threads, one that is held up delays the others less.
    const int64_t parts = threads > 1 ? minimum<int64_t>(4 * threads, 1 + depth / (8 * kTallBlock)) : 1;
    float* sums = shared.get<float>(0, {parts, rows, room});
    float* copies = shared.get<float>(1, {threads, kTallBlock, left_room + room});
    if (!sums || !copies) return false;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t part = 0; part < parts; ++part) {
      float* own_left = copies + omp_get_thread_num() * kTallBlock * (left_room + room);
      float* own_right = own_left + kTallBlock * left_room;
      for (int64_t first = depth * part / parts, stop = depth * (part + 1) / parts; first < stop; first += kTallBlock) {
        // The tiles would read both factors in narrow columns, which memory is slow to serve.
        const int64_t count = minimum(stop - first, kTallBlock);
        copy_block(own_left, left_room, matrix(&left.at(0, first), left.column_stride, left.row_stride), count, rows);
        copy_block(own_right, room, right.from(first, 0), count, columns);
        if (is_sparse(own_left, left_room, count, rows) && is_finite(own_right, count * room)) {
          for_nonzeros(own_left, left_room, count, rows, [&](int64_t item, int64_t row, float factor) {
            add_scaled(sums + (part * rows + row) * room, factor, own_right + item * room);
          });
        } else {
          multiply(sums + part * rows * room, room, matrix(own_left, 1, left_room), matrix(own_right, room, 1), rows,
                   whole_vectors(columns), count, true, {left.from(0, first + count), rows, count, tiles},
                   {right.from(first + count, 0), count, columns, tiles});
        }
      }
    }
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t at = 0; at < rows * room; ++at) sums[at] += sums[part * rows * room + at];
    }
    copy_block(result, columns, matrix(sums, room, 1), rows, columns);
    return true;
  }

 private:
  // The gradient of a maximum over items is nearly all zeros. They may be skipped where what they multiply is finite.
  static bool is_sparse(const float* block, int64_t room, int64_t height, int64_t width) {
    int64_t allowed = height * width / 16;
    for (int64_t row = 0; row < height && allowed >= 0; ++row) {
      int32_t count = 0;
      for (int64_t at = 0; at < width; ++at) count += block[row * room + at] != 0;
      allowed -= count;
    }
    return allowed >= 0;
  }

  static bool is_finite(const float* values, int64_t count) {
    int32_t largest = 0;
    for (int64_t at = 0; at < count; ++at) largest = maximum(largest, bits_as<int32_t>(values[at]) & INT32_MAX);
    return largest < bits_as<int32_t>(kInfinity<float>);
  }

  template <class Body>
  static void for_nonzeros(const float* block, int64_t room, int64_t height, int64_t width, Body body) {
    for (int64_t row = 0; row < height; ++row, block += room) {
      for (int64_t first = 0; first < width; first += 32) {
        uint32_t flags = 0;
        for (int at = 0, count = minimum<int64_t>(width - first, 32); at < count; ++at) {
          flags |= uint32_t(block[first + at] != 0) << at;
        }
        for (; flags; flags &= flags - 1) body(row, first + __builtin_ctz(flags), block[first + __builtin_ctz(flags)]);
      }
    }
  }

  void add_scaled(float* sums, float factor, const float* run) const {
#pragma omp simd
    for (int64_t at = 0; at < columns; ++at) sums[at] = multiply_add(factor, run[at], sums[at]);
  }

  template <class To, class From>
  static void copy_block(To* to, int64_t room, Matrix<const From> from, int64_t height, int64_t width) {
    for (int64_t row = 0; row < height; ++row, to += room) {
      const From* run = &from.at(row, 0);
      if (from.column_stride == 1) {
#pragma omp simd
        for (int64_t at = 0; at < width; ++at) to[at] = run[at];
      } else {
        for (int64_t at = 0; at < width; ++at) to[at] = run[at * from.column_stride];
      }
    }
  }

  Matrix<const float> as_floats(Matrix<const T> block, int64_t count, float* copy) const {
    if constexpr (std::is_same_v<T, float>) return block;
    copy_block(copy, pitch(depth), block, count, depth);
    return matrix(copy, pitch(depth), 1);
  }
};

template <class T>
bool multiply_tall(const Tensor& result, const Tensor& left, const Tensor& right, int64_t threads) {
  constexpr int64_t kWorkForAThread = 1 << 19;
  const auto as_matrix = [](const Tensor& each) {
    return matrix(static_cast<T*>(each.data), each.strides[0], each.strides[1]);
  };
  const int64_t rows = left.sizes[0], depth = left.sizes[1], columns = right.sizes[1];
  const int used = minimum(threads, 1 + rows * columns * depth / kWorkForAThread);
  const TallProduct<T> product{static_cast<T*>(result.data), as_matrix(left), as_matrix(right), rows, columns, depth, used};
  return left.strides[0] == 1 && depth > rows ? product.by_depth() : product.by_rows();
}

}  // namespace jf

extern "C" int tall_product(jf::Call& call) {
  constexpr int32_t kFloat32 = 6, kBFloat16 = 15;
  if (call.tensor_count != 2 || call.result_count != 1) return jf::kBadArgument;
  const jf::Tensor left = call.describe(call.handle(0)), right = call.describe(call.handle(1));
  for (const jf::Tensor& each : {left, right}) {
    if (each.rank != 2 || each.dtype != left.dtype || each.device_type != jf::kCpu) return jf::kBadArgument;
  }
  if (right.sizes[0] != left.sizes[1] || (left.dtype != kFloat32 && left.dtype != kBFloat16)) return jf::kBadArgument;
  const jf::Tensor result = call.make_result(0, left.dtype, {left.sizes[0], right.sizes[1]});
  const auto multiply = left.dtype == kFloat32 ? jf::multiply_tall<float> : jf::multiply_tall<jf::BFloat16>;
  return result.rank >= 0 && multiply(result, left, right, call.threads) ? 0 : jf::kOutOfMemory;
}
