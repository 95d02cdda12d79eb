#include "core/program.h"

#include "core/waiting.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace ringfold {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("invalid program: ") + what);
}

void check_kernel(const Phase& phase, const Step& step) {
  const Kernel::Shape& shape = step.kernel->shape;
  require(std::ranges::equal(step.sources, shape.sources, {}, &Operand::format) &&
              !step.targets.empty() && step.targets.front().format == shape.target,
          "a kernel does not fit its operands");
  require(phase.slice_elements % shape.tile_elements == 0, "a slice would split a tile");
  for (const Operand& source : step.sources) {
    for (const Operand& target : step.targets) {
      const bool share_a_register = source.place == Place::kScratch &&
                                    target.place == Place::kScratch && source.index == target.index;
      require(!share_a_register || source.format == target.format,
              "a kernel would overwrite its source before reading it");
    }
  }
}

}  // namespace

Space::Space(const std::vector<Extent>& parts) {
  for (const Extent& part : parts) {
    Extent* last = extents.empty() ? nullptr : &extents.back();
    if (last && last->buffer == part.buffer && last->offset + last->bytes == part.offset) {
      last->bytes += part.bytes;
    } else if (part.bytes > 0) {
      extents.push_back(part);
    }
  }
  for (const Extent& extent : extents) ends.push_back(bytes += extent.bytes);
}

Program::Program(std::vector<uint64_t> links, std::vector<Space> spaces, std::vector<Phase> phases,
                 std::optional<SignatureCheck> signature_check, Ending ending, bool is_in_place,
                 const std::vector<uint32_t>& sibling_links)
    : links(std::move(links)),
      spaces(std::move(spaces)),
      phases(std::move(phases)),
      signature_check(signature_check),
      ending(ending),
      is_in_place(is_in_place),
      is_sibling(this->links.size()) {
  static std::atomic<uint64_t> programs_made = 0;
  serial = ++programs_made;
  for (uint32_t link : sibling_links) {
    require(link < is_sibling.size(), "a sibling has no link");
    is_sibling[link] = true;
  }
  require(!signature_check || std::max(signature_check->successor, signature_check->predecessor) <
                                  this->links.size(),
          "the signature check names no link");
  // Signatures are checked before the first phase ends, so that phase cannot be the barrier.
  require(ending != Ending::kBarrier || this->phases.size() >= 2,
          "no phase precedes the closing barrier");
  require(ending != Ending::kKeeps || (signature_check && signature_check->is_implied),
          "a worker could return before the others have made the call");

  std::vector<bool> is_written(this->spaces.size());
  for (Phase& phase : this->phases) {
    require(phase.slice_elements && phase.window, "a size is zero");
    for (const std::vector<Step>& lane : phase.lanes) {
      uint64_t longest = 0;
      for (const Step& step : lane) {
        check(phase, step);
        longest = std::max(longest, step.elements);
        for (const Operand& target : step.targets) {
          if (target.place == Place::kMemory) is_written[target.index] = true;
        }
      }
      phase.slices_of_lane.push_back((longest + phase.slice_elements - 1) / phase.slice_elements);
    }
    phase.is_straight = straighten(phase);
    is_brief &= (phase.is_straight || phase.lanes.empty()) && phase.slice_bytes <= kBriefBytes;
    largest_frame_bytes = std::max(largest_frame_bytes, phase.slice_bytes);
    largest_window = std::max(largest_window, phase.window);
  }
  require(largest_frame_bytes <= UINT32_MAX, "a slice is too long for a frame");

  for (size_t index = 0; index < is_written.size(); ++index) {
    for (const Extent& extent : this->spaces[index].extents) {
      if (extent.buffer == Extent::kKept) {
        kept_bytes = std::max(kept_bytes, extent.offset + extent.bytes);
      }
      if (extent.buffer < 0) {
        require(extent.buffer != Extent::kZeros || !is_written[index], "zeros would be written");
        continue;
      }
      buffers.resize(std::max<size_t>(buffers.size(), extent.buffer + size_t{1}));
      Need& need = buffers[extent.buffer];
      need.bytes = std::max(need.bytes, extent.offset + extent.bytes);
      need.writable |= is_written[index];
    }
  }
}

bool Program::straighten(Phase& phase) const {
  if (phase.lanes.size() != 1 || phase.slices_of_lane.front() != 1 || phase.bypasses_cache ||
      is_in_place)
    return false;
  for (Step& step : phase.lanes.front()) {
    for (auto* operands : {&step.sources, &step.targets}) {
      for (Operand& operand : *operands) {
        operand.bytes = operand.format.bytes(step.elements);
        if (operand.place != Place::kMemory) continue;
        const Space& space = spaces[operand.index];
        const auto end = std::ranges::upper_bound(space.ends, operand.offset);
        if (end == space.ends.end() || *end < operand.offset + operand.bytes) return false;
        const Extent& extent = space.extents[end - space.ends.begin()];
        const bool is_padding = extent.buffer < 0 && extent.buffer != Extent::kKept;
        if (is_padding && operand.bytes > Extent::kPaddingRunBytes) return false;
        operand.buffer = extent.buffer;
        operand.start = is_padding ? 0 : extent.offset + extent.bytes - (*end - operand.offset);
      }
    }
    if (step.elements == 0) return false;
  }
  return true;
}

void Program::check(Phase& phase, const Step& step) {
  require(step.kernel || step.sources.size() <= 1, "a step has two sources and no kernel");
  require(!step.sources.empty() || !step.targets.empty(), "a step has no operand");
  if (step.kernel) check_kernel(phase, step);
  for (const auto* operands : {&step.sources, &step.targets}) {
    for (const Operand& operand : *operands) {
      const Format& format = operand.format;
      require(format.block_elements && phase.slice_elements % format.block_elements == 0,
              "a slice would split a block");
      const uint64_t bytes = format.bytes(std::min(step.elements, phase.slice_elements));
      const uint64_t whole_lines = (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
      phase.slice_bytes = std::max(phase.slice_bytes, whole_lines);
      if (operand.place == Place::kMemory) {
        require(operand.index < spaces.size() &&
                    operand.offset + format.bytes(step.elements) <= spaces[operand.index].bytes,
                "an operand lies outside its space");
      } else if (operand.place == Place::kScratch) {
        phase.registers = std::max(phase.registers, operand.index + 1);
      } else {
        require(operand.index < links.size(), "an operand names no link");
      }
    }
  }
  uint64_t given = 0;
  if (!step.sources.empty()) {
    given = (step.kernel ? step.targets : step.sources).front().format.bytes(step.elements);
  }
  for (const Operand& target : step.targets) {
    require(target.format.bytes(step.elements) == given, "a step's targets differ in size");
  }
}

}  // namespace ringfold
