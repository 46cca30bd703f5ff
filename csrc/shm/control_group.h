// The control group of one host: a membership with an all-gather of small messages.
#pragma once

#include "shm/membership.h"

namespace shoal {

inline constexpr std::size_t kMessageBytes = 64 << 10;

struct Message {
  std::string call;
  std::string payload;
};

class ControlGroup : public Membership {
 public:
  static std::size_t segment_size(int size);

  ControlGroup(Segment& segment, int rank, int size, std::function<void()> check_signals);

  // Returns every rank's message. While this rank waits, it calls `on_poll` whenever it is awake.
  std::vector<Message> all_gather(std::string_view call, std::string_view payload, double timeout,
                                  const std::function<void()>& on_poll);

  std::string last_call(int peer) const;

  // Adds to a number that all ranks share, and returns what it was.
  std::uint64_t add_to_counter(std::uint64_t amount);

 private:
  struct RankSlots;

  RankSlots* ranks_;
  std::uint64_t sent_ = 0;
};

}  // namespace shoal
