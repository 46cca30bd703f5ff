#include "comm/collectives.h"

#include <algorithm>

#include "comm/peer_memory.h"

namespace shoal {
namespace {

constexpr std::size_t kGrain = 64;  // Cuts fall between cache lines, and so between elements.
constexpr std::size_t kPage = 4096;

// With very many ranks the slot grows, so that each peer's cell stays worth a round.
std::size_t slot_bytes(int size, const Limits& limits) {
  return round_up(std::max(limits.slot, std::max(limits.slot / 32, kGrain) * size), kGrain);
}

// The header, the data, and a table of the addresses that the rank offers.
std::size_t slot_stride(int size, const Limits& limits) {
  return round_up(kGrain + slot_bytes(size, limits) + sizeof(std::uintptr_t) * size, kPage);
}

std::size_t longest_of(const std::vector<Buffer>& parts) {
  std::size_t longest = 0;
  for (const Buffer& part : parts) longest = std::max(longest, part.size());
  return longest;
}

}  // namespace

struct alignas(kGrain) Collectives::Slot {
  std::atomic<std::uint64_t> round;
  // The rest holds for the first round of a call.
  std::uint64_t signature, balance;
  std::uint64_t longest;  // Of the rank's inputs.
  std::uint64_t region;   // That holds the rank's tensors, or 0.
  std::uintptr_t region_base;
  double factor;
  bool staged;   // The first window is in this slot.
  bool offered;  // The inputs' addresses are.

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
      offered_(size_),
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

void Collectives::await_peers(const Call& call) {
  const auto missing = [this](int peer) { return slot(peer, round_).round != round_; };
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size_ && !missing(arrived)) ++arrived;
    return arrived == size_;
  };
  if (!all_arrived()) membership_.wait(std::ref(all_arrived), missing, call.timeout);
}

void Collectives::meet(const Call& call) {
  ++round_;
  publish();
  await_peers(call);
}

// The first round

bool Collectives::is_small(const Call& call) const {
  const std::size_t longest = std::max(longest_of(call.inputs), longest_of(call.outputs));
  return longest <= window(call) && !is_worth_reading(call, longest) && !is_sliced(call);
}

// The kernel pins every page that it reads, which mostly costs more than staging does. Only a
// large all-gather, in which every rank is busy copying anyway, has measured faster.
bool Collectives::is_worth_reading(const Call& call, std::size_t longest) const {
  return direct_allowed_ && longest >= limits_.direct && call.kind == Kind::kAllGather;
}

void Collectives::open(Call& call) {
  membership_.refuse_if_broken();
  if (!call.phase) log_.add(call.record);
  call.protect_inputs();

  Slot header{};
  header.signature = call.signature();
  header.balance = call.balance();
  header.longest = longest_of(call.inputs);
  header.factor = call.factor;
  ++round_;
  header.offered = offer(call, header);
  const bool in_place =
      (header.region && header.longest >= limits_.mapped) || is_worth_reading(call, header.longest);
  header.staged = !header.offered || !in_place;
  if (header.staged) stage(call, 0);

  // Last and at one go, because the peers are spinning on this cache line.
  Slot& ours = slot(rank_, round_);
  constexpr std::size_t kStart = offsetof(Slot, signature);
  std::memcpy(reinterpret_cast<std::byte*>(&ours) + kStart,
              reinterpret_cast<std::byte*>(&header) + kStart, sizeof(Slot) - kStart);
  publish();
}

// Lists where each peer's input lies, if each lies in one piece.
bool Collectives::offer(const Call& call, Slot& header) {
  place_ = {};
  bool first = true;
  const auto note_place = [&](const std::byte* address) {
    const Region::Place place = Region::locate(address);
    place_ = first || place.id == place_.id ? place : Region::Place{};
    first = false;
  };
  for (std::size_t part = 0; part < call.inputs.size(); ++part) {
    const Buffer& input = call.inputs[part];
    const std::byte* const address = input.adjacent(0, input.size());
    if (input.size() > 0 && !address) return false;
    if (address) note_place(address);
    addresses(rank_)[part] = reinterpret_cast<std::uintptr_t>(address);
  }
  // A rank that gives nothing shows by its output that it maps the region.
  if (first && !call.outputs.empty() && call.outputs[0].size() > 0) {
    note_place(call.outputs[0].blocks()[0].base);
  }
  if (call.phase) place_ = {};  // The mapped path reduces in place, and a phase does not.
  header.region = place_.id;
  header.region_base = reinterpret_cast<std::uintptr_t>(place_.base);
  return true;
}

