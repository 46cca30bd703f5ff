#include "comm/buffer.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "kernels/kernels.h"

namespace shoal {
namespace {

template <std::size_t kRun>
void copy_runs_of(std::byte* to, std::size_t to_stride, const std::byte* from,
                  std::size_t from_stride, std::size_t run, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kRun ? kRun : run);
  }
}

// An ordinary store first fetches its cache line from the peer that read it last. Between AMD's
// core complexes, that makes a copy four times as slow as `rep movsb`, which overwrites whole lines
// unread. It does so only if both ends are aligned, so other data pass through the L1 cache.
void copy_to_shared(std::byte* to, const std::byte* from, std::size_t size) {
// The sanitizers would not see what assembly accesses.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  constexpr std::size_t kLine = 64, kWorthwhile = 2 << 10, kTile = 16 << 10;
  const auto move = [](std::byte* target, const std::byte* source, std::size_t count) {
    asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(count) : : "memory");
  };
  if (size >= kWorthwhile) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    if (head > 0) std::memcpy(to, from, head);
    to += head, from += head, size -= head;
    if (reinterpret_cast<std::uintptr_t>(from) % kLine == 0) return move(to, from, size);
    alignas(kLine) std::byte tile[kTile];
    for (std::size_t done = 0; done < size; done += kTile) {
      const std::size_t length = std::min(kTile, size - done);
      loops().copy(tile, from + done, length, false);
      move(to + done, tile, length);
    }
    return;
  }
#endif
  loops().copy(to, from, size, false);
}

// With a constant length, the copy of a single element is one instruction and not a call.
void copy_runs(std::byte* to, std::size_t to_stride, const std::byte* from, std::size_t from_stride,
               std::size_t run, std::size_t count, Store store) {
  if (count == 1 && store == Store::kShared) return copy_to_shared(to, from, run);
  if (count == 1) return loops().copy(to, from, run, store == Store::kStreaming);
  const auto copy = run == 1   ? copy_runs_of<1>
                    : run == 2 ? copy_runs_of<2>
                    : run == 4 ? copy_runs_of<4>
                    : run == 8 ? copy_runs_of<8>
                               : copy_runs_of<0>;
  copy(to, to_stride, from, from_stride, run, count);
}

}  // namespace

std::span<std::byte> Buffer::Block::extent() const {
  if (dimensions.empty()) return {base + begin, size};
  std::size_t length = run;
  for (const auto& [count, stride] : dimensions) length += (count - 1) * stride;
  return {base, length};
}

Buffer::Buffer(std::byte* data, std::size_t size, std::uint64_t dtype) {
  push({data, size, {}, 0, size, dtype});
}

Buffer::Buffer(std::byte* data, std::size_t item_size, std::span<const Dimension> dimensions,
               std::uint64_t dtype) {
  Block block{data, item_size, {}, 0, item_size, dtype};
  for (const Dimension& dimension : dimensions | std::views::reverse) {
    block.size *= dimension.count;
    if (dimension.count == 1) continue;
    Dimension* const inner = block.dimensions.empty() ? nullptr : &block.dimensions.back();
    if (!inner && dimension.stride == block.run) {
      block.run *= dimension.count;
    } else if (inner && dimension.stride == inner->count * inner->stride) {
      inner->count *= dimension.count;
    } else {
      block.dimensions.push_back(dimension);
    }
  }
  push(std::move(block));
}

void Buffer::push(Block block) {
  if (block.size == 0) return;
  block.position = size_;
  size_ += block.size;
  blocks_.push_back(std::move(block));
}

Buffer Buffer::join(std::span<const Buffer> parts) {
  Buffer whole;
  for (const Buffer& part : parts) {
    for (const Block& block : part.blocks_) {
      Block* const last = whole.blocks_.empty() ? nullptr : &whole.blocks_.back();
      if (last && last->dimensions.empty() && block.dimensions.empty() &&
          last->extent().data() + last->size == block.extent().data()) {
        last->size += block.size;
        whole.size_ += block.size;
      } else {
        whole.push(block);
      }
    }
  }
  return whole;
}

void Buffer::append(const Buffer& other) {
  for (const Block& block : other.blocks_) push(block);
}

