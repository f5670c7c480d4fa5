// Reads the address and layout of many tensors in one call, into the `Operand`s at the address in its one word.

extern "C" int describe(jf::Call& call) {
  Operand* const operands = call.word<Operand*>(0);
  // The address lies in another object than the rest. In a short loop of its own, the cache misses overlap.
  for (int64_t k = 0; k < call.tensor_count; ++k)
    call.torch->get_data_ptr(call.handle(k), reinterpret_cast<void**>(&operands[k].address));
  for (int64_t k = 0; k < call.tensor_count; ++k) {
    const jf::Tensor tensor = call.describe(call.handle(k));
    int32_t device_index;
    operands[k] = {0, 0, 0, 0, 0, -1};
    if (tensor.rank < 1 || tensor.rank > 2 || call.torch->get_device_index(call.handle(k), &device_index)) continue;
    const int64_t inner = tensor.rank == 2 ? tensor.sizes[1] : 1;
    const bool readable = !tensor.elements() || inner == 1 || tensor.strides[1] == 1;
    const int64_t form = tensor.rank + 4 * (tensor.device_type + 256 * (device_index + 1));
    operands[k] = {int64_t(tensor.data), tensor.sizes[0], inner, tensor.strides[0], tensor.dtype, readable ? form : -1};
  }
  return 0;
}
