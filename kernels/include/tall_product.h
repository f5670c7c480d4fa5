// The product of two float32 matrices, of which only one dimension is long: the items times a small weight, or the
// weight's gradient. The threads share the long dimension, and each sums in a fixed order.
#pragma once

#include <omp.h>

#include "memory.h"
#include "product.h"

namespace jf {

// A block of the result stays in the second cache until it is written out in order.
constexpr int64_t kTallBlock = 96;

inline bool multiply_by_rows(float* result, Matrix<const float> left, Matrix<const float> right, int64_t rows,
                             int64_t columns, int64_t depth, int threads) {
  Scratch shared;
  const int64_t room = pitch(columns);
  float *weight = shared.get<float>(0, {depth, room}), *blocks = shared.get<float>(1, {threads, kTallBlock, room});
  if (!weight || !blocks) return false;
  for (int64_t k = 0; k < depth; ++k) copy_run(weight + k * room, &right.at(k, 0), right.column_stride, columns);
#pragma omp parallel for num_threads(threads) schedule(guided, 4)
  for (int64_t first = 0; first < rows; first += kTallBlock) {
    float* block = blocks + omp_get_thread_num() * kTallBlock * room;
    const int64_t count = minimum(rows - first, kTallBlock);
    const int64_t tiles = count_tiles(count, columns);
    multiply(block, room, left.from(first, 0), matrix(weight, room, 1), count, whole_vectors(columns), depth, false,
             {left.from(first + count, 0), count, depth, tiles}, {matrix(result + first * columns, columns, 1), count, columns, tiles});
    for (int64_t row = 0; row < count; ++row) copy_run(result + (first + row) * columns, block + row * room, 1, columns);
  }
  return true;
}

inline bool multiply_by_depth(float* result, Matrix<const float> left, Matrix<const float> right, int64_t rows,
                              int64_t columns, int64_t depth, int threads) {
  Scratch shared;
  const int64_t room = pitch(columns), left_room = pitch(rows), right_room = pitch(columns);
  float* sums = shared.get<float>(0, {threads, rows, room});
  float* copies = shared.get<float>(1, {threads, kTallBlock, left_room + right_room});
  if (!sums || !copies) return false;
#pragma omp parallel for num_threads(threads)
  for (int part = 0; part < threads; ++part) {
    float *own_left = copies + part * kTallBlock * (left_room + right_room), *own_right = own_left + kTallBlock * left_room;
    const int64_t stop = depth * (part + 1) / threads;
    for (int64_t first = depth * part / threads; first < stop; first += kTallBlock) {
      // The tiles would read both factors in narrow columns, which memory is slow to serve.
      const int64_t count = minimum(stop - first, kTallBlock);
      for (int64_t k = 0; k < count; ++k) {
        copy_run(own_left + k * left_room, &left.at(0, first + k), left.row_stride, rows);
        copy_run(own_right + k * right_room, &right.at(first + k, 0), right.column_stride, columns);
      }
      multiply(sums + part * rows * room, room, matrix(own_left, 1, left_room), matrix(own_right, right_room, 1), rows,
               whole_vectors(columns), count, true, {left.from(0, first + count), rows, count, count_tiles(rows, columns)},
               {right.from(first + count, 0), count, columns, count_tiles(rows, columns)});
    }
  }
  for (int part = 0; part < threads; ++part) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* own = sums + (part * rows + row) * room;
      for (int64_t at = 0; at < columns; ++at) result[row * columns + at] = part ? result[row * columns + at] + own[at] : own[at];
    }
  }
  return true;
}

}  // namespace jf

extern "C" int tall_product(jf::Call& call) {
  constexpr int32_t kFloat32 = 6;
  constexpr int64_t kWorkForAThread = 1 << 19;
  if (call.tensor_count < 2 || call.result_count != 1) return jf::kBadArgument;
  const jf::Tensor a = call.describe(call.handle(0)), b = call.describe(call.handle(1));
  for (const jf::Tensor& each : {a, b}) {
    if (each.rank != 2 || each.dtype != kFloat32 || each.device_type != jf::kCpu) return jf::kBadArgument;
  }
  const int64_t rows = a.sizes[0], depth = a.sizes[1], columns = b.sizes[1];
  if (b.sizes[0] != depth) return jf::kBadArgument;
  const jf::Tensor result = call.make_result(0, kFloat32, {rows, columns});
  if (result.rank < 0) return jf::kOutOfMemory;
  const auto as_matrix = [](const jf::Tensor& each) {
    return jf::matrix(static_cast<float*>(each.data), each.strides[0], each.strides[1]);
  };
  const int threads = jf::minimum(call.threads, 1 + rows * columns * depth / kWorkForAThread);
  const auto multiply = a.strides[0] == 1 && depth > rows ? jf::multiply_by_depth : jf::multiply_by_rows;
  const bool fits = multiply(static_cast<float*>(result.data), as_matrix(a), as_matrix(b), rows, columns, depth, threads);
  return fits ? 0 : jf::kOutOfMemory;
}
