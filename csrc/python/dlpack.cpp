#include "python/dlpack.h"

#include <nanobind/ndarray.h>

#include <memory>
#include <stdexcept>

#include "platform/allocator.h"

namespace shoal {
namespace {

using nb::dlpack::dltensor;
using nb::dlpack::dtype_code;

constexpr std::size_t kMostDimensions = 4;

// These two have the layouts of DLPack 1.3's DLManagedTensorVersioned and DLPackExchangeAPI.
struct ManagedTensor {
  std::uint32_t major = 1, minor = 3;
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  std::uint64_t flags = 0;
  dltensor tensor;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  const ExchangeApi* older;
  void *allocate, *to_managed;
  int (*from_managed)(ManagedTensor* tensor, PyObject** result);
  int (*describe)(PyObject* tensor, dltensor* result);
};

struct Block : ManagedTensor {
  std::int64_t shape[kMostDimensions], strides[kMostDimensions];
  std::size_t size;

  ~Block() {
    if (tensor.data) free_block(static_cast<std::byte*>(tensor.data), size);
  }
};

const ExchangeApi& api_of(nb::handle tensor) {
  static const ExchangeApi* api = nullptr;  // The GIL guards it.
  if (api) return *api;
  const nb::object capsule = tensor.attr("__dlpack_c_exchange_api__");
  auto* found =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!found) throw nb::python_error();
  while (found && found->major != 1) found = found->older;
  if (!found) throw std::runtime_error("This torch has dropped DLPack 1, which Shoal needs.");
  return *(api = found);
}

dltensor describe(nb::handle tensor) {
  dltensor result;
  if (api_of(tensor).describe(tensor.ptr(), &result) != 0) throw nb::python_error();
  return result;
}

Dtype dtype_of(nb::dlpack::dtype dtype) {
  if (dtype.code == static_cast<std::uint8_t>(dtype_code::Bfloat)) return Dtype::kBfloat16;
  return dtype.bits == 16 ? Dtype::kFloat16 : Dtype::kFloat32;
}

}  // namespace

layers::View view_of(nb::handle tensor) {
  if (tensor.is_none()) return {};
  const dltensor from = describe(tensor);
  if (from.ndim > int{kMostDimensions}) throw std::length_error("too many dimensions");
  layers::View view{static_cast<std::byte*>(from.data) + from.byte_offset, dtype_of(from.dtype)};
  bool is_empty = false;
  for (int i = 0; i < from.ndim; ++i) {
    view.size[i] = from.shape[i];
    view.stride[i] = from.strides[i] * (from.dtype.bits / 8);
    is_empty |= from.shape[i] == 0;
  }
  if (from.device.device_type != nb::device::cpu::value || (!from.data && !is_empty)) {
    throw std::invalid_argument("A kernel got a tensor whose values are not in the host's memory.");
  }
  return view;
}

nb::object empty_tensor(nb::handle like, const nb::tuple& shape) {
  if (shape.size() > kMostDimensions) throw std::length_error("too many dimensions");
  auto block = std::make_unique<Block>();
  const dltensor model = describe(like);
  const auto rank = static_cast<std::int32_t>(shape.size());
  std::int64_t count = 1;
  for (int i = rank - 1; i >= 0; --i) {
    block->shape[i] = nb::cast<std::int64_t>(shape[i]);
    block->strides[i] = count;
    count *= block->shape[i];
  }
  block->size = count * (model.dtype.bits / 8);
  block->tensor = {
      allocate_block(block->size), model.device, rank, model.dtype, block->shape, block->strides};
  block->deleter = [](ManagedTensor* self) { delete static_cast<Block*>(self); };
  PyObject* result = nullptr;
  if (api_of(like).from_managed(block.release(), &result) != 0) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace shoal
