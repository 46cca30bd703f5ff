#include "comm/call_queue.h"

#include <utility>

namespace shoal {
namespace {

using namespace std::chrono_literals;

const std::thread::id kNoThread;
constexpr auto kLazyInterval = 10ms;
constexpr std::size_t kShortCallBytes = 4 << 20;

bool is_short(const Call* call) {
  std::size_t bytes = 0;
  for (const Buffer& input : call->inputs) bytes += input.size();
  for (const Buffer& output : call->outputs) bytes += output.size();
  return bytes <= kShortCallBytes;
}

}  // namespace

void CallQueue::make_lazy() {
  const std::lock_guard lock(mutex_);
  is_lazy_ = true;
  progress_thread_.poll_every(kLazyInterval);
}

void CallQueue::enqueue(Call& call) {
  membership_.throw_if_broken();
  if (runner_ == std::this_thread::get_id()) {
    throw UsageError(
        "a signal handler cannot make a collective while its thread waits in another. Have the "
        "handler set a flag, and act on that in the main loop");
  }
  calls_.push_back(&call);
}

void CallQueue::check_signals(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  membership_.check_signals();
  lock.lock();
}

void CallQueue::run(Call& call) {
  std::unique_lock lock(mutex_);
  enqueue(call);
  complete(call, lock);
}

void CallQueue::start(Call& call) {
  const std::lock_guard lock(mutex_);
  enqueue(call);
  if (calls_.size() > 1 || !collectives_.is_small(call)) return hand_over(true);
  try {
    collectives_.open(call);
  } catch (...) {
    calls_.pop_back();
    throw;
  }
  call.state = Call::State::kOpened;
  hand_over(false);
}

// Leaves the queue to the progress thread, until a waiter takes it back.
void CallQueue::hand_over(bool at_once) {
  is_attended_ = is_lazy_ && std::ranges::all_of(calls_, is_short);
  at_once && !is_attended_ ? progress_thread_.wake() : progress_thread_.schedule();
}

void CallQueue::wake_progress_thread() {
  is_attended_ = false;
  progress_thread_.wake();
}

bool CallQueue::wait(Call& call, double limit) {
  std::unique_lock lock(mutex_);
  if (limit == kForever && runner_ != std::this_thread::get_id()) {
    complete(call, lock);
    return true;
  }
  if (!call.finished()) wake_progress_thread();
  const auto start = Membership::Clock::now();
  for (std::chrono::duration<double> remaining{limit}; !call.finished();) {
    if (remaining.count() <= 0) return false;
    changed_.wait_for(lock, std::min<decltype(remaining)>(remaining, 50ms));
    check_signals(lock);
    remaining = decltype(remaining){limit} - (Membership::Clock::now() - start);
  }
  if (call.state == Call::State::kFailed) throw Broken();
  return true;
}

void CallQueue::complete(Call& call, std::unique_lock<std::mutex>& lock) {
  std::exception_ptr interruption;
  while (!call.finished()) {
    try {
      if (runner_ == kNoThread) {
        run_first(lock);
      } else if (changed_.wait_for(lock, 50ms) == std::cv_status::timeout && !interruption) {
        check_signals(lock);
      }
    } catch (const std::exception& error) {
      // Once the membership is broken, the rest of the queue fails at once.
      if (!lock) lock.lock();
      if (!membership_.broken()) membership_.abort(error.what());
      if (!interruption) interruption = std::current_exception();
    }
  }
  if (!calls_.empty() && runner_ == kNoThread) hand_over(true);
  if (interruption) std::rethrow_exception(interruption);
  if (call.state == Call::State::kFailed) throw Broken();
}

void CallQueue::run_first(std::unique_lock<std::mutex>& lock) {
  Call& call = *calls_.front();
  runner_ = std::this_thread::get_id();
  lock.unlock();
  std::exception_ptr failure;
  try {
    if (call.state == Call::State::kNew) collectives_.open(call);
    collectives_.finish(call);
  } catch (const std::exception& error) {
    if (!membership_.broken()) membership_.abort(error.what());
    failure = std::current_exception();
  }
  lock.lock();
  calls_.pop_front();
  runner_ = kNoThread;
  call.state = failure ? Call::State::kFailed : Call::State::kDone;
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

void CallQueue::run_in_background() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_attended_, false)) return progress_thread_.schedule();
  while (!calls_.empty() && runner_ == kNoThread) {
    try {
      run_first(lock);
    } catch (const std::exception&) {
      // The membership has recorded the cause, and the waiter raises it.
    }
  }
}

void CallQueue::close() {
  std::unique_lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {  // A signal handler is ending the group.
    membership_.fail({{membership_.rank(), Fault::kExited}});
  } else {
    while (!calls_.empty()) {
      wake_progress_thread();
      changed_.wait_for(lock, 50ms);
      check_signals(lock);
    }
  }
}

}  // namespace shoal
