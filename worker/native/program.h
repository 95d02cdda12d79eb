// What Python asks the pump to do. It names links, byte ranges and kernels by number alone.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace ringfold {

// Elements are stored in whole blocks. A plain dtype has one element a block.
struct Format {
  uint32_t block_elements;
  uint32_t block_bytes;

  uint64_t bytes(uint64_t elements) const {
    return (elements + block_elements - 1) / block_elements * block_bytes;
  }
  uint32_t alignment() const { return block_bytes & -block_bytes; }
};

enum class Place { kMemory, kScratch, kLink };

struct Operand {
  Place place;
  uint32_t index;   // Of a space, of one of the lane's scratch registers, or of a link.
  uint64_t offset;  // In bytes, within a space.
  Format format;
};

inline bool is_link(const Operand& operand) { return operand.place == Place::kLink; }

// Gives the same bytes to every target: its one source's, or a kernel's result on its sources.
struct Step {
  uint64_t elements;
  std::optional<int32_t> kernel;
  std::vector<Operand> sources;
  std::vector<Operand> targets;
};

// Lanes run side by side. Each runs its steps in order on the first `window` slices of their
// operands, then again on the next `window`, and so on.
struct Phase {
  std::optional<int32_t> fold;  // Which XLA program has the kernels.
  uint64_t slice_elements;
  uint64_t tile_elements;  // How many a kernel takes at once.
  uint32_t window;
  int64_t contributors;  // Passed on to the kernels.
  std::vector<std::vector<Step>> lanes;
  bool lends_pages;  // Whether memory may be read as late as when its peer receives it.

  // Derived by Program.
  uint32_t registers = 0;
  uint64_t slice_bytes = 0;
  uint64_t tile_bytes = 0;
  std::vector<uint64_t> slices_of_lane = {};
};

struct Segment {
  uint32_t buffer;
  uint64_t offset;
  uint64_t bytes;
};

// Segments of the call's buffers, read as if they lay end to end.
struct Space {
  explicit Space(std::vector<Segment> parts);

  std::vector<Segment> segments;
  std::vector<uint64_t> ends;
  uint64_t bytes = 0;
};

// Checks itself when built, so that running it touches no byte outside its buffers.
struct Program {
  using Greeting = std::pair<uint32_t, uint32_t>;

  Program(std::vector<uint64_t> links, std::vector<Space> spaces, std::vector<Phase> phases,
          std::optional<Greeting> greeting, bool closes);

  std::vector<uint64_t> links;  // The keys under which they were given to the pump.
  std::vector<Space> spaces;
  std::vector<Phase> phases;
  std::optional<Greeting> greeting;  // The links on which the signature is sent and checked.
  bool closes;                       // Whether the last phase is the closing barrier.

  struct Need {
    uint64_t bytes = 0;
    bool writable = false;
  };
  std::vector<Need> buffers;

 private:
  void check(Phase& phase, const Step& step);
};

}  // namespace ringfold
