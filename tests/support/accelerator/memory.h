// The device's memory and pinned memory, and the detection of races on them.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "streams.h"

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;

struct Access {
  Launch launch;
  const char *begin, *end;
  bool writes;
};

struct Block {
  char* data;
  size_t size;
  int stream;                    // The one whose pool it belongs to, or -1 if it is pinned.
  int queued = 0;                // The tasks that will use it.
  std::set<int> recorded;        // By record_stream.
  Clock reusable;                // Once it is freed: when those streams have finished with it.
  std::vector<Access> accesses;  // Those that the host does not know to be complete.

  void access(const Access& ours) {
    const Clock& clock = timeline.streams[ours.launch.stream];
    size_t kept = 0;
    for (const Access& theirs : accesses) {
      bool is_ordered = theirs.launch.is_before(clock);
      if (!is_ordered && (ours.writes || theirs.writes) && ours.begin < theirs.end &&
          theirs.begin < ours.end)
        timeline.report(c10::str(
            "a race: ", ours.launch.describe(), ours.writes ? " writes" : " reads", " memory that ",
            theirs.launch.describe(), " may still be ", theirs.writes ? "writing." : "reading."));
      bool is_implied = is_ordered && ours.begin <= theirs.begin && theirs.end <= ours.end &&
                        (ours.writes || !theirs.writes);
      if (!is_implied && !theirs.launch.is_before(timeline.host)) accesses[kept++] = theirs;
    }
    accesses.resize(kept);
    accesses.push_back(ours);
  }
};

inline auto& blocks = *new std::map<const char*, Block*>;

inline Block* find_block(const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return address < block->data + block->size ? block : nullptr;
}

inline Block* new_block(size_t size, int stream) {
  auto* block = new Block{static_cast<char*>(std::aligned_alloc(512, size)), size, stream};
  std::memset(block->data, 0xff, size);  // NaN, in every floating-point type.
  return blocks[block->data] = block;
}

inline size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

// As in torch's caching allocator, a freed block is at once reused by the stream that allocated it.
struct DeviceMemory final : c10::DeviceAllocator {
  std::map<std::pair<int, size_t>, std::vector<Block*>> pools;
  std::list<Block*> held;  // Freed, and waiting for the streams that were recorded.
  c10::CachingAllocator::Stat allocated;
  size_t capacity = 0;

  c10::DataPtr allocate(size_t size) override {
    c10::Device device(kType, current_device);
    if (!size) return {nullptr, device};
    Lock lock;
    size = rounded(size);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated.current + size <= capacity,
                     "The simulated accelerator is out of memory.");
    for (auto each = held.begin(); each != held.end();) {
      if (!timeline.host.covers((*each)->reusable)) {
        ++each;
        continue;
      }
      pools[{(*each)->stream, (*each)->size}].push_back(*each);
      each = held.erase(each);
    }
    int stream = current_streams[current_device];
    auto& pool = pools[{stream, size}];
    if (pool.empty()) pool.push_back(new_block(size, stream));
    Block* block = pool.back();
    pool.pop_back();
    allocated.increase(size);
    return {block->data, block, &release, device};
  }

  void free(Block* block) {
    allocated.decrease(block->size);
    for (const Access& access : block->accesses) {
      const Launch& launch = access.launch;
      if (!block->recorded.count(launch.stream) && !launch.is_before(timeline.host) &&
          !launch.is_before(timeline.streams[block->stream]))
        timeline.report(c10::str("a race: memory was freed for reuse by stream ", block->stream,
                                 ", while ", launch.describe(), " may still be using it."));
    }
    for (int stream : block->recorded) block->reusable.join(timeline.streams[stream]);
    if (block->recorded.empty())
      pools[{block->stream, block->size}].push_back(block);
    else
      held.push_back(block);
    block->recorded.clear();
  }

  static void release(void* block);

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock;
    // Like CUDA's, it ignores a storage that it did not allocate, such as a slice of another.
    if (pointer.get_deleter() != &release) return;
    auto* block = static_cast<Block*>(pointer.get_context());
    if (stream.id() != block->stream) block->recorded.insert(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = allocated;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {capacity - allocated.current, capacity};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "Not simulated"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override { allocated.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { allocated.reset_peak(); }
};

inline DeviceMemory& device_memory = *new DeviceMemory;

inline void DeviceMemory::release(void* block) {
  Lock lock;
  device_memory.free(static_cast<Block*>(block));
}

// A copy in flight keeps its pinned storage alive, which is what torch's pool comes to.
struct PinnedMemory final : c10::Allocator {
  c10::CachingAllocator::Stat allocated;

  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::kCPU};
    Lock lock;
    Block* block = new_block(rounded(size), -1);
    allocated.increase(block->size);
    return {block->data, block, &release, c10::kCPU};
  }
  static void release(void* block);
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline void PinnedMemory::release(void* context) {
  Lock lock;
  auto* block = static_cast<Block*>(context);
  pinned_memory.allocated.decrease(block->size);
  blocks.erase(block->data);
  std::free(block->data);
  delete block;
}

}  // namespace sim
