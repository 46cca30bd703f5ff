// A call is one rank's part in a collective or a point-to-point message: the buffer that it sends
// to each peer, the buffer that it receives from each, and a record of it for error messages.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "comm/buffer.h"
#include "kernels/reduce_loops.h"
#include "shm/membership.h"

namespace shoal {

enum class Kind : std::uint8_t {
  kBarrier,
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kScatter,
  kGather,
  kAllGather,
  kAllToAll,
  kSymmetricEmpty,  // Add collectives above this one: the stress test draws from those.
  kSend,
  kRecv,
  kWaitSignal,
};

// Who sends what to whom: all ranks or one root, on each side. A reduction combines all ranks.
struct Traits {
  const char* name;
  const char* root_name = nullptr;
  bool reduces = false;
  bool input_per_rank = false, output_per_rank = false;
  bool from_root = false, to_root = false;
  bool collective = true;
};

// One row for each Kind, in the same order. Python's Kind is made from these names.
inline constexpr Traits kTraits[] = {
    {.name = "barrier"},
    {.name = "all_reduce", .reduces = true},
    {.name = "reduce", .root_name = "dst", .reduces = true, .to_root = true},
    {.name = "reduce_scatter", .reduces = true, .input_per_rank = true},
    {.name = "broadcast", .root_name = "src", .from_root = true},
    {.name = "scatter", .root_name = "src", .input_per_rank = true, .from_root = true},
    {.name = "gather", .root_name = "dst", .output_per_rank = true, .to_root = true},
    {.name = "all_gather", .output_per_rank = true},
    {.name = "all_to_all", .input_per_rank = true, .output_per_rank = true},
    {.name = "symmetric.empty"},
    {.name = "send", .root_name = "dst", .collective = false},
    {.name = "recv", .root_name = "src", .collective = false},
    {.name = "wait_signal", .root_name = "rank", .collective = false},
};

const Traits& traits(Kind kind);
const char* name(Op op);

inline constexpr double kForever = std::numeric_limits<double>::infinity();

// Plain data, so that peers can read it in shared memory. It becomes text only after a failure.
struct Record {
  static constexpr int kMaxDimensions = 5;

  Kind kind;
  Op op;
  std::uint8_t dimensions;
  std::int32_t root;  // A global rank.
  std::int32_t tag;
  std::uint32_t tensors;
  std::uint32_t line;
  std::int64_t shape[kMaxDimensions];  // Of the first tensor, as is the dtype.
  Text<20> dtype;
  Text<60> file;

  // Like "all_reduce(float32[8, 3], SUM) at train.py:12".
  std::string describe(const std::string& details = "") const;
};

struct Call {
  enum class State : std::uint8_t { kNew, kOpened, kDone, kFailed };

  Kind kind = Kind::kBarrier;
  int rank = 0, size = 1;
  int root = kAnyRank;    // Or a message's peer.
  int source = kAnyRank;  // Of a message, once it has been received.
  int tag = 0;
  Op op = Op::kNone;
  Element element = Element::kOpaque;
  double factor = 1;
  double timeout = kForever;
  // None, one, or one per rank. For a call that works in place, the two are equal.
  std::vector<Buffer> inputs, outputs;
  // A phase of a call that spans hosts. It is not logged, and its buffers are untyped bytes.
  bool phase = false;
  Record record{};
  std::atomic<State> state{State::kNew};

  // What this rank sends to `peer` and receives from it. Null if there is no such transfer.
  const Buffer* send_buffer(int peer) const;
  const Buffer* recv_buffer(int peer) const;

  bool finished() const { return state >= State::kDone; }

  // The ranks' calls match if their signatures are equal and their size checksums add up to zero. A
  // size checksum adds a hash of each transfer that the rank sends, and subtracts one of each that
  // it receives, so one word checks even an uneven all-to-all.
  std::uint64_t signature() const;
  std::uint64_t size_checksum() const;
  std::uint64_t digest(const Buffer& buffer) const;

  // The record, with the size of each part where they differ.
  std::string describe() const;

  // Copies the inputs if writing the outputs could change them before they are read.
  void protect_inputs();

 private:
  std::unique_ptr<std::byte[]> copies_;
};

}  // namespace shoal