void Collectives::require_agreement(const Call& call) {
  std::uint64_t balance = 0;
  bool same = true;
  for (int peer = 0; peer < size_; ++peer) {
    balance += slot(peer, round_).balance;
    same &= slot(peer, round_).signature == slot(0, round_).signature;
  }
  if (same && balance == 0) return;
  membership_.set_note(call.describe());
  meet(call);
  membership_.abort("", Fault::kMismatched);
  throw Broken();
}

void Collectives::finish(Call& call) {
  await_peers(call);
  require_agreement(call);

  std::size_t longest = 0;
  bool staged = true, offered = true, mapped = place_.id != 0;
  for (int peer = 0; peer < size_; ++peer) {
    const Slot& theirs = slot(peer, round_);
    longest = std::max<std::size_t>(longest, theirs.longest);
    staged &= theirs.staged;
    offered &= theirs.offered;
    mapped &= theirs.region == place_.id;
    factors_[peer] = theirs.factor;
  }
  if (traits(call.kind).reduces) reducer_.emplace(call.element, call.op, size_);

  std::size_t written = 0;
  for (const Buffer& output : call.outputs) written += output.size();
  store_ = store_for(written);

  Path path = mapped ? Path::kMapped : Path::kDirect;
  if (!staged && offered && (mapped || is_worth_reading(call, longest))) {
    run_in_place(call, mapped);
  } else {
    const std::uint64_t first_round = round_;
    if (!staged) next_window(call, 0);  // Some rank hoped for a path that not all can take.
    is_sliced(call) ? run_sliced(call) : run_staged(call, longest);
    path = round_ == first_round ? Path::kSmall : Path::kStaged;
  }
  std::atomic<std::uint64_t>& count = counts_[static_cast<int>(path)];
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

// Through the slots

bool Collectives::is_sliced(const Call& call) const {
  // Of two ranks, the one that is not the root is busy enough with staging.
  return (call.kind == Kind::kAllReduce || (call.kind == Kind::kReduce && size_ > 2)) &&
         size_ > 1 && call.inputs[0].size() >= limits_.sliced;
}

// How much of each input passes in one round.
std::size_t Collectives::window(const Call& call) const {
  if (is_sliced(call)) return slot_bytes_ / size_ / kGrain * kGrain * size_;
  if (!traits(call.kind).input_per_rank) return slot_bytes_;
  return slot_bytes_ / std::max(size_ - 1, 1) / kGrain * kGrain;
}

// The peer's share of a range.
Collectives::Range Collectives::slice(int peer, std::size_t offset, std::size_t size) const {
  const std::size_t width = round_up((size + size_ - 1) / size_, kGrain);
  const std::size_t begin = std::min(size, peer * width);
  return {offset + begin, std::min(width, size - begin)};
}

// Where one rank leaves data for another.
std::byte* Collectives::cell(const Call& call, int giver, int taker, std::uint64_t round) const {
  std::byte* const data = slot(giver, round).data();
  if (is_sliced(call)) return data + taker * (window(call) / size_);
  return traits(call.kind).input_per_rank ? data + (taker - (taker > giver)) * window(call) : data;
}

void Collectives::stage(const Call& call, std::size_t offset) {
  const std::size_t most = window(call);
  const bool sliced = is_sliced(call);
  for (int peer = 0; peer < size_; ++peer) {
    const Buffer* const input = sliced ? &call.inputs[0] : call.to(peer);
    if (peer == rank_ || !input) continue;
    Range range{offset, input->available(offset, most)};
    if (sliced) range = slice(peer, offset, range.size);
    input->read(range.offset, range.size, cell(call, rank_, peer, round_));
    if (!sliced && !traits(call.kind).input_per_rank) return;  // All peers read the one copy.
  }
}

void Collectives::next_window(const Call& call, std::size_t offset) {
  ++round_;
  stage(call, offset);
  publish();
  await_peers(call);
}

void Collectives::run_staged(const Call& call, std::size_t longest) {
  const std::size_t most = window(call);
  for (std::size_t offset = 0;;) {
    if (!traits(call.kind).reduces) {
      for (int step = 0; step < size_; ++step) {
        const int peer = (rank_ + step) % size_;
        const Buffer* const output = call.from(peer);
        if (!output) continue;
        const std::size_t size = output->available(offset, most);
        if (peer != rank_) {
          output->write(offset, size, cell(call, peer, rank_, round_), store_);
        } else if (*output != *call.to(rank_)) {
          call.to(rank_)->copy_to(*output, offset, size, store_);
        }
      }
    } else if (const Buffer* const output = call.from(rank_)) {
      for (int peer = 0; peer < size_; ++peer) sources_[peer] = cell(call, peer, rank_, round_);
      targets_.clear();
      reduce(*call.to(rank_), output, {offset, output->available(offset, most)});
    }

    offset += most;
    if (offset >= longest) return;
    next_window(call, offset);
  }
}

// A rank overwrites each peer's share of its slice with the result, which the peer collects a round
// later. Those cache lines have just moved to its core, so this is cheaper than filling others.
void Collectives::run_sliced(const Call& call) {
  const Buffer& input = call.inputs[0];
  const Buffer* const output = call.from(rank_);
  const std::size_t most = window(call);
  for (std::size_t offset = 0; offset < input.size(); offset += most) {
    const std::size_t size = input.available(offset, most);
    targets_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      std::byte* const share = cell(call, peer, rank_, round_);
      sources_[peer] = share;
      if (peer != rank_ && call.to(peer)) targets_.push_back(share);
    }
    reduce(input, output, slice(rank_, offset, size));

    meet(call);
    for (int peer = 0; output && peer < size_; ++peer) {
      const Range theirs = slice(peer, offset, size);
      if (peer == rank_) continue;
      output->write(theirs.offset, theirs.size, cell(call, rank_, peer, round_ - 1));
    }
    if (offset + most < input.size()) next_window(call, offset + most);
  }
}

