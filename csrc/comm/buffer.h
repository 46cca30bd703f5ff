// A buffer is a sequence of bytes that need not be contiguous in memory: any number of tensors,
// each in row-major order whatever its strides. Collectives read and write it a range at a time, so
// a strided or coalesced call needs no copy of the whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shoal {

// Mixes the bits well enough that sums of hashes do not collide by accident.
constexpr std::uint64_t hash(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t bits = (seed + 0x9E3779B97F4A7C15) * 0xD1342543DE82EF95 + value;
  bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93;
  return bits ^ bits >> 29;
}

// How a copy writes. `kShared` is for memory that a peer has read, and will read again.
enum class Store { kCached, kStreaming, kShared };

// A result too large for the caches uses non-temporal stores, which do not read the old contents.
constexpr Store store_for(std::size_t bytes) {
  return bytes >= (8 << 20) ? Store::kStreaming : Store::kCached;
}

class Buffer {
 public:
  struct Dimension {
    std::size_t count, stride;  // The stride is in bytes.
    bool operator==(const Dimension&) const = default;
  };

  // A range of one tensor's bytes.
  struct Block {
    std::byte* base;
    std::size_t run;                    // This many bytes are contiguous,
    std::vector<Dimension> dimensions;  // and repeat like this, innermost first.
    std::size_t begin, size;
    std::uint64_t dtype;
    std::size_t position = 0;  // In the buffer.

    // The memory that it lies in, gaps included.
    std::span<std::byte> extent() const;
    bool operator==(const Block&) const = default;
  };

  Buffer() = default;
  Buffer(std::byte* data, std::size_t size, std::uint64_t dtype = 0);
  // `dimensions` are outermost first, as torch lists them.
  Buffer(std::byte* data, std::size_t item_size, std::span<const Dimension> dimensions,
         std::uint64_t dtype);

  // Concatenates `parts`, and merges tensors that are neighbors in memory into one block.
  static Buffer join(std::span<const Buffer> parts);

  void append(const Buffer& other);
  // The range is truncated at the end of the buffer.
  Buffer slice(std::size_t offset, std::size_t size) const;
  // The same tensors, laid end to end at `data`.
  Buffer relocated(std::byte* data) const;

  std::size_t size() const { return size_; }
  // How many of the `limit` bytes from `offset` exist.
  std::size_t available(std::size_t offset, std::size_t limit) const;
  const std::vector<Block>& blocks() const { return blocks_; }
  // A hash of each block's dtype and size, which the two ends of a transfer must agree on.
  std::uint64_t digest() const;
  // Whether it is certain that some of its elements share memory, as those of `expand` do.
  bool repeats_elements() const;

  // The range's address, or null if its bytes are not contiguous.
  std::byte* contiguous(std::size_t offset, std::size_t size) const;
  void read(std::size_t offset, std::size_t size, std::byte* to,
            Store store = Store::kCached) const;
  void write(std::size_t offset, std::size_t size, const std::byte* from,
             Store store = Store::kCached) const;
  // Copies a range to the same range of `other`.
  void copy_to(const Buffer& other, std::size_t offset, std::size_t size,
               Store store = Store::kCached) const;

  bool operator==(const Buffer&) const = default;

 private:
  void push(Block block);
  std::vector<Block>::const_iterator find(std::size_t offset) const;
  template <class Copy>
  void for_each_run(std::size_t offset, std::size_t size, Copy copy) const;

  std::vector<Block> blocks_;
  std::size_t size_ = 0;
};

}  // namespace shoal
