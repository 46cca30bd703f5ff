// Reads of a peer's private memory. There are no writes, because a peer whose call has failed may
// have freed the tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/buffer.h"
#include "shm/membership.h"

namespace shoal {

// Throws unless the peer was still in the call, and so kept the memory, when the read ended.
void read_peer(Membership& membership, int peer, std::uintptr_t address, const Buffer& to);

}  // namespace shoal
