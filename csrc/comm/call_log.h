// Each rank's latest calls, kept where its peers can read them after it has died or stalled.
#pragma once

#include <mutex>

#include "comm/call.h"

namespace shoal {

class CallLog {
 public:
  static constexpr std::uint64_t kLength = 8;

  static std::size_t bytes(int size) { return sizeof(Page) * size; }

  CallLog(std::byte* memory, int rank) : pages_(reinterpret_cast<Page*>(memory)), rank_(rank) {}

  void add(const Record& record) {
    const std::lock_guard lock(mutex_);
    Page& page = pages_[rank_];
    const std::uint64_t calls = page.calls.load(std::memory_order_relaxed);
    page.records[calls % kLength] = record;
    page.calls.store(calls + 1, std::memory_order_release);
    if (traits(record.kind).collective) {
      page.collectives.store(collectives(rank_) + 1, std::memory_order_release);
    }
  }

  // How many collectives the rank has begun.
  std::uint64_t collectives(int peer) const { return pages_[peer].collectives; }

  // Oldest first. The slot that the rank may be writing is left out.
  std::vector<Record> recent(int peer) const {
    const std::uint64_t end = pages_[peer].calls;
    std::vector<Record> calls;
    for (std::uint64_t number = end - std::min(end, kLength - 1); number < end; ++number) {
      calls.push_back(pages_[peer].records[number % kLength]);
    }
    return calls;
  }

 private:
  struct alignas(kCacheLine) Page {
    std::atomic<std::uint64_t> calls, collectives;
    Record records[kLength];
  };

  Page* pages_;
  int rank_;
  std::mutex mutex_;
};

}  // namespace shoal