// Reduces a range of this rank's input with the peers' `sources_`, into the same range of `output`
// and into any `targets_`. The range fits a slot.
void Collectives::reduce(const Buffer& input, const Buffer* output, Range range) {
  if (range.size == 0) return;
  sources_[rank_] = input.adjacent(range.offset, range.size);
  if (!sources_[rank_]) {
    input.read(range.offset, range.size, scratch_.get());
    sources_[rank_] = scratch_.get();
  }
  std::byte* const place = output ? output->adjacent(range.offset, range.size) : nullptr;
  if (place) targets_.insert(targets_.begin(), place);
  if (targets_.empty()) targets_.push_back(scratch_.get() + slot_bytes_);
  (*reducer_)(sources_, factors_.data(), targets_, range.size);
  if (output && !place) output->write(range.offset, range.size, targets_[0]);
}

// From the peers' own tensors

void Collectives::run_in_place(const Call& call, bool mapped) {
  const Traits& is = traits(call.kind);
  for (int peer = 0; peer < size_; ++peer) {
    offered_[peer] = addresses(peer)[is.input_per_rank ? rank_ : 0];
    if (mapped) {
      offered_[peer] += reinterpret_cast<std::uintptr_t>(place_.base);
      offered_[peer] -= slot(peer, round_).region_base;
    }
  }

  if (!is.reduces) {
    for (int step = 1; step <= size_; ++step) {
      const int peer = (rank_ + step) % size_;
      const Buffer* const output = call.from(peer);
      if (!output) continue;
      if (peer == rank_) {
        call.to(rank_)->copy_to(*output, 0, output->size(), store_);
      } else if (mapped) {
        output->write(0, output->size(), reinterpret_cast<std::byte*>(offered_[peer]), store_);
      } else {
        read_peer(membership_, peer, offered_[peer], *output);
      }
    }
  } else {
    reduce_mapped(call);
  }
  membership_.refuse_if_broken();  // A peer that gave up may have changed its tensor under us.
  meet(call);
}

void Collectives::reduce_mapped(const Call& call) {
  const bool scatters = call.kind == Kind::kReduceScatter;
  const Buffer& input = call.inputs[scatters ? rank_ : 0];
  const Range ours = scatters ? Range{0, input.size()} : slice(rank_, 0, input.size());
  for (std::size_t done = 0; done < ours.size; done += slot_bytes_) {
    const Range part{ours.offset + done, std::min(slot_bytes_, ours.size - done)};
    targets_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      auto* const theirs = reinterpret_cast<std::byte*>(offered_[peer] + part.offset);
      sources_[peer] = theirs;
      if (!scatters && peer != rank_ && call.to(peer)) targets_.push_back(theirs);
    }
    reduce(input, call.from(rank_), part);
  }
}

}  // namespace shoal
