// Scalar arithmetic for generated kernels. Nothing here branches, so loops over it vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#define JF_INLINE inline __attribute__((always_inline))
#define JF_OUTLINE static __attribute__((noinline, noclone))

namespace jf {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class To, class From>
JF_INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  static JF_INLINE float rounded(float value) {
    const uint32_t wide = bits_as<uint32_t>(value);
    return bits_as<float>((value != value ? 0x7fc00000u : wide + 0x7fff + ((wide >> 16) & 1)) & 0xffff0000u);
  }
  JF_INLINE void operator=(float value) { bits = bits_as<uint32_t>(rounded(value)) >> 16; }
  JF_INLINE operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

struct Half {
  uint16_t bits;

  static JF_INLINE float rounded(float value) { return widened(narrowed(value)); }
  JF_INLINE void operator=(float value) { bits = narrowed(value); }
  JF_INLINE operator float() const { return widened(bits); }

  static JF_INLINE int32_t narrowed(float value) {
    const uint32_t wide = bits_as<uint32_t>(value);
    const int32_t size = wide & 0x7fffffff;
    // Adding one half leaves a tiny value's multiple of 2^-24 in the low bits, rounded by the hardware.
    const int32_t subnormal = bits_as<int32_t>(bits_as<float>(size) + 0.5f) - 0x3f000000;
    const int32_t normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    const int32_t finite = size < 0x38800000 ? subnormal : normal;
    const int32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (size >= 0x47800000 ? special : finite) | ((wide >> 16) & 0x8000);
  }
  static JF_INLINE float widened(int32_t bits) {
    const int32_t size = bits & 0x7fff;
    const int32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    const int32_t subnormal = bits_as<int32_t>(float(size) * 0x1p-24f);
    return bits_as<float>(uint32_t(size < 0x400 ? subnormal : normal) | (uint32_t(bits & 0x8000) << 16));
  }
};

// NaN wins, as in torch.maximum.
template <class T>
JF_INLINE T maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

template <class T>
JF_INLINE T minimum(T a, T b) {
  return ((a < b) | (a != a)) ? a : b;
}

template <class T>
JF_INLINE T abs(T x) {
  if constexpr (std::numeric_limits<T>::is_integer) return x < 0 ? -x : x;
  else return std::fabs(x);
}

#define JF_FROM_LIBM(name)  \
  template <class T>        \
  JF_INLINE T name(T x) {   \
    return std::name(x);    \
  }
JF_FROM_LIBM(exp)
JF_FROM_LIBM(log)
JF_FROM_LIBM(sqrt)
JF_FROM_LIBM(erf)
JF_FROM_LIBM(sin)
JF_FROM_LIBM(cos)
#undef JF_FROM_LIBM

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^7 is within one ulp.
template <>
JF_INLINE float exp<float>(float x) {
  constexpr float kRounder = 0x1.8p23f;
  const float low = x > -104.0f ? x : -104.0f;
  const float clamped = low < 89.0f ? low : 89.0f;
  const float n = (clamped * 1.44269504f + kRounder) - kRounder;
  const float r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
  const float r2 = r * r;
  const float high_terms = (1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040));
  const float series = 1.0f + (r + r2 * ((0.5f + r * (1.0f / 6)) + r2 * high_terms));
  // 2^n is applied in two halves, so that results can be subnormal or overflow.
  const int32_t half = int32_t(n) >> 1;
  const float scaled = series * bits_as<float>((half + 127) << 23) * bits_as<float>((int32_t(n) - half + 127) << 23);
  return x != x ? x : scaled;
}

}  // namespace jf
