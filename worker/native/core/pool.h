// Memory for results. Touching fresh pages takes longer than reducing them, so blocks are reused.
//
// The GIL guards all of it.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <unordered_map>

#include "core/spans.h"

namespace ringfold {

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  using Clock = std::chrono::steady_clock;

  // Below this size, a result seldom lands on a fresh page, and the pool would only cost time.
  static constexpr size_t kSmallestBlockBytes = 1 << 10;

  // It starts on a cache line, and goes back to its pool when destroyed.
  class Block {
   public:
    Block(std::shared_ptr<Pool> pool, Span memory) : pool_(std::move(pool)), memory_(memory) {}
    Block(Block&&) = default;
    ~Block();
    Span memory() const { return memory_; }

   private:
    std::shared_ptr<Pool> pool_;
    Span memory_;
  };

  Pool(size_t limit, size_t limit_on_miss) { set_limits(limit, limit_on_miss); }
  ~Pool() { shrink(0, Clock::now()); }

  // Idle bytes never pass `limit`. When no idle block fits a request, the sizes in use have
  // changed, and they are cut to `limit_on_miss`.
  void set_limits(size_t limit, size_t limit_on_miss);

  // `bytes` is at least kSmallestBlockBytes.
  Block take(size_t bytes);
  void release_idle(Clock::duration unused_for) { shrink(0, Clock::now() - unused_for); }

  size_t live_bytes() const { return live_bytes_; }
  size_t idle_bytes() const { return idle_bytes_; }

 private:
  struct Idle {
    std::byte* memory;
    Clock::time_point since;
  };

  void give_back(Span memory);
  void shrink(size_t limit, Clock::time_point idle_since);

  size_t limit_;
  size_t limit_on_miss_;
  std::unordered_map<size_t, std::deque<Idle>> idle_;  // By size class, oldest first.
  size_t live_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

// For fresh memory that is not the pool's, whose small pages would take long to touch.
void prefer_huge_pages(Span memory);

}  // namespace ringfold
