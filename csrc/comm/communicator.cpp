#include "comm/communicator.h"

#include <random>
#include <stdexcept>

#include "platform/platform.h"

namespace shoal {

struct alignas(kCacheLine) Communicator::Notice {
  std::atomic<bool> posted;
  Text<256 << 10> text;
};

Communicator::Layout::Layout(int size, const Limits& limits)
    : notice(Membership::segment_size(size)),
      log(notice + sizeof(Notice)),
      collectives(round_up(log + CallLog::bytes(size), 4096)),
      mailbox(collectives + Collectives::bytes(size, limits)),
      end(mailbox + Mailbox::bytes(size, limits)) {}

std::size_t Communicator::segment_size(int size, const Limits& limits) {
  return Layout(size, limits).end;
}

Communicator::Communicator(Segment& segment, int rank, const std::vector<int>& names,
                           const Limits& limits, std::function<void()> check_signals)
    : layout_(static_cast<int>(names.size()), limits),
      membership_(segment, rank, static_cast<int>(names.size()), std::move(check_signals)),
      notice_(reinterpret_cast<Notice*>(segment.data() + layout_.notice)),
      log_(segment.data() + layout_.log, rank),
      collectives_(membership_, log_, segment.data() + layout_.collectives, limits),
      queue_(membership_, collectives_),
      mailbox_(membership_, log_, segment.data() + layout_.mailbox, limits, names) {
  if (segment.size() != layout_.end) {
    throw UsageError("The ranks of this host run different builds of Shoal.");
  }
  const std::size_t share = (layout_.mailbox - layout_.collectives) / names.size();
  segment.commit(layout_.collectives + rank * share, share);
}

Communicator::~Communicator() {
  // Or a helper could wait for a peer for as long as the timeout.
  if (!closed_) membership_.blame({{membership_.rank(), Fault::kExited}});
}

void Communicator::connect(double timeout) {
  const auto gather = [&]<class T>(T ours) {
    std::vector<T> all(membership_.size());
    Call call;
    call.kind = Kind::kAllGather;
    call.rank = membership_.rank();
    call.size = membership_.size();
    call.timeout = timeout;
    call.phase = true;
    call.inputs.emplace_back(reinterpret_cast<std::byte*>(&ours), sizeof ours);
    for (T& each : all) call.outputs.emplace_back(reinterpret_cast<std::byte*>(&each), sizeof each);
    queue_.run(call);
    return all;
  };

  // In another pid namespace a peer's pid names a stranger, so the probe checks what it reads.
  struct Probe {
    std::uintptr_t address;
    std::uint64_t secret;
  };
  std::random_device random;
  const volatile std::uint64_t secret = std::uint64_t{random()} << 32 | random();
  const auto probes = gather(Probe{reinterpret_cast<std::uintptr_t>(&secret), secret});
  int readable = 1;
  for (int peer = 0; peer < membership_.size(); ++peer) {
    std::uint64_t found = 0;
    readable &=
        read_process_memory(membership_.pid(peer), probes[peer].address, &found, sizeof found) &&
        found == probes[peer].secret;
  }
  direct_ = std::ranges::min(gather(readable)) == 1;
  if (direct_) collectives_.allow_direct();
}

void Communicator::refuse_if_closed() const {
  if (closed_) throw Broken();
}

void Communicator::run(Call& call) {
  refuse_if_closed();
  queue_.run(call);
}

void Communicator::start(Call& call) {
  refuse_if_closed();
  traits(call.kind).collective ? queue_.start(call) : mailbox_.start(call);
}

bool Communicator::wait(Call& call, double limit) {
  return traits(call.kind).collective ? queue_.wait(call, limit) : mailbox_.wait(call, limit);
}

void Communicator::close() {
  if (closed_.exchange(true)) return;
  struct Leaving {
    Communicator& communicator;
    ~Leaving() {
      communicator.mailbox_.close();
      communicator.membership_.leave();
    }
  } leaving{*this};
  queue_.close();
}

void Communicator::post_verdict(std::string_view text) {
  notice_->text.set(text);
  notice_->posted = true;
}

std::optional<std::string> Communicator::verdict() const {
  if (!notice_->posted) return std::nullopt;
  return notice_->text.get();
}

}  // namespace shoal
