// Sends and receives between the ranks of a host, with MPI's two protocols. Each ordered pair of
// ranks has a ring buffer of packets.
//
// A small message is *eager*: it travels with its envelope, so the send completes at once. A large
// one uses a *rendezvous*: request to send, clear to send, then the data. Messages with no posted
// receive wait in the *unexpected* queue, so one tag never blocks another. That queue is bounded:
// beyond one ring's worth of bytes, small messages use the rendezvous too.
//
// A thread that waits makes the progress, and the progress thread does so if none waits. A call
// must live until it has finished or this object is closed.
#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "comm/call_log.h"
#include "comm/limits.h"
#include "comm/progress_thread.h"

namespace shoal {

class PointToPoint {
 public:
  static std::size_t bytes(int size, const Limits& limits);

  // `global_ranks` lists the host's ranks, for error messages.
  PointToPoint(Membership& membership, CallLog& log, std::byte* memory, const Limits& limits,
               std::vector<int> global_ranks);
  ~PointToPoint() { close(); }

  void start(Call& call);
  // False if `limit` seconds pass first. The call then stays in progress.
  bool wait(Call& call, double limit);

  // Drops the calls that have not finished.
  void close();

 private:
  enum class Type : std::uint32_t { kEager, kRequestToSend, kClearToSend, kData };
  struct Packet;
  struct Ring;

  struct alignas(64) Envelope {
    int tag;
    std::uint64_t size, digest;
    Record record;
  };
  struct Arrival {
    int sender;
    std::uint64_t id;
    bool eager;
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  struct Transfer {
    Type type;
    std::uint64_t id;
    Call* call;
    std::size_t done = 0;
  };
  struct Peer {
    std::deque<Transfer> send_queue;
    std::unordered_map<std::uint64_t, Call*> requested;
    std::unordered_map<std::uint64_t, Transfer> receiving;
    std::uint64_t next_id = 0, eager_sent = 0;
  };

  Ring& ring(int sender, int receiver) const;
  Buffer bytes_at(Ring& ring, std::uint64_t position, std::size_t size) const;
  void progress();
  bool send_to(int peer);
  bool send_next(int peer, Transfer& transfer, Ring& ring);
  bool receive_from(int peer);
  void handle(int peer, const Packet& packet, const Buffer& body);
  void deliver(Call& call, const Arrival& arrival, const Buffer& payload);
  void finish(Call& call);
  void run_in_background();

  Membership& membership_;
  CallLog& log_;
  const int rank_, size_;
  const Limits limits_;
  const std::size_t ring_bytes_;
  std::byte* const memory_;
  const std::vector<int> global_ranks_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Call*> posted_;
  std::list<Arrival> unexpected_;
  std::atomic<int> pending_{0}, waiters_{0};
  std::atomic<bool> closed_{false};
  ProgressThread progress_thread_;
};

}  // namespace shoal
