// A CRC is the remainder of a polynomial over GF(2). Here bit 31 of a word stands for x^0, and
// appending n zero bits to a message multiplies its remainder by x^n.
#include "links/crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#define RINGFOLD_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define RINGFOLD_CRC_TARGET __attribute__((target("+crc")))
#endif

namespace ringfold {
namespace {

using Bytes = std::span<const std::byte>;

constexpr uint32_t kPolynomial = 0x82f63b78;

constexpr uint32_t times_x(uint32_t a) { return (a >> 1) ^ (a & 1 ? kPolynomial : 0); }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (int bit = 31; bit >= 0; --bit, b = times_x(b)) product ^= (a >> bit) & 1 ? b : 0;
  return product;
}

constexpr uint32_t x_to_the(uint32_t power) {
  uint32_t result = 1u << 31;
  while (power--) result = times_x(result);
  return result;
}

constexpr std::array<uint32_t, 256> kTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = multiply(byte, x_to_the(8));
  return table;
}();

uint32_t by_table(uint32_t state, Bytes bytes) {
  for (std::byte each : bytes) state = (state >> 8) ^ kTable[(state ^ uint32_t(each)) & 0xff];
  return state;
}

#ifdef RINGFOLD_CRC_TARGET

// The state stays 64 bits wide, since narrowing it would put one more cycle between two words.
RINGFOLD_CRC_TARGET inline uint64_t append_word(uint64_t state, const std::byte* at) {
  uint64_t word;
  std::memcpy(&word, at, sizeof word);
#ifdef __x86_64__
  return _mm_crc32_u64(state, word);
#else
  return __crc32cd(state, word);
#endif
}

// The instruction takes three cycles and can start every cycle, so three stripes run side by side.
RINGFOLD_CRC_TARGET uint32_t by_instruction(uint32_t state, Bytes bytes) {
  constexpr size_t kStripe = 8 << 10;
  constexpr uint32_t kPastStripe = x_to_the(8 * kStripe);
  for (; bytes.size() >= 3 * kStripe; bytes = bytes.subspan(3 * kStripe)) {
    uint64_t first = state, second = 0, third = 0;
    for (size_t at = 0; at < kStripe; at += 8) {
      first = append_word(first, &bytes[at]);
      second = append_word(second, &bytes[kStripe + at]);
      third = append_word(third, &bytes[2 * kStripe + at]);
    }
    state = multiply(multiply(first, kPastStripe) ^ second, kPastStripe) ^ third;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) state = append_word(state, bytes.data());
  return by_table(state, bytes);
}

#endif
#ifdef __x86_64__

// Multiplies each 16 bytes of a block so that they stand one block later, and adds them to the next
// block. That keeps the remainder, and leaves one block for the CRC instruction.
__attribute__((target("avx512f,vpclmulqdq"))) uint32_t by_multiplying(uint32_t state, Bytes bytes) {
  constexpr size_t kVectors = 4, kBlock = kVectors * sizeof(__m512i);
  if (bytes.size() < 2 * kBlock) return by_instruction(state, bytes);
  // A product of two reflected words comes out 33 places too high.
  constexpr int64_t kLow = x_to_the(8 * kBlock + 64 - 33), kHigh = x_to_the(8 * kBlock - 33);
  const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);

  __m512i block[kVectors];
  std::memcpy(block, bytes.data(), kBlock);
  block[0] ^= _mm512_maskz_set1_epi32(1, state);
  for (bytes = bytes.subspan(kBlock); bytes.size() >= kBlock; bytes = bytes.subspan(kBlock)) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kVectors; ++i) {
      block[i] = _mm512_clmulepi64_epi128(block[i], factors, 0x00) ^
                 _mm512_clmulepi64_epi128(block[i], factors, 0x11) ^
                 _mm512_loadu_si512(&bytes[i * sizeof(__m512i)]);
    }
  }
  return by_instruction(by_instruction(0, std::as_bytes(std::span(block))), bytes);
}

// The remainder once `kBytes` zeros are appended.
template <size_t kBytes>
__attribute__((target("sse4.2,pclmul"))) uint32_t moved_past(uint32_t state) {
  constexpr uint32_t kFactor = x_to_the(8 * kBytes - 33);
  const __m128i product =
      _mm_clmulepi64_si128(_mm_cvtsi32_si128(state), _mm_cvtsi32_si128(kFactor), 0);
  return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

// With vectors of only 32 bytes, multiplying is no faster than the CRC instruction. But the two use
// different units of the core, so each takes half of a round: one run of blocks, and three stripes.
__attribute__((target("avx2,vpclmulqdq,pclmul"))) uint32_t by_both(uint32_t state, Bytes bytes) {
  constexpr size_t kSteps = 66, kVectors = 4, kBlock = kVectors * sizeof(__m256i), kWords = 5;
  constexpr size_t kStripe = kSteps * kWords * 8, kRound = kSteps * kBlock + 3 * kStripe;
  constexpr int64_t kLow = x_to_the(8 * kBlock + 64 - 33), kHigh = x_to_the(8 * kBlock - 33);
  const __m256i factors = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  for (; bytes.size() >= kRound; bytes = bytes.subspan(kRound)) {
    auto* vectors = reinterpret_cast<const __m256i_u*>(bytes.data());
    const std::byte* words = &bytes[kSteps * kBlock];
    __m256i block[kVectors] = {};
    uint64_t first = 0, second = 0, third = 0;
    for (size_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 4
      for (__m256i& each : block) {
        each = _mm256_clmulepi64_epi128(each, factors, 0x00) ^
               _mm256_clmulepi64_epi128(each, factors, 0x11) ^ _mm256_loadu_si256(vectors++);
      }
#pragma GCC unroll 5
      for (size_t word = 0; word < kWords; ++word, words += 8) {
        first = append_word(first, words);
        second = append_word(second, words + kStripe);
        third = append_word(third, words + 2 * kStripe);
      }
    }
    const uint32_t blocks = by_instruction(0, std::as_bytes(std::span(block)));
    state = moved_past<kRound>(state) ^ moved_past<3 * kStripe>(blocks) ^
            moved_past<2 * kStripe>(first) ^ moved_past<kStripe>(second) ^ third;
  }
  return by_instruction(state, bytes);
}

#endif

CrcMethod detect() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
    return __builtin_cpu_supports("avx512f") ? CrcMethod::kCarrylessMultiply
                                             : CrcMethod::kBothUnits;
  }
  if (__builtin_cpu_supports("sse4.2")) return CrcMethod::kCrcInstruction;
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) return CrcMethod::kCrcInstruction;
#endif
  return CrcMethod::kTable;
}

}  // namespace

CrcMethod fastest_crc_method() {
  static const CrcMethod method = detect();
  return method;
}

uint32_t crc32c(Bytes bytes, uint32_t crc, CrcMethod method) {
#ifdef __x86_64__
  if (method == CrcMethod::kCarrylessMultiply) return ~by_multiplying(~crc, bytes);
  if (method == CrcMethod::kBothUnits) return ~by_both(~crc, bytes);
#endif
#ifdef RINGFOLD_CRC_TARGET
  if (method == CrcMethod::kCrcInstruction) return ~by_instruction(~crc, bytes);
#endif
  return ~by_table(~crc, bytes);
}

}  // namespace ringfold
