// Byte ranges that need not be contiguous, such as one slice of a fused tree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "slot_writer.h"

namespace ringfold {

using Span = std::span<std::byte>;
using Spans = std::vector<Span>;

// Walks through spans from front to back. It must not be asked for more than they hold.
class SpanCursor {
 public:
  SpanCursor() = default;
  explicit SpanCursor(const Spans& spans, SlotWriter* writer = nullptr)
      : next_(spans.data()), writer_(writer) {}

  // As many of the next `bytes` as are contiguous.
  Span take(size_t bytes) {
    while (rest_.empty()) rest_ = *next_++;
    Span piece = rest_.first(std::min(bytes, rest_.size()));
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
      if (writer_) {
        writer_->copy(piece.data(), from + done, piece.size());
      } else {
        std::memcpy(piece.data(), from + done, piece.size());
      }
      done += piece.size();
    }
  }

 private:
  const Span* next_ = nullptr;
  SlotWriter* writer_ = nullptr;
  Span rest_;
};

}  // namespace ringfold
