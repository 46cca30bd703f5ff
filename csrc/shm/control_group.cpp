#include "shm/control_group.h"

#include <stdexcept>
#include <utility>

namespace shoal {

struct ControlGroup::RankSlots {
  alignas(kCacheLine) std::atomic<std::uint64_t> sent;
  alignas(kCacheLine) std::atomic<std::uint64_t> counter;  // Only rank 0's is used.
  // Two slots suffice: a rank sends message n + 2 only after all have read message n.
  struct alignas(kCacheLine) {
    Text<496> call;
    Text<kMessageBytes> payload;
  } slots[2];
};

std::size_t ControlGroup::segment_size(int size) {
  return Membership::segment_size(size) + sizeof(RankSlots) * size;
}

ControlGroup::ControlGroup(Segment& segment, int rank, int size,
                           std::function<void()> check_signals)
    : Membership(segment, rank, size, std::move(check_signals)),
      ranks_(reinterpret_cast<RankSlots*>(segment.data() + Membership::segment_size(size))) {
  if (segment.size() < segment_size(size)) throw std::invalid_argument("the segment is too small");
}

std::vector<Message> ControlGroup::all_gather(std::string_view call, std::string_view payload,
                                              double timeout,
                                              const std::function<void()>& on_poll) {
  if (payload.size() > kMessageBytes) throw std::length_error("the message exceeds its slot");
  throw_if_broken();
  const std::uint64_t sequence = ++sent_;
  auto& slot = ranks_[rank()].slots[sequence % 2];
  slot.call.set(call);
  slot.payload.set(payload);
  ranks_[rank()].sent = sequence;

  const auto missing = [&](int peer) { return ranks_[peer].sent < sequence; };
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
          if (on_poll) on_poll();
          return all_arrived();
        },
        missing, timeout);
  }

  std::vector<Message> messages;
  for (int peer = 0; peer < size(); ++peer) {
    const auto& theirs = ranks_[peer].slots[sequence % 2];
    messages.push_back({theirs.call.get(), theirs.payload.get()});
  }
  return messages;
}

std::uint64_t ControlGroup::add_to_counter(std::uint64_t amount) {
  return ranks_[0].counter.fetch_add(amount);
}

std::string ControlGroup::last_call(int peer) const {
  return ranks_[peer].slots[ranks_[peer].sent % 2].call.get();
}

}  // namespace shoal
