#include "shm/membership.h"

#include <unistd.h>

#include <stdexcept>
#include <thread>
#include <utility>

#include "platform/platform.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpin = 200us;
// A rank that has woken a peer spins this long for it, or the two would keep going to sleep in
// alternation. On a busy hypervisor, an idle core takes that long to wake up.
constexpr auto kSpinAfterWakeup = 3ms;
constexpr auto kProgressSpin = 40us;   // A progress thread takes CPU time from its rank.
constexpr auto kCheckInterval = 50ms;  // Between the liveness checks of a sleeping wait.

thread_local bool is_progress_thread = false;
thread_local Membership::Clock::time_point next_liveness_check{}, woke_peer_at{};

std::atomic<bool> is_timing{false};
std::atomic<std::int64_t> nanoseconds_waited{0};

class TimedWait {
 public:
  ~TimedWait() {
    if (on_) nanoseconds_waited += (Membership::Clock::now() - start_) / 1ns;
  }

 private:
  const bool on_ = is_timing.load(std::memory_order_relaxed) && !is_progress_thread;
  const Membership::Clock::time_point start_ =
      on_ ? Membership::Clock::now() : Membership::Clock::time_point{};
};

}  // namespace

std::size_t Membership::segment_size(int size) { return sizeof(Header) + sizeof(Member) * size; }

void Membership::mark_progress_thread() { is_progress_thread = true; }

Membership::Membership(Segment& segment, int rank, int size, std::function<void()> check_signals)
    : fd_(segment.fd()),
      rank_(rank),
      size_(size),
      header_(reinterpret_cast<Header*>(segment.data())),
      members_(reinterpret_cast<Member*>(segment.data() + sizeof(Header))),
      check_signals_(std::move(check_signals)) {
  if (rank < 0 || rank >= size || segment.size() < segment_size(size)) {
    throw std::invalid_argument("the segment has no member record for this rank");
  }
  take_liveness_lock(fd_, rank);
  members_[rank].pid = getpid();
  members_[rank].presence = Presence::kPresent;
}

void Membership::time_waits(bool on) { is_timing = on; }

std::int64_t Membership::time_waited() { return nanoseconds_waited; }

void Membership::wait(const Condition& done, const Awaited& awaited, double timeout,
                      WaitKind kind) {
  const TimedWait timed;
  if (spin_until(done)) return;
  while (!sleep_until(done, timeout, kind, awaited)) {
    Faults late;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && awaited(peer)) late.emplace_back(peer, Fault::kLate);
    }
    if (!late.empty()) {
      fail(late);
      throw Broken();
    }
  }
}

bool Membership::is_awaited(int other, int awaited) const {
  if (awaited != kAnyRank) return other == awaited;
  // A wait for any rank counts a rank that has left only if all have left.
  int present = 0;
  for (int each = 0; each < size_; ++each) present += each != rank_ && !left(each);
  return present == 0 || !left(other);
}

void Membership::check_faults(const Condition& done, int peer) {
  check_faults(done, [&](int other) { return is_awaited(other, peer); });
}

void Membership::wait_for_one(const Condition& done, int peer, double timeout, WaitKind kind) {
  const auto awaited = [&](int other) { return is_awaited(other, peer); };
  if (peer != rank_ && size_ > 1) return wait(done, awaited, timeout, kind);
  if (try_wait(done, timeout, kind)) return;
  abort("", Fault::kLate);
  throw Broken();
}

bool Membership::try_wait(const Condition& done, double timeout, WaitKind kind) {
  const TimedWait timed;
  return spin_until(done) || sleep_until(done, timeout, kind);
}

bool Membership::spin_until(const Condition& done) {
  if (done()) return true;
  const bool yielding = shares_core();
  auto end = Clock::now() + (is_progress_thread ? kProgressSpin : kSpin);
  if (!is_progress_thread && !yielding) end = std::max(end, woke_peer_at + kSpinAfterWakeup);
  do {
    for (int spins = yielding ? 1 : 16; spins > 0; --spins) {
      yielding ? std::this_thread::yield() : cpu_relax();
      if (done()) return true;
    }
  } while (Clock::now() < end);
  return false;
}

