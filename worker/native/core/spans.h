// Byte ranges that need not be contiguous, such as one slice of a fused tree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace ringfold {

constexpr size_t kCacheLine = 64;

using Span = std::span<std::byte>;
using Spans = std::vector<Span>;
using SpanList = std::span<const Span>;

// Copies with non-temporal stores, which spare the target's lines a trip from memory to the cache.
void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes);

// Walks through spans from front to back. It must not be asked for more than they hold.
class SpanCursor {
 public:
  SpanCursor() = default;
  explicit SpanCursor(Span only) : rest_(only) {}
  explicit SpanCursor(SpanList spans, bool bypasses_cache = false)
      : next_(spans.data()), bypasses_cache_(bypasses_cache) {}

  // Whether write() uses copy_past_cache().
  bool bypasses_cache() const { return bypasses_cache_; }

  // The bytes from here to the end of the current span.
  Span contiguous() {
    while (rest_.empty()) rest_ = *next_++;
    return rest_;
  }

  // Advances over as many of the next `bytes` as are contiguous, and returns them.
  Span take(size_t bytes) {
    Span piece = contiguous().first(std::min(bytes, contiguous().size()));
    rest_ = rest_.subspan(piece.size());
    return piece;
  }

  void read(std::byte* to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
      Span piece = take(bytes - done);
      std::memcpy(to + done, piece.data(), piece.size());
      done += piece.size();
    }
  }

  void write(const std::byte* from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
      Span piece = take(bytes - done);
      if (piece.data() == from + done) {
        // The root of a broadcast in place has its result already.
      } else if (bypasses_cache_) {
        copy_past_cache(piece.data(), from + done, piece.size());
      } else {
        std::memcpy(piece.data(), from + done, piece.size());
      }
      done += piece.size();
    }
  }

 private:
  const Span* next_ = nullptr;
  Span rest_;
  bool bypasses_cache_ = false;
};

// Reusable memory that starts on a cache line. Growing it discards the contents.
class Arena {
 public:
  // Memory that is new is zeroed.
  std::byte* take(size_t bytes) {
    if (!memory_ || capacity_ < bytes) {
      memory_.reset(static_cast<std::byte*>(std::calloc(bytes + kCacheLine, 1)));
      if (!memory_) throw std::bad_alloc();
      capacity_ = bytes;
    }
    return memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine);
  }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  std::unique_ptr<std::byte, Free> memory_;
  size_t capacity_ = 0;
};

}  // namespace ringfold
