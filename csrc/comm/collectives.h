// The collectives of one host. They run in rounds: every rank fills one of its two staging slots,
// publishes the round's number and waits for the others to do so. A rank reuses a slot two rounds
// later, when all have finished reading it.
//
// The first round carries a header, from which every rank decides in the same way whether the calls
// match, and which path they take:
//   staged  Data pass through the slots, one window per round. A *small* call takes one round.
//           Larger reductions are *two-shot*: a reduce-scatter, then an all-gather.
//   direct  The kernel copies from the peers' tensors, and a final barrier releases them.
//   mapped  The same for symmetric tensors, which every rank has mapped and reads itself.
//
// Only one thread at a time may use this class, which CallQueue ensures.
#pragma once

#include <optional>

#include "comm/call.h"
#include "comm/call_log.h"
#include "comm/limits.h"
#include "comm/reducer.h"
#include "comm/region.h"

namespace shoal {

enum class Path { kSmall, kStaged, kDirect, kMapped };

class Collectives {
 public:
  static std::size_t bytes(int size, const Limits& limits);

  Collectives(Membership& membership, CallLog& log, std::byte* memory, const Limits& limits);

  void allow_direct() { direct_allowed_ = true; }
  bool direct_allowed() const { return direct_allowed_; }
  bool is_small(const Call& call) const;

  // Publishes the first round without waiting. For a small call, the peers need nothing more.
  void open(Call& call);
  void finish(Call& call);

  // How many calls have taken the path.
  std::uint64_t count(Path path) const { return counts_[static_cast<int>(path)]; }

 private:
  struct Slot;
  struct Range {
    std::size_t offset, size;
  };

  Slot& slot(int peer, std::uint64_t round) const;
  std::uintptr_t* addresses(int peer) const;
  void publish();
  void wait_for_peers(const Call& call);
  void barrier(const Call& call);
  void check_calls_match(const Call& call);
  bool write_addresses(const Call& call, Slot& header);

  bool prefers_direct(const Call& call, std::size_t largest) const;
  bool is_two_shot(const Call& call) const;
  std::size_t window(const Call& call) const;
  Range chunk(int peer, std::size_t offset, std::size_t size) const;
  std::byte* staging_area(const Call& call, int sender, int receiver, std::uint64_t round) const;
  void stage(const Call& call, std::size_t offset);
  void next_window(const Call& call, std::size_t offset);
  void run_staged(const Call& call, std::size_t largest);
  void run_two_shot(const Call& call);

  void run_zero_copy(const Call& call, bool mapped);
  void read_peer(int peer, std::uintptr_t address, std::byte* to, std::size_t size);
  void read_peer(int peer, std::uintptr_t address, const Buffer& to);
  void reduce_mapped(const Call& call);
  void reduce(const Buffer& input, const Buffer* output, Range range);

  Membership& membership_;
  CallLog& log_;
  const int rank_, size_;
  const Limits limits_;
  const std::size_t slot_bytes_, slot_stride_;
  std::byte* const memory_;
  std::uint64_t round_ = 0;
  bool direct_allowed_ = false;
  std::atomic<std::uint64_t> counts_[4] = {};

  // The state of the current call.
  Region::Location location_;
  Store store_ = Store::kCached;
  std::optional<Reducer> reducer_;
  std::vector<double> factors_;
  std::vector<std::uintptr_t> peer_inputs_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
  std::unique_ptr<std::byte[]> scratch_;
};

}  // namespace shoal
