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
// A rank that has woken a peer waits this long for it, or the two would keep sending each other to
// sleep. On a busy hypervisor, an idle core takes that long to come back.
constexpr auto kWakeUp = 3ms;
constexpr auto kHelperSpin = 40us;  // A helper spins at the expense of its rank's computation.
constexpr auto kNap = 50ms;         // How often a sleeper looks for dead peers.
constexpr int kMostAwaited = 100;
constexpr Bell kBells[] = {Bell::kCollective, Bell::kMail, Bell::kSignal};

enum class Presence : std::uint32_t { kAbsent, kPresent, kLeft };

thread_local bool is_helper = false;
thread_local Membership::Clock::time_point next_look{}, woke_peer{};

std::atomic<bool> is_timing{false};
std::atomic<std::int64_t> nanoseconds_waited{0};

class TimedWait {
 public:
  ~TimedWait() {
    if (on_) nanoseconds_waited += (Membership::Clock::now() - start_) / 1ns;
  }

 private:
  const bool on_ = is_timing.load(std::memory_order_relaxed) && !is_helper;
  const Membership::Clock::time_point start_ =
      on_ ? Membership::Clock::now() : Membership::Clock::time_point{};
};

bool never() { return false; }
bool nobody(int) { return false; }

}  // namespace

struct Membership::Header {
  alignas(kCacheLine) std::atomic<std::uint32_t> broken;
  std::atomic<std::uint32_t> diagnosing;
};

struct Membership::Seat {
  // A bell is odd while a thread may sleep on it, and ringing it adds one.
  alignas(kCacheLine) std::atomic<std::uint32_t> bells[std::size(kBells)];
  alignas(kCacheLine) std::atomic<int> cpu;  // Where the rank last ran, counting from 1.
  std::atomic<Presence> presence;
  std::atomic<Fault> fault;
  std::atomic<int> pid;
  Text<1024> reason, note;
  int awaited_count;  // -1 for a collective.
  int awaited[kMostAwaited];
};

std::size_t Membership::segment_size(int size) { return sizeof(Header) + sizeof(Seat) * size; }

void Membership::become_helper() { is_helper = true; }

Membership::Membership(Segment& segment, int rank, int size, std::function<void()> check_signals)
    : fd_(segment.fd()),
      rank_(rank),
      size_(size),
      header_(reinterpret_cast<Header*>(segment.data())),
      seats_(reinterpret_cast<Seat*>(segment.data() + sizeof(Header))),
      broken_(&header_->broken),
      check_signals_(std::move(check_signals)) {
  if (rank < 0 || rank >= size || segment.size() < segment_size(size)) {
    throw std::invalid_argument("the segment has no seat for this rank");
  }
  take_liveness_lock(fd_, rank);
  seats_[rank].pid = getpid();
  seats_[rank].presence = Presence::kPresent;
}

void Membership::time_waits(bool on) { is_timing = on; }

std::int64_t Membership::time_waited() { return nanoseconds_waited; }

void Membership::wait(const Condition& done, const Awaited& awaited, double timeout, Bell bell) {
  const TimedWait timed;
  if (spin_until(done)) return;
  while (!sleep_until(done, awaited, timeout, bell)) {
    Faults late;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && awaited(peer)) late.emplace_back(peer, Fault::kLate);
    }
    if (!late.empty()) {
      blame(late);
      throw Broken();
    }
  }
}

bool Membership::is_missed(int other, int awaited) const {
  if (awaited != kAnyRank) return other == awaited;
  // A rank that has left is missed only if all have.
  int present = 0;
  for (int each = 0; each < size_; ++each) present += each != rank_ && !left(each);
  return present == 0 || !left(other);
}

void Membership::look_for_faults(const Condition& done, int peer) {
  look_for_faults(done, [&](int other) { return is_missed(other, peer); });
}

void Membership::wait_for_one(const Condition& done, int peer, double timeout, Bell bell) {
  const auto awaited = [&](int other) { return is_missed(other, peer); };
  if (peer != rank_ && size_ > 1) return wait(done, awaited, timeout, bell);
  if (wait_briefly(done, timeout, bell)) return;
  abort("", Fault::kLate);
  throw Broken();
}

bool Membership::wait_briefly(const Condition& done, double timeout, Bell bell) {
  const TimedWait timed;
  return spin_until(done) || sleep_until(done, timeout, bell);
}

bool Membership::sleep_until(const Condition& done, double timeout, Bell bell) {
  return sleep_until(done, nobody, timeout, bell);
}

bool Membership::spin_until(const Condition& done) {
  if (done()) return true;
  const bool yielding = crowded();
  auto end = Clock::now() + (is_helper ? kHelperSpin : kSpin);
  if (!is_helper && !yielding) end = std::max(end, woke_peer + kWakeUp);
  do {
    for (int spins = yielding ? 1 : 16; spins > 0; --spins) {
      yielding ? std::this_thread::yield() : cpu_relax();
      if (done()) return true;
    }
  } while (Clock::now() < end);
  return false;
}

