// Stores and reads the sparse gradients of many tables, with no Python object and no operator call for each.
// The stable C interface has no sparse tensors, so this alone is compiled against torch's own headers.
#include <ATen/SparseTensorImpl.h>
#include <torch/csrc/autograd/function.h>

namespace {

namespace autograd = torch::autograd;

at::Tensor& tensor_at(jf::Call& call, int64_t place) { return *static_cast<at::Tensor*>(call.handle(place)); }

struct Accumulator : autograd::Node {
  static std::mutex& lock_of(Node& node) { return node.*&Accumulator::mutex_; }
};

bool is_hooked(const at::Tensor& leaf, autograd::Node& accumulator) {
  return !autograd::impl::hooks(leaf).empty() || autograd::impl::post_acc_grad_hooks(leaf) ||
         !accumulator.pre_hooks().empty() || !accumulator.post_hooks().empty() || !accumulator.retains_grad_hooks().empty();
}

at::Tensor matrix_in(const at::Tensor& memory, caffe2::TypeMeta type, int64_t rows, int64_t columns, int64_t byte) {
  auto matrix = c10::make_intrusive<c10::TensorImpl>(c10::Storage(memory.storage()), memory.key_set(), type);
  matrix->set_sizes_contiguous({rows, columns});
  matrix->set_storage_offset((memory.storage_offset() + byte) / int64_t(type.itemsize()));
  return at::Tensor(std::move(matrix));
}

bool store(at::Tensor& table, const at::Tensor& memory, const Touched& touched) {
  if (!table.is_leaf() || !table.requires_grad() || table.key_set().has(c10::DispatchKey::Python)) return false;
  if (table.dim() != 2 || table.size(1) != touched.width || int64_t(table.scalar_type()) != touched.dtype) return false;
  const auto accumulator = autograd::impl::try_get_grad_accumulator(table);
  if (!accumulator || is_hooked(table, *accumulator)) return false;
  const std::lock_guard<std::mutex> lock(Accumulator::lock_of(*accumulator));
  if (table.grad().defined()) return false;
  auto gradient = c10::make_intrusive<at::SparseTensorImpl>(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), table.dtype());
  gradient->raw_resize_(1, 1, table.sizes());
  gradient->set_indices_and_values_unsafe(matrix_in(memory, caffe2::TypeMeta::Make<int64_t>(), 1, touched.count, touched.numbers),
                                          matrix_in(memory, table.dtype(), touched.count, touched.width, touched.values));
  table.mutable_grad() = at::Tensor(std::move(gradient));
  return true;
}

bool describe(const at::Tensor& matrix, Operand& operand) {
  if (matrix.dim() != 2 || !matrix.is_cpu() || !matrix.is_contiguous() || matrix.is_neg()) return false;
  operand = {int64_t(matrix.const_data_ptr()), matrix.size(0), matrix.size(1), matrix.stride(0), int64_t(matrix.scalar_type()), 2};
  return true;
}

}  // namespace

// The tensors are a block of memory and then the tables. The words are the address and the number of the gradients.
// Where all that autograd would do with one is to make it `.grad`, this does that, and sets its count to -1.
extern "C" int store_gradients(jf::Call& call) try {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  if (!wanted || !wanted->empty() || at::GradMode::is_enabled() || c10::InferenceMode::is_enabled()) return 0;
  if (autograd::AnomalyMode::is_enabled()) return 0;
  for (Touched *touched = call.word<Touched*>(0), *end = touched + call.words()[1]; touched < end; ++touched)
    if (store(tensor_at(call, 1 + touched->table), tensor_at(call, 0), *touched)) touched->count = -1;
  return 0;
} catch (const std::exception&) {
  return 1;
}

// The word is the address of an `Operand` for each gradient's values, and then of one for each one's row numbers.
// Returns 1 unless all are sparse on the CPU, with contiguous rows.
extern "C" int describe_gradients(jf::Call& call) try {
  Operand* const operands = call.word<Operand*>(0);
  for (int64_t k = 0; k < call.tensor_count; ++k) {
    const at::Tensor& gradient = tensor_at(call, k);
    if (!gradient.is_sparse() || gradient.is_neg() || gradient.key_set().has(c10::DispatchKey::Python)) return 1;
    const auto* parts = static_cast<const at::SparseTensorImpl*>(gradient.unsafeGetTensorImpl());
    if (!describe(parts->values(), operands[k]) || !describe(parts->indices(), operands[call.tensor_count + k])) return 1;
  }
  return 0;
} catch (const std::exception&) {
  return 1;
}