std::size_t Buffer::available(std::size_t offset, std::size_t limit) const {
  return offset < size_ ? std::min(limit, size_ - offset) : 0;
}

std::vector<Buffer::Block>::const_iterator Buffer::find(std::size_t offset) const {
  return std::ranges::upper_bound(blocks_, offset, {}, &Block::position) - 1;
}

Buffer Buffer::slice(std::size_t offset, std::size_t size) const {
  Buffer part;
  size = available(offset, size);
  if (size == 0) return part;
  for (auto block = find(offset); part.size_ < size; ++block) {
    const std::size_t skipped = offset + part.size_ - block->position;
    Block piece = *block;
    piece.begin += skipped;
    piece.size = std::min(piece.size - skipped, size - part.size_);
    part.push(std::move(piece));
  }
  return part;
}

Buffer Buffer::relocated(std::byte* data) const {
  Buffer moved;
  for (const Block& block : blocks_) {
    moved.push({data + block.position, block.size, {}, 0, block.size, block.dtype});
  }
  return moved;
}

std::uint64_t Buffer::digest() const {
  std::uint64_t digest = 0;
  for (const Block& block : blocks_) digest = hash(hash(digest, block.dtype), block.size);
  return digest;
}

bool Buffer::repeats_elements() const {
  return std::ranges::any_of(blocks_, [](const Block& block) {
    return std::ranges::any_of(block.dimensions,
                               [&](const Dimension& each) { return each.stride < block.run; }) ||
           block.extent().size() < block.size;
  });
}

std::byte* Buffer::contiguous(std::size_t offset, std::size_t size) const {
  if (size == 0) return nullptr;
  const Block& block = *find(offset);
  const std::size_t skipped = offset - block.position;
  const bool whole = block.dimensions.empty() && skipped + size <= block.size;
  return whole ? block.base + block.begin + skipped : nullptr;
}

// Calls `copy(bytes done, address, stride, run, count)` for evenly spaced runs, in order.
template <class Copy>
void Buffer::for_each_run(std::size_t offset, std::size_t size, Copy copy) const {
  if (size == 0) return;
  auto block = find(offset);
  for (std::size_t done = 0; done < size;) {
    if (offset + done == block->position + block->size) ++block;
    const std::size_t skipped = offset + done - block->position;
    const std::size_t wanted = std::min(size - done, block->size - skipped);
    const std::size_t at = block->begin + skipped;
    if (block->dimensions.empty()) {
      copy(done, block->base + at, 0, wanted, 1);
      done += wanted;
      continue;
    }

    const std::size_t within = at % block->run;
    std::byte* address = block->base + within;
    for (std::size_t index = at / block->run; const auto& [count, stride] : block->dimensions) {
      address += index % count * stride;
      index /= count;
    }
    const Dimension& inner = block->dimensions.front();
    const std::size_t run = std::min(block->run - within, wanted);
    const std::size_t count =
        run < block->run ? 1 : std::min(wanted / run, inner.count - at / run % inner.count);
    copy(done, address, inner.stride, run, count);
    done += run * count;
  }
}

void Buffer::read(std::size_t offset, std::size_t size, std::byte* to, Store store) const {
  for_each_run(
      offset, size,
      [=](std::size_t done, std::byte* address, std::size_t stride, std::size_t run,
          std::size_t count) { copy_runs(to + done, run, address, stride, run, count, store); });
}

void Buffer::write(std::size_t offset, std::size_t size, const std::byte* from, Store store) const {
  for_each_run(
      offset, size,
      [=](std::size_t done, std::byte* address, std::size_t stride, std::size_t run,
          std::size_t count) { copy_runs(address, stride, from + done, run, run, count, store); });
}

void Buffer::copy_to(const Buffer& other, std::size_t offset, std::size_t size, Store store) const {
  std::byte* const to = other.contiguous(offset, size);
  const std::byte* const from = contiguous(offset, size);
  if (from) {
    if (from != to) other.write(offset, size, from, store);
  } else if (to) {
    read(offset, size, to, store);
  } else {
    std::byte scratch[4096];
    for (std::size_t done = 0; done < size; done += sizeof scratch) {
      const std::size_t length = std::min(sizeof scratch, size - done);
      read(offset + done, length, scratch);
      other.write(offset + done, length, scratch);
    }
  }
}

}  // namespace shoal
