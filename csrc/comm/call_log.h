// Each rank's latest calls, in shared memory, so peers can read them after it has died or hung.
#pragma once

#include <mutex>

#include "comm/call.h"

namespace shoal {

class CallLog {
 public:
  static constexpr std::uint64_t kLength = 8;

  static std::size_t bytes(int size) { return sizeof(RankLog) * size; }

  CallLog(std::byte* memory, int rank) : logs_(reinterpret_cast<RankLog*>(memory)), rank_(rank) {}

  void add(const Record& record) {
    const std::lock_guard lock(mutex_);
    RankLog& log = logs_[rank_];
    const std::uint64_t calls = log.calls.load(std::memory_order_relaxed);
    log.records[calls % kLength] = record;
    log.calls.store(calls + 1, std::memory_order_release);
    if (traits(record.kind).collective) {
      log.collectives.store(collectives(rank_) + 1, std::memory_order_release);
    }
  }

  // How many collectives the rank has begun.
  std::uint64_t collectives(int peer) const { return logs_[peer].collectives; }

  // Oldest first. The slot that the rank may be writing is left out.
  std::vector<Record> recent(int peer) const {
    const std::uint64_t end = logs_[peer].calls;
    std::vector<Record> calls;
    for (std::uint64_t number = end - std::min(end, kLength - 1); number < end; ++number) {
      calls.push_back(logs_[peer].records[number % kLength]);
    }
    return calls;
  }

 private:
  struct alignas(kCacheLine) RankLog {
    std::atomic<std::uint64_t> calls, collectives;
    Record records[kLength];
  };

  RankLog* logs_;
  int rank_;
  std::mutex mutex_;
};

}  // namespace shoal
