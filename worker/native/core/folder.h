// Applies a kernel to operands of any length, alignment and number of spans.
#pragma once

#include "core/kernel.h"

namespace ringfold {

// The kernel works on the operands where they lie. Only a tile that is short, misaligned or split
// between spans goes through a bounce buffer, so nothing outside an operand is ever touched.
class Folder {
 public:
  // The kernel writes the first target, which is then copied to the others.
  void fold(const Kernel& kernel, std::span<SpanCursor> sources, std::span<SpanCursor> targets,
            uint64_t elements, int32_t contributors);

 private:
  // Those of the sources hold only zeros between uses, which is what pads a short tile.
  std::array<Arena, 2> source_bounces_;
  Arena target_bounce_;
};

}  // namespace ringfold
