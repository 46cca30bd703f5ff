// Registers the device with torch as its PrivateUse1 backend. Python loads it with ctypes.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/histc.h>
#include <torch/library.h>

#include "operators.h"

namespace sim {
namespace {

c10::Stream as_stream(c10::Device device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, device, id);
}

c10::Device resolved(c10::Device device) {
  return device.has_index() ? device : c10::Device(kType, current_device);
}

// Work is never complete by chance when it is first asked for. Polling does complete it.
bool poll(const Clock& clock) {
  static int polls = 0;
  if (!timeline.host.covers(clock) && ++polls % 16 == 0) observe(clock);
  return timeline.host.covers(clock);
}

Clock everything() {
  Clock all;
  for (const Clock& clock : timeline.streams) all.join(clock);
  return all;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return c10::Device(kType, current_device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = resolved(device).index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(resolved(device).index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return as_stream(resolved(device), current_streams[resolved(device).index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return as_stream(resolved(device), resolved(device).index());
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static int made = 0;
    if (is_basic) return getDefaultStream(device);
    return as_stream(resolved(device), kMaxDevices + made++ % (kStreams - kMaxDevices));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    Lock lock;
    return poll(timeline.streams[stream.id()]);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Lock lock;
    synchronize(timeline.streams[stream.id()], "stream");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Lock lock;
    synchronize(everything(), "device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_memory.recordStream(data, stream);
  }

  // An event is a clock.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = timeline.streams[stream.id()];
  }
  void block(void* event, const c10::Stream& stream) const override {
    Lock lock;
    if (event) timeline.streams[stream.id()].join(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    Lock lock;
    return !event || poll(*static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock;
    if (event) synchronize(*static_cast<Clock*>(event), "event");
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? current_device : index);
  }
};

template <c10::KernelFunction::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

torch::Library& implementations(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

bool can_assign_data(const Tensor& to, const Tensor& from) {
  return to.layout() == from.layout() && !to.is_meta() && !from.is_meta() &&
         to.key_set().has(c10::DispatchKey::Python) == from.key_set().has(c10::DispatchKey::Python);
}

// CUDA's kernel takes integers, which Transformers relies on.
Tensor histc(const Tensor& values, int64_t bins, const c10::Scalar& low, const c10::Scalar& high) {
  Tensor wide = values.is_floating_point() ? values : values.to(c10::kFloat);
  Tensor counts = wide.new_empty({bins});
  return at::histc_outf(wide, bins, low, high, counts).to(values.scalar_type());
}

void register_operators() {
  auto& aten = implementations("aten", c10::DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  aten.impl("_copy_from", copy).impl("record_stream", record_stream).impl("histc", histc);
  for (auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    implementations("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  for (const char* name : {"convolution", "convolution_backward"})
    aten.impl(name, boxed<run_kernel>());
  // Every operator with a CPU kernel, since a decomposition would round differently.
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.name.rfind("aten::", 0) ||
        !op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
      continue;
    const auto& results = op->schema().returns();
    bool is_view =
        !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    bool is_metadata = is_view || name.name == "aten::set_" || name.name == "aten::resize_" ||
                       name.name == "aten::is_set_to";
    aten.impl(c10::toString(name).c_str(),
              is_metadata ? boxed<run_on_metadata>() : boxed<run_kernel>());
  }
  implementations("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  auto* ours = new torch::Library(torch::Library::DEF, "sim", std::nullopt, __FILE__, __LINE__);
  ours->def("send", send).def("receive", receive);
  ours->def("generator", [](int64_t index) -> at::Generator { return default_generator(index); });
}

}  // namespace

extern "C" {

void install(int devices, bool basic, unsigned seed, size_t capacity,
             void (*synchronized)(const char*), void (*finish)(int64_t), bool (*may_mix)()) {
  device_count = devices, is_basic = basic, device_memory.capacity = capacity;
  on_synchronization = synchronized, finish_collective = finish, may_mix_devices = may_mix;
  timeline.random.seed(seed);
  c10::SetAllocator(kType, &device_memory);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
}

// `parameter.data = ...` then moves a parameter to the device or back, as with CUDA.
void allow_assigning_data() {
  implementations("aten", c10::DispatchKey::PrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_assign_data);
}

void report(const char* fault) {
  Lock lock;
  timeline.report(fault);
}

const char* fault() { return timeline.fault.c_str(); }

int64_t peak_pinned_bytes() { return pinned_memory.allocated.peak; }
}
}  // namespace sim
