// Sums the ranks' gradients in shared memory, in micro-step order, without making backward wait.
//
// Rank r of W runs the micro-steps r, r + W, r + 2W and so on, and gives each *target* (one
// parameter's sum) at most one gradient per micro-step. Targets are cut into *chunks*, so that
// ranks pipeline through a large one. For every chunk, each rank publishes the lowest micro-step in
// which it may still add to it. A gradient that must wait for a lower one is *deferred* to a later
// call.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/kernels.h"
#include "shm/control_group.h"

namespace shoal {

struct Target {
  void* sum;
  std::size_t count;
  Dtype dtype;
};

// A dense array, or zeros if `dense` is null, in which some rows are replaced by `row_values`.
struct Gradient {
  const void* dense;
  const std::int64_t* rows;  // Ascending, without repeats.
  const void* row_values;
  std::size_t row_count, row_length;
  double scale;
};

class GradientSum {
 public:
  using MicroStep = std::uint64_t;
  using Ticket = std::uint64_t;
  static constexpr MicroStep kNever = std::numeric_limits<MicroStep>::max();

  static std::size_t segment_size(const std::vector<Target>& targets, std::size_t chunk, int ranks);

  // Unless `ordered`, gradients are added as they arrive. A barrier must precede the first.
  GradientSum(ControlGroup& group, Segment& segment, const std::vector<Target>& targets,
              std::size_t chunk, bool ordered);

  // For sums that begin on another host, so that this one's first two terms are not their first.
  void keep_strict_order() { last_unordered_ = 0; }

  // While on, ranks take their micro-steps from a counter. One that has added its gradient then
  // holds up nobody, since its next micro-step will be later than all that have been taken. So
  // before it takes one, it must advance to the counter's value.
  void set_dealt(bool is_dealt) { is_dealt_ = is_dealt; }

  // Ends this rank's earlier micro-steps. The gradients that follow belong to `micro_step`.
  void advance(MicroStep micro_step);
  // Ends all of this rank's micro-steps.
  void finish();

  // Adds or defers a gradient. Its memory must last until `take_added` returns its ticket.
  Ticket submit(std::size_t target, const Gradient& gradient, int threads);
  std::vector<Ticket> take_added();

  // Locks a whole target, if this rank's gradient could be added to it now, so that the caller can
  // add it there as it computes it. Returns whether to overwrite the sum. `commit` must follow.
  std::optional<bool> acquire(std::size_t target, int threads);
  void commit(std::size_t target);

  // Adds the deferred gradients that can be added now.
  void drain(int threads);
  // Waits until at most `limit` bytes are deferred. False after `timeout` seconds of no progress.
  bool wait_for_capacity(std::size_t limit, double timeout, int threads);
  // Waits until nothing is deferred. Every rank must have called `finish`.
  void flush(double timeout, int threads);

  // From now on, notes for each chunk how many micro-steps it has had, modulo `period`.
  void keep_progress(MicroStep period) { period_ = period; }
  // Once the group is broken and all its ranks have stopped: a micro-step before which all are in
  // the sums, and the count of each chunk. Nullopt if a rank has ended while it was adding.
  std::optional<std::pair<MicroStep, std::vector<MicroStep>>> read_progress() const;
  // Goes on with the sums of that group. A chunk ignores the micro-steps that it has had. All ranks
  // call it, and a barrier must follow.
  void resume(std::vector<MicroStep> counts);

  // The targets that got a gradient from any rank. Valid once all have flushed.
  std::vector<std::size_t> filled() const;
  // Clears the state for the next step. It needs a barrier before and after.
  void reset();

 private:
  friend class SumRing;

  // A chunk is passed if its values have come from another host, or gone to one, since it was
  // filled.
  enum class State : std::uint32_t { kEmpty, kBusy, kFilled, kPassed };
  struct Deferred {
    Gradient gradient;
    MicroStep micro_step;
    Ticket ticket;
    std::size_t bytes;
    std::size_t chunks_added = 0;
  };
  struct Queue {
    Target target;
    std::size_t first_chunk, chunk_count;
    std::deque<Deferred> deferred{};
    MicroStep next_micro_step = 0;  // This rank's next, after that of its latest gradient.
  };

  Queue& begin_gradient(std::size_t target, int threads);
  std::atomic<MicroStep>& lowest_micro_step(int rank, std::size_t chunk) const;
  // Only the micro-steps below it may add to the chunk. A `SumRing` lowers it.
  std::atomic<MicroStep>& gate(std::size_t chunk) const {
    return lowest_micro_step(group_.size(), chunk);
  }
  MicroStep following() const { return micro_step_ + (is_dealt_ ? 1 : group_.size()); }
  std::atomic<MicroStep>& count_of(std::size_t chunk) const {
    return lowest_micro_step(group_.size() + 1, chunk);
  }
  bool must_wait_for(int peer, std::size_t chunk, MicroStep micro_step) const;
  bool try_lock(std::size_t chunk, MicroStep micro_step, bool& overwrite);
  bool add_first_deferred(Queue& queue, int threads);
  void release(const Queue& queue, std::size_t begin, std::size_t end, MicroStep micro_step);
  bool has_had(std::size_t chunk, MicroStep micro_step) const {
    return !resumed_.empty() && micro_step % period_ < resumed_[chunk];
  }
  void publish(const Queue& queue, std::size_t begin, std::size_t end);
  void wake_next(std::size_t chunk);

  ControlGroup& group_;
  const std::size_t chunk_;
  const bool ordered_;
  std::size_t padded_chunks_;  // Padded so that no two ranks write to one cache line.
  std::atomic<MicroStep>* lowest_micro_steps_;
  std::atomic<State>* states_;
  std::vector<Queue> queues_;
  std::vector<Queue*> waiting_;
  std::vector<Ticket> added_;
  MicroStep micro_step_ = 0;
  // a + b is bit-identical to b + a, so micro-steps 0 and 1 may be added in either order.
  MicroStep last_unordered_ = 1;
  bool is_dealt_ = false;
  MicroStep period_ = 0;
  std::vector<MicroStep> resumed_;
  Ticket tickets_ = 0;
  std::size_t deferred_bytes_ = 0;
  std::uint64_t progress_ = 0;  // Grows whenever a chunk is added.
};

}  // namespace shoal
