#include "program.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace ringfold {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("invalid program: ") + what);
}

}  // namespace

Space::Space(std::vector<Segment> parts) : segments(std::move(parts)) {
  std::erase_if(segments, [](const Segment& segment) { return segment.bytes == 0; });
  for (const Segment& segment : segments) ends.push_back(bytes += segment.bytes);
}

Program::Program(std::vector<uint64_t> links, std::vector<Space> spaces, std::vector<Phase> phases,
                 std::optional<Greeting> greeting, bool closes)
    : links(std::move(links)),
      spaces(std::move(spaces)),
      phases(std::move(phases)),
      greeting(greeting),
      closes(closes) {
  require(!greeting || std::max(greeting->first, greeting->second) < this->links.size(),
          "the greeting names no link");
  // The greeting is checked before the first phase ends, so that one cannot be the barrier.
  require(!closes || this->phases.size() >= 2, "no phase precedes the closing barrier");
  for (const Space& space : this->spaces) {
    for (const Segment& segment : space.segments) {
      buffers.resize(std::max<size_t>(buffers.size(), segment.buffer + size_t{1}));
      Need& need = buffers[segment.buffer];
      need.bytes = std::max(need.bytes, segment.offset + segment.bytes);
    }
  }
  std::vector<bool> is_written(this->spaces.size());
  for (Phase& phase : this->phases) {
    require(phase.slice_elements && phase.tile_elements && phase.window, "a size is zero");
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
  }
  for (size_t index = 0; index < is_written.size(); ++index) {
    for (const Segment& segment : this->spaces[index].segments) {
      buffers[segment.buffer].writable |= is_written[index];
    }
  }
}

void Program::check(Phase& phase, const Step& step) {
  require(step.sources.size() <= (step.kernel ? 2u : 1u), "a step has too many sources");
  require(!step.sources.empty() || !step.targets.empty(), "a step has no operand");
  require(!step.kernel || (phase.fold && !step.sources.empty() && !step.targets.empty()),
          "a kernel lacks its fold or its operands");
  for (const auto* operands : {&step.sources, &step.targets}) {
    for (const Operand& operand : *operands) {
      const Format& format = operand.format;
      require(format.block_elements && phase.slice_elements % format.block_elements == 0 &&
                  phase.tile_elements % format.block_elements == 0,
              "a slice or a tile would split a block");
      uint64_t slice_bytes = format.bytes(std::min(step.elements, phase.slice_elements));
      phase.slice_bytes = std::max(phase.slice_bytes, (slice_bytes + 63) / 64 * 64);
      phase.tile_bytes = std::max(phase.tile_bytes, format.bytes(phase.tile_elements));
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
  if (step.kernel || !step.sources.empty()) {
    given = (step.kernel ? step.targets : step.sources).front().format.bytes(step.elements);
  }
  for (const Operand& target : step.targets) {
    require(target.format.bytes(step.elements) == given, "a step's targets differ in size");
  }
}

}  // namespace ringfold
