// csrc/platform/ holds every call of the C++ core that depends on the operating system. A build
// takes either linux/ or posix/, which serves macOS and also runs on Linux, where it is tested.
// This header has waits and liveness, segment.h has shared memory over the calls of pages.h, heap.h
// tunes malloc, and threads.h has a parallel loop.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shoal {

// Call this in each iteration of a spin loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Sleeps while `word` holds `value`, until a wakeup or `limit`, which must be under a second.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value,
                std::chrono::duration<double> limit);
// Wakes the threads, of any process, that sleep on `word`. False if there were surely none.
bool futex_wake(std::atomic<std::uint32_t>& word);

// A live rank holds a record lock on byte `rank` of a segment. The kernel drops the lock when the
// process ends, forked children do not inherit it, and unlike a pid it works across containers.
void take_liveness_lock(int fd, int rank);
bool holds_liveness_lock(int fd, int rank);

// Returns false and sets errno on failure. Yama, seccomp and pid namespaces can each forbid this,
// and POSIX has no such call.
bool read_process_memory(int pid, std::uintptr_t address, void* to, std::size_t size);

int current_cpu();  // -1 if unknown.
void set_thread_name(const char* name);

}  // namespace shoal
