#include "comm/region.h"

#include <map>
#include <mutex>
#include <stdexcept>

namespace shoal {
namespace {

struct Registry {
  std::mutex mutex;
  std::multimap<const std::byte*, const Region*> by_end;
  std::atomic<bool> used{false};
};

// Never destroyed, since a region may outlive the statics.
Registry& registry = *new Registry;

}  // namespace

Region::Location Region::locate(const std::byte* address) {
  if (!registry.used) return {};
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.by_end.upper_bound(address);
  if (found == registry.by_end.end() || address < found->second->data()) return {};
  return {found->second->id_, found->second->data()};
}

Region::Region(Segment& segment, Membership& membership, std::uint64_t id)
    : segment_(segment),
      membership_(membership),
      id_(id),
      consumed_(membership.size() * kChannels) {
  if (segment.size() < signal_bytes(membership.size())) {
    throw std::invalid_argument("the segment is too small");
  }
  const std::lock_guard lock(registry.mutex);
  registry.by_end.emplace(segment.data() + segment.size(), this);
  registry.used = true;
}

Region::~Region() {
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.by_end, [&](const auto& entry) { return entry.second == this; });
}

std::atomic<std::uint64_t>& Region::counter(int sender, int receiver, int channel) const {
  return reinterpret_cast<Counters*>(segment_.data())[sender * membership_.size() + receiver]
      .sent[channel];
}

void Region::signal(int peer, int channel) {
  membership_.throw_if_broken();
  ++counter(membership_.rank(), peer, channel);
  membership_.wake(peer, WaitKind::kSignal);
}

void Region::wait_signal(int peer, int channel, double timeout) {
  membership_.throw_if_broken();
  const std::atomic<std::uint64_t>& sent = counter(peer, membership_.rank(), channel);
  const std::uint64_t number = ++consumed_[peer * kChannels + channel];
  membership_.wait_for_one([&] { return sent >= number; }, peer, timeout, WaitKind::kSignal);
}

}  // namespace shoal
