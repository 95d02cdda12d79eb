// The arithmetic, as the pump sees it. XLA compiles every kernel: see xla/ and python/kernels.cc.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

#include "core/spans.h"

namespace ringfold {

// How elements are stored: in whole blocks. A plain dtype has one element in each block.
struct Format {
  uint32_t block_elements;
  uint32_t block_bytes;

  uint64_t bytes(uint64_t elements) const {
    if (block_elements == 1) return elements * block_bytes;  // Spares the usual case a division.
    return (elements + block_elements - 1) / block_elements * block_bytes;
  }
  // Kernels address plain elements whole, and the blocks of a codec byte by byte.
  uint32_t word_bytes() const { return block_elements == 1 ? block_bytes : 1; }

  bool operator==(const Format&) const = default;
};

// Computes one target from one or two sources, a whole number of tiles at a time. It is
// immutable, so any number of threads may run it.
class Kernel {
 public:
  struct Shape {
    std::vector<Format> sources;
    Format target;
    uint32_t tile_elements;
  };
  using Sources = std::array<const std::byte*, 2>;

  Kernel(Shape shape, uint64_t least_tiles) : shape(std::move(shape)), least_tiles(least_tiles) {
    const Shape& own = this->shape;
    auto splits_a_block = [&](const Format& format) {
      return !format.block_elements || !format.block_bytes ||
             own.tile_elements % format.block_elements;
    };
    if (!own.tile_elements || own.sources.empty() || own.sources.size() > Sources().size() ||
        splits_a_block(own.target) || std::ranges::any_of(own.sources, splits_a_block)) {
      throw std::invalid_argument("a kernel needs one or two sources, and tiles of whole blocks");
    }
  }
  virtual ~Kernel() = default;

  // Every pointer is aligned to its format's word. The target may be a source of the same format.
  // `contributors` is what a mean divides by.
  virtual void run(std::byte* target, Sources sources, uint64_t tiles,
                   int32_t contributors) const = 0;

  const Shape shape;
  // A run of fewer tiles costs more than it does to copy scattered operands together.
  const uint64_t least_tiles;
};

}  // namespace ringfold
