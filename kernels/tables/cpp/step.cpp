// One optimizer step over the touched rows of all tables.
//
// table    [rows, width], any float format and row stride
// values   [touched, width] in the table's format, or [rows, width] for a dense gradient
// rows     [1, touched] of int64, strictly rising
// states   float32 (float64 for such a table), like the table or one value a row
// squares  [touched], of the states' type
// Every row number is checked before anything is written. Returns 0, or 1 + the first table that failed.
#include "rounding.h"

constexpr int64_t kChunkElements = 1 << 15, kChunksPerThread = 32;
constexpr int64_t kRowsAhead = 16;

template <class T, int N> INLINE Vec<T, N> root(Vec<T, N> value) {
  T lanes[N];
  write(lanes, value);
#pragma omp simd
  for (int k = 0; k < N; ++k) lanes[k] = sizeof(T) == 4 ? __builtin_sqrtf(lanes[k]) : __builtin_sqrt(lanes[k]);
  return read<Vec<T, N>>(lanes);
}

template <class T, int N> INLINE T total(Vec<T, N> lanes) {
  if constexpr (N == 1) return lanes[0];
  else return total<T, N / 2>(read<Vec<T, N / 2>>(&lanes) + read<Vec<T, N / 2>>(reinterpret_cast<T*>(&lanes) + N / 2));
}

template <class T, class Body> INLINE void for_columns(int64_t width, Body body) {
  constexpr int lanes = kVectorBytes / sizeof(T);
  int64_t column = 0;
  for (; column + lanes <= width; column += lanes) body(Count<lanes>{}, column);
  for (; column + 4 <= width && lanes > 4; column += 4) body(Count<lesser(lanes, 4)>{}, column);
  for (; column < width; ++column) body(Count<1>{}, column);
}

template <class T> INLINE T* row_of(const Operand& operand, int64_t row) {
  return reinterpret_cast<T*>(operand.address) + row * operand.stride;
}

// A `known_width` of 0 stands for any.
template <int format, class T, int known_width>
void update_rows(const Update update, const Operand* operands, const double* settings, int64_t first, int64_t last) {
  using Stored = Row<format>;
  using Element = char[Stored::element];
  const Operand table = operands[update.table], values = operands[update.values];
  const Operand first_state = operands[greater<int64_t>(update.first_state, 0)];
  const Operand second_state = operands[greater<int64_t>(update.second_state, 0)];
  const auto* rows = update.rows < 0 ? nullptr : reinterpret_cast<const int64_t*>(operands[update.rows].address);
  const int64_t width = known_width ? known_width : table.inner, fetched = lesser<int64_t>(width, 256);
  const T rate = settings[Setting_rate], eps = settings[Setting_eps];
  const T pull1 = 1 - settings[Setting_beta1], pull2 = 1 - settings[Setting_beta2];
  const T sign = settings[Setting_sign], decay = settings[Setting_decay];
  const T* const given_squares = update.squares < 0 ? nullptr : row_of<T>(operands[update.squares], 0);
  const auto request = [&](int64_t k) INLINED {
    const int64_t row = rows[k] - update.first_row;
    prefetch(*row_of<Element>(table, row), fetched * Stored::element);
    prefetch(*row_of<Element>(values, k), fetched * Stored::element);
    const int64_t state_bytes = (kRule == Rule_row_wise_adagrad ? 1 : fetched) * sizeof(T);
    if (kRule != Rule_sgd) prefetch(reinterpret_cast<char*>(row_of<T>(first_state, row)), state_bytes);
    if (kRule == Rule_adam) prefetch(reinterpret_cast<char*>(row_of<T>(second_state, row)), state_bytes);
  };

  for (int64_t k = first; rows && k < lesser(first + kRowsAhead, last); ++k) request(k);
  for (int64_t k = first; k < last; ++k) {
    if (rows && k + kRowsAhead < last) request(k + kRowsAhead);
    const int64_t row = rows ? rows[k] - update.first_row : k;
    const char* const gradient = *row_of<Element>(values, k);
    char* const weight = *row_of<Element>(table, row);
    T *const state1 = row_of<T>(first_state, row), *const state2 = row_of<T>(second_state, row);

    if (!rows) {  // In a dense gradient, a row of zeros was not touched.
      int64_t column = 0;
      while (column < width && Stored::template load<T, 1>(gradient, column)[0] == 0) ++column;
      if (column == width) continue;
    }
    const auto gradient_at = [&](auto lanes, int64_t column) INLINED {
      const auto value = sign * Stored::template load<T, lanes.value>(gradient, column);
      return kRule != Rule_adam && decay ? value + decay * Stored::template load<T, lanes.value>(weight, column) : value;
    };
    T row_rate = rate;
    if constexpr (kRule == Rule_row_wise_adagrad) {
      constexpr int widest = kVectorBytes / sizeof(T);
      Vec<T, widest> by_lane{};
      T squares = 0;
      for_columns<T>(given_squares ? 0 : width, [&](auto lanes, int64_t column) INLINED {
        const auto value = gradient_at(lanes, column);
        if constexpr (lanes.value == widest) by_lane += value * value;
        else squares += total<T, lanes.value>(value * value);
      });
      squares += total<T, widest>(by_lane);
      *state1 += given_squares ? given_squares[k] : squares / width;
      row_rate = rate / (root<T, 1>(Vec<T, 1>{*state1})[0] + eps);
    }
    const uint32_t key = key_of_row(update.seed, row + update.first_row) + update.first_column;
    for_columns<T>(width, [&](auto lanes, int64_t column) INLINED {
      constexpr int N = lanes.value;
      auto value = Stored::template load<T, N>(weight, column), change = gradient_at(lanes, column);
      if constexpr (kRule == Rule_adagrad) {
        const auto sum = read<Vec<T, N>>(state1 + column) + change * change;
        write(state1 + column, sum);
        change /= root<T, N>(sum) + eps;
      } else if constexpr (kRule == Rule_adam) {
        auto mean = read<Vec<T, N>>(state1 + column), square = read<Vec<T, N>>(state2 + column);
        write(state1 + column, mean += (change - mean) * pull1);
        write(state2 + column, square += (change * change - square) * pull2);
        change = mean / (root<T, N>(square) + eps);
        if (decay) change += decay * value;
      }
      value -= row_rate * change;
      if constexpr (Stored::element == 2)
        if (update.seed >= 0) value = round_stochastically<format, N>(value, key + column);
      Stored::template store<N>(weight, column, value);
    });
  }
}

