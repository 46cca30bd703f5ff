#include "platform/allocator.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <new>
#include <vector>

#include "platform/pages.h"

namespace shoal {
namespace {

constexpr std::size_t kLine = 64, kLeastMapping = 64 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kIsSanitized = true;  // The sanitizer sees overruns only of its own blocks.
#else
constexpr bool kIsSanitized = false;
#endif

constexpr std::uintptr_t round_up(std::uintptr_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

struct Range {
  std::uintptr_t begin, end;

  std::size_t size() const { return end - begin; }
};

class Allocator {
 public:
  // It is never destroyed, since tensors are freed until the process ends.
  static Allocator& instance() {
    static Allocator* const only = new Allocator;
    return *only;
  }

  std::uintptr_t allocate(std::size_t size) {
    const std::lock_guard lock(mutex_);
    auto best = best_fit(size);
    if (best == free_.end()) {
      unmap_free(kLeastMapping / 2);  // Or blocks that keep growing would leave a trail of them.
      insert(map(std::max(round_up(size, kHugePage), kLeastMapping)));
      best = best_fit(size);
    }
    const std::uintptr_t block = best->begin;
    if ((best->begin += size) == best->end) free_.erase(best);
    return block;
  }

  void free(Range block) {
    const std::lock_guard lock(mutex_);
    insert(block);
  }

  void release() {
    const std::lock_guard lock(mutex_);
    unmap_free(0);
  }

 private:
  // A forked child, such as a data loader's worker, must not inherit the lock from another thread.
  // Nor may it keep the free blocks, which the parent would have to copy as it writes to them.
  Allocator() {
    const auto in_child = [] {
      instance().mutex_.unlock();
      instance().release();
    };
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); }, in_child);
  }

  std::vector<Range>::iterator best_fit(std::size_t size) {
    // The difference wraps around for a range that is too small.
    const auto best =
        std::ranges::min_element(free_, {}, [&](Range range) { return range.size() - size; });
    return best != free_.end() && best->size() >= size ? best : free_.end();
  }

  void insert(Range range) {
    auto next = std::ranges::lower_bound(free_, range.begin, {}, &Range::begin);
    if (next != free_.end() && next->begin == range.end) {
      range.end = next->end;
      next = free_.erase(next);
    }
    if (next != free_.begin() && next[-1].end == range.begin) {
      next[-1].end = range.end;
    } else {
      free_.insert(next, range);
    }
  }

  static Range map(std::size_t size) {
    void* const mapped =
        mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    // The kernel maps downwards, so the highest part is the one that can join the last mapping.
    const auto start = reinterpret_cast<std::uintptr_t>(mapped),
               begin = round_up(start + 1, kHugePage);
    unmap({start, begin});
    unmap({begin + size, start + size + kHugePage});
    prefer_huge_pages(reinterpret_cast<void*>(begin), size);
    return {begin, begin + size};
  }

  static void unmap(Range range) {
    if (range.size() > 0) munmap(reinterpret_cast<void*>(range.begin), range.size());
  }

  // Unmaps the whole huge pages of each free range in which they add up to more than `least`.
  void unmap_free(std::size_t least) {
    std::vector<Range> kept;
    for (const Range range : free_) {
      const Range pages{round_up(range.begin, kHugePage), range.end / kHugePage * kHugePage};
      if (pages.end > pages.begin + least) {
        unmap(pages);
        kept.insert(kept.end(), {{range.begin, pages.begin}, {pages.end, range.end}});
      } else {
        kept.push_back(range);
      }
    }
    std::erase_if(kept, [](Range range) { return range.size() == 0; });
    free_ = std::move(kept);
  }

  std::mutex mutex_;
  std::vector<Range> free_;  // In the order of their addresses. No two are adjacent.
};

std::size_t block_size(std::size_t size) { return round_up(std::max(size, kLine), kLine); }

}  // namespace

std::byte* allocate_block(std::size_t size) {
  if (kIsSanitized) return new (std::align_val_t{kLine}) std::byte[size];
  if (size > PTRDIFF_MAX) throw std::bad_alloc();
  return reinterpret_cast<std::byte*>(Allocator::instance().allocate(block_size(size)));
}

void free_block(std::byte* block, std::size_t size) {
  if (kIsSanitized) return operator delete[](block, std::align_val_t{kLine});
  const auto begin = reinterpret_cast<std::uintptr_t>(block);
  Allocator::instance().free({begin, begin + block_size(size)});
}

void release_free_blocks() { Allocator::instance().release(); }

}  // namespace shoal
