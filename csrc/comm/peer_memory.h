// Reads of a peer's private memory, by process_vm_readv. There are no writes: a peer that has given
// up on a call may have freed the tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/buffer.h"
#include "shm/membership.h"

namespace shoal {

// Throws unless the peer was still holding the memory for us when the read ended.
void read_peer(Membership& membership, int peer, std::uintptr_t address, const Buffer& to);

}  // namespace shoal
