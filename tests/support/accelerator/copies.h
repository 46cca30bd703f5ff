// Copies, which run as late as they can, and the host's waits for the device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace sim {

using at::Tensor;

inline void (*on_synchronization)(const char* kind);
inline void (*finish_collective)(int64_t ticket);
inline bool (*may_mix_devices)();

inline bool on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}
inline int stream_of(const Tensor& tensor) { return current_streams[tensor.device().index()]; }

// Work on the CPU that no mode, profiler or autograd may see.
struct Hidden : c10::impl::ForceDispatchKeyGuard {
  Hidden() {
    c10::impl::PODLocalDispatchKeySet keys{};
    keys.set_excluded(c10::default_excluded_set |
                      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    c10::impl::_force_tls_local_dispatch_key_set(keys);
  }
};

// A CPU tensor over the same memory, which does not keep it allocated.
inline Tensor alias(const Tensor& tensor) {
  c10::DataPtr data(const_cast<void*>(tensor.storage().data()), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(),
                       true);
  auto result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  auto* impl = result.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  impl->_set_conj(tensor.is_conj());
  impl->_set_neg(tensor.is_neg());
  return result;
}

inline Access extent(const Tensor& tensor, Launch launch, bool writes) {
  int64_t last = 0;
  for (int d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  auto* begin = static_cast<const char*>(tensor.const_data_ptr());
  return {launch, begin, begin + (last + 1) * tensor.itemsize(), writes};
}

inline Block* touch(const Tensor& tensor, Launch launch, bool writes) {
  Block* block = tensor.numel() ? find_block(tensor.const_data_ptr()) : nullptr;
  if (block) block->access(extent(tensor, launch, writes));
  return block;
}

// For work that runs now: its stream first catches up, if a task has yet to use this memory.
inline void touch_now(const Tensor& tensor, Launch launch, bool writes) {
  Block* block = touch(tensor, launch, writes);
  if (block && block->queued) timeline.run_until(timeline.streams[launch.stream]);
}

inline void enqueue(Launch launch, std::vector<Block*> used, std::function<void()> work,
                    bool needs_peers = false) {
  for (Block* block : used) ++block->queued;
  auto run = [used, work] {
    Hidden hidden;
    work();
    for (Block* block : used) --block->queued;
  };
  timeline.tasks.push_back({launch, run, needs_peers});
  timeline.check();
}

// The host's side of an asynchronous copy. The host gets the values only once it knows that the
// copy is complete. Until then it must not change the source of a copy to the device.
struct Transfer {
  Access access;
  c10::Storage pinned;
  Tensor host, values;

  bool overlaps(const Transfer& other) const {
    return access.begin < other.access.end && other.access.begin < access.end;
  }
  void complete() {
    if (access.writes)
      host.copy_(values);
    else if (std::memcmp(access.begin, values.const_data_ptr(), values.nbytes()))
      timeline.report(c10::str("a race: the host changed pinned memory that ",
                               access.launch.describe(), " may still have been reading."));
  }
};

inline auto& transfers = *new std::list<std::shared_ptr<Transfer>>;

inline void complete_transfers(const std::function<bool(const Transfer&)>& is_due) {
  Hidden hidden;
  for (auto each = transfers.begin(); each != transfers.end();) {
    if (!is_due(**each)) {
      ++each;
      continue;
    }
    (*each)->complete();
    each = transfers.erase(each);
  }
}

// The host learns that everything up to `clock` is complete.
inline void observe(Clock clock) {
  timeline.run_until(clock);
  timeline.host.join(clock);
  complete_transfers([](auto& each) { return each.access.launch.is_before(timeline.host); });
  timeline.check();
}

inline void synchronize(const Clock& clock, const char* kind) {
  on_synchronization(kind);
  observe(clock);
}

inline bool is_pinned(const void* address) {
  Lock lock;
  Block* block = find_block(address);
  return block && block->stream < 0;
}

inline void copy_with_pinned(const Tensor& device, const Tensor& host, bool to_host) {
  Launch launch = timeline.launch(stream_of(device), to_host ? "a copy out" : "a copy in");
  touch(host, launch, to_host);
  auto ours = std::make_shared<Transfer>(
      Transfer{extent(host, launch, to_host), host.storage(), alias(host)});
  bool awaits_values = to_host;
  for (auto& other : transfers) awaits_values |= other->access.writes && other->overlaps(*ours);
  if (!awaits_values) ours->values = ours->host.clone();
  transfers.push_back(ours);
  Clock clock = timeline.streams[launch.stream];
  enqueue(launch, {touch(device, launch, !to_host)}, [=, memory = alias(device)] {
    if (to_host) {
      ours->values = memory.clone();
      return;
    }
    if (awaits_values) {
      complete_transfers([&](auto& other) {
        return &other != ours.get() && other.access.launch.is_before(clock) &&
               other.values.defined() && other.overlaps(*ours);
      });
      ours->values = ours->host.clone();
    }
    memory.copy_(ours->host);
  });
}

inline Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  Lock lock;
  Hidden hidden;
  from.expand(to.sizes());  // It throws now if the shapes differ.
  if (on_device(from) && on_device(to)) {
    Launch launch = timeline.launch(stream_of(to), "a copy");
    enqueue(launch, {touch(from, launch, false), touch(to, launch, true)},
            [source = alias(from), target = alias(to)] { target.copy_(source); });
    return to;
  }
  bool to_host = on_device(from);
  const Tensor &device = to_host ? from : to, &host = to_host ? to : from;
  // Torch stages a strided host tensor in pageable memory.
  if (non_blocking && is_pinned(host.const_data_ptr()) && host.is_non_overlapping_and_dense()) {
    copy_with_pinned(device, host, to_host);
    return to;
  }
  Launch launch = timeline.launch(stream_of(device), "a blocking copy");
  // CUDA's driver takes a copy of a small pageable source, and returns.
  if (to_host || !non_blocking || host.nbytes() > 64 << 10)
    synchronize(timeline.streams[launch.stream], to_host ? "copy to host" : "copy to device");
  touch_now(from, launch, false);
  touch_now(to, launch, true);
  timeline.check();
  alias(to).copy_(alias(from));
  return to;
}

// The collective library's access to the device. The host learns nothing from either.

inline Tensor send(const Tensor& tensor) {
  Lock lock;
  Hidden hidden;
  touch_now(tensor, timeline.launch(stream_of(tensor), "a collective"), false);
  timeline.check();
  return alias(tensor).clone();
}

inline void receive(const Tensor& tensor, const Tensor& values, int64_t ticket) {
  Lock lock;
  Launch launch = timeline.launch(stream_of(tensor), "a collective");
  std::vector<Block*> used;
  if (Block* block = touch(tensor, launch, true)) used.push_back(block);
  auto deliver = [ticket, source = values, target = alias(tensor)] {
    finish_collective(ticket);
    target.copy_(source);
  };
  enqueue(launch, used, deliver, true);
}

}  // namespace sim
