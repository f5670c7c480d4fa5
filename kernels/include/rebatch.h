// Joins requests. Each has contiguous values [items, ...] in feature order, and contiguous lengths [features, batch].
// Returns 0, having stayed within bounds, if some lengths are negative or do not add up to their items.
#pragma once

#include <cstdint>
#include <cstring>

namespace jf {

struct Request {
  const char* values;
  int64_t items;
  const char* lengths;
  int64_t batch;
};

// Uses each request up as it goes.
template <class Length>
int rebatch(Request* requests, int64_t count, int64_t features, int64_t item_bytes, char* values, Length* lengths) {
  for (int64_t feature = 0; feature < features; ++feature) {
    for (Request* request = requests; request < requests + count; ++request) {
      const Length* own = reinterpret_cast<const Length*>(request->lengths) + feature * request->batch;
      const int64_t before = request->items;
      for (int64_t sample = 0; sample < request->batch; ++sample) {
        if (own[sample] < 0 || own[sample] > request->items) return 0;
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
    if (requests[at].items) return 0;
  }
  return 1;
}

}  // namespace jf

extern "C" int rebatch(jf::Request* requests, int64_t count, int64_t features, int64_t item_bytes,
                       int64_t length_bytes, char* values, void* lengths) {
  return length_bytes == 4 ? jf::rebatch(requests, count, features, item_bytes, values, static_cast<int32_t*>(lengths))
                           : jf::rebatch(requests, count, features, item_bytes, values, static_cast<int64_t*>(lengths));
}