bool Membership::sleep_until(const Condition& done, const Awaited& awaited, double timeout,
                             Bell bell) {
  // Counting naps, each at its intended length at most, keeps a job that was suspended as a whole
  // from timing out when it resumes.
  std::chrono::duration<double> left{timeout};
  std::atomic<std::uint32_t>& word = seats_[rank_].bells[static_cast<int>(bell)];
  for (auto before = Clock::now(); left.count() > 0;) {
    const std::uint32_t unrung = word.fetch_or(1) | 1;
    if (done()) return true;
    if (!broken()) futex_wait(word, unrung, std::min<decltype(left)>(left, kNap));
    const bool rung = word != unrung;
    if (rung && !broken() ? spin_until(done) : done()) return true;

    const auto now = Clock::now();
    left -= std::min<Clock::duration>(now - before, 1s);
    before = now;
    if (now >= next_look || broken()) {
      next_look = now + kNap;
      check_signals();
      look_for_faults(done, awaited);
    }
  }
  return done();
}

// Whether a peer needs this very core, so that spinning would only hold it up.
bool Membership::crowded() {
  const int cpu = publish_cpu();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && seats_[peer].cpu.load(std::memory_order_relaxed) == cpu) return true;
  }
  return false;
}

int Membership::publish_cpu() {
  const int cpu = current_cpu() + 1;
  std::atomic<int>& published = seats_[rank_].cpu;
  if (published.load(std::memory_order_relaxed) != cpu) published = cpu;
  return cpu;
}

void Membership::wake(int peer, Bell bell) {
  std::atomic<std::uint32_t>& word = seats_[peer].bells[static_cast<int>(bell)];
  std::uint32_t value = word;
  if (value % 2 == 1 && word.compare_exchange_strong(value, value + 1) && futex_wake(word)) {
    woke_peer = Clock::now();
  }
}

void Membership::wake_all(Bell bell) {
  publish_cpu();
  for (int peer = 0; peer < size_; ++peer) wake(peer, bell);
}

void Membership::check() {
  const auto now = Clock::now();
  if (now < next_check_.load(std::memory_order_relaxed) && !broken()) return;
  next_check_.store(now + kNap, std::memory_order_relaxed);
  look_for_faults(never, nobody);
}

void Membership::check_signals() const {
  if (!is_helper) check_signals_();
}

bool Membership::alive(int peer) const { return holds_liveness_lock(fd_, peer); }

Membership::Faults Membership::find_dead() const {
  Faults dead;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_ || seats_[peer].presence == Presence::kAbsent) continue;
    // In this order, as a peer says that it leaves before it ends.
    if (!alive(peer) && !left(peer)) dead.emplace_back(peer, Fault::kDied);
  }
  return dead;
}

void Membership::look_for_faults(const Condition& done, const Awaited& awaited) {
  Faults gone = find_dead();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && left(peer) && awaited(peer)) gone.emplace_back(peer, Fault::kExited);
  }
  // A peer may have done its part just before it ended.
  if ((gone.empty() && !broken()) || done()) return;
  blame(gone);
  throw Broken();
}

void Membership::blame(const Faults& faults, std::string_view reason, const AwaitedRanks& awaited) {
  if (header_->diagnosing.exchange(1) == 0) {
    // Who gives up or exits while another lies dead has most likely heard of it in another group.
    const Faults dead = find_dead();
    for (const auto& [peer, fault] : dead.empty() ? faults : dead) {
      Seat& seat = seats_[peer];
      seat.reason.set(dead.empty() ? reason : "");
      seat.awaited_count = awaited ? std::min<int>(awaited->size(), kMostAwaited) : -1;
      if (awaited) std::copy_n(awaited->begin(), seat.awaited_count, seat.awaited);
      seat.fault = fault;
    }
  } else {
    // Another is writing its diagnosis, unless it has died in the act.
    const auto end = Clock::now() + 500ms;
    while (!broken() && Clock::now() < end) std::this_thread::yield();
  }
  *broken_ = 1;
  for (const Bell bell : kBells) wake_all(bell);
}

void Membership::set_note(std::string_view note) { seats_[rank_].note.set(note); }

void Membership::leave() {
  seats_[rank_].presence = Presence::kLeft;
  for (const Bell bell : kBells) wake(rank_, bell);
}

bool Membership::left(int peer) const { return seats_[peer].presence == Presence::kLeft; }

int Membership::pid(int peer) const { return seats_[peer].pid; }

RankStatus Membership::status(int peer) const {
  const Seat& seat = seats_[peer];
  const Fault fault = seat.fault;
  RankStatus status{fault, seat.pid, left(peer), "", seat.note.get(), {}};
  if (fault != Fault::kNone) status.reason = seat.reason.get();
  if (fault == Fault::kGaveUp && seat.awaited_count >= 0) {
    status.awaited.emplace(seat.awaited, seat.awaited + seat.awaited_count);
  }
  return status;
}

}  // namespace shoal
