// Joins requests. Each has contiguous values [items, ...] in feature order, and contiguous lengths [features, batch].
// Fails, having stayed within bounds, if they are not alike, or if some lengths are negative or do not add up.
#pragma once

#include <cstring>
#include <memory>

#include "launch.h"

namespace jf {

struct Request {
  const char* values;
  int64_t items;
  const char* lengths;
  int64_t batch;
};

// Uses each request up as it goes.
template <class Length>
bool rebatch(Request* requests, int64_t count, int64_t features, int64_t item_bytes, char* values, Length* lengths) {
  for (int64_t feature = 0; feature < features; ++feature) {
    for (Request* request = requests; request < requests + count; ++request) {
      const Length* own = reinterpret_cast<const Length*>(request->lengths) + feature * request->batch;
      const int64_t before = request->items;
      for (int64_t sample = 0; sample < request->batch; ++sample) {
        if (own[sample] < 0 || own[sample] > request->items) return false;
        request->items -= *lengths++ = own[sample];
      }
      if (const int64_t bytes = (before - request->items) * item_bytes) {
        std::memcpy(values, request->values, bytes);
        values += bytes;
        request->values += bytes;
      }
    }
  }
  for (int64_t at = 0; at < count; ++at) {
    if (requests[at].items) return false;
  }
  return true;
}

// Whether `tensor` can be copied as `first` can, and differs from it at most in the size of dimension `free`.
inline bool is_like(const Tensor& tensor, const Tensor& first, int64_t free) {
  if (!tensor.can_be_copied() || tensor.dtype != first.dtype || tensor.rank != first.rank) return false;
  for (int64_t dim = 0; dim < first.rank; ++dim) {
    if (dim != free && tensor.sizes[dim] != first.sizes[dim]) return false;
  }
  return true;
}

}  // namespace jf

// Its tensors are each request's values and lengths in turn, and so are its two results.
extern "C" int rebatch(jf::Call& call) {
  constexpr int32_t kInt32 = 3, kInt64 = 4;
  const jf::Tensor first = call.describe(call.handle(0)), grid = call.describe(call.handle(1));
  if (first.rank < 1 || grid.rank != 2 || (grid.dtype != kInt32 && grid.dtype != kInt64)) return jf::kBadArgument;
  const int64_t count = call.tensor_count / 2, features = grid.sizes[0];
  const std::unique_ptr<jf::Request[]> requests(new jf::Request[count]);
  int64_t sizes[first.rank], items = 0, batch = 0, item_bytes = first.element_bytes();
  for (int64_t at = 0; at < count; ++at) {
    const jf::Tensor values = call.describe(call.handle(2 * at)), lengths = call.describe(call.handle(2 * at + 1));
    if (!jf::is_like(values, first, 0) || !jf::is_like(lengths, grid, 1)) return jf::kBadArgument;
    requests[at] = {static_cast<char*>(values.data), values.sizes[0], static_cast<char*>(lengths.data), lengths.sizes[1]};
    items += values.sizes[0], batch += lengths.sizes[1];
  }
  sizes[0] = items;
  for (int64_t dim = 1; dim < first.rank; ++dim) item_bytes *= sizes[dim] = first.sizes[dim];
  const jf::Tensor values = call.make(call.results()[0], first.dtype, first.rank, sizes, first.rank - 1);
  const jf::Tensor lengths = call.make_result(1, grid.dtype, {features, batch});
  if (values.rank < 0 || lengths.rank < 0) return jf::kOutOfMemory;
  const auto run = [&](auto* joined) {
    return !jf::rebatch(requests.get(), count, features, item_bytes, static_cast<char*>(values.data), joined);
  };
  return grid.dtype == kInt32 ? run(static_cast<int32_t*>(lengths.data)) : run(static_cast<int64_t*>(lengths.data));
}
