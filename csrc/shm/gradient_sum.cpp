#include "shm/gradient_sum.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "platform/threads.h"

namespace shoal {
namespace {

std::size_t divide_up(std::size_t count, std::size_t unit) { return (count + unit - 1) / unit; }

std::size_t padded_chunk_count(const std::vector<Target>& targets, std::size_t chunk) {
  constexpr std::size_t kPerLine = kCacheLine / sizeof(GradientSum::MicroStep);
  std::size_t chunks = 0;
  for (const Target& target : targets) chunks += divide_up(target.count, chunk);
  return divide_up(chunks, kPerLine) * kPerLine;
}

// Adds elements [begin, end) of a gradient to its target.
void add_range(const Target& target, const Gradient& gradient, std::size_t begin, std::size_t end,
               bool overwrite) {
  const auto add = [&](const void* source, std::size_t offset, std::size_t stop) {
    void* sum = static_cast<std::byte*>(target.sum) + begin * sum_size(target.dtype);
    if (source) {
      const auto* values = static_cast<const std::byte*>(source);
      loops().accumulate(target.dtype, sum, values + offset * gradient_size(target.dtype),
                         gradient.scale, overwrite, stop - begin);
    } else if (overwrite) {
      std::memset(sum, 0, (stop - begin) * sum_size(target.dtype));
    }
    begin = stop;
  };
  if (gradient.row_count > 0) {
    const std::size_t length = gradient.row_length;
    const std::int64_t* const last = gradient.rows + gradient.row_count;
    const auto first_row = static_cast<std::int64_t>(begin / length);
    for (auto* row = std::lower_bound(gradient.rows, last, first_row); row != last; ++row) {
      const std::size_t start = static_cast<std::size_t>(*row) * length;
      if (start >= end) break;
      if (start > begin) add(gradient.dense, begin, start);
      const auto position = static_cast<std::size_t>(row - gradient.rows);
      add(gradient.row_values, position * length + begin - start, std::min(start + length, end));
    }
  }
  add(gradient.dense, begin, end);
}

}  // namespace

std::size_t GradientSum::segment_size(const std::vector<Target>& targets, std::size_t chunk,
                                      int ranks) {
  return padded_chunk_count(targets, chunk) * ((ranks + 2) * sizeof(MicroStep) + sizeof(State));
}

GradientSum::GradientSum(ControlGroup& group, Segment& segment, const std::vector<Target>& targets,
                         std::size_t chunk, bool ordered)
    : group_(group),
      chunk_(chunk),
      ordered_(ordered),
      padded_chunks_(padded_chunk_count(targets, chunk)),
      lowest_micro_steps_(reinterpret_cast<std::atomic<MicroStep>*>(segment.data())),
      states_(reinterpret_cast<std::atomic<State>*>(lowest_micro_steps_ +
                                                    padded_chunks_ * (group.size() + 2))) {
  if (segment.size() < segment_size(targets, chunk, group.size())) {
    throw std::invalid_argument("the segment is too small for these targets");
  }
  std::size_t first_chunk = 0;
  for (const Target& target : targets) {
    queues_.push_back({target, first_chunk, divide_up(target.count, chunk)});
    first_chunk += queues_.back().chunk_count;
  }
  reset();
}

void GradientSum::reset() {
  for (Queue& queue : queues_) {
    for (const Deferred& deferred : queue.deferred) added_.push_back(deferred.ticket);
    queue.deferred.clear();
    queue.next_micro_step = 0;
  }
  waiting_.clear();
  resumed_.clear();
  deferred_bytes_ = 0;
  micro_step_ = static_cast<MicroStep>(group_.rank());
  // Relaxed, as the barrier that follows orders these.
  for (std::size_t chunk = 0; chunk < padded_chunks_; ++chunk) {
    lowest_micro_step(group_.rank(), chunk).store(micro_step_, std::memory_order_relaxed);
    if (group_.rank() > 0) continue;
    states_[chunk].store(State::kEmpty, std::memory_order_relaxed);
    gate(chunk).store(kNever, std::memory_order_relaxed);
    count_of(chunk).store(0, std::memory_order_relaxed);
  }
}

void GradientSum::advance(MicroStep micro_step) {
  // After a failure, the micro-step that it would end may lack some of its gradients.
  if (micro_step <= micro_step_ || (period_ && group_.broken())) return;
  micro_step_ = micro_step;
  for (const Queue& queue : queues_) publish(queue, 0, queue.chunk_count);
  group_.wake_all();
}

void GradientSum::finish() { advance(kNever); }

GradientSum::Queue& GradientSum::begin_gradient(std::size_t target, int threads) {
  Queue& queue = queues_.at(target);
  group_.check();
  if (micro_step_ == kNever || micro_step_ < queue.next_micro_step) {
    throw std::logic_error("this target can take no more gradients in this micro-step");
  }
  drain(threads);
  return queue;
}

GradientSum::Ticket GradientSum::submit(std::size_t target, const Gradient& gradient, int threads) {
  Queue& queue = begin_gradient(target, threads);
  const std::size_t elements =
      (gradient.dense ? queue.target.count : 0) + gradient.row_count * gradient.row_length;
  const std::size_t bytes = elements * gradient_size(queue.target.dtype);
  queue.deferred.push_back({gradient, micro_step_, ++tickets_, bytes});
  queue.next_micro_step = following();
  deferred_bytes_ += bytes;
  if (queue.deferred.size() == 1 && !add_first_deferred(queue, threads)) waiting_.push_back(&queue);
  return tickets_;
}

std::vector<GradientSum::Ticket> GradientSum::take_added() { return std::exchange(added_, {}); }

std::optional<bool> GradientSum::acquire(std::size_t target, int threads) {
  const Queue& queue = begin_gradient(target, threads);
  if (!queue.deferred.empty() || has_had(queue.first_chunk, micro_step_)) return std::nullopt;
  std::vector<bool> empty;
  for (bool overwrite = false;
       empty.size() < queue.chunk_count &&
       try_lock(queue.first_chunk + empty.size(), micro_step_, overwrite);) {
    empty.push_back(overwrite);
  }
  // A peer that has stopped partway through the target leaves chunks of both kinds.
  const auto empties = static_cast<std::size_t>(std::ranges::count(empty, true));
  if (empty.size() == queue.chunk_count && (empties == 0 || empties == empty.size())) {
    return empties > 0;
  }
  for (std::size_t i = 0; i < empty.size(); ++i) {
    states_[queue.first_chunk + i] = empty[i] ? State::kEmpty : State::kFilled;
  }
  if (!empty.empty()) group_.wake_all();
  return std::nullopt;
}

void GradientSum::commit(std::size_t target) {
  Queue& queue = queues_.at(target);
  queue.next_micro_step = following();
  release(queue, 0, queue.chunk_count, micro_step_);
}

void GradientSum::drain(int threads) {
  std::erase_if(waiting_, [&](Queue* queue) {
    while (!queue->deferred.empty() && add_first_deferred(*queue, threads)) {
    }
    return queue->deferred.empty();
  });
}

bool GradientSum::wait_for_capacity(std::size_t limit, double timeout, int threads) {
  while (deferred_bytes_ > limit) {
    const std::uint64_t before = progress_;
    const auto progressed = [&] {
      drain(threads);
      return progress_ != before;
    };
    if (!group_.try_wait(progressed, timeout)) return false;
  }
  return true;
}

void GradientSum::flush(double timeout, int threads) {
  const auto flushed = [&] {
    drain(threads);
    return waiting_.empty();
  };
  // Of the ranks with a gradient still to add, the one with the lowest micro-step blocks the rest.
  const auto is_blocking = [&](int peer) {
    return std::ranges::any_of(waiting_, [&](const Queue* queue) {
      const std::size_t chunk = queue->first_chunk + queue->deferred.front().chunks_added;
      const MicroStep micro_step = lowest_micro_step(peer, chunk);
      for (int other = 0; other < group_.size(); ++other) {
        if (other != peer && other != group_.rank() && must_wait_for(other, chunk, micro_step))
          return false;
      }
      return micro_step != kNever;
    });
  };
  group_.wait(flushed, is_blocking, timeout);
}

std::optional<std::pair<GradientSum::MicroStep, std::vector<GradientSum::MicroStep>>>
GradientSum::read_progress() const {
  MicroStep lowest = kNever, latest = 0;
  std::vector<MicroStep> counts(padded_chunks_);
  for (const Queue& queue : queues_) {
    for (std::size_t i = queue.first_chunk; i < queue.first_chunk + queue.chunk_count; ++i) {
      if (states_[i] == State::kBusy) return std::nullopt;
      latest = std::max<MicroStep>(latest, count_of(i));
      counts[i] = std::max<MicroStep>(count_of(i) % period_, resumed_.empty() ? 0 : resumed_[i]);
      for (int rank = 0; rank < group_.size(); ++rank) {
        lowest = std::min<MicroStep>(lowest, lowest_micro_step(rank, i));
      }
    }
  }
  // The ranks may be in earlier or later periods than the one that has the gradients.
  const MicroStep start = latest - latest % period_;
  return std::pair(latest && lowest > start ? lowest - start : 0, std::move(counts));
}

void GradientSum::resume(std::vector<MicroStep> counts) {
  if (!period_ || counts.size() != padded_chunks_) throw std::invalid_argument("other sums");
  resumed_ = std::move(counts);
  for (std::size_t chunk = 0; group_.rank() == 0 && chunk < padded_chunks_; ++chunk) {
    if (resumed_[chunk]) states_[chunk] = State::kFilled;
  }
}

std::vector<std::size_t> GradientSum::filled() const {
  std::vector<std::size_t> targets;
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    const Queue& queue = queues_[i];
    if (queue.chunk_count > 0 && states_[queue.first_chunk] != State::kEmpty) targets.push_back(i);
  }
  return targets;
}

