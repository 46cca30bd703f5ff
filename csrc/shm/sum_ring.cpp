#include "shm/sum_ring.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <utility>

namespace shoal {
namespace {

constexpr std::uint64_t kNever = GradientSum::kNever;
// The ranks do not wake this thread, so that adding a gradient takes no system call.
constexpr std::chrono::microseconds kFirstPause(100), kLongestPause(2000);

}  // namespace

SumRing::SumRing(GradientSum& sum, int host, int hosts)
    : sum_(sum), host_(host), hosts_(hosts), ranks_(sum.group_.size()) {
  for (const auto& queue : sum.queues_) chunks_ += queue.chunk_count;
  tokens_.resize(chunks_);
  is_held_ = std::make_unique<std::atomic<bool>[]>(chunks_);
}

void SumRing::reset() {
  left_to_receive_ = chunks_;
  left_to_send_ = chunks_;
  for (std::size_t chunk = 0; chunk < chunks_; ++chunk) {
    sum_.gate(chunk) = 0;
    if (host_ == 0) hold(chunk, {0, kNever, hosts_});
  }
}

void SumRing::hold(std::size_t chunk, Token token) {
  tokens_[chunk] = token;
  if (token.round != kNever) {
    sum_.gate(chunk) = (token.round + 1) * ranks_;
  } else if (host_ + 1 == hosts_) {
    --left_to_send_;
    return;
  }
  is_held_[chunk] = true;
}

std::optional<SumRing::Token> SumRing::release(std::size_t chunk) {
  if (!is_held_[chunk]) return std::nullopt;
  Token token = tokens_[chunk];
  if (token.round == kNever) --left_to_send_;
  for (int rank = 0; token.round != kNever && rank < sum_.group_.size(); ++rank) {
    const std::uint64_t lowest = sum_.lowest_micro_step(rank, chunk);
    if (lowest < sum_.gate(chunk)) return std::nullopt;
    if (lowest != kNever) token.next_round = std::min(token.next_round, lowest / ranks_);
  }
  if (sum_.states_[chunk] == GradientSum::State::kFilled) {
    sum_.states_[chunk] = GradientSum::State::kPassed;
    token.holders = 1;
  }
  is_held_[chunk] = false;
  return token;
}

std::vector<SumRing::Run> SumRing::take(std::size_t max_runs, std::size_t max_bytes,
                                        double timeout) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout);
  std::vector<Run> runs;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    std::size_t bytes = 0;
    // Backward reaches the last parameters first.
    for (std::size_t target = sum_.queues_.size(); target-- > 0;) {
      const auto& queue = sum_.queues_[target];
      for (std::size_t i = 0; i < queue.chunk_count; ++i) {
        if (runs.size() == max_runs || bytes >= max_bytes) return runs;
        const std::size_t chunk = queue.first_chunk + i;
        const std::optional<Token> token = release(chunk);
        if (!token) continue;
        const bool has_values = token->holders < hosts_;
        const std::size_t begin = has_values ? i * sum_.chunk_ : 0;
        const std::size_t end = has_values ? std::min(begin + sum_.chunk_, queue.target.count) : 0;
        bytes += (end - begin) * sum_size(queue.target.dtype);
        Run run{chunk, 1, token->round, token->next_round, token->holders, target, begin, end};
        Run* const last = runs.empty() ? nullptr : &runs.back();
        if (last && (*last)[0] + (*last)[1] == chunk && std::equal(&run[2], &run[6], &(*last)[2])) {
          ++(*last)[1];
          (*last)[7] = end;
        } else {
          runs.push_back(run);
        }
      }
    }
    if (!runs.empty() || has_sent_all() || std::chrono::steady_clock::now() > deadline) return runs;
    std::this_thread::sleep_for(pause);
  }
}

void SumRing::give(const std::vector<Run>& runs) {
  for (const auto& [first, count, round, next_round, holders, target, begin, end] : runs) {
    if (first > chunks_ || count > chunks_ - first) throw std::out_of_range("no such chunks");
    Token token{round, next_round, std::min(holders + 1, hosts_)};
    if (host_ == 0) token.round = std::exchange(token.next_round, kNever);
    for (std::size_t chunk = first; chunk < first + count; ++chunk) {
      if (begin < end) sum_.states_[chunk] = GradientSum::State::kPassed;
      hold(chunk, token);
    }
    if (token.round == kNever) left_to_receive_ -= count;
  }
  sum_.group_.wake_all();
}

}  // namespace shoal
