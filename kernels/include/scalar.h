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
JF_FROM_LIBM(floor)
#undef JF_FROM_LIBM

// Rounds once where the processor can, which is faster too.
JF_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FP_FAST_FMAF) || defined(__FMA__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// The lowest coefficient comes first.
template <class... Rest>
JF_INLINE float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest)) return multiply_add(polynomial(x, rest...), x, first);
  else return first;
}

constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^7 is within one ulp.
template <>
JF_INLINE float exp<float>(float x) {
  constexpr float kRounder = 0x1.8p23f;
  // Some processors are very slow to underflow, and masks make that common. NaN passes both tests.
  const bool is_zero = x < -104.0f;
  const float clamped = is_zero ? 0.0f : x > 89.0f ? 89.0f : x;
  const float shifted = multiply_add(clamped, 1.44269504f, kRounder), n = shifted - kRounder;
  const float r = multiply_add(n, -kLog2Low, multiply_add(n, -kLog2High, clamped));
  const float series = polynomial(r, 1.0f, 1.0f, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  // 2^n is applied in two halves, so that results can be subnormal or overflow.
  const uint32_t biased = bits_as<uint32_t>(shifted) - bits_as<uint32_t>(kRounder) + 254, half = biased >> 1;
  return is_zero ? 0.0f : series * bits_as<float>(half << 23) * bits_as<float>((biased - half) << 23);
}

// log(x) = n ln(2) + 2 atanh(s), where x = 2^n (1 + s) / (1 - s) and |s| < 0.172.
template <>
JF_INLINE float log<float>(float x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const bool is_subnormal = x < 0x1p-126f;
  const int32_t bits = bits_as<int32_t>(is_subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  const float n = float(bits >> 23) - (is_subnormal ? 23.0f : 0.0f);
  const float f = bits_as<float>((bits & 0x7fffff) + kRootOfHalf) - 1.0f, s = f / (f + 2.0f);
  // 2s is written as f - sf, so that the largest term is exact.
  const float rest = multiply_add(s * s, polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9), -f);
  const float result = multiply_add(n, kLog2High, multiply_add(n, kLog2Low, multiply_add(s, rest, f)));
  return x > 0.0f ? (x < kInfinity<float> ? result : x) : x == 0.0f ? -kInfinity<float> : kNaN<float>;
}

// The Taylor series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
template <>
JF_INLINE float erf<float>(float x) {
  const float near = x * 1.12837917f * polynomial(x * x, 1.0f, -1.0f / 3, 0.1f, -1.0f / 42, 1.0f / 216, -1.0f / 1320);
  const float t = 1.0f / multiply_add(std::fabs(x), 0.3275911f, 1.0f);
  const float tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return std::fabs(x) < 0.5f ? near : std::copysign(multiply_add(-tail, exp(-x * x), 1.0f), x);
}

}  // namespace jf
