// What the core expects of a platform, between real processes.
#include "platform/platform.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "expect.h"
#include "platform/segment.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Word = std::atomic<std::uint32_t>;

constexpr std::size_t kSize = 2 * kHugePage + 12345;

template <class Body>
pid_t in_child(Body body) {
  const pid_t child = fork();
  if (child > 0) return child;
  expect(child == 0, "fork");
  alarm(30);
  body();
  std::_Exit(0);
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void a_sleeper_wakes_when_another_process_changes_its_word() {
  Segment segment(Segment::create(sizeof(Word)));
  Word& word = *reinterpret_cast<Word*>(segment.data());
  auto start = Clock::now();
  futex_wait(word, 0, 20ms);
  expect(Clock::now() - start >= 20ms, "a wait lasts until its limit");

  const pid_t child = in_child([&] {
    std::this_thread::sleep_for(20ms);
    word = 1;
    futex_wake(word);
  });
  do {
    start = Clock::now();
    futex_wait(word, 0, 900ms);
  } while (word == 0);
  expect(Clock::now() - start < 900ms && status_of(child) == 0, "a wakeup ends a wait");
}

void a_lock_lasts_as_long_as_its_process() {
  Segment segment(Segment::create(sizeof(Word)));
  Word& word = *reinterpret_cast<Word*>(segment.data());
  take_liveness_lock(segment.fd(), 0);
  const pid_t child = in_child([&] {
    take_liveness_lock(segment.fd(), 100);
    word = holds_liveness_lock(segment.fd(), 0) ? 1 : 2;
    for (;;) pause();
  });
  while (word == 0) std::this_thread::yield();
  expect(word == 1 && holds_liveness_lock(segment.fd(), 100), "a live rank holds its lock");
  expect(!holds_liveness_lock(segment.fd(), 1), "an absent rank holds none");
  kill(child, SIGKILL);
  status_of(child);
  expect(!holds_liveness_lock(segment.fd(), 100), "a dead rank holds none");
}

void committing_keeps_the_contents() {
  Segment segment(Segment::create(kSize));
  std::fill_n(segment.data(), kSize / 2, std::byte{7});
  segment.commit(5, kSize);
  for (std::size_t page = 0; page < kSize; page += kHugePage) segment.commit_huge_page(page);
  for (std::size_t i = 0; i < kSize; ++i) {
    expect(segment.data()[i] == std::byte(i < kSize / 2 ? 7 : 0), "committed memory", i);
  }
}

void a_private_mapping_shows_updates_and_hides_its_writes() {
  Segment shared(Segment::create(kSize)), view(dup(shared.fd()));
  const auto is_all = [](const Segment& segment, int value) {
    return std::count(segment.data(), segment.data() + kSize, std::byte(value)) == kSize;
  };
  for (int lap = 1; lap < 10; lap += 3) {
    view.remap(false);
    for (const int value : {lap, lap + 1}) {
      std::fill_n(shared.data(), kSize, std::byte(value));
      expect(is_all(view, value), "a private mapping shows an update", lap);
    }
#ifdef SHOAL_POSIX
    expect(!is_mapping_written(view.data()), "a read is no write");
#endif
    constexpr std::size_t kThreads = 4;
    std::vector<std::thread> threads;
    for (std::size_t i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, i] {
        std::byte* const data = view.data();
        std::fill(data + kSize * i / kThreads, data + kSize * (i + 1) / kThreads, std::byte{99});
      });
    }
    for (std::thread& thread : threads) thread.join();
    expect(is_all(view, 99) && is_all(shared, lap + 1), "writes stay private", lap);
#ifdef SHOAL_POSIX
    expect(is_mapping_written(view.data()), "a write is noticed");
#endif
  }
}

#ifdef SHOAL_POSIX
struct sigaction before_ours{};

// As Python's faulthandler does.
void pass_signal_back(int number) {
  sigaction(number, &before_ours, nullptr);
  raise(number);
}

void other_faults_still_end_the_process(bool has_rival) {
  const int status = status_of(in_child([&] {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    Segment view(Segment::create(kSize));
    view.remap(false);
    if (has_rival) {
      struct sigaction rival{};
      rival.sa_handler = pass_signal_back;
      for (const int number : {SIGSEGV, SIGBUS}) sigaction(number, &rival, &before_ours);
      is_mapping_written(view.data());
    }
    *static_cast<volatile std::byte*>(view.data()) = std::byte{1};
    expect(is_mapping_written(view.data()), "a write is noticed");
    void* const page = mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *static_cast<volatile int*>(page) = 1;
  }));
  expect(WIFSIGNALED(status) && (WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGBUS),
         "a stray write is fatal", has_rival);
}
#endif

}  // namespace
}  // namespace shoal

int main() {
  using namespace shoal;
  a_sleeper_wakes_when_another_process_changes_its_word();
  a_lock_lasts_as_long_as_its_process();
  committing_keeps_the_contents();
  a_private_mapping_shows_updates_and_hides_its_writes();
#ifdef SHOAL_POSIX
  for (const bool has_rival : {false, true}) other_faults_still_end_the_process(has_rival);
#endif
}
