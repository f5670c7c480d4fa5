// Lays contiguous tensors of one type end to end, in a new vector. Fails for any others.
#include <cstring>
#include <memory>

extern "C" int join(jf::Call& call) {
  const std::unique_ptr<jf::Tensor[]> parts(new jf::Tensor[call.tensor_count]);
  int64_t elements = 0;
  for (int64_t k = 0; k < call.tensor_count; ++k) {
    parts[k] = call.describe(call.handle(k));
    if (!parts[k].can_be_copied() || parts[k].dtype != parts[0].dtype) return jf::kBadArgument;
    elements += parts[k].elements();
  }
  const jf::Tensor whole = call.make_result(0, parts[0].dtype, {elements});
  if (whole.rank < 0) return jf::kOutOfMemory;
  char* next = static_cast<char*>(whole.data);
  for (int64_t k = 0; k < call.tensor_count; next += parts[k++].bytes()) {
    if (parts[k].bytes()) std::memcpy(next, parts[k].data, parts[k].bytes());
  }
  return 0;
}
