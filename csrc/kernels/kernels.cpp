#include "kernels/kernels.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "platform/threads.h"

namespace shoal {
namespace {

struct InstructionSet {
  std::string name;
  const Loops* loops;
  const layers::Loops* layer_loops;
};

std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) {
      found.push_back({"avx512_bf16", &avx512_loops, &layers::avx512_bf16::loops});
    }
    found.push_back({"avx512", &avx512_loops, &layers::avx512::loops});
  }
  // Every CPU with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", &avx2_loops, &layers::avx2::loops});
  }
#endif
  found.push_back({"baseline", &baseline_loops, &layers::baseline::loops});
  return found;
}

InstructionSet chosen = supported_sets().front();

std::size_t state_size(const Update& update) {
  const StateFormat format = update.rounding.format;
  return format == StateFormat::kPlain  ? sum_size(update.dtype)
         : format == StateFormat::k8Bit ? 1
                                        : 2;
}

// Copies all that an update overwrites in one norm block to an undo slot, or back.
void copy_block(const Update& update, std::size_t at, std::size_t length, std::byte* slot,
                bool restores) {
  const auto copy = [&](void* array, std::size_t first, std::size_t count, std::size_t width) {
    if (!array) return;
    std::byte* const place = static_cast<std::byte*>(array) + first * width;
    std::memcpy(restores ? place : slot, restores ? slot : place, count * width);
    slot += count * width;
  };
  copy(update.master, at, length, sum_size(update.dtype));
  for (void* array : update.state) copy(array, at, length, state_size(update));
  for (std::int16_t* tops : update.rounding.tops) {
    copy(tops, at / kStateBlock, (length + kStateBlock - 1) / kStateBlock, sizeof(*tops));
  }
}

// All that a killed process has stored becomes visible, so only the compiler must keep the order.
template <class Loop>
void run_journaled(const Update& update, std::size_t count, int threads, Loop loop) {
  constexpr int kSlotBits = 20;
  const Journal& journal = update.journal;
  const std::uint64_t done = journal.number << kSlotBits;
  std::vector<std::atomic_flag> taken(journal.slot_count);
  threads = std::min(threads, static_cast<int>(journal.slot_count));
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    std::size_t own = 0;
    while (taken[own].test_and_set()) own = (own + 1) % taken.size();
    for (std::size_t at = begin; at < end; at += kNormBlock) {
      volatile std::uint64_t& stamp = journal.stamps[at / kNormBlock];
      if (stamp == done) continue;
      const bool is_torn = stamp > done;
      const std::size_t slot = is_torn ? stamp - done - 1 : journal.first_slot + own;
      const std::size_t length = std::min(kNormBlock, end - at);
      copy_block(update, at, length, journal.slots + slot * kUndoSlotBytes, is_torn);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      stamp = done + slot + 1;
      std::atomic_signal_fence(std::memory_order_seq_cst);
      loop(at, at + length);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      stamp = done;
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    taken[own].clear();
  });
}

// Old values are copied a little at a time, so that the loop finds them in the cache.
template <class Loop>
void run_update(const Update& update, std::size_t count, int threads, Loop loop) {
  if (update.journal.stamps) return run_journaled(update, count, threads, loop);
  constexpr std::size_t kCopied = 2 * kNormBlock;
  const std::size_t wide = sum_size(update.dtype), narrow = state_size(update);
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    if (!update.old_master) return loop(begin, end);
    for (std::size_t at = begin; at < end; at += kCopied) {
      const std::size_t length = std::min(kCopied, end - at);
      const auto copy = [&](void* to, const void* from, std::size_t width) {
        if (!from) return;
        std::memcpy(static_cast<std::byte*>(to) + at * width,
                    static_cast<const std::byte*>(from) + at * width, length * width);
      };
      copy(update.master, update.old_master, wide);
      for (int array = 0; array < 3; ++array)
        copy(update.state[array], update.old_state[array], narrow);
      loop(at, at + length);
    }
  });
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& supported : supported_sets()) names.push_back(supported.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto& supported : supported_sets()) {
    if (supported.name == name) {
      chosen = supported;
      return;
    }
  }
  throw std::invalid_argument("this CPU has no instruction set called " + name);
}

const Loops& loops() { return *chosen.loops; }
const layers::Loops& layer_loops() { return *chosen.layer_loops; }

void accumulate(Dtype dtype, void* sum, const void* gradient, double scale, bool overwrite,
                std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    loops().accumulate(dtype, static_cast<std::byte*>(sum) + begin * sum_size(dtype),
                       static_cast<const std::byte*>(gradient) + begin * gradient_size(dtype),
                       scale, overwrite, end - begin);
  });
}

void square_blocks(Dtype dtype, const void* sum, double* squares, std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    loops().square_blocks(dtype, static_cast<const std::byte*>(sum) + begin * sum_size(dtype),
                          squares + begin / kNormBlock, end - begin);
  });
}

void adam(const Update& update, const AdamSettings& settings, std::size_t count, int threads) {
  run_update(update, count, threads, [&](std::size_t begin, std::size_t end) {
    loops().adam(update, settings, begin, end);
  });
}

void sgd(const Update& update, const SgdSettings& settings, std::size_t count, int threads) {
  run_update(update, count, threads, [&](std::size_t begin, std::size_t end) {
    loops().sgd(update, settings, begin, end);
  });
}

void quantize(int bits, const float* values, void* rows, std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    loops().quantize(bits, values, rows, begin, end);
  });
}

void unpack_weight(const PackedWeight& weight, Dtype dtype, void* out, std::size_t count,
                   int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    loops().unpack_weight(weight, dtype, out, begin, end);
  });
}

void add_quantized(int bits, const void* rows, float* sum, float sign, bool overwrite,
                   std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    loops().add_quantized(bits, rows, sum, sign, overwrite, begin, end);
  });
}

}  // namespace shoal
