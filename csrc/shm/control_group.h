// A team is the roster that engines meet in. It adds the exchange of small messages.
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

  // Every rank's message, once all have sent one. `meanwhile` runs whenever this rank is awake.
  std::vector<Message> exchange(std::string_view call, std::string_view payload, double timeout,
                                const std::function<void()>& meanwhile);

  std::string last_call(int peer) const;

 private:
  struct Desk;

  Desk* desks_;
  std::uint64_t sent_ = 0;
};

}  // namespace shoal
