// One rank's end of a process group within a host: its roster, call log, collectives and mailbox,
// all in one segment. Any thread may use it.
#pragma once

#include "comm/call_queue.h"
#include "comm/mailbox.h"

namespace shoal {

class Communicator {
 public:
  static std::size_t segment_size(int size, const Limits& limits);

  // `names` are the host's ranks as error messages call them.
  Communicator(Segment& segment, int rank, const std::vector<int>& names, const Limits& limits,
               std::function<void()> check_signals);
  ~Communicator();

  // Meets the other ranks, and finds out whether all may read one another's memory.
  void connect(double timeout);

  // Makes a collective, and returns when it has finished.
  void run(Call& call);
  // Begins a collective or a message. It must live until it has finished or this is closed.
  void start(Call& call);
  // False if `limit` seconds pass first. The call then goes on.
  bool wait(Call& call, double limit);

  // Finishes the collectives that were started, drops unfinished messages, and leaves.
  void close();

  Membership& membership() { return membership_; }
  CallLog& log() { return log_; }
  const Collectives& collectives() const { return collectives_; }
  bool direct() const { return direct_; }

  // For a failure that spans hosts: the first rank posts the explanation, and the others read it.
  void post_verdict(std::string_view text);
  std::optional<std::string> verdict() const;

 private:
  struct Notice;
  // Offsets in the segment.
  struct Layout {
    Layout(int size, const Limits& limits);
    std::size_t notice, log, collectives, mailbox, end;
  };

  void refuse_if_closed() const;

  const Layout layout_;
  Membership membership_;
  Notice* notice_;
  CallLog log_;
  Collectives collectives_;
  CallQueue queue_;
  Mailbox mailbox_;
  bool direct_ = false;
  std::atomic<bool> closed_{false};
};

}  // namespace shoal
