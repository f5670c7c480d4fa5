// Vectors, and the formats that a row can be stored in. Each format loads and stores N columns at a time.

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int64_t kCacheLine = 64;

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(sizeof(T) * N))); };
template <class T, int N> using Vec = typename VectorOf<T, N>::type;
template <int N> struct Count { static constexpr int value = N; };

template <class T> constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T greater(T a, T b) { return a < b ? b : a; }

template <class T> INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void write(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }
template <class To, class From> INLINE To bits_as(From value) { return read<To>(&value); }
template <class T, int N, class From> INLINE Vec<T, N> convert(From value) {
  return __builtin_convertvector(value, Vec<T, N>);
}

INLINE void prefetch(const char* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at);
  if (bytes % kCacheLine) __builtin_prefetch(row + bytes - 1);  // Such rows straddle lines.
}

// Stores past the caches, which saves reading the line first. `to` must be aligned, and `end_streaming` follow.
template <class V> INLINE void stream(char* to, V value) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16) {
    asm volatile("vmovntps %1, %0" : "=m"(*reinterpret_cast<V*>(to)) : "x"(value));
    return;
  }
#endif
  write(to, value);
}
INLINE void end_streaming() {
#if defined(__AVX2__)
  asm volatile("sfence" ::: "memory");
#endif
}

// GCC widens in several steps where x86 has one instruction, and its intrinsics take long to compile.
template <class Narrow, int N> INLINE Vec<uint32_t, N> widen(const char* from) {
#if defined(__AVX2__)
  if constexpr (N >= 4) {
    Vec<uint32_t, N> wide;
    const auto& narrow = *reinterpret_cast<const char(*)[N * sizeof(Narrow)]>(from);
    if constexpr (sizeof(Narrow) == 1) asm("vpmovzxbd %1, %0" : "=x"(wide) : "m"(narrow));
    else asm("vpmovzxwd %1, %0" : "=x"(wide) : "m"(narrow));
    return wide;
  }
#endif
  return convert<uint32_t, N>(read<Vec<Narrow, N>>(from));
}

template <int N> INLINE Vec<float, N> read_halves(const char* from) {
#if defined(__F16C__)
  if constexpr (N >= 4) {
    Vec<float, N> wide;
    asm("vcvtph2ps %1, %0" : "=x"(wide) : "m"(*reinterpret_cast<const char(*)[N * 2]>(from)));
    return wide;
  }
#endif
  using Bits = Vec<uint32_t, N>;
  const Bits half = widen<uint16_t, N>(from), magnitude = (half & 0x7fff) << 13;
  const Bits finite = bits_as<Bits>(bits_as<Vec<float, N>>(magnitude) * 0x1p112f);
  return bits_as<Vec<float, N>>((magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

template <class Stored> struct Native {
  static constexpr int64_t element = sizeof(Stored);
  template <class T, int N> static INLINE Vec<T, N> load(const char* row, int64_t column, int64_t = 0) {
    return convert<T, N>(read<Vec<Stored, N>>(row + column * element));
  }
  template <int N, class V> static INLINE void store(char* row, int64_t column, V value) {
    write(row + column * element, convert<Stored, N>(value));
  }
};

template <int format> struct Row;
template <> struct Row<Format_float32> : Native<float> {};
template <> struct Row<Format_float64> : Native<double> {};

template <> struct Row<Format_bfloat16> {
  static constexpr int64_t element = 2;
  template <class T, int N> static INLINE Vec<T, N> load(const char* row, int64_t column, int64_t = 0) {
    return convert<T, N>(bits_as<Vec<float, N>>(widen<uint16_t, N>(row + column * element) << 16));
  }
  template <int N, class V> static INLINE void store(char* row, int64_t column, V value) {
    const auto bits = bits_as<Vec<uint32_t, N>>(convert<float, N>(value));
    const auto nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write(row + column * element, convert<uint16_t, N>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even));
  }
};

template <> struct Row<Format_float16> {
  static constexpr int64_t element = 2;
  template <class T, int N> static INLINE Vec<T, N> load(const char* row, int64_t column, int64_t = 0) {
    return convert<T, N>(read_halves<N>(row + column * element));
  }
  template <int N, class V> static INLINE void store(char* row, int64_t column, V value) {
    using Bits = Vec<uint32_t, N>;
    const Bits bits = bits_as<Bits>(convert<float, N>(value)), magnitude = bits & 0x7fffffff;
    const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding a half leaves a subnormal's rounded bits at the bottom of the sum.
    const Bits subnormal = bits_as<Bits>(bits_as<Vec<float, N>>(magnitude) + 0.5f) - 0x3f000000;
    const Bits finite = magnitude < 113u << 23 ? subnormal : normal;
    const Bits half = magnitude > 0x7f800000 ? 0x7e00 : magnitude >= 143u << 23 ? 0x7c00 : finite;
    write(row + column * element, convert<uint16_t, N>(half | (bits >> 16 & 0x8000)));
  }
};

template <> struct Row<Format_uint8> {
  static constexpr int64_t element = 1;
  template <class T, int N> static INLINE Vec<T, N> load(const char* row, int64_t column, int64_t width) {
    const auto levels = convert<float, N>(bits_as<Vec<int32_t, N>>(widen<uint8_t, N>(row + column)));
    return convert<T, N>(levels * read<float>(row + width) + read<float>(row + width + 4));
  }
};

template <> struct Row<Format_uint4> {
  static constexpr int64_t element = 1;
  template <class T, int N> static INLINE Vec<T, N> load(const char* row, int64_t column, int64_t width) {
    Vec<int32_t, N> levels;
    if (N >= 8 && column % 2 == 0) {
      Vec<int32_t, N> shifts;
      for (int k = 0; k < N; ++k) shifts[k] = k % 8 * 4;
      const auto low = Vec<int32_t, N>{} + read<int32_t>(row + column / 2);
      const auto high = Vec<int32_t, N>{} + read<int32_t>(row + column / 2 + N / 16 * 4);
      for (int k = 0; k < N; ++k) levels[k] = k;
      levels = (levels < 8 ? low : high) >> shifts & 15;
    } else {
      for (int k = 0; k < N; ++k) levels[k] = row[(column + k) / 2] >> (column + k) % 2 * 4 & 15;
    }
    const uint64_t halves = read<uint32_t>(row + (width + 1) / 2);
    const auto scaling = read_halves<4>(reinterpret_cast<const char*>(&halves));
    return convert<T, N>(convert<float, N>(levels) * scaling[0] + scaling[1]);
  }
};
