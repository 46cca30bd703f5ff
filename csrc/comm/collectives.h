// The collectives of one host. They go in rounds: every rank fills one of its two slots, publishes
// the round's number and waits for the others'. A rank reuses a slot two rounds later, when all
// have shown that they are done with it.
//
// The first round carries a header, from which every rank draws the same conclusions: whether they
// agree on the call, and which path it takes.
//   staged  The data pass through the slots, a window at a time. A small call takes one round.
//   direct  The kernel copies from the peers' tensors, and a last round releases them.
//   mapped  The same for symmetric tensors, which need no kernel.
//
// One thread at a time may use this. CallQueue sees to that.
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
  bool is_small(const Call& call) const;

  // Publishes the first round, and never waits. The peers need no more from a small call.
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
  void await_peers(const Call& call);
  void meet(const Call& call);
  void require_agreement(const Call& call);
  bool offer(const Call& call, Slot& ours);

  bool is_worth_reading(const Call& call, std::size_t longest) const;
  bool is_sliced(const Call& call) const;
  std::size_t window(const Call& call) const;
  Range slice(int peer, std::size_t offset, std::size_t size) const;
  std::byte* cell(const Call& call, int giver, int taker, std::uint64_t round) const;
  void stage(const Call& call, std::size_t offset);
  void next_window(const Call& call, std::size_t offset);
  void run_staged(const Call& call, std::size_t longest);
  void run_sliced(const Call& call);

  void run_in_place(const Call& call, bool mapped);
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

  // Of the call in hand.
  Region::Place place_;
  Store store_ = Store::kCached;
  std::optional<Reducer> reducer_;
  std::vector<double> factors_;
  std::vector<std::uintptr_t> offered_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
  std::unique_ptr<std::byte[]> scratch_;
};

}  // namespace shoal
