#include "comm/point_to_point.h"

#include <algorithm>

namespace shoal {
namespace {

constexpr std::size_t kGrain = 64;  // Packets and their payloads begin on cache lines.

// There is a ring for each pair, so with many ranks they shrink. Only those in use take memory.
std::size_t ring_bytes(int size, const Limits& limits) {
  const std::size_t shrunk = std::max(limits.ring * 8 / std::max(size, 8), limits.ring / 8);
  return round_up(std::max<std::size_t>(shrunk, 1024), kCacheLine);
}

template <class T>
std::byte* bytes_of(T& value) {
  return reinterpret_cast<std::byte*>(&value);
}

bool matches(const Call& receive, int sender, int tag) {
  return receive.tag == tag && (receive.root == kAnyRank || receive.root == sender);
}

}  // namespace

struct alignas(kGrain) PointToPoint::Packet {
  Type type;
  std::uint32_t size;  // Of the body, which follows.
  std::uint64_t id;    // Numbers the messages from one sender to one receiver.

  std::size_t span() const { return round_up(sizeof(Packet) + size, kGrain); }
};

// Positions count bytes since the start, and the data follow.
struct PointToPoint::Ring {
  alignas(kCacheLine) std::atomic<std::uint64_t> written;
  alignas(kCacheLine) std::atomic<std::uint64_t> read, eager_delivered;
};

std::size_t PointToPoint::bytes(int size, const Limits& limits) {
  return (sizeof(Ring) + ring_bytes(size, limits)) * size * size;
}

PointToPoint::PointToPoint(Membership& membership, CallLog& log, std::byte* memory,
                           const Limits& limits, std::vector<int> global_ranks)
    : membership_(membership),
      log_(log),
      rank_(membership.rank()),
      size_(membership.size()),
      limits_(limits),
      ring_bytes_(ring_bytes(size_, limits)),
      memory_(memory),
      global_ranks_(std::move(global_ranks)),
      peers_(size_),
      progress_thread_([this] { run_in_background(); }) {}

PointToPoint::Ring& PointToPoint::ring(int sender, int receiver) const {
  return reinterpret_cast<Ring*>(memory_)[receiver * size_ + sender];
}

// A range of a ring, in two pieces if it wraps round.
Buffer PointToPoint::bytes_at(Ring& which, std::uint64_t position, std::size_t size) const {
  const std::size_t index = &which - reinterpret_cast<Ring*>(memory_);
  std::byte* const data = memory_ + sizeof(Ring) * size_ * size_ + index * ring_bytes_;
  const std::size_t offset = position % ring_bytes_, first = std::min(size, ring_bytes_ - offset);
  Buffer range(data + offset, first);
  if (first < size) range.append({data, size - first});
  return range;
}

void PointToPoint::start(Call& call) {
  std::unique_lock lock(mutex_);
  membership_.throw_if_broken();
  if (!call.phase) log_.add(call.record);
  ++pending_;
  if (call.kind == Kind::kSend) {
    Peer& peer = peers_[call.root];
    peer.send_queue.push_back({Type::kRequestToSend, peer.next_id++, &call});
    send_to(call.root);
  } else {
    const auto found = std::ranges::find_if(unexpected_, [&](const Arrival& arrival) {
      return matches(call, arrival.sender, arrival.envelope.tag);
    });
    if (found == unexpected_.end()) {
      posted_.push_back(&call);
    } else {
      Arrival arrival = std::move(*found);
      unexpected_.erase(found);
      deliver(call, arrival, {arrival.payload.data(), arrival.payload.size()});
    }
  }
  lock.unlock();
  if (call.finished()) return;
  progress_thread_.schedule();
  membership_.wake(rank_, WaitKind::kMessage);  // A thread that already waits has new work.
}

bool PointToPoint::wait(Call& call, double limit) {
  if (call.finished()) return true;
  struct WaiterCount {
    PointToPoint& owner;
    ~WaiterCount() {
      if (--owner.waiters_ == 0 && owner.pending_ > 0) owner.progress_thread_.schedule();
    }
  } guard{*this};
  ++waiters_;

  const auto done = [&] {
    if (!call.finished()) progress();
    return call.finished();
  };
  if (limit != kForever) {
    if (!done() && !(limit > 0 && membership_.try_wait(done, limit, WaitKind::kMessage))) {
      membership_.check_faults(done, call.root);
    }
    return call.finished();
  }
  membership_.wait_for_one(done, call.root, call.timeout, WaitKind::kMessage);
  return true;
}

void PointToPoint::run_in_background() {
  try {
    membership_.try_wait(
        [this] {
          if (pending_ == 0 || waiters_ > 0 || closed_) return true;
          progress();
          return pending_ == 0;
        },
        kForever, WaitKind::kMessage);
  } catch (const std::exception&) {
    // The membership has recorded the cause, and the waiter raises it.
  }
}

void PointToPoint::close() {
  closed_ = true;
  membership_.wake(rank_, WaitKind::kMessage);
  progress_thread_.stop();
  const std::lock_guard lock(mutex_);  // A waiter may be in the middle of a copy.
}

// Does all that can be done without waiting.
void PointToPoint::progress() {
  const std::lock_guard lock(mutex_);
  if (closed_) throw Broken();
  try {
    for (bool progressed = true; progressed;) {
      progressed = false;
      for (int peer = 0; peer < size_; ++peer) {
        progressed |= receive_from(peer);
        progressed |= send_to(peer);
      }
    }
  } catch (const std::exception& error) {
    if (!membership_.broken()) membership_.abort(error.what());
    closed_ = true;  // A packet is half handled.
    throw;
  }
}

void PointToPoint::finish(Call& call) {
  --pending_;
  call.state = Call::State::kDone;
  if (waiters_ > 0) membership_.wake(rank_, WaitKind::kMessage);
}

bool PointToPoint::send_to(int peer) {
  std::deque<Transfer>& send_queue = peers_[peer].send_queue;
  bool progressed = false;
  while (!send_queue.empty() && send_next(peer, send_queue.front(), ring(rank_, peer))) {
    progressed = true;
    membership_.wake(peer, WaitKind::kMessage);
    const Transfer transfer = send_queue.front();
    if (transfer.type == Type::kData && transfer.done < transfer.call->inputs[0].size()) continue;
    send_queue.pop_front();
    if (transfer.type == Type::kRequestToSend) {
      peers_[peer].requested[transfer.id] = transfer.call;
    } else if (transfer.type == Type::kClearToSend) {
      peers_[peer].receiving.emplace(transfer.id, transfer);
    } else {
      finish(*transfer.call);
    }
  }
  return progressed;
}

// Writes the transfer's next packet, if it fits the ring. A small request becomes eager here.
bool PointToPoint::send_next(int peer, Transfer& transfer, Ring& to) {
  const Call& call = *transfer.call;
  Packet packet{transfer.type, 0, transfer.id};
  std::size_t payload = 0;
  if (transfer.type == Type::kRequestToSend) {
    const std::size_t size = call.inputs[0].size();
    const std::uint64_t undelivered = peers_[peer].eager_sent - to.eager_delivered;
    if (size <= std::min(limits_.eager, ring_bytes_ / 2) &&
        undelivered + sizeof(Envelope) + size <= ring_bytes_) {
      packet.type = Type::kEager;
      payload = size;
    }
    packet.size = sizeof(Envelope);
  } else if (transfer.type == Type::kData) {
    payload = call.inputs[0].available(transfer.done, ring_bytes_ / 4 - sizeof(Packet));
  }
  const std::size_t head = sizeof(Packet) + packet.size;
  packet.size += payload;
  const std::uint64_t position = to.written.load(std::memory_order_relaxed);
  if (position + packet.span() - to.read > ring_bytes_) return false;

  const Buffer packet_bytes = bytes_at(to, position, head + payload);
  packet_bytes.write(0, sizeof packet, bytes_of(packet));
  if (transfer.type == Type::kRequestToSend) {
    const Buffer& input = call.inputs[0];
    Envelope envelope{call.tag, input.size(), call.digest(input), call.record};
    packet_bytes.write(sizeof packet, sizeof envelope, bytes_of(envelope));
  }
  if (payload > 0) {
    call.inputs[0]
        .slice(transfer.done, payload)
        .copy_to(packet_bytes.slice(head, payload), 0, payload, Store::kShared);
  }
  if (packet.type == Type::kEager) peers_[peer].eager_sent += packet.size;
  transfer.type = packet.type;
  transfer.done += payload;
  to.written = position + packet.span();
  return true;
}

bool PointToPoint::receive_from(int peer) {
  Ring& from = ring(peer, rank_);
  const std::uint64_t start = from.read.load(std::memory_order_relaxed), end = from.written;
  for (std::uint64_t position = start; position < end;) {
    Packet packet;
    bytes_at(from, position, sizeof packet).read(0, sizeof packet, bytes_of(packet));
    handle(peer, packet, bytes_at(from, position + sizeof packet, packet.size));
    from.read = position += packet.span();
    membership_.wake(peer, WaitKind::kMessage);
  }
  return start < end;
}

void PointToPoint::handle(int sender, const Packet& packet, const Buffer& body) {
  Peer& peer = peers_[sender];
  if (packet.type == Type::kData) {
    Transfer& transfer = peer.receiving.at(packet.id);
    Call& call = *transfer.call;
    body.copy_to(call.outputs[0].slice(transfer.done, body.size()), 0, body.size(),
                 store_for(call.outputs[0].size()));
    transfer.done += body.size();
    if (transfer.done < call.outputs[0].size()) return;
    peer.receiving.erase(packet.id);
    return finish(call);
  }
  if (packet.type == Type::kClearToSend) {
    Call& call = *peer.requested.extract(packet.id).mapped();
    return peer.send_queue.push_back({Type::kData, packet.id, &call});
  }

  Arrival arrival{sender, packet.id, packet.type == Type::kEager, {}, {}};
  body.read(0, sizeof(Envelope), bytes_of(arrival.envelope));
  const Buffer payload = body.slice(sizeof(Envelope), body.size());
  const auto found = std::ranges::find_if(
      posted_, [&](const Call* call) { return matches(*call, sender, arrival.envelope.tag); });
  if (found != posted_.end()) {
    Call& call = **found;
    posted_.erase(found);
    return deliver(call, arrival, payload);
  }
  arrival.payload.resize(payload.size());
  payload.read(0, payload.size(), arrival.payload.data());
  unexpected_.push_back(std::move(arrival));
}

void PointToPoint::deliver(Call& call, const Arrival& arrival, const Buffer& payload) {
  const Envelope& envelope = arrival.envelope;
  const Buffer& output = call.outputs[0];
  if (envelope.size != output.size() || envelope.digest != call.digest(output)) {
    const auto row = [&](int rank, const Record& record) {
      return "  rank " + std::to_string(global_ranks_[rank]) + ": " + record.describe();
    };
    membership_.abort(row(arrival.sender, envelope.record) + "\n" + row(rank_, call.record),
                      Fault::kUnmatched);
    throw Broken();
  }

  call.source = arrival.sender;
  if (arrival.eager) {
    payload.copy_to(output, 0, output.size());
    ring(arrival.sender, rank_).eager_delivered += sizeof(Envelope) + output.size();
    finish(call);
  } else {
    peers_[arrival.sender].send_queue.push_back({Type::kClearToSend, arrival.id, &call});
  }
}

}  // namespace shoal