std::atomic<GradientSum::MicroStep>& GradientSum::lowest_micro_step(int rank,
                                                                    std::size_t chunk) const {
  return lowest_micro_steps_[static_cast<std::size_t>(rank) * padded_chunks_ + chunk];
}

bool GradientSum::must_wait_for(int peer, std::size_t chunk, MicroStep micro_step) const {
  return ordered_ && micro_step > last_unordered_ && lowest_micro_step(peer, chunk) < micro_step;
}

bool GradientSum::try_lock(std::size_t chunk, MicroStep micro_step, bool& overwrite) {
  if (micro_step >= gate(chunk)) return false;
  // The rank just before this one is the likeliest to be behind, so it is tested first.
  for (int back = 1; back < group_.size(); ++back) {
    if (must_wait_for((group_.rank() + group_.size() - back) % group_.size(), chunk, micro_step))
      return false;
  }
  State state = states_[chunk];
  if (state == State::kBusy || !states_[chunk].compare_exchange_strong(state, State::kBusy)) {
    return false;
  }
  overwrite = state == State::kEmpty;
  return true;
}

bool GradientSum::add_first_deferred(Queue& queue, int threads) {
  Deferred& deferred = queue.deferred.front();
  std::vector<bool> overwrite;
  while (deferred.chunks_added < queue.chunk_count) {
    // One chunk per thread at a time: enough to keep them busy, and little for a peer to wait for.
    const std::size_t first = deferred.chunks_added;
    const std::size_t limit =
        std::min<std::size_t>(queue.chunk_count - first, std::max(threads, 1));
    overwrite.clear();
    for (bool empty = false;
         overwrite.size() < limit &&
         try_lock(queue.first_chunk + first + overwrite.size(), deferred.micro_step, empty);) {
      overwrite.push_back(empty);
    }
    if (overwrite.empty()) return false;

    const std::size_t last = first + overwrite.size(), offset = first * chunk_;
    const std::size_t count = std::min(last * chunk_, queue.target.count) - offset;
    parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
      while (begin < end) {
        const std::size_t index = begin / chunk_, stop = std::min((index + 1) * chunk_, end);
        if (!has_had(queue.first_chunk + first + index, deferred.micro_step)) {
          add_range(queue.target, deferred.gradient, offset + begin, offset + stop,
                    overwrite[index]);
        }
        begin = stop;
      }
    });

    deferred.chunks_added = last;
    release(queue, first, last, deferred.micro_step);
  }
  added_.push_back(deferred.ticket);
  deferred_bytes_ -= deferred.bytes;
  queue.deferred.pop_front();
  return true;
}

