// Copies into shared memory in whichever way is quicker at present.
//
// Between cores that share a cache, ordinary stores are best. Between cores that do not, each
// line must first be taken back from its last reader, and stores that bypass the cache are about
// three times as fast. A virtual machine hides which holds, and changes it, so copies are timed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringfold {

class SlotWriter {
 public:
  // Call it before each frame. Both ways need trying now and then, and a frame has only one.
  void begin_frame();
  void copy(std::byte* to, const std::byte* from, size_t bytes);

 private:
  double cached_ns_per_byte_ = 0;
  double streamed_ns_per_byte_ = 0;
  bool streams_ = false;
  uint32_t frames_ = 0;
  uint64_t frame_ns_ = 0;
  uint64_t frame_bytes_ = 0;
};

}  // namespace ringfold
