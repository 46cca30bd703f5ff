// The kernels that sum, update and reduce give the same bits in every instruction set, on every
// processor. The Python tests compare them with torch on x86, and the digests carry that to Arm.
#include "kernels/kernels.h"

#include <cmath>
#include <random>

#include "expect.h"
#include "kernels/low_precision.h"

namespace shoal {
namespace {

using Bytes = std::vector<std::byte>;
constexpr std::size_t kCount = 2 * kGrain + 37;  // Several threads' work, and a tail.
constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat64};

class Run {
 public:
  std::uint64_t digest = 0xCBF29CE484222325;

  void sums() {
    for (const Dtype dtype : kDtypes) {
      Bytes sum = floats(precise(dtype));
      for (const bool overwrite : {true, false, false}) {
        accumulate(dtype, sum.data(), floats(dtype).data(), 0.3, overwrite, kCount, 2);
      }
      std::vector<double> squares(kCount / kNormBlock + 1);
      square_blocks(dtype, sum.data(), squares.data(), kCount, 2);
      add(sum.data(), sum.size());
      add(squares.data(), squares.size() * sizeof(double));
    }
  }

  void adam_updates() {
    updates(3, [](Update update, bool option, int step) {
      if (!option) update.state[2] = nullptr;
      // Powers of these betas are exact, so the C library's pow has no say.
      adam(update, {1e-2, 0.875, 0.984375, 1e-8, 0.1, option, step + 1.0}, kCount, 2);
    });
  }

  void sgd_updates() {
    updates(1, [](Update update, bool option, int step) {
      if (!option) update.state[0] = nullptr;
      sgd(update, {1e-2, 0.9, 0.1, 0.1, step == 2, step == 0}, kCount, 2);
    });
  }

  void reductions() {
    for (int element = 1; element <= static_cast<int>(Element::kFloat8E5M2); ++element) {
      for (int op = 1; op <= static_cast<int>(Op::kXor); ++op) {
        reduce(static_cast<Element>(element), static_cast<Op>(op));
      }
    }
  }

 private:
  static Dtype precise(Dtype dtype) { return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32; }

  void add(const void* data, std::size_t size) {
    for (std::size_t i = 0; i < size; ++i) {
      digest = (digest ^ static_cast<const unsigned char*>(data)[i]) * 0x100000001B3;
    }
  }

  // Some are subnormal in 16 bits. The standard's distributions differ between libraries.
  Bytes floats(Dtype dtype, std::size_t count = kCount) {
    Bytes bytes(count * gradient_size(dtype));
    for (std::size_t i = 0; i < count; ++i) {
      const auto mantissa = static_cast<float>(static_cast<std::int32_t>(random_()));
      const float value = std::ldexp(mantissa, -28 - static_cast<int>(random_() % 24));
      const auto put = [&]<class T>(T each) { reinterpret_cast<T*>(bytes.data())[i] = each; };
      switch (dtype) {
        case Dtype::kFloat32: put(value); break;
        case Dtype::kFloat64: put(double{value}); break;
        case Dtype::kBfloat16: put(Bfloat16::downcast(value)); break;
        case Dtype::kFloat16: put(Float16::downcast(value)); break;
      }
    }
    return bytes;
  }

  template <class Step>
  void updates(std::size_t arrays, Step take_step) {
    for (const Dtype dtype : kDtypes) {
      for (const bool option : {false, true}) {
        Bytes master = floats(precise(dtype)), weight(kCount * 2);
        std::vector<Bytes> state(arrays, Bytes(master.size()));
        for (int step = 0; step < 3; ++step) {
          const Bytes gradient = floats(precise(dtype));
          Update update{dtype, master.data(), weight.data(), gradient.data(), 0.7, {}};
          for (std::size_t i = 0; i < arrays; ++i) update.state[i] = state[i].data();
          take_step(update, option, step);
        }
        state.insert(state.end(), {master, weight});
        for (const Bytes& array : state) add(array.data(), array.size());
      }
    }
  }

  void reduce(Element element, Op op) {
    constexpr std::size_t kLength = 301;
    const ReduceSteps steps = loops().reduce_steps(element, op);
    if (!steps.combine) return;
    // Integers take the bits of floats, which are as good as any.
    const Dtype wide = steps.element_size == 8 ? Dtype::kFloat64 : Dtype::kFloat32;
    Bytes left = floats(wide, kLength), right = floats(wide, kLength), narrow(left.size());
    if (steps.upcast) {
      steps.downcast(narrow.data(), right.data(), kLength);
      steps.upcast(right.data(), narrow.data(), kLength);
    }
    if (steps.scale) steps.scale(left.data(), left.data(), 0.3, kLength);
    steps.combine(left.data(), left.data(), right.data(), kLength);
    if (steps.combine_both) steps.combine_both(left.data(), right.data(), kLength);
    if (steps.divide) steps.divide(left.data(), left.data(), 3, kLength);
    if (steps.downcast) steps.downcast(narrow.data(), left.data(), kLength);
    for (const Bytes* array : {&left, &right, &narrow}) add(array->data(), array->size());
  }

  std::mt19937 random_;
};

}  // namespace
}  // namespace shoal

int main() {
  using namespace shoal;
  const struct {
    const char* name;
    void (Run::*kernels)();
    std::uint64_t digest;
  } cases[] = {{"sums", &Run::sums, 0xF7E897423E4DC7B0},
               {"adam", &Run::adam_updates, 0xC6FF421F1CED798D},
               {"sgd", &Run::sgd_updates, 0xD8EFACB4F889C71D},
               {"reductions", &Run::reductions, 0x1137B2AA7F0A8368}};
  bool is_same = true;
  for (const std::string& set : instruction_sets()) {
    use_instruction_set(set);
    for (const auto& [name, kernels, digest] : cases) {
      Run run;
      (run.*kernels)();
      std::printf("%s %s: 0x%llX\n", set.c_str(), name,
                  static_cast<unsigned long long>(run.digest));
      is_same &= run.digest == digest;
    }
  }
  std::fflush(stdout);
  expect(is_same, "the recorded digests");
}
