// Messages between two ranks of a host. Each ordered pair has a ring of packets.
//
// A small message travels with its envelope, so its sender goes on at once. A large one is
// offered, and streamed once the receiver accepts it. Messages that
// nobody has asked for yet are set aside, so one tag never holds up another, and what is set aside
// is bounded: past a ring's worth, small messages wait too.
//
// Whoever waits does the work, and a helper does it if nobody waits. A call must live until it has
// finished or the mailbox is closed.
#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "comm/call_log.h"
#include "comm/helper.h"
#include "comm/limits.h"

namespace shoal {

class Mailbox {
 public:
  static std::size_t bytes(int size, const Limits& limits);

  // `names` are the ranks as error messages call them.
  Mailbox(Membership& membership, CallLog& log, std::byte* memory, const Limits& limits,
          std::vector<int> names);
  ~Mailbox() { close(); }

  void start(Call& call);
  // False if `limit` seconds pass first. The call then goes on.
  bool wait(Call& call, double limit);

  // Drops the calls that have not finished.
  void close();

 private:
  enum class Type : std::uint32_t { kEager, kOffer, kAccept, kData };
  struct Packet;
  struct Ring;

  struct Envelope {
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
    std::deque<Transfer> outbox;
    std::unordered_map<std::uint64_t, Call*> offered;
    std::unordered_map<std::uint64_t, Transfer> accepted;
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
  void help();

  Membership& membership_;
  CallLog& log_;
  const int rank_, size_;
  const Limits limits_;
  const std::size_t ring_bytes_;
  std::byte* const memory_;
  const std::vector<int> names_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Call*> posted_;
  std::list<Arrival> unasked_;
  std::atomic<int> pending_{0}, waiters_{0};
  std::atomic<bool> closed_{false};
  Helper helper_;
};

}  // namespace shoal
