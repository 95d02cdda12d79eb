#include "slot_writer.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ringfold {
namespace {

constexpr size_t kSmallestTimed = 8 << 10;
constexpr uint32_t kFramesPerTrial = 64;
// What streaming costs the reader, who must then fetch from memory: about 11 GB/s.
constexpr double kReadersNsPerByte = 0.09;

void stream(std::byte* to, const std::byte* from, size_t bytes) {
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      __m128i words = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), words);
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  _mm_sfence();  // Such stores are not ordered by the atomic that publishes the frame.
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace

void SlotWriter::begin_frame() {
  if (frame_bytes_ == 0) return;
  double& cost = streams_ ? streamed_ns_per_byte_ : cached_ns_per_byte_;
  const double seen = static_cast<double>(frame_ns_) / frame_bytes_;
  // An interruption makes a copy look slow, but nothing makes one look fast.
  cost = cost == 0 || seen < cost ? seen : std::min(seen, 2 * cost);
  frame_ns_ = frame_bytes_ = 0;
  const bool is_trial = frames_++ % kFramesPerTrial == 0;
  const bool streaming_wins = cached_ns_per_byte_ > streamed_ns_per_byte_ + kReadersNsPerByte;
  streams_ = streaming_wins != is_trial;
}

void SlotWriter::copy(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes < kSmallestTimed) {
    std::memcpy(to, from, bytes);
    return;
  }
  const auto start = std::chrono::steady_clock::now();
  if (streams_) {
    stream(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
  frame_ns_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  frame_bytes_ += bytes;
}

}  // namespace ringfold
