// Turns the arguments of a torch.distributed call into a Call, and checks them. It reads tensors
// through their Python attributes, so that one build serves every torch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/call.h"
#include "python/bindings.h"

namespace shoal {

// Keeps its tensors alive.
struct TensorCall : Call {
  std::vector<nb::object> tensors;
};

// What Python passes in about the installed torch.
struct TorchInfo {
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

class CallBuilder {
 public:
  // How a list of tensors is divided among the ranks. With nullopt, the list holds each rank's
  // tensors in rank order. Otherwise each tensor is split into these row counts, or evenly if
  // empty.
  using Splits = std::optional<std::vector<std::int64_t>>;

  // `global_ranks` lists the group's ranks, for error messages.
  CallBuilder(TorchInfo torch, int rank, std::vector<int> global_ranks);

  struct Arguments {
    Kind kind;
    nb::list inputs, outputs;  // One and the same list, for a call that works in place.
    nb::handle options;        // Torch's, or None.
    Splits input_splits, output_splits;
    std::optional<int> peer;  // Of a message or a signal.
    int tag;
    bool blocking = is_blocking(options);
  };

  // False unless all tensors are plain, dense and on the CPU.
  bool build(TensorCall& call, const Arguments& arguments) const;

  static bool is_blocking(nb::handle options);

  double timeout = kForever;  // The default, for calls whose options set none.

 private:
  struct Operand;

  bool read(nb::list tensors, TensorCall& call, std::vector<Operand>& operands) const;
  void read_options(Call& call, const Arguments& arguments) const;
  void find_call_site(Record& record) const;
  std::vector<Buffer> divide_among_ranks(const Call& call, std::vector<Operand>& operands,
                                         const Splits& splits, std::size_t per_rank,
                                         const char* side) const;
  void check_reduction(Call& call, const std::vector<Operand>& inputs) const;

  TorchInfo torch_;
  int rank_, size_;
  // Finding a line walks its function's whole table, and calls mostly come from a loop.
  mutable struct {
    nb::object code;
    int instruction, line;
  } last_site_{};
  std::vector<int> global_ranks_;
};

}  // namespace shoal
