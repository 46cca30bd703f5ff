// Passes the gradient sums around a ring of hosts, so that their order is that of a single host.
//
// A *round* is one micro-step of every rank. Each chunk has a *token*, which visits the hosts in
// order once for each round. While a host holds it, its ranks may add their gradients of that
// round. The token takes the chunk's values along, unless every host has them already. It also
// collects the next round in which any rank may add. If there is none, one more lap tells all hosts
// so.
//
// This class keeps the tokens on a host's first rank, and its caller moves the bytes.
#pragma once

#include <array>
#include <memory>

#include "shm/gradient_sum.h"

namespace shoal {

class SumRing {
 public:
  // The tokens of consecutive chunks that are alike: the first chunk, their count, their token's
  // three fields, and the target and range of elements whose values travel with them, if any do.
  using Run = std::array<std::uint64_t, 8>;

  SumRing(GradientSum& sum, int host, int hosts);

  // Begins a step. Call it between `GradientSum::reset` and the barrier that follows.
  void reset();
  // Gives up tokens that this host has finished with, for the next. Empty after `timeout` seconds.
  std::vector<Run> take(std::size_t max_runs, std::size_t max_bytes, double timeout);
  // Takes tokens from the host before, once their values are in the sums. Another thread may call
  // it.
  void give(const std::vector<Run>& runs);

  bool has_sent_all() const { return left_to_send_ == 0; }
  bool has_received_all() const { return left_to_receive_ == 0; }

 private:
  struct Token {
    std::uint64_t round, next_round;
    std::uint64_t holders;  // How many hosts have the chunk's latest values.
  };

  void hold(std::size_t chunk, Token token);
  std::optional<Token> release(std::size_t chunk);

  GradientSum& sum_;
  const std::uint64_t host_, hosts_, ranks_;
  std::size_t chunks_ = 0;
  std::vector<Token> tokens_;
  std::unique_ptr<std::atomic<bool>[]> is_held_;
  std::atomic<std::size_t> left_to_send_ = 0, left_to_receive_ = 0;  // Tokens of the last lap.
};

}  // namespace shoal
