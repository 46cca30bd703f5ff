// csrc/comm/ holds the collectives and point-to-point messages of the torch.distributed backend,
// within one host. shoal/comm/backend/__init__.py says how to add a collective.
//
// A communicator is one rank's end of a process group on its host: its membership, call log,
// collectives and point-to-point state, all in one segment. Any thread may use it.
#pragma once

#include "comm/call_queue.h"
#include "comm/point_to_point.h"

namespace shoal {

class Communicator {
 public:
  static std::size_t segment_size(int size, const Limits& limits);

  // `global_ranks` lists the host's ranks, for error messages.
  Communicator(Segment& segment, int rank, const std::vector<int>& global_ranks,
               const Limits& limits, std::function<void()> check_signals);
  ~Communicator();

  // Waits for the other ranks, and probes whether all may read one another's memory.
  void connect(double timeout);

  // For a caller that soon waits for every collective that it starts. See CallQueue.
  void make_lazy() { queue_.make_lazy(); }

  // Runs a collective, and returns when it has finished.
  void run(Call& call);
  // Starts a collective or a message. It must live until it has finished or this is closed.
  void start(Call& call);
  // False if `limit` seconds pass first. The call then stays in progress.
  bool wait(Call& call, double limit);

  // Finishes the collectives that were started, drops unfinished messages, and leaves.
  void close();

  Membership& membership() { return membership_; }
  CallLog& log() { return log_; }
  const Collectives& collectives() const { return collectives_; }

  // For a failure that spans hosts: the leader posts the diagnosis, and the other ranks read it.
  void post_diagnosis(std::string_view text);
  std::optional<std::string> diagnosis() const;

 private:
  struct Diagnosis;
  // Offsets in the segment.
  struct Layout {
    Layout(int size, const Limits& limits);
    std::size_t diagnosis, log, collectives, point_to_point, end;
  };

  const Layout layout_;
  Membership membership_;
  Diagnosis* diagnosis_;
  CallLog log_;
  Collectives collectives_;
  CallQueue queue_;
  PointToPoint point_to_point_;
  std::atomic<bool> closed_{false};
};

}  // namespace shoal
