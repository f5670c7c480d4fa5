// `jagfuse::group`. Its tensors are the labels, the keys and perhaps the flags of the places that are kept.
#pragma once

#include <algorithm>

#include "memory.h"

namespace jf {

template <class T>
struct Strided {
  const T* data;
  int64_t stride, size;

  explicit Strided(const Tensor& vector)
      : data(static_cast<T*>(vector.data)), stride(data ? vector.strides[0] : 0), size(data ? vector.sizes[0] : 0) {}
  T operator[](int64_t place) const { return data[place * stride]; }
};

// A counting sort. `bucket_of(label)` is below `buckets` if some key equals the label, and `buckets` if none may.
template <class Bucket>
bool group(Strided<int64_t> labels, Strided<int64_t> keys, Strided<uint8_t> kept, int64_t buckets, Bucket bucket_of,
           int64_t* const (&results)[3]) {
  Scratch scratch;
  int64_t* next = scratch.get<int64_t>(0, {buckets + 2});
  if (!next) return false;
  const auto [order, starts, counts] = results;
  const auto bucket = [&](int64_t place) { return kept.data && !kept[place] ? buckets : bucket_of(labels[place]); };
  for (int64_t place = 0; place < labels.size; ++place) ++next[bucket(place) + 1];
  for (int64_t at = 0; at < buckets; ++at) next[at + 1] += next[at];
  for (int64_t row = 0; row < keys.size; ++row) {
    const int64_t own = bucket_of(keys[row]);
    starts[row] = next[own], counts[row] = next[own + 1] - next[own];
  }
  for (int64_t place = 0; place < labels.size; ++place) order[next[bucket(place)]++] = place;
  return true;
}

}  // namespace jf

extern "C" int group(jf::Call& call) {
  constexpr int32_t kInt64 = 4, kBool = 11;
  if (call.tensor_count < 2 || call.tensor_count > 3 || call.result_count != 3) return jf::kBadArgument;
  jf::Tensor given[3] = {};
  for (int at = 0; at < call.tensor_count; ++at) {
    const jf::Tensor& each = given[at] = call.describe(call.handle(at));
    if (each.rank != 1 || each.device_type != jf::kCpu || each.dtype != (at < 2 ? kInt64 : kBool)) return jf::kBadArgument;
  }
  const jf::Strided<int64_t> labels(given[0]), keys(given[1]);
  const jf::Strided<uint8_t> kept(given[2]);
  if (call.tensor_count == 3 && kept.size != labels.size) return jf::kBadArgument;
  jf::Scratch scratch;
  int64_t *sorted = scratch.get<int64_t>(0, {keys.size}), *results[3];
  for (int at = 0; at < 3; ++at) {
    const jf::Tensor made = call.make_result(at, kInt64, {at ? keys.size : labels.size});
    if (!sorted || made.rank < 0) return jf::kOutOfMemory;
    results[at] = static_cast<int64_t*>(made.data);
  }
  int64_t* const end = sorted + keys.size;
  for (int64_t row = 0; row < keys.size; ++row) sorted[row] = keys[row];
  if (!std::is_sorted(sorted, end)) std::sort(sorted, end);

  // Keys that lie close together are their own buckets. Others are searched for.
  const uint64_t lowest = sorted[0], range = keys.size ? end[-1] - lowest : 0;
  const auto by_value = [&](int64_t label) { return int64_t(jf::minimum(label - lowest, range + 1)); };
  const auto by_search = [&](int64_t label) {
    const int64_t* found = std::lower_bound(sorted, end, label);
    return found < end && *found == label ? found - sorted : keys.size;
  };
  const bool fits = range <= uint64_t(4 * (labels.size + keys.size))
                        ? jf::group(labels, keys, kept, range + 1, by_value, results)
                        : jf::group(labels, keys, kept, keys.size, by_search, results);
  return fits ? 0 : jf::kOutOfMemory;
}
