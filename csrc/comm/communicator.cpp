#include "comm/communicator.h"

#include <random>

#include "platform/platform.h"

namespace shoal {

struct alignas(kCacheLine) Communicator::Diagnosis {
  std::atomic<bool> posted;
  Text<256 << 10> text;
};

Communicator::Layout::Layout(int size, const Limits& limits)
    : diagnosis(Membership::segment_size(size)),
      log(diagnosis + sizeof(Diagnosis)),
      collectives(round_up(log + CallLog::bytes(size), 4096)),
      point_to_point(collectives + Collectives::bytes(size, limits)),
      end(point_to_point + PointToPoint::bytes(size, limits)) {}

std::size_t Communicator::segment_size(int size, const Limits& limits) {
  return Layout(size, limits).end;
}

Communicator::Communicator(Segment& segment, int rank, const std::vector<int>& global_ranks,
                           const Limits& limits, std::function<void()> check_signals)
    : layout_(static_cast<int>(global_ranks.size()), limits),
      membership_(segment, rank, static_cast<int>(global_ranks.size()), std::move(check_signals)),
      diagnosis_(reinterpret_cast<Diagnosis*>(segment.data() + layout_.diagnosis)),
      log_(segment.data() + layout_.log, rank),
      collectives_(membership_, log_, segment.data() + layout_.collectives, limits),
      queue_(membership_, collectives_),
      point_to_point_(membership_, log_, segment.data() + layout_.point_to_point, limits,
                      global_ranks) {
  if (segment.size() != layout_.end) {
    throw UsageError("The ranks of this host run different builds of Shoal.");
  }
  const std::size_t bytes_per_rank =
      (layout_.point_to_point - layout_.collectives) / global_ranks.size();
  segment.commit(layout_.collectives + rank * bytes_per_rank, bytes_per_rank);
}

Communicator::~Communicator() {
  // Otherwise a progress thread could wait for a peer until the timeout.
  if (!closed_) membership_.fail({{membership_.rank(), Fault::kExited}});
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

  // Across pid namespaces, a peer's pid names another process, so the probe checks what it reads.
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
    const int pid = membership_.member(peer).pid;
    readable &= read_process_memory(pid, probes[peer].address, &found, sizeof found) &&
                found == probes[peer].secret;
  }
  if (std::ranges::min(gather(readable)) == 1) collectives_.allow_direct();
}

void Communicator::run(Call& call) {
  if (closed_) throw Broken();
  queue_.run(call);
}

void Communicator::start(Call& call) {
  if (closed_) throw Broken();
  traits(call.kind).collective ? queue_.start(call) : point_to_point_.start(call);
}

bool Communicator::wait(Call& call, double limit) {
  return traits(call.kind).collective ? queue_.wait(call, limit)
                                      : point_to_point_.wait(call, limit);
}

void Communicator::close() {
  if (closed_.exchange(true)) return;
  struct LeaveOnExit {
    Communicator& communicator;
    ~LeaveOnExit() {
      communicator.point_to_point_.close();
      communicator.membership_.leave();
    }
  } guard{*this};
  queue_.close();
}

void Communicator::post_diagnosis(std::string_view text) {
  diagnosis_->text.set(text);
  diagnosis_->posted = true;
}

std::optional<std::string> Communicator::diagnosis() const {
  if (!diagnosis_->posted) return std::nullopt;
  return diagnosis_->text.get();
}

}  // namespace shoal
