// Checks the tensors of a grouped lookup, makes its results, and says where each feature's part of them lies.
#include "rows.h"

#include <memory>

inline bool is_integers(const jf::Tensor& tensor, int64_t most_dims) {
  return (tensor.dtype == Format_int32 || tensor.dtype == Format_int64) && 1 <= tensor.rank && tensor.rank <= most_dims;
}

inline bool has_whole_rows(const jf::Tensor& tensor) {
  return tensor.rank == 1 || tensor.strides[1] == 1 || tensor.sizes[1] == 1 || !tensor.elements();
}

inline bool is_table_of(const Feature& feature, const jf::Tensor& table) {
  const int64_t format = feature.format, width = feature.width;
  const int64_t stored = format == Format_uint8 ? width + 8 : format == Format_uint4 ? (width + 1) / 2 + 4 : width;
  return table.rank == 2 && table.sizes[1] == stored && has_whole_rows(table) &&
         table.dtype == (format == Format_uint4 ? Format_uint8 : format);
}

inline bool are_offsets_of(const Feature& feature, const jf::Tensor& offsets) {
  if (feature.key < 0) return is_integers(offsets, 1);
  return offsets.dtype == Format_int64 && offsets.rank == 2 && feature.key < offsets.sizes[0] && has_whole_rows(offsets);
}

inline bool are_factors_of(const Feature& feature, const jf::Tensor& factors, const jf::Tensor& ids) {
  const bool is_alike = factors.rank == ids.rank && factors.sizes[0] == ids.sizes[0] && factors.elements() == ids.elements();
  return is_alike && (feature.weighting == Weighting_mask    ? factors.dtype == Format_bool
                      : feature.weighting == Weighting_order ? is_integers(factors, 2)
                                                             : true);
}

class Group {
 public:
  const Feature* const features;
  const int64_t count;
  const std::unique_ptr<Operand[]> operands;
  const std::unique_ptr<Place[]> places;

  // The call's words are the features. If it has room for one more result than they make, that is for the winners.
  explicit Group(jf::Call& call)
      : features(reinterpret_cast<const Feature*>(call.words())),
        count(call.word_count * sizeof(int64_t) / sizeof(Feature)),
        operands(new Operand[call.tensor_count]),
        places(new Place[count]()),
        call_(call),
        tensors_(new jf::Tensor[call.tensor_count]),
        slots_(new jf::Handle[call.tensor_count]()),
        copies_{call.torch, slots_.get(), call.tensor_count} {}

  int prepare() {
    // The address lies in another object than the rest. In a short loop of its own, the cache misses overlap.
    for (int64_t k = 0; k < call_.tensor_count; ++k) call_.torch->get_data_ptr(call_.handle(k), &tensors_[k].data);
    for (int64_t k = 0; k < call_.tensor_count; ++k) {
      tensors_[k] = call_.describe(call_.handle(k));
      if (tensors_[k].rank < 1 || tensors_[k].rank > 2 || tensors_[k].device_type != jf::kCpu) return jf::kBadArgument;
    }
    for (int64_t f = 0; f < count; ++f) {
      if (const int status = take_inputs(features[f], places[f])) return status;
    }
    for (int64_t k = 0; k < call_.tensor_count; ++k) {
      const jf::Tensor& of = tensors_[k];
      operands[k] = {int64_t(of.data), of.sizes[0], of.rank == 2 ? of.sizes[1] : 1, of.strides[0], of.dtype, 0};
    }
    int64_t results = 0;
    for (int64_t first = 0, stop = 0; first < count; first = stop) {
      while (stop < count && features[stop].result == features[first].result) ++stop;
      if (const int status = make_result(results++, first, stop)) return status;
    }
    return results < call_.result_count ? make_winners(results) : 0;
  }

 private:
  int take_inputs(const Feature& feature, Place& place) {
    if (greater(greater(feature.table, feature.ids), greater(feature.offsets, feature.factors)) >= call_.tensor_count)
      return jf::kBadArgument;
    const jf::Tensor& ids = tensors_[feature.ids];
    const bool has_offsets = feature.offsets >= 0, has_factors = feature.factors >= 0;
    const jf::Tensor& counted = tensors_[has_offsets ? feature.offsets : feature.ids];
    place.bags = has_offsets ? counted.sizes[counted.rank - 1] - feature.closed : counted.sizes[0];
    if (!is_table_of(feature, tensors_[feature.table]) || !is_integers(ids, has_offsets ? 1 : 2) || place.bags < 0 ||
        (has_offsets && !are_offsets_of(feature, counted)) ||
        (has_factors && !are_factors_of(feature, tensors_[feature.factors], ids)))
      return jf::kBadArgument;
    const int32_t real = sizeof(Real) == sizeof(double) ? Format_float64 : Format_float32;
    const bool is_scale = feature.weighting == Weighting_scale;
    const bool is_ready = make_flat(feature.ids, ids.dtype) &&
                          (!has_factors || make_flat(feature.factors, is_scale ? real : tensors_[feature.factors].dtype));
    return is_ready ? 0 : jf::kOutOfMemory;
  }

  // Kernels read a matrix of ids or factors as if it were flat.
  bool make_flat(int64_t k, int32_t dtype) {
    jf::Tensor& tensor = tensors_[k];
    const bool is_flat = tensor.rank == 1 || (has_whole_rows(tensor) && tensor.strides[0] == tensor.sizes[1]);
    if (!is_flat || tensor.dtype != dtype) tensor = call_.make_copy(slots_[k], k, dtype, tensor.rank - 1);
    return tensor.rank > 0;
  }

  int make_result(int64_t result, int64_t first, int64_t stop) {
    const bool is_stacked = features[first].stacked;
    const int64_t format = features[first].result_format;
    const int64_t element = format == Format_float64 ? 8 : format == Format_float32 ? 4 : 2;
    int64_t width = 0, elements = 0;
    for (int64_t f = first; f < stop; ++f) {
      if (!is_stacked && places[f].bags != places[first].bags) return jf::kBadArgument;
      places[f].address = (is_stacked ? elements : width) * element;
      width += features[f].width, elements += places[f].bags * features[f].width;
    }
    if (result >= call_.result_count) return jf::kBadArgument;
    const jf::Tensor made = is_stacked ? call_.make_result(result, format, {elements})
                                       : call_.make_result(result, format, {places[first].bags, width});
    for (int64_t f = first; f < stop; ++f) {
      places[f].address += int64_t(made.data);
      places[f].stride = (is_stacked ? features[f].width : width) * element;
    }
    return made.rank < 0 ? jf::kOutOfMemory : 0;
  }

  int make_winners(int64_t result) {
    const auto size = [&](int64_t f) { return features[f].mode == Mode_max ? places[f].bags * features[f].width : 0; };
    int64_t elements = 0;
    for (int64_t f = 0; f < count; ++f) elements += size(f);
    const jf::Tensor made = call_.make_result(result, Format_int32, {elements});
    for (int64_t f = 0, next = int64_t(made.data); f < count; next += size(f++) * sizeof(int32_t))
      places[f].winners = size(f) ? next : 0;
    return made.rank < 0 ? jf::kOutOfMemory : 0;
  }

  jf::Call& call_;
  const std::unique_ptr<jf::Tensor[]> tensors_;
  const std::unique_ptr<jf::Handle[]> slots_;
  const jf::Temporaries copies_;
};
