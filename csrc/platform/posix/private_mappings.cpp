// Private mappings that show later changes to their file.
//
// POSIX leaves open whether MAP_PRIVATE does, and on macOS it is a snapshot: a model would never
// see its updates. So a private mapping starts out shared and read-only. The first write to it
// faults, and the signal's handler maps it MAP_PRIVATE before the write is retried. That also tells
// whether the process has written, for which POSIX has no page map.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <utility>

#include "platform/pages.h"

namespace shoal {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS};  // Linux raises the first, and macOS the second.
constexpr int kMaxThreads = 4096;

struct Mapping {
  int fd;
  std::size_t size;
  int faults = 0;
};

// The handler takes the mutex. That is safe, as a thread that holds it writes to no mapping.
struct Registry {
  std::mutex mutex;
  std::map<const std::byte*, Mapping> mappings;
  struct sigaction displaced[std::size(kSignals)]{};
};

// Never destroyed, since a segment may outlive the statics.
Registry& registry() {
  static Registry* const only = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *only;
}

bool map_file(int fd, const std::byte* data, std::size_t size, int protection, int flags) {
  return mmap(const_cast<std::byte*>(data), size, protection, flags | MAP_FIXED | MAP_NORESERVE, fd,
              0) != MAP_FAILED;
}

// False if the fault was not a write to one of our mappings.
bool make_writable(const std::byte* address) {
  auto found = registry().mappings.upper_bound(address);
  if (found == registry().mappings.begin()) return false;
  auto& [data, mapping] = *--found;
  if (address >= data + mapping.size) return false;
  // Several threads may have faulted at once. A fault that keeps coming has another cause.
  if (mapping.faults++ > 0) return mapping.faults < kMaxThreads;
  return map_file(mapping.fd, data, mapping.size, PROT_READ | PROT_WRITE, MAP_PRIVATE);
}

void on_fault(int number, siginfo_t* fault, void*) {
  const int saved_errno = errno;
  const std::lock_guard lock(registry().mutex);
  if (!make_writable(static_cast<const std::byte*>(fault->si_addr))) {
    // The displaced handler may pass the signal back to this one, which must then end the process.
    const struct sigaction next = std::exchange(registry().displaced[number != kSignals[0]], {});
    sigaction(number, &next, nullptr);
    raise(number);  // It is blocked until this handler returns.
  }
  errno = saved_errno;
}

// It is called again at each check for writes, since Python's faulthandler may have taken over.
void install_handler() {
  struct sigaction ours{};
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (std::size_t i = 0; i < std::size(kSignals); ++i) {
    struct sigaction previous{};
    sigaction(kSignals[i], &ours, &previous);
    if (previous.sa_sigaction != on_fault) registry().displaced[i] = previous;
  }
}

}  // namespace

bool map_shared_file(int fd, std::byte* data, std::size_t size, bool shared) {
  const std::lock_guard lock(registry().mutex);
  if (shared) {
    registry().mappings.erase(data);
  } else {
    install_handler();
    registry().mappings[data] = {fd, size};
  }
  return map_file(fd, data, size, shared ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED);
}

void forget_mapping(const std::byte* data) {
  const std::lock_guard lock(registry().mutex);
  registry().mappings.erase(data);
}

bool is_mapping_written(const std::byte* data) {
  const std::lock_guard lock(registry().mutex);
  install_handler();
  return registry().mappings.at(data).faults > 0;
}

}  // namespace shoal
