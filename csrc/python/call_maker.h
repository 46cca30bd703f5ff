// Turns the arguments of a torch.distributed call into a Call, and checks them. It reads tensors
// through their Python attributes, so that one build serves every torch.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "comm/call.h"
#include "python/bindings.h"

namespace shoal {

// Keeps its tensors alive.
struct TensorCall : Call {
  std::vector<nb::object> tensors;
};

// What Python tells us of torch.
struct TorchFacts {
  struct Dtype {
    nb::object object;
    std::string name;
    std::size_t size;
    Element element;
    bool complex;
    std::uint64_t id = std::hash<std::string>{}(name);
  };

  std::vector<Dtype> dtypes;
  std::vector<nb::object> tensor_types;
  nb::object strided, no_timeout;
  std::vector<Op> ops;                     // By the number that torch gives each.
  std::vector<std::string> library_paths;  // A call's site is its first frame outside these.
};

class CallMaker {
 public:
  // How a list of tensors is divided among the ranks. With none, the list holds each rank's
  // tensors in turn. Otherwise each tensor is cut, into so many rows, or evenly if this is empty.
  using Cut = std::optional<std::vector<std::int64_t>>;

  // `names` are the group's ranks as the whole job numbers them.
  CallMaker(TorchFacts facts, int rank, std::vector<int> names);

  struct Arguments {
    Kind kind;
    nb::list inputs, outputs;  // One and the same list, for a call that works in place.
    nb::handle options;        // Torch's, or None.
    Cut input_cut, output_cut;
    std::optional<int> peer;  // Of a message or a signal.
    int tag;
  };

  // False unless all tensors are plain, dense and on the CPU.
  bool make(TensorCall& call, const Arguments& arguments) const;

  static bool is_blocking(nb::handle options);

  double timeout = kForever;  // Of calls that have none of their own.

 private:
  struct Operand;

  bool read(nb::list tensors, TensorCall& call, std::vector<Operand>& operands) const;
  void read_options(Call& call, const Arguments& arguments) const;
  void find_site(Record& record) const;
  std::vector<Buffer> divide(const Call& call, std::vector<Operand>& operands, const Cut& cut,
                             std::size_t per_rank, const char* side) const;
  void check_reduction(Call& call, const std::vector<Operand>& inputs) const;

  TorchFacts facts_;
  int rank_, size_;
  // Finding a line walks its function's whole table, and calls mostly come from a loop.
  mutable struct {
    nb::object code;
    int instruction, line;
  } last_site_{};
  std::vector<int> names_;
};

}  // namespace shoal
