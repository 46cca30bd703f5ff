// Runs torch's CPU kernels on the device's memory, under CUDA's rules.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "copies.h"

namespace sim {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

inline bool is_basic = false;  // Like MPS: one stream, no float64 and no record_stream.
inline int device_count = 0;

struct Generator final : c10::GeneratorImpl {
  at::Generator cpu = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kType, index}, kDeviceKeys) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { cpu.set_offset(offset); }
  uint64_t get_offset() const override { return cpu.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    cpu.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->cpu = cpu.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto* generators = new at::Generator[kMaxDevices];
  Lock lock;
  index = index < 0 ? current_device : index;
  if (!generators[index].defined()) generators[index] = at::make_generator<Generator>(index);
  return generators[index];
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                            std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                            std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK_TYPE(!is_basic || dtype != c10::kDouble, "This device does not support float64.");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

inline Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                    std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                    std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  Tensor shape = at::detail::empty_meta(sizes, c10::kByte, format);
  return empty_strided(sizes, shape.strides(), dtype, layout, device, pinned);
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_basic, "This device has no record_stream.");
  device_memory.recordStream(tensor.storage().data_ptr(), stream);
}

// For views, `set_` and `resize_`, whose CPU kernels serve any device.
inline void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Lock lock;
  Tensor self = (stack->end() - op.schema().arguments().size())->toTensor();
  c10::DeviceGuard guard(self.device());
  if (op.schema().name() == "aten::resize_" && self.numel())  // It may copy the values.
    touch_now(self, timeline.launch(stream_of(self), "aten::resize_"), false);
  op.redispatchBoxed(kCpuKeys, stack);
}

inline c10::IValue map_tensors(const c10::IValue& value,
                               const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// Whether CUDA's kernel reads a value on the host.
inline bool reads_on_host(const c10::OperatorHandle& op,
                          const std::vector<c10::IValue>& arguments) {
  const std::string& name = op.schema().name();
  if (arguments.size() > 1 && arguments[1].isOptionalTensorList()) {
    bool has_mask = false, has_host_index = false;
    map_tensors(arguments[1], [&](const Tensor& index) {
      has_mask |= index.scalar_type() == c10::kBool;
      has_host_index |= index.is_cpu() && index.dim();
      return index;
    });
    bool is_fill = name != "aten::index" && arguments[2].toTensor().is_cpu();
    return has_host_index || (has_mask && !is_fill);
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Gives the kernel the device's generator. Returns it if the kernel takes none, and needs one.
inline std::optional<at::Generator> pass_generator(const c10::OperatorHandle& op,
                                                   c10::Device device, c10::IValue* arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return {};
  auto position = op.schema().argumentIndexWithName("generator");
  bool is_given = position && !arguments[*position].isNone();
  auto chosen = is_given ? arguments[*position].toGenerator() : default_generator(device.index());
  TORCH_CHECK(chosen.device().type() == kType, "Expected a '", device.type(),
              "' device type for generator but found '", chosen.device().type(), "'");
  at::Generator cpu = chosen.get<Generator>()->cpu;
  if (!position) return cpu;
  arguments[*position] = cpu;
  return {};
}

struct LentGenerator {
  std::optional<at::Generator> lent;

  explicit LentGenerator(std::optional<at::Generator> generator) : lent(generator) { swap(); }
  ~LentGenerator() { swap(); }
  void swap() {
    if (!lent) return;
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(lent->get_state());
    lent->set_state(state);
  }
};

inline void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Lock lock;
  Hidden hidden;
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const std::vector<c10::IValue> arguments(stack->begin() + first, stack->end());
  std::optional<c10::Device> device;
  for (const auto& argument : arguments) {
    if (argument.isDevice() && !device) device = {kType, c10::DeviceIndex(current_device)};
    map_tensors(argument, [&](const Tensor& tensor) {
      if (on_device(tensor) && !device) device = tensor.device();
      return tensor;
    });
  }
  c10::DeviceGuard guard(device.value());
  Launch launch = timeline.launch(current_streams[device->index()], schema.name().c_str());
  if (reads_on_host(op, arguments)) synchronize(timeline.streams[launch.stream], launch.name);

  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < count; ++i) {
    const auto* aliasing = schema.arguments()[i].alias_info();
    bool writes = aliasing && aliasing->isWrite(), is_index = arguments[i].isOptionalTensorList();
    (*stack)[first + i] = map_tensors(arguments[i], [&](const Tensor& tensor) {
      if (tensor.is_cpu() && !writes && (is_index || !tensor.dim())) return tensor;
      if (tensor.is_cpu() && may_mix_devices()) return tensor;
      TORCH_CHECK(tensor.device() == *device,
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  *device, " and ", tensor.device(), "! (in ", schema.name(), ")");
      touch_now(tensor, launch, writes);
      if (!writes) return alias(tensor);
      return written.emplace_back(tensor, alias(tensor)).second;
    });
    if (arguments[i].isDevice()) (*stack)[first + i] = c10::Device(c10::kCPU);
  }
  timeline.check();
  {
    LentGenerator generator(pass_generator(op, *device, stack->data() + first));
    op.redispatchBoxed(kCpuKeys, stack);
  }

  auto store = [&](const Tensor& tensor, const Tensor& values) {
    touch_now(tensor, launch, true);
    alias(tensor).copy_(values);
    return tensor;
  };
  for (auto& [tensor, cpu] : written) {
    if (cpu.sizes() == tensor.sizes() && cpu.const_data_ptr() == tensor.const_data_ptr()) continue;
    Tensor values = cpu.clone();
    store(tensor.resize_(values.sizes()), values);
  }
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, cpu] : written)
        if (cpu.is_same(result)) return tensor;
      for (const auto& argument : arguments)
        if (argument.isTensor() && argument.toTensor().is_same(result)) return result;
      Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      return store(
          empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {}),
          dense);
    });
  }
  timeline.check();
}

}  // namespace sim
