// The straight-line path. A small call spends longer on finding its slices than on moving them, so
// a phase that has one lane and one slice has its addresses worked out once, by Program.
#include "core/pump.h"

namespace ringfold {

// Does as many steps as it can.
bool Pump::work_straight() {
  Lane& lane = lanes_.front();
  const size_t first = lane.step, steps = lane.steps->size();
  while (lane.step < steps && try_whole(lane, (*lane.steps)[lane.step])) ++lane.step;
  if (lane.step == steps) lane.batch = lane.slices;
  return lane.step > first;
}

bool Pump::try_whole(Lane& lane, const Step& step) {
  const Operand* landing = nullptr;  // The first target that is no link.
  for (const Operand& target : step.targets) {
    if (!is_link(target)) landing = landing ? landing : &target;
    if (is_link(target) && !has_room(target.index)) return false;
  }

  const size_t arity = step.sources.size();
  std::array<SpanCursor, 2> readers;
  std::byte* result = nullptr;
  for (size_t i = 0; i < arity; ++i) {
    const Operand& source = step.sources[i];
    if (is_link(source) && !lane.borrowed[i]) {
      if (has_frame(source.index, {call_.call, call_.signature, source.bytes})) {
        std::byte* spare = step.kernel ? landing_for(lane, step, i)
                           : landing   ? address_of(lane, *landing)
                                       : staging(lane, i);
        lane.borrowed[i] = links_[source.index]->borrow(spare);
      }
      if (!lane.borrowed[i]) return wait_for_frame(source.index);
    }
    result = is_link(source) ? lane.borrowed[i] : address_of(lane, source);
    readers[i] = SpanCursor(Span(result, source.bytes));
  }

  const uint32_t bytes = step.targets.empty() ? 0 : step.targets.front().bytes;
  bool is_lasting = arity == 0 || (!step.kernel && step.sources.front().place == Place::kMemory);
  if (step.kernel) {
    result = landing ? address_of(lane, *landing) : staging(lane, 2);
    SpanCursor writer(Span(result, bytes));
    folder_.fold(*step.kernel, std::span(readers).first(arity), {&writer, 1}, step.elements,
                 phase_->contributors);
    is_lasting = landing && landing->place == Place::kMemory;
  }

  // The links come first, since their peers are waiting.
  const Header header{call_.call, call_.signature, bytes};
  const Span data(result, bytes);
  const auto& check = program_->signature_check;
  for (const Operand& target : step.targets) {
    if (!is_link(target)) continue;
    Link& link = *links_[target.index];
    is_lasting ? link.lend(header, {&data, 1}, phase_->loan) : link.send_copy(header, {&data, 1});
    has_told_successor_ |= check && target.index == check->successor;
  }
  for (const Operand& target : step.targets) {
    if (is_link(target)) links_[target.index]->flush();
  }
  for (const Operand& target : step.targets) {
    std::byte* to = is_link(target) ? result : address_of(lane, target);
    if (to != result) std::memcpy(to, result, bytes);
  }
  for (size_t i = 0; i < arity; ++i) {
    if (lane.borrowed[i]) links_[step.sources[i].index]->release();
  }
  lane.borrowed = {};
  return true;
}

std::byte* Pump::address_of(const Lane& lane, const Operand& operand) {
  if (operand.place == Place::kMemory) return start_of(operand.buffer) + operand.start;
  return staging(lane, kStagingSlices + operand.index);
}

}  // namespace ringfold
