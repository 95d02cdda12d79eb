// What Python asks the pump to do. A program names links and byte ranges by number, and knows no
// dtype and no algorithm. It is immutable.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/kernel.h"
#include "core/link.h"

namespace ringfold {

enum class Place { kMemory, kScratch, kLink };

struct Operand {
  Place place;
  uint32_t index;   // Of a space, of one of the lane's scratch registers, or of a link.
  uint64_t offset;  // In bytes, within a space.
  Format format;

  // Derived by Program, for a straight phase. The first two are those of the operand's one extent.
  int32_t buffer = 0;
  uint64_t start = 0;
  uint32_t bytes = 0;
};

inline bool is_link(const Operand& operand) { return operand.place == Place::kLink; }

// Gives the same bytes to every target: those of its one source, or the kernel's result.
struct Step {
  uint64_t elements;
  std::shared_ptr<const Kernel> kernel;
  std::vector<Operand> sources;
  std::vector<Operand> targets;
};

// Lanes run side by side. Each runs its steps in order on the first `window` slices of their
// operands, then again on the next `window`, and so on.
struct Phase {
  uint64_t slice_elements;
  uint32_t window;
  int32_t contributors;  // Passed on to the kernels.
  std::vector<std::vector<Step>> lanes;
  Loan loan;            // The terms on which links get the call's buffers.
  bool bypasses_cache;  // Whether the buffers are too large for the cache to be of any use.

  // Derived by Program.
  uint32_t registers = 0;
  uint64_t slice_bytes = 0;
  std::vector<uint64_t> slices_of_lane = {};
  // Whether it is one lane of one slice, and every operand is contiguous.
  bool is_straight = false;
};

// A range of one of the call's buffers, or of memory that is the pump's.
struct Extent {
  static constexpr int32_t kZeros = -1;    // Padding that is read.
  static constexpr int32_t kDiscard = -2;  // Padding that is written.
  static constexpr int32_t kKept = -3;     // The bytes that outlast the call: see pump.h.
  // Longer padding repeats this much memory.
  static constexpr uint64_t kPaddingRunBytes = 16 << 10;

  int32_t buffer;
  uint64_t offset;
  uint64_t bytes;
};

// Extents that are addressed as if they lay end to end.
struct Space {
  explicit Space(const std::vector<Extent>& parts);

  std::vector<Extent> extents;
  std::vector<uint64_t> ends;
  uint64_t bytes = 0;
};

// How neighbours on a ring make sure that they are in the same call. pump.h gives the rules.
struct SignatureCheck {
  uint32_t successor;  // Both are indices of links.
  uint32_t predecessor;
  bool is_implied;  // Whether the program's own frames bring every rank word from every other.
};

// How the workers make sure that they all have a call's result.
enum class Ending {
  kNone,     // Another program of the call follows.
  kBarrier,  // The last phase is the closing barrier.
  kKeeps,    // Each keeps what the others might lack.
};

// Checks itself when built, so that running it touches no byte outside its buffers.
struct Program {
  Program(std::vector<uint64_t> links, std::vector<Space> spaces, std::vector<Phase> phases,
          std::optional<SignatureCheck> signature_check, Ending ending, bool is_in_place = false,
          const std::vector<uint32_t>& sibling_links = {});

  std::vector<uint64_t> links;  // The keys under which the links were given to the pump.
  std::vector<Space> spaces;
  std::vector<Phase> phases;
  std::optional<SignatureCheck> signature_check;
  Ending ending;
  bool is_in_place;  // Whether its outputs may be its inputs.
  // For each link, whether it leads to another worker of the same replica. That one holds another
  // shard, so its frames carry another signature.
  std::vector<bool> is_sibling;

  // What it needs of each of the call's buffers, and of each link.
  struct Need {
    uint64_t bytes = 0;
    bool writable = false;
  };
  std::vector<Need> buffers;
  uint64_t largest_frame_bytes = 0;
  uint32_t largest_window = 0;
  uint64_t kept_bytes = 0;
  bool is_brief = true;  // Whether its own work takes only microseconds.
  uint64_t serial;       // No other program of this process has had it.

 private:
  void check(Phase& phase, const Step& step);
  bool straighten(Phase& phase) const;
};

}  // namespace ringfold
