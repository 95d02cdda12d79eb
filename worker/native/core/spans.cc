#include "core/spans.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ringfold {

#ifdef __x86_64__
namespace {

__attribute__((target("avx"))) void stream_lines(std::byte* to, const std::byte* from,
                                                 size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(__m256i)) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), words);
  }
  _mm_sfence();  // Other threads could otherwise see later stores before these.
}

}  // namespace

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  const size_t lead = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t lines = __builtin_cpu_supports("avx") ? (bytes - lead) & -kCacheLine : 0;
  std::memcpy(to, from, lead);
  if (lines) stream_lines(to + lead, from + lead, lines);
  std::memcpy(to + lead + lines, from + lead + lines, bytes - lead - lines);
}
#else
void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  std::memcpy(to, from, bytes);
}
#endif

}  // namespace ringfold
