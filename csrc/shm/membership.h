// A roster is the ranks of one host, seated in one segment. It lets a rank sleep until a peer has
// news for it, and turns a dead or late rank into an exception on all. Any thread may use it.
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

// Twice x86's line, as its prefetcher pulls lines in pairs and some Arm cores have 128 bytes.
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
  kUnmatched,   // A message does not fit the receive that it was meant for.
  kGaveUp,      // The cause lies on another host.
};

// What a rank sleeps for. Each has a futex, so that news of one kind wakes no other sleeper.
enum class Bell { kCollective, kMail, kSignal };

// Some rank has a fault, and `Membership::status` says which. The roster stays broken.
struct Broken : std::exception {
  const char* what() const noexcept override { return "a rank has failed"; }
};

// The user has made a call that cannot work. Python raises it as a ShoalError.
struct UsageError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The ranks of a group that a rank waited for. None stands for all those in a collective.
using AwaitedRanks = std::optional<std::vector<int>>;

struct RankStatus {
  Fault fault;
  int pid;
  bool left;
  std::string reason, note;
  AwaitedRanks awaited;  // If it gave up.
};

class Membership {
 public:
  using Clock = std::chrono::steady_clock;
  using Condition = std::function<bool()>;
  using Awaited = std::function<bool(int)>;
  using Faults = std::vector<std::pair<int, Fault>>;

  // It takes the start of the segment, and the rest is its user's.
  static std::size_t segment_size(int size);

  // Marks the calling thread as one that works in the background, and never handles signals.
  static void become_helper();

  // While it is on, the nanoseconds that the process's own threads wait for peers are added up.
  static void time_waits(bool on);
  static std::int64_t time_waited();

  // `check_signals` runs between the naps of a wait, and may throw to end it.
  Membership(Segment& segment, int rank, int size, std::function<void()> check_signals);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Returns once `done` holds. At the timeout, the peers for which `awaited` holds are late.
  void wait(const Condition& done, const Awaited& awaited, double timeout,
            Bell bell = Bell::kCollective);

  // Like `wait`, for something that one rank is to do. It may be this rank, or `kAnyRank`.
  void wait_for_one(const Condition& done, int peer, double timeout, Bell bell);

  // What a wait for one rank does between naps. It throws if that rank, or any, has failed.
  void look_for_faults(const Condition& done, int peer);

  // Like `wait`, but a timeout is nobody's fault: it returns false.
  bool wait_briefly(const Condition& done, double timeout, Bell bell = Bell::kCollective);

  // Like `wait_briefly`, but with no spinning.
  bool sleep_until(const Condition& done, double timeout, Bell bell);

  // To be called after publishing, with a sequentially consistent store, what `peer` may wait for.
  void wake(int peer, Bell bell = Bell::kCollective);
  void wake_all(Bell bell = Bell::kCollective);

  // Throws if a peer has failed. Cheap enough to call for every gradient.
  void check();
  void check_signals() const;
  void refuse_if_broken() const {
    if (broken()) throw Broken();
  }

  // Breaks the roster. The first diagnosis stands: ranks that fail after it are victims.
  // If some ranks are dead, they take the blame in place of `faults`.
  void blame(const Faults& faults, std::string_view reason = {}, const AwaitedRanks& awaited = {});
  void abort(std::string_view reason, Fault fault = Fault::kRaised) {
    blame({{rank_, fault}}, reason);
  }

  // Leaves text for whoever explains a failure.
  void set_note(std::string_view note);

  // Says that this rank is ending in good order. Only a peer that waits for it will mind.
  void leave();

  bool broken() const { return *broken_ != 0; }
  bool alive(int peer) const;
  bool left(int peer) const;
  bool left() const { return left(rank_); }
  int pid(int peer) const;
  RankStatus status(int peer) const;

 private:
  struct Header;
  struct Seat;

  bool spin_until(const Condition& done);
  bool sleep_until(const Condition& done, const Awaited& awaited, double timeout, Bell bell);
  bool is_missed(int other, int awaited) const;
  Faults find_dead() const;
  bool crowded();
  int publish_cpu();
  void look_for_faults(const Condition& done, const Awaited& awaited);

  int fd_, rank_, size_;
  Header* header_;
  Seat* seats_;
  std::atomic<std::uint32_t>* broken_;
  std::atomic<Clock::time_point> next_check_{};
  std::function<void()> check_signals_;
};

}  // namespace shoal
