#include "shm/control_group.h"

#include <stdexcept>
#include <utility>

namespace shoal {

struct ControlGroup::Desk {
  alignas(kCacheLine) std::atomic<std::uint64_t> sent;
  // Two slots suffice: a rank sends message n + 2 only after all have read message n.
  struct alignas(kCacheLine) {
    Text<496> call;
    Text<kMessageBytes> payload;
  } slots[2];
};

std::size_t ControlGroup::segment_size(int size) {
  return Membership::segment_size(size) + sizeof(Desk) * size;
}

ControlGroup::ControlGroup(Segment& segment, int rank, int size,
                           std::function<void()> check_signals)
    : Membership(segment, rank, size, std::move(check_signals)),
      desks_(reinterpret_cast<Desk*>(segment.data() + Membership::segment_size(size))) {
  if (segment.size() < segment_size(size)) throw std::invalid_argument("the segment is too small");
}

std::vector<Message> ControlGroup::exchange(std::string_view call, std::string_view payload,
                                            double timeout,
                                            const std::function<void()>& meanwhile) {
  if (payload.size() > kMessageBytes) throw std::length_error("the message exceeds its slot");
  refuse_if_broken();
  const std::uint64_t number = ++sent_;
  auto& slot = desks_[rank()].slots[number % 2];
  slot.call.set(call);
  slot.payload.set(payload);
  desks_[rank()].sent = number;

  const auto missing = [&](int peer) { return desks_[peer].sent < number; };
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size() && !missing(arrived)) ++arrived;
    return arrived == size();
  };
  if (all_arrived()) {
    wake_all();
  } else {
    wait(
        [&] {
          if (meanwhile) meanwhile();
          return all_arrived();
        },
        missing, timeout);
  }

  std::vector<Message> messages;
  for (int peer = 0; peer < size(); ++peer) {
    const auto& theirs = desks_[peer].slots[number % 2];
    messages.push_back({theirs.call.get(), theirs.payload.get()});
  }
  return messages;
}

std::string ControlGroup::last_call(int peer) const {
  return desks_[peer].slots[desks_[peer].sent % 2].call.get();
}

}  // namespace shoal
