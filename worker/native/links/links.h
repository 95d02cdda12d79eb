// The two kinds of link.
#pragma once

#include <memory>

#include "core/link.h"
#include "links/stream.h"

namespace ringfold {

// With `is_checked`, every frame carries CRC32C checksums, and a bad one breaks the link.
std::unique_ptr<Link> make_tcp_link(std::shared_ptr<Stream> stream, Traffic& traffic,
                                    bool is_checked);

// The shape of a segment of shared memory: a ring of slots for each direction.
struct SegmentShape {
  uint32_t slots;
  uint64_t slot_bytes;

  uint64_t bytes() const;
};

// The two ends take opposite sides. The socket only wakes a sleeper, and shows a peer's death.
std::unique_ptr<Link> make_shared_link(int socket, Traffic& traffic, int segment,
                                       SegmentShape shape, bool side);

}  // namespace ringfold
