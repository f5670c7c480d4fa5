// Joins requests. Each has contiguous values [items, ...] in feature order, and contiguous lengths [features, batch].
// Fails, having stayed within bounds, if some lengths are negative or do not add up to their items.
#pragma once

#include <cstdint>
#include <cstring>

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

}  // namespace jf

// Its words: the features, the bytes of an item and of a length, where the two results go, and then the requests.
extern "C" int rebatch(jf::Call& call) {
  const int64_t features = call.words()[0], item_bytes = call.words()[1], count = (call.word_count - 5) / 4;
  const auto run = [&](auto* lengths) {
    return !jf::rebatch(reinterpret_cast<jf::Request*>(call.words() + 5), count, features, item_bytes, call.word<char*>(3), lengths);
  };
  return call.words()[2] == 4 ? run(call.word<int32_t*>(4)) : run(call.word<int64_t*>(4));
}
