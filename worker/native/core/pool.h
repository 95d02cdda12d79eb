// Memory for results. Touching fresh pages takes longer than reducing them, so blocks are reused.
//
// The GIL guards all of it.
#pragma once

#include <chrono>
#include <deque>
#include <unordered_map>

#include "core/spans.h"

namespace ringfold {

class Pool {
 public:
  using Clock = std::chrono::steady_clock;

  // Below this size, a result seldom lands on a fresh page, and the pool would only cost time.
  static constexpr size_t kSmallestBlockBytes = 1 << 10;

  // Idle bytes never pass `limit`. When no idle block fits a request, the sizes in use have
  // changed, and they are cut to `limit_on_miss`.
  void set_limits(size_t limit, size_t limit_on_miss);

  // `bytes` is at least kSmallestBlockBytes. The block starts on a cache line.
  Span take(size_t bytes);
  void give_back(Span block);
  void release_idle(Clock::duration unused_for) { shrink(0, Clock::now() - unused_for); }

  size_t live_bytes() const { return live_bytes_; }
  size_t idle_bytes() const { return idle_bytes_; }

 private:
  struct Idle {
    std::byte* memory;
    Clock::time_point since;
  };

  std::byte* acquire(size_t bytes);
  void shrink(size_t limit, Clock::time_point idle_since);

  size_t limit_ = 0;
  size_t limit_on_miss_ = 0;
  std::unordered_map<size_t, std::deque<Idle>> idle_;  // By size class, oldest first.
  // Middling blocks are cut from here, so that they too lie on huge pages. Each is unmapped alone.
  Span slab_;
  size_t live_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

// For fresh memory that is not the pool's, whose small pages would take long to touch.
void prefer_huge_pages(Span memory);

}  // namespace ringfold
