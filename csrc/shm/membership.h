// csrc/shm/ holds what the ranks of one host coordinate through shared memory: membership (this
// file), the control group's all-gather, and the gradient sums of the shared placement.
//
// A membership has one record per rank in a segment. It lets a rank sleep until a peer wakes it,
// and turns a dead or late rank into an exception on all ranks. Any thread may use it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "platform/segment.h"

namespace shoal {

// Twice x86's cache line, as its prefetcher loads lines in pairs. Some Arm cores have 128 bytes.
inline constexpr std::size_t kCacheLine = 128;
inline constexpr int kAnyRank = -1;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// Text in shared memory. What does not fit is cut off.
template <std::size_t Capacity>
struct Text {
  std::uint32_t size;
  char bytes[Capacity];

  void set(std::string_view text) { size = static_cast<std::uint32_t>(text.copy(bytes, Capacity)); }
  std::string get() const { return {bytes, std::min<std::size_t>(size, Capacity)}; }
};

enum class Fault : std::uint32_t {
  kNone,
  kDied,
  kExited,
  kLate,
  kRaised,
  kMismatched,  // The ranks are in different collectives, and each one's note says which.
  kUnmatched,   // A message differs in size or dtype from its receive.
  kGaveUp,      // The rank stopped waiting for a rank on another host.
};

// What a thread waits for. Each kind has its own futex word, so a wakeup disturbs no other kind.
enum class WaitKind { kCollective, kMessage, kSignal };
inline constexpr WaitKind kWaitKinds[] = {WaitKind::kCollective, WaitKind::kMessage,
                                          WaitKind::kSignal};

enum class Presence : std::uint32_t { kAbsent, kPresent, kLeft };

// A rank has failed, and its `Member` record says how. The membership stays broken for good.
struct Broken : std::exception {
  const char* what() const noexcept override { return "a rank has failed"; }
};

// The user made an invalid call. Python raises it as a ShoalError.
struct UsageError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The ranks of a group that a rank waited for. Nullopt means all, in a collective.
using AwaitedRanks = std::optional<std::vector<int>>;

// One rank's record in the segment.
struct Member {
  static constexpr int kMaxAwaited = 100;

  // A futex word is odd while a thread may sleep on it, and a wakeup adds one.
  alignas(kCacheLine) std::atomic<std::uint32_t> futex_words[std::size(kWaitKinds)];
  alignas(kCacheLine) std::atomic<int> cpu;  // Where the rank last ran, counting from 1.
  std::atomic<Presence> presence;
  std::atomic<Fault> fault;  // Written after `reason` and `awaited`, so read it before them.
  std::atomic<int> pid;
  Text<1024> reason, note;
  int awaited_count;  // -1 for a collective.
  int awaited[kMaxAwaited];
};

class Membership {
 public:
  using Clock = std::chrono::steady_clock;
  using Condition = std::function<bool()>;
  using Awaited = std::function<bool(int)>;
  using Faults = std::vector<std::pair<int, Fault>>;

  // The bytes that it uses at the start of the segment. The rest is free for the caller.
  static std::size_t segment_size(int size);

  // Marks the calling thread as a progress thread, which spins less and never handles signals.
  static void mark_progress_thread();

  // While on, adds up the nanoseconds that threads, except progress threads, wait for peers.
  static void time_waits(bool on);
  static std::int64_t time_waited();

  // A sleeping wait calls `check_signals` periodically, which may throw to end the wait.
  Membership(Segment& segment, int rank, int size, std::function<void()> check_signals);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Returns once `done` holds. At the timeout, the peers for which `awaited` holds are late.
  void wait(const Condition& done, const Awaited& awaited, double timeout,
            WaitKind kind = WaitKind::kCollective);

  // Like `wait`, for one peer, which may be this rank or `kAnyRank`.
  void wait_for_one(const Condition& done, int peer, double timeout, WaitKind kind);

  // Unless `done` holds, throws if any rank has failed or `peer` has left.
  void check_faults(const Condition& done, int peer);

  // Like `wait`, but returns false at the timeout and marks no rank as late.
  bool try_wait(const Condition& done, double timeout, WaitKind kind = WaitKind::kCollective);

  // Like `try_wait`, but with no spinning. It also throws if an `awaited` peer has left.
  bool sleep_until(const Condition& done, double timeout, WaitKind kind,
                   const Awaited& awaited = nobody);

  // Call this after publishing, with a sequentially consistent store, what `peer` may wait for.
  void wake(int peer, WaitKind kind = WaitKind::kCollective);
  void wake_all(WaitKind kind = WaitKind::kCollective);

  // Throws if a peer has failed. Cheap enough to call for every gradient.
  void check();
  void check_signals() const;
  void throw_if_broken() const {
    if (broken()) throw Broken();
  }

  // Records `faults` and breaks the membership. Only the first call records anything, since later
  // failures are its consequences. If any ranks are dead, they are recorded instead of `faults`.
  void fail(const Faults& faults, std::string_view reason = {}, const AwaitedRanks& awaited = {});
  void abort(std::string_view reason, Fault fault = Fault::kRaised) {
    fail({{rank_, fault}}, reason);
  }

  // Stores text for the error message of a later failure.
  void set_note(std::string_view note);

  // Marks this rank as exiting normally. That is a fault only if a peer waits for it.
  void leave();

  bool broken() const { return header_->broken != 0; }
  bool alive(int peer) const;
  bool left(int peer) const { return members_[peer].presence == Presence::kLeft; }
  bool left() const { return left(rank_); }
  const Member& member(int peer) const { return members_[peer]; }

 private:
  struct alignas(kCacheLine) Header {
    std::atomic<std::uint32_t> broken, diagnosing;
  };

  static bool nobody(int) { return false; }
  bool spin_until(const Condition& done);
  bool is_awaited(int other, int awaited) const;
  Faults find_dead() const;
  bool shares_core();
  int publish_cpu();
  void check_faults(const Condition& done, const Awaited& awaited);

  int fd_, rank_, size_;
  Header* header_;
  Member* members_;
  std::atomic<Clock::time_point> next_check_{};
  std::function<void()> check_signals_;
};

}  // namespace shoal
