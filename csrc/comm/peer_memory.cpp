#include "comm/peer_memory.h"

#include <cerrno>
#include <system_error>

#include "platform/platform.h"

namespace shoal {

static void read_peer(Membership& membership, int peer, std::uintptr_t address, std::byte* to,
                      std::size_t size) {
  const int error = read_process_memory(membership.pid(peer), address, to, size) ? 0 : errno;
  // Orders the read before the checks: a peer publishes its failure before it frees the tensor.
#if !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  if (membership.left(peer)) membership.fail({{peer, Fault::kExited}});
  membership.throw_if_broken();
  if (error == 0) return;
  // A dying process loses its memory a little before it is seen to be dead.
  membership.try_wait([] { return false; }, error == ESRCH ? 10 : 1);
  membership.abort("an error while reading a peer's tensor: " +
                   std::generic_category().message(error));
  throw Broken();
}

void read_peer(Membership& membership, int peer, std::uintptr_t address, const Buffer& to) {
  constexpr std::size_t kScratchBytes = 256 << 10;
  std::vector<std::byte> scratch;
  for (const Buffer::Block& block : to.blocks()) {
    if (std::byte* const destination = to.contiguous(block.position, block.size)) {
      read_peer(membership, peer, address + block.position, destination, block.size);
      continue;
    }
    scratch.resize(kScratchBytes);
    for (std::size_t done = 0; done < block.size; done += kScratchBytes) {
      const std::size_t length = std::min(kScratchBytes, block.size - done);
      read_peer(membership, peer, address + block.position + done, scratch.data(), length);
      to.write(block.position + done, length, scratch.data());
    }
  }
}

}  // namespace shoal