void GradientSum::release(const Queue& queue, std::size_t begin, std::size_t end,
                          MicroStep micro_step) {
  for (std::size_t i = begin; period_ && i < end; ++i) {
    std::atomic<MicroStep>& count = count_of(queue.first_chunk + i);
    count = std::max<MicroStep>(count, micro_step + 1);
  }
  for (std::size_t i = begin; i < end; ++i) states_[queue.first_chunk + i] = State::kFilled;
  publish(queue, begin, end);
  for (std::size_t i = begin; i < end; ++i) wake_next(queue.first_chunk + i);
  ++progress_;
}

void GradientSum::publish(const Queue& queue, std::size_t begin, std::size_t end) {
  const auto& deferred = queue.deferred;
  const bool is_free = is_dealt_ && queue.next_micro_step > micro_step_;
  const MicroStep next = is_free ? kNever : std::max(micro_step_, queue.next_micro_step);
  for (std::size_t i = begin; i < end; ++i) {
    const std::size_t added = !deferred.empty() && i < deferred.front().chunks_added ? 1 : 0;
    const MicroStep micro_step = added < deferred.size() ? deferred[added].micro_step : next;
    std::atomic<MicroStep>& flag = lowest_micro_step(group_.rank(), queue.first_chunk + i);
    if (flag.load(std::memory_order_relaxed) != micro_step) flag = micro_step;
  }
}

void GradientSum::wake_next(std::size_t chunk) {
  if (!ordered_) return group_.wake_all();
  int next = group_.rank();
  MicroStep lowest = kNever;
  for (int peer = 0; peer < group_.size(); ++peer) {
    const MicroStep micro_step = lowest_micro_step(peer, chunk);
    if (peer != group_.rank() && micro_step < lowest) next = peer, lowest = micro_step;
  }
  if (next != group_.rank()) group_.wake(next);
}

}  // namespace shoal
