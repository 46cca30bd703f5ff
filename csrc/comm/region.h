// A region is one symmetric allocation: a segment that holds every rank's tensor, and the signals
// between the ranks. A collective whose tensors all lie in one region reads them without staging.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "platform/segment.h"
#include "shm/membership.h"

namespace shoal {

class Region {
 public:
  static constexpr int kChannels = 16;

  // Where an address lies. The id is 0 outside all regions.
  struct Location {
    std::uint64_t id = 0;
    std::byte* base = nullptr;
  };

  // The signal counters lie at the start of the segment.
  static std::size_t signal_bytes(int size) { return sizeof(Counters) * size * size; }
  static Location locate(const std::byte* address);

  // All ranks give the same `id`, which is not 0.
  Region(Segment& segment, Membership& membership, std::uint64_t id);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return segment_.data(); }
  std::size_t size() const { return segment_.size(); }

  // Signals are counted. Each wait consumes one, and sees all that the peer wrote before it.
  void signal(int peer, int channel);
  void wait_signal(int peer, int channel, double timeout);

 private:
  struct alignas(kCacheLine) Counters {
    std::atomic<std::uint64_t> sent[kChannels];
  };

  std::atomic<std::uint64_t>& counter(int sender, int receiver, int channel) const;

  Segment& segment_;
  Membership& membership_;
  std::uint64_t id_;
  std::vector<std::atomic<std::uint64_t>> consumed_;
};

}  // namespace shoal
