// CRC32C (Castagnoli), as iSCSI and SCTP use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ringfold {

// Each method is faster than the one before it, and needs more of the CPU.
enum class CrcMethod { kTable, kCrcInstruction, kBothUnits, kCarrylessMultiply };

CrcMethod fastest_crc_method();

// `crc` is that of the bytes that precede these. The CPU must support `method`.
uint32_t crc32c(std::span<const std::byte> bytes, uint32_t crc = 0,
                CrcMethod method = fastest_crc_method());

}  // namespace ringfold
