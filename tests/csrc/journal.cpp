// An update whose process is killed at a random instruction is finished by another, with the bits
// of one that was not. That other may be killed too.
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <random>

#include "expect.h"
#include "kernels/kernels.h"

namespace shoal {
namespace {

constexpr std::size_t kCount = 64 * kNormBlock + 37, kSlots = 3;

struct Arrays {
  float master[kCount], gradient[kCount], moments[2][kCount];
  std::uint16_t weight[kCount];
  std::int16_t tops[2][kCount / kStateBlock + 1];
};

struct Shared {
  Arrays arrays;
  std::uint64_t stamps[kCount / kNormBlock + 1];
  std::byte slots[kSlots * kUndoSlotBytes];
};

void update(Arrays& arrays, StateFormat format, unsigned step, const Journal& journal) {
  Update update{Dtype::kBfloat16, arrays.master, arrays.weight,
                arrays.gradient,  0.5,           {arrays.moments[0], arrays.moments[1], nullptr}};
  update.rounding = {format, {}, step};
  if (format == StateFormat::k8Bit)
    update.rounding = {format, {arrays.tops[0], arrays.tops[1]}, step};
  update.journal = journal;
  adam(update, {1e-2, 0.9, 0.99, 1e-8, 0.1, true, static_cast<double>(step)}, kCount, 1);
}

// Returns how many kills have left a block half written.
int run(StateFormat format) {
  void* const memory =
      mmap(nullptr, 2 * sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Shared &shared = *static_cast<Shared*>(memory), &plain = (&shared)[1];
  std::minstd_rand random(1);
  int torn = 0;
  for (unsigned step = 1; step <= 60; ++step) {
    for (float& value : shared.arrays.gradient) value = static_cast<float>(random() % 2001) - 1000;
    std::memcpy(plain.arrays.gradient, shared.arrays.gradient, sizeof(plain.arrays.gradient));
    const auto start = std::chrono::steady_clock::now();
    update(plain.arrays, format, step, {});
    const auto took = std::chrono::steady_clock::now() - start;
    for (std::size_t slot = 0; slot < kSlots - 1; ++slot) {
      const auto share = static_cast<double>(random() % 1000) / 1000;
      const auto delay = std::chrono::duration_cast<std::chrono::microseconds>(took * share);
      const pid_t child = fork();
      if (!child) {  // The alarm's default action ends it.
        const itimerval timer{{}, {0, static_cast<suseconds_t>(delay.count() % 999'999 + 1)}};
        setitimer(ITIMER_REAL, &timer, nullptr);
        update(shared.arrays, format, step, {shared.stamps, step, shared.slots, slot, 1});
        _exit(0);
      }
      waitpid(child, nullptr, 0);
      for (const std::uint64_t stamp : shared.stamps) torn += (stamp & 0xFF) != 0;
    }
    update(shared.arrays, format, step, {shared.stamps, step, shared.slots, kSlots - 1, 1});
    expect(!std::memcmp(&shared.arrays, &plain.arrays, sizeof(Arrays)), "the same bits", step);
  }
  munmap(memory, 2 * sizeof(Shared));
  return torn;
}

}  // namespace
}  // namespace shoal

int main() {
  using shoal::StateFormat;
  int torn = 0;
  for (const auto format : {StateFormat::kPlain, StateFormat::kBfloat16, StateFormat::k8Bit}) {
    torn += shoal::run(format);
  }
  std::printf("%d kills left a block half written\n", torn);
  shoal::expect(torn > 0, "some kill comes in the middle of a block");
}
