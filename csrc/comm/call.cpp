#include "comm/call.h"

#include <algorithm>
#include <iterator>

namespace shoal {
namespace {

constexpr const char* kOpNames[] = {"",    "SUM", "AVG",  "PREMUL_SUM", "PRODUCT",
                                    "MIN", "MAX", "BAND", "BOR",        "BXOR"};

void add_item(std::string& list, const std::string& item) {
  if (!item.empty()) list.append(list.empty() ? "" : ", ").append(item);
}

std::string list_sizes(const char* verb, const std::vector<Buffer>& parts) {
  std::string text;
  for (const Buffer& part : parts) add_item(text, std::to_string(part.size()));
  return parts.empty() ? "" : verb + (" [" + text + "] bytes");
}

bool uneven(const std::vector<Buffer>& parts) {
  return std::ranges::adjacent_find(parts, std::not_equal_to{}, &Buffer::size) != parts.end();
}

struct Access {
  std::span<std::byte> extent;
  bool reads, writes;
};

bool conflict(std::vector<Access>& accesses) {
  std::ranges::sort(accesses, {}, [](const Access& access) { return access.extent.data(); });
  const std::byte *read_end = nullptr, *write_end = nullptr;
  for (const auto& [extent, reads, writes] : accesses) {
    const std::byte *begin = extent.data(), *end = begin + extent.size();
    if ((reads && begin < write_end) || (writes && begin < read_end)) return true;
    if (reads) read_end = std::max(read_end, end);
    if (writes) write_end = std::max(write_end, end);
  }
  return false;
}

bool same_memory(const Buffer::Block& one, const Buffer::Block& other) {
  if (one.dimensions.empty() && other.dimensions.empty()) {
    return one.base + one.begin == other.base + other.begin && one.size == other.size;
  }
  return one == other;
}

}  // namespace

// A record is read from a peer's memory, perhaps while it is being written.
const Traits& traits(Kind kind) { return kTraits[static_cast<int>(kind) % std::size(kTraits)]; }
const char* name(Op op) { return kOpNames[static_cast<int>(op) % std::size(kOpNames)]; }

std::string Record::describe(const std::string& details) const {
  std::string arguments;
  if (tensors > 0) {
    for (int i = 0; i < std::min<int>(dimensions, kMaxDimensions); ++i) {
      add_item(arguments, std::to_string(shape[i]));
    }
    arguments = dtype.get() + "[" + arguments + "]";
  }
  if (tensors > 1) arguments += " and " + std::to_string(tensors - 1) + " more";
  add_item(arguments, name(op));
  if (const char* root_name = traits(kind).root_name) {
    add_item(arguments, root_name + ("=" + (root == kAnyRank ? "any" : std::to_string(root))));
  }
  if (tag != 0 && !traits(kind).collective) {
    add_item(arguments, (kind == Kind::kWaitSignal ? "channel=" : "tag=") + std::to_string(tag));
  }
  add_item(arguments, details);
  const std::string site = line ? " at " + file.get() + ":" + std::to_string(line) : "";
  return traits(kind).name + ("(" + arguments + ")") + site;
}

const Buffer* Call::send_buffer(int peer) const {
  const Traits& pattern = traits(kind);
  if (inputs.empty() || (pattern.to_root && peer != root) || (pattern.from_root && rank != root)) {
    return nullptr;
  }
  return &inputs[pattern.input_per_rank ? peer : 0];
}

const Buffer* Call::recv_buffer(int peer) const {
  const Traits& pattern = traits(kind);
  if (outputs.empty() || (pattern.from_root && peer != root) || (pattern.to_root && rank != root)) {
    return nullptr;
  }
  return &outputs[pattern.output_per_rank ? peer : 0];
}

std::uint64_t Call::signature() const {
  return hash(hash(static_cast<int>(kind) << 8 | static_cast<int>(op), root), tag);
}

std::uint64_t Call::digest(const Buffer& buffer) const {
  return phase ? buffer.size() : buffer.digest();
}

std::uint64_t Call::size_checksum() const {
  std::uint64_t sum = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (const Buffer* sent = send_buffer(peer)) sum += hash(hash(rank, peer), digest(*sent));
    if (const Buffer* received = recv_buffer(peer))
      sum -= hash(hash(peer, rank), digest(*received));
  }
  return sum;
}

std::string Call::describe() const {
  std::string details;
  if (uneven(inputs) || uneven(outputs) || kind == Kind::kAllToAll || record.tensors > 1) {
    add_item(details, list_sizes("sending", inputs));
    if (outputs != inputs) add_item(details, list_sizes("expecting", outputs));
  }
  return record.describe(details);
}

void Call::protect_inputs() {
  if (inputs.empty() || outputs.empty()) return;
  // The call is in place if what a rank sends to itself already lies where it is received.
  const Buffer *own_input = send_buffer(rank), *own_output = recv_buffer(rank);
  const bool in_place = own_input && own_output &&
                        std::ranges::equal(own_input->blocks(), own_output->blocks(), same_memory);
  if (in_place && inputs.size() == 1 && outputs.size() == 1 && own_input->blocks().size() <= 1) {
    return;
  }

  std::vector<Access> accesses;
  std::size_t bytes = 0;
  for (const Buffer& input : inputs) {
    bytes += input.size();
    if (in_place && &input == own_input) continue;
    for (const auto& block : input.blocks()) accesses.push_back({block.extent(), true, false});
  }
  for (const Buffer& output : outputs) {
    const bool reads = in_place && &output == own_output;
    for (const auto& block : output.blocks()) accesses.push_back({block.extent(), reads, true});
  }
  if (!conflict(accesses)) return;

  auto copies = std::make_unique_for_overwrite<std::byte[]>(bytes);
  for (std::byte* next = copies.get(); Buffer& input : inputs) {
    input.read(0, input.size(), next);
    input = input.relocated(next);
    next += input.size();
  }
  copies_ = std::move(copies);
}

}  // namespace shoal
