// Stochastic rounding to half precision, as in rounding.py.
#include "rows.h"

template <class Words> INLINE Words scrambled(Words words) {
  for (int round = 0; round < 2; ++round) words = (words ^ words >> 16) * 0x45d9f3b;
  return words ^ words >> 16;
}

INLINE uint32_t key_of_row(uint32_t seed, uint32_t row) { return scrambled(scrambled(seed) + row); }

// `key` is the row's key plus the first of these columns. The result is exact in `format`.
template <int format, int N> INLINE Vec<float, N> round_stochastically(Vec<float, N> values, uint32_t key) {
  using Bits = Vec<uint32_t, N>;
  using Floats = Vec<float, N>;
  constexpr int dropped = format == Format_bfloat16 ? 16 : 13;
  constexpr uint32_t least_normal_half = 113u << 23;
  Bits keys, lift{};
  for (int lane = 0; lane < N; ++lane) keys[lane] = lane;
  const Bits given = bits_as<Bits>(values);
  if (format == Format_float16) lift = (given & 0x7fffffff) < least_normal_half ? given & 0x80000000 | least_normal_half : 0;
  const Bits bits = bits_as<Bits>(values + bits_as<Floats>(lift)) + (scrambled(keys + key) >> (32 - dropped));
  return values != values ? values : bits_as<Floats>(bits >> dropped << dropped) - bits_as<Floats>(lift);
}