using Variant = void (*)(Update, const Operand*, const double*, int64_t, int64_t);
Variant variant_for(int64_t format, int64_t width) __attribute__((visibility("hidden")));

bool rows_are_sound(const Update& update, const Operand* operands) {
  const int64_t count = operands[update.values].size;
  if (update.rows < 0 || !count) return true;
  const auto* rows = reinterpret_cast<const int64_t*>(operands[update.rows].address);
  int falls = 0;
  for (int64_t k = 1; k < count; ++k) falls |= rows[k] <= rows[k - 1];
  return !falls && rows[0] >= update.first_row && rows[count - 1] - update.first_row < operands[update.table].size;
}

extern "C" int update_tables(jf::Call& call) {
  const auto* updates = call.word<const Update*>(0);
  const auto* operands = call.word<const Operand*>(1);
  const auto* settings = call.word<const double*>(2);
  const int64_t count = call.words()[3], threads = call.threads;
  int64_t elements = 0, next = 0;
  for (int64_t t = 0; t < count; ++t) {
    if (!rows_are_sound(updates[t], operands)) return 1 + t;
    elements += operands[updates[t].values].size * operands[updates[t].values].inner;
  }
  // Each chunk starts with nothing prefetched.
  const int64_t chunk_elements = greater(kChunkElements, elements / (threads * kChunksPerThread));
#pragma omp parallel num_threads(threads) if (elements > kChunkElements)
  for (int64_t t = 0, chunk = 0, drawn = -1; t < count; ++t) {
    const int64_t touched = operands[updates[t].values].size, width = operands[updates[t].table].inner;
    const int64_t size = 1 + chunk_elements / greater<int64_t>(width, 1);
    for (int64_t first = 0; first < touched; first += size, ++chunk) {
      if (drawn < chunk) drawn = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
      if (drawn == chunk)
        variant_for(operands[updates[t].table].dtype, width)(updates[t], operands, settings + kSettings * t, first,
                                                             lesser(first + size, touched));
    }
  }
  return 0;
}
