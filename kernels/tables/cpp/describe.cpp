// Reads the address and layout of many tensors in one call, through torch's stable C interface.

using Handle = const void*;

struct Getters {
  int32_t (*data)(Handle, void**);
  int32_t (*dim)(Handle, int64_t*);
  int32_t (*sizes)(Handle, int64_t**);
  int32_t (*strides)(Handle, int64_t**);
  int32_t (*dtype)(Handle, int32_t*);
  int32_t (*device_type)(Handle, int32_t*);
  int32_t (*device_index)(Handle, int32_t*);
};

// A handle is the address of a pointer to the tensor's implementation.
extern "C" void describe(const Getters* get, const void* const* tensors, int64_t count, Operand* operands) {
  // The address lies in another object than the rest. In a short loop of its own, the cache misses overlap.
  for (int64_t k = 0; k < count; ++k) {
    void* data;
    operands[k] = {get->data(tensors + k, &data) ? 0 : int64_t(data), 0, 0, 0, 0, -1};
  }
  for (int64_t k = 0; k < count; ++k) {
    const Handle tensor = tensors + k;
    const int64_t data = operands[k].address;
    int64_t dim, *sizes, *strides;
    int32_t dtype, device_type, device_index;
    operands[k].address = 0;
    if (get->dim(tensor, &dim) || dim < 1 || dim > 2 || get->sizes(tensor, &sizes) || get->strides(tensor, &strides) ||
        get->dtype(tensor, &dtype) || get->device_type(tensor, &device_type) || get->device_index(tensor, &device_index))
      continue;
    const int64_t inner = dim == 2 ? sizes[1] : 1;
    const bool readable = sizes[0] * inner == 0 || (data && (inner == 1 || strides[1] == 1));
    const int64_t form = dim + 4 * (device_type + 256 * (device_index + 1));
    operands[k] = {data, sizes[0], inner, strides[0], dtype, readable ? form : -1};
  }
}
