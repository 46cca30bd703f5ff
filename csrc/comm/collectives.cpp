#include "comm/collectives.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "platform/platform.h"

namespace shoal {
namespace {

constexpr std::size_t kGrain = 64;  // Chunks begin on cache lines, and so on whole elements.
constexpr std::size_t kPage = 4096;

// With very many ranks the slot grows, so that each peer's part of it stays worth a round.
std::size_t slot_bytes(int size, const Limits& limits) {
  return round_up(std::max(limits.slot, std::max(limits.slot / 32, kGrain) * size), kGrain);
}

// The header, the data, and a table of the addresses of the rank's inputs.
std::size_t slot_stride(int size, const Limits& limits) {
  return round_up(kGrain + slot_bytes(size, limits) + sizeof(std::uintptr_t) * size, kPage);
}

std::size_t largest_size(const std::vector<Buffer>& parts) {
  std::size_t largest = 0;
  for (const Buffer& part : parts) largest = std::max(largest, part.size());
  return largest;
}

// A peer publishes its failure before it frees or changes its tensor, so reads of that tensor must
// come before the check for failures. Without this fence, Arm may do them after it.
void finish_reading_peers() {
#if !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

}  // namespace

struct alignas(kGrain) Collectives::Slot {
  std::atomic<std::uint64_t> round;
  // The other fields are valid in the first round of a call.
  std::uint64_t signature, size_checksum;
  std::uint64_t largest;  // The size of the rank's largest input.
  std::uint64_t region;   // The id of the region that holds the rank's tensors, or 0.
  std::uintptr_t region_base;
  double factor;
  bool staged;         // The first window is in this slot.
  bool has_addresses;  // The inputs' addresses are in this slot.

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

std::size_t Collectives::bytes(int size, const Limits& limits) {
  return 2 * size * slot_stride(size, limits);
}

Collectives::Collectives(Membership& membership, CallLog& log, std::byte* memory,
                         const Limits& limits)
    : membership_(membership),
      log_(log),
      rank_(membership.rank()),
      size_(membership.size()),
      limits_(limits),
      slot_bytes_(slot_bytes(size_, limits)),
      slot_stride_(slot_stride(size_, limits)),
      memory_(memory),
      factors_(size_),
      peer_inputs_(size_),
      sources_(size_),
      scratch_(std::make_unique_for_overwrite<std::byte[]>(2 * slot_bytes_)) {
  static_assert(sizeof(Slot) == kGrain);
}

Collectives::Slot& Collectives::slot(int peer, std::uint64_t round) const {
  return *reinterpret_cast<Slot*>(memory_ + (2 * peer + round % 2) * slot_stride_);
}

std::uintptr_t* Collectives::addresses(int peer) const {
  return reinterpret_cast<std::uintptr_t*>(slot(peer, round_).data() + slot_bytes_);
}

// Rounds

void Collectives::publish() {
  slot(rank_, round_).round = round_;
  for (int peer = 0; peer < size_; ++peer) {
    if (slot(peer, round_).round != round_) return;
  }
  membership_.wake_all();  // The last to arrive wakes the rest.
}

void Collectives::wait_for_peers(const Call& call) {
  const auto missing = [this](int peer) { return slot(peer, round_).round != round_; };
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size_ && !missing(arrived)) ++arrived;
    return arrived == size_;
  };
  if (!all_arrived()) membership_.wait(std::ref(all_arrived), missing, call.timeout);
}

void Collectives::barrier(const Call& call) {
  ++round_;
  publish();
  wait_for_peers(call);
}

// The first round

bool Collectives::is_small(const Call& call) const {
  const std::size_t largest = std::max(largest_size(call.inputs), largest_size(call.outputs));
  return largest <= window(call) && !prefers_direct(call, largest) && !is_two_shot(call);
}

// The kernel pins every page that it reads, which mostly costs more than staging does. Only a
// large all-gather, in which every rank is busy copying anyway, has measured faster.
bool Collectives::prefers_direct(const Call& call, std::size_t largest) const {
  return direct_allowed_ && largest >= limits_.direct && call.kind == Kind::kAllGather;
}

void Collectives::open(Call& call) {
  membership_.throw_if_broken();
  if (!call.phase) log_.add(call.record);
  call.protect_inputs();

  Slot header{};
  header.signature = call.signature();
  header.size_checksum = call.size_checksum();
  header.largest = largest_size(call.inputs);
  header.factor = call.factor;
  ++round_;
  header.has_addresses = write_addresses(call, header);
  const bool zero_copy =
      (header.region && header.largest >= limits_.mapped) || prefers_direct(call, header.largest);
  header.staged = !header.has_addresses || !zero_copy;
  if (header.staged) stage(call, 0);

  // Written last and in one copy, because the peers are spinning on this cache line.
  Slot& ours = slot(rank_, round_);
  constexpr std::size_t kStart = offsetof(Slot, signature);
  std::memcpy(reinterpret_cast<std::byte*>(&ours) + kStart,
              reinterpret_cast<std::byte*>(&header) + kStart, sizeof(Slot) - kStart);
  publish();
}

// Writes the inputs' addresses to the slot. False if some input is not contiguous.
bool Collectives::write_addresses(const Call& call, Slot& header) {
  location_ = {};
  bool first = true;
  const auto track_region = [&](const std::byte* address) {
    const Region::Location location = Region::locate(address);
    location_ = first || location.id == location_.id ? location : Region::Location{};
    first = false;
  };
  for (std::size_t part = 0; part < call.inputs.size(); ++part) {
    const Buffer& input = call.inputs[part];
    const std::byte* const address = input.contiguous(0, input.size());
    if (input.size() > 0 && !address) return false;
    if (address) track_region(address);
    addresses(rank_)[part] = reinterpret_cast<std::uintptr_t>(address);
  }
  // A rank that sends nothing shows by its output that it maps the region.
  if (first && !call.outputs.empty() && call.outputs[0].size() > 0) {
    track_region(call.outputs[0].blocks()[0].base);
  }
  if (call.phase) location_ = {};  // The mapped path reduces in place, and a phase does not.
  header.region = location_.id;
  header.region_base = reinterpret_cast<std::uintptr_t>(location_.base);
  return true;
}

void Collectives::check_calls_match(const Call& call) {
  std::uint64_t size_checksum = 0;
  bool same = true;
  for (int peer = 0; peer < size_; ++peer) {
    size_checksum += slot(peer, round_).size_checksum;
    same &= slot(peer, round_).signature == slot(0, round_).signature;
  }
  if (same && size_checksum == 0) return;
  membership_.set_note(call.describe());
  barrier(call);
  membership_.abort("", Fault::kMismatched);
  throw Broken();
}

void Collectives::finish(Call& call) {
  wait_for_peers(call);
  check_calls_match(call);

  std::size_t largest = 0;
  bool staged = true, has_addresses = true, mapped = location_.id != 0;
  for (int peer = 0; peer < size_; ++peer) {
    const Slot& theirs = slot(peer, round_);
    largest = std::max<std::size_t>(largest, theirs.largest);
    staged &= theirs.staged;
    has_addresses &= theirs.has_addresses;
    mapped &= theirs.region == location_.id;
    factors_[peer] = theirs.factor;
  }
  if (traits(call.kind).reduces) reducer_.emplace(call.element, call.op, size_);

  std::size_t written = 0;
  for (const Buffer& output : call.outputs) written += output.size();
  store_ = store_for(written);

  Path path = mapped ? Path::kMapped : Path::kDirect;
  if (!staged && has_addresses && (mapped || prefers_direct(call, largest))) {
    run_zero_copy(call, mapped);
  } else {
    const std::uint64_t first_round = round_;
    if (!staged) next_window(call, 0);  // Some rank expected a path that not all can take.
    is_two_shot(call) ? run_two_shot(call) : run_staged(call, largest);
    path = round_ == first_round ? Path::kSmall : Path::kStaged;
  }
  std::atomic<std::uint64_t>& count = counts_[static_cast<int>(path)];
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

// The staged path

bool Collectives::is_two_shot(const Call& call) const {
  // With two ranks, the one that is not the root is already busy with staging.
  return (call.kind == Kind::kAllReduce || (call.kind == Kind::kReduce && size_ > 2)) &&
         size_ > 1 && call.inputs[0].size() >= limits_.two_shot;
}

// How much of each input passes in one round.
std::size_t Collectives::window(const Call& call) const {
  if (is_two_shot(call)) return slot_bytes_ / size_ / kGrain * kGrain * size_;
  if (!traits(call.kind).input_per_rank) return slot_bytes_;
  return slot_bytes_ / std::max(size_ - 1, 1) / kGrain * kGrain;
}

// The part of a range that `peer` reduces.
Collectives::Range Collectives::chunk(int peer, std::size_t offset, std::size_t size) const {
  const std::size_t width = round_up((size + size_ - 1) / size_, kGrain);
  const std::size_t begin = std::min(size, peer * width);
  return {offset + begin, std::min(width, size - begin)};
}

// Where `sender` stages its data for `receiver`.
std::byte* Collectives::staging_area(const Call& call, int sender, int receiver,
                                     std::uint64_t round) const {
  std::byte* const data = slot(sender, round).data();
  if (is_two_shot(call)) return data + receiver * (window(call) / size_);
  return traits(call.kind).input_per_rank ? data + (receiver - (receiver > sender)) * window(call)
                                          : data;
}

void Collectives::stage(const Call& call, std::size_t offset) {
  const std::size_t width = window(call);
  const bool two_shot = is_two_shot(call);
  for (int peer = 0; peer < size_; ++peer) {
    const Buffer* const input = two_shot ? &call.inputs[0] : call.send_buffer(peer);
    if (peer == rank_ || !input) continue;
    Range range{offset, input->available(offset, width)};
    if (two_shot) range = chunk(peer, offset, range.size);
    input->read(range.offset, range.size, staging_area(call, rank_, peer, round_), Store::kShared);
    if (!two_shot && !traits(call.kind).input_per_rank) return;  // All peers read the one copy.
  }
}

void Collectives::next_window(const Call& call, std::size_t offset) {
  ++round_;
  stage(call, offset);
  publish();
  wait_for_peers(call);
}

void Collectives::run_staged(const Call& call, std::size_t largest) {
  const std::size_t width = window(call);
  for (std::size_t offset = 0;;) {
    if (!traits(call.kind).reduces) {
      for (int step = 0; step < size_; ++step) {
        const int peer = (rank_ + step) % size_;
        const Buffer* const output = call.recv_buffer(peer);
        if (!output) continue;
        const std::size_t size = output->available(offset, width);
        if (peer != rank_) {
          output->write(offset, size, staging_area(call, peer, rank_, round_), store_);
        } else if (*output != *call.send_buffer(rank_)) {
          call.send_buffer(rank_)->copy_to(*output, offset, size, store_);
        }
      }
    } else if (const Buffer* const output = call.recv_buffer(rank_)) {
      for (int peer = 0; peer < size_; ++peer)
        sources_[peer] = staging_area(call, peer, rank_, round_);
      targets_.clear();
      reduce(*call.send_buffer(rank_), output, {offset, output->available(offset, width)});
    }

    offset += width;
    if (offset >= largest) return;
    next_window(call, offset);
  }
}

// A rank reduces its chunk and writes the result over each peer's staged copy, which the peer reads
// a round later. Those cache lines have just moved to its core, so this is cheaper than new ones.
void Collectives::run_two_shot(const Call& call) {
  const Buffer& input = call.inputs[0];
  const Buffer* const output = call.recv_buffer(rank_);
  const std::size_t width = window(call);
  for (std::size_t offset = 0; offset < input.size(); offset += width) {
    const std::size_t size = input.available(offset, width);
    targets_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      std::byte* const staged = staging_area(call, peer, rank_, round_);
      sources_[peer] = staged;
      if (peer != rank_ && call.send_buffer(peer)) targets_.push_back(staged);
    }
    reduce(input, output, chunk(rank_, offset, size));

    barrier(call);
    for (int peer = 0; output && peer < size_; ++peer) {
      const Range theirs = chunk(peer, offset, size);
      if (peer == rank_) continue;
      output->write(theirs.offset, theirs.size, staging_area(call, rank_, peer, round_ - 1));
    }
    if (offset + width < input.size()) next_window(call, offset + width);
  }
}

// Reduces a range of this rank's input with the peers' `sources_`, into the same range of `output`
// and into any `targets_`. The range fits a slot.
void Collectives::reduce(const Buffer& input, const Buffer* output, Range range) {
  if (range.size == 0) return;
  sources_[rank_] = input.contiguous(range.offset, range.size);
  if (!sources_[rank_]) {
    input.read(range.offset, range.size, scratch_.get());
    sources_[rank_] = scratch_.get();
  }
  std::byte* const destination = output ? output->contiguous(range.offset, range.size) : nullptr;
  if (destination) targets_.insert(targets_.begin(), destination);
  if (targets_.empty()) targets_.push_back(scratch_.get() + slot_bytes_);
  (*reducer_)(sources_, factors_.data(), targets_, range.size);
  if (output && !destination) output->write(range.offset, range.size, targets_[0]);
}

// The direct and mapped paths

void Collectives::run_zero_copy(const Call& call, bool mapped) {
  for (int peer = 0; peer < size_; ++peer) {
    peer_inputs_[peer] = addresses(peer)[traits(call.kind).input_per_rank ? rank_ : 0];
    if (mapped) {
      peer_inputs_[peer] += reinterpret_cast<std::uintptr_t>(location_.base);
      peer_inputs_[peer] -= slot(peer, round_).region_base;
    }
  }

  if (!traits(call.kind).reduces) {
    for (int step = 1; step <= size_; ++step) {
      const int peer = (rank_ + step) % size_;
      const Buffer* const output = call.recv_buffer(peer);
      if (!output) continue;
      if (peer == rank_) {
        call.send_buffer(rank_)->copy_to(*output, 0, output->size(), store_);
      } else if (mapped) {
        output->write(0, output->size(), reinterpret_cast<std::byte*>(peer_inputs_[peer]), store_);
      } else {
        read_peer(peer, peer_inputs_[peer], *output);
      }
    }
  } else {
    reduce_mapped(call);
  }
  finish_reading_peers();
  membership_.throw_if_broken();  // A peer that failed may have changed its tensor meanwhile.
  barrier(call);
}

// Throws unless the peer was still in the call, and so kept the memory, when the read ended. There
// are no writes to a peer's private memory, because one whose call has failed may have freed it.
void Collectives::read_peer(int peer, std::uintptr_t address, std::byte* to, std::size_t size) {
  const int error =
      read_process_memory(membership_.member(peer).pid, address, to, size) ? 0 : errno;
  finish_reading_peers();
  if (membership_.left(peer)) membership_.fail({{peer, Fault::kExited}});
  membership_.throw_if_broken();
  if (error == 0) return;
  // A dying process loses its memory a little before it is seen to be dead.
  membership_.try_wait([] { return false; }, error == ESRCH ? 10 : 1);
  membership_.abort("an error while reading a peer's tensor: " +
                    std::generic_category().message(error));
  throw Broken();
}

void Collectives::read_peer(int peer, std::uintptr_t address, const Buffer& to) {
  constexpr std::size_t kScratchBytes = 256 << 10;
  std::vector<std::byte> scratch;
  for (const Buffer::Block& block : to.blocks()) {
    if (std::byte* const destination = to.contiguous(block.position, block.size)) {
      read_peer(peer, address + block.position, destination, block.size);
      continue;
    }
    scratch.resize(kScratchBytes);
    for (std::size_t done = 0; done < block.size; done += kScratchBytes) {
      const std::size_t length = std::min(kScratchBytes, block.size - done);
      read_peer(peer, address + block.position + done, scratch.data(), length);
      to.write(block.position + done, length, scratch.data());
    }
  }
}

void Collectives::reduce_mapped(const Call& call) {
  const bool scatters = call.kind == Kind::kReduceScatter;
  const Buffer& input = call.inputs[scatters ? rank_ : 0];
  const Range ours = scatters ? Range{0, input.size()} : chunk(rank_, 0, input.size());
  for (std::size_t done = 0; done < ours.size; done += slot_bytes_) {
    const Range part{ours.offset + done, std::min(slot_bytes_, ours.size - done)};
    targets_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      auto* const theirs = reinterpret_cast<std::byte*>(peer_inputs_[peer] + part.offset);
      sources_[peer] = theirs;
      if (!scatters && peer != rank_ && call.send_buffer(peer)) targets_.push_back(theirs);
    }
    reduce(input, call.recv_buffer(rank_), part);
  }
}

}  // namespace shoal