bool Membership::sleep_until(const Condition& done, double timeout, WaitKind kind,
                             const Awaited& awaited) {
  // Each sleep counts as one second at most, so a job that was suspended as a whole does not time
  // out when it resumes.
  std::chrono::duration<double> remaining{timeout};
  std::atomic<std::uint32_t>& word = members_[rank_].futex_words[static_cast<int>(kind)];
  for (auto before = Clock::now(); remaining.count() > 0;) {
    const std::uint32_t armed = word.fetch_or(1) | 1;
    if (done()) return true;
    if (!broken())
      futex_wait(word, armed, std::min<decltype(remaining)>(remaining, kCheckInterval));
    const bool woken = word != armed;
    if (woken && !broken() ? spin_until(done) : done()) return true;

    const auto now = Clock::now();
    remaining -= std::min<Clock::duration>(now - before, 1s);
    before = now;
    if (now >= next_liveness_check || broken()) {
      next_liveness_check = now + kCheckInterval;
      check_signals();
      check_faults(done, awaited);
    }
  }
  return done();
}

// Whether a peer last ran on this core, in which case spinning would only delay it. Where
// the core is unknown, all count as the same, so waits yield.
bool Membership::shares_core() {
  const int cpu = publish_cpu();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && members_[peer].cpu.load(std::memory_order_relaxed) == cpu) return true;
  }
  return false;
}

int Membership::publish_cpu() {
  const int cpu = current_cpu() + 1;
  std::atomic<int>& published = members_[rank_].cpu;
  if (published.load(std::memory_order_relaxed) != cpu) published = cpu;
  return cpu;
}

void Membership::wake(int peer, WaitKind kind) {
  std::atomic<std::uint32_t>& word = members_[peer].futex_words[static_cast<int>(kind)];
  std::uint32_t value = word;
  if (value % 2 == 1 && word.compare_exchange_strong(value, value + 1) && futex_wake(word)) {
    woke_peer_at = Clock::now();
  }
}

void Membership::wake_all(WaitKind kind) {
  publish_cpu();
  for (int peer = 0; peer < size_; ++peer) wake(peer, kind);
}

void Membership::check() {
  const auto now = Clock::now();
  if (now < next_check_.load(std::memory_order_relaxed) && !broken()) return;
  next_check_.store(now + kCheckInterval, std::memory_order_relaxed);
  check_faults([] { return false; }, nobody);
}

void Membership::check_signals() const {
  if (!is_progress_thread) check_signals_();
}

bool Membership::alive(int peer) const { return holds_liveness_lock(fd_, peer); }

Membership::Faults Membership::find_dead() const {
  Faults dead;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_ || members_[peer].presence == Presence::kAbsent) continue;
    // Tested in this order, because a peer marks itself as left before its process ends.
    if (!alive(peer) && !left(peer)) dead.emplace_back(peer, Fault::kDied);
  }
  return dead;
}

void Membership::check_faults(const Condition& done, const Awaited& awaited) {
  Faults gone = find_dead();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && left(peer) && awaited(peer)) gone.emplace_back(peer, Fault::kExited);
  }
  // A peer may have done its part just before it ended.
  if ((gone.empty() && !broken()) || done()) return;
  fail(gone);
  throw Broken();
}

void Membership::fail(const Faults& faults, std::string_view reason, const AwaitedRanks& awaited) {
  if (header_->diagnosing.exchange(1) == 0) {
    // If a rank is dead, the others most likely gave up or exited because another group saw that.
    const Faults dead = find_dead();
    for (const auto& [peer, fault] : dead.empty() ? faults : dead) {
      Member& member = members_[peer];
      member.reason.set(dead.empty() ? reason : "");
      member.awaited_count = awaited ? std::min<int>(awaited->size(), Member::kMaxAwaited) : -1;
      if (awaited) std::copy_n(awaited->begin(), member.awaited_count, member.awaited);
      member.fault = fault;
    }
  } else {
    // Another rank is recording its diagnosis. It may die while doing so, hence the deadline.
    const auto end = Clock::now() + 500ms;
    while (!broken() && Clock::now() < end) std::this_thread::yield();
  }
  header_->broken = 1;
  for (const WaitKind kind : kWaitKinds) wake_all(kind);
}

void Membership::set_note(std::string_view note) { members_[rank_].note.set(note); }

void Membership::leave() {
  members_[rank_].presence = Presence::kLeft;
  for (const WaitKind kind : kWaitKinds) wake(rank_, kind);
}

}  // namespace shoal
