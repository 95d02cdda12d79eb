// One slice of one step. pump.cc chooses which, and has made sure that its target links have room.
#include <utility>

#include "core/pump.h"

namespace ringfold {

bool Pump::try_copy(Lane& lane, const Step& step) {
  // `holder` is the operand in whose memory the slice stands, once it is here.
  const Operand* holder = step.sources.empty() ? nullptr : &step.sources.front();
  const Header header = header_for(lane, holder ? *holder : step.targets.front());
  Spans& data = sources_[0];
  data.clear();
  if (holder && is_link(*holder)) {
    const uint32_t link = holder->index;
    if (!has_frame(link, header)) return wait_for_frame(link);
    auto landing = std::ranges::find_if_not(step.targets, is_link);
    if (landing == step.targets.end()) {
      data.emplace_back(staging(lane, 0), header.bytes);
    } else {
      locate(lane, *(holder = &*landing), data);
    }
    // A slice that is passed on is read again at once.
    const bool is_last_use = step.targets.size() == 1 && holder->place == Place::kMemory;
    if (!links_[link]->receive(data, phase_->bypasses_cache && is_last_use))
      return wait_for_frame(link);
  } else if (holder) {
    locate(lane, *holder, data);
  }

  for (const Operand& target : step.targets) {
    if (&target == holder) continue;
    if (!is_link(target)) {
      locate(lane, target, sources_[1]);
      SpanCursor writer(sources_[1], phase_->bypasses_cache && target.place == Place::kMemory);
      for (Span span : data) writer.write(span.data(), span.size());
    } else if (!holder || holder->place == Place::kMemory) {
      // Lending is safe because inputs never change, and outputs are written only once.
      links_[target.index]->lend(header, data, phase_->loan);
    } else {
      links_[target.index]->send_copy(header, data);
    }
  }
  step_done(lane);
  return true;
}

bool Pump::try_fold(Lane& lane, const Step& step) {
  const size_t arity = step.sources.size();
  for (size_t i = 0; i < arity; ++i) {
    const Operand& source = step.sources[i];
    if (!is_link(source) || lane.borrowed[i]) continue;
    if (has_frame(source.index, header_for(lane, source))) {
      lane.borrowed[i] = links_[source.index]->borrow(landing_for(lane, step, i));
    }
    if (!lane.borrowed[i]) return wait_for_frame(source.index);
  }

  std::array<SpanCursor, 2> readers;
  for (size_t i = 0; i < arity; ++i) {
    const Operand& source = step.sources[i];
    if (is_link(source)) {
      sources_[i].assign(1, Span(lane.borrowed[i], header_for(lane, source).bytes));
    } else {
      locate(lane, source, sources_[i]);
    }
    readers[i] = SpanCursor(sources_[i]);
  }

  // A link that takes loans is sent the bytes of the output, and needs no copy of its own. Any
  // other is written first, since its memory is in the cache and the output's may not be.
  const Header header = header_for(lane, step.targets.front());
  const Spans* output = nullptr;
  if (targets_.size() < step.targets.size()) targets_.resize(step.targets.size());
  writers_.clear();
  for (size_t i = 0; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    Spans& spans = targets_[i];
    if (!is_link(target)) {
      locate(lane, target, spans);
      if (target.place == Place::kMemory) output = &spans;
      writers_.emplace_back(spans, phase_->bypasses_cache && target.place == Place::kMemory);
    } else if (output && links_[target.index]->takes(phase_->loan)) {
      spans.clear();
    } else {
      spans.assign(1, Span(reserve_for(step, target, header.bytes), header.bytes));
      writers_.emplace(writers_.begin(), spans);
    }
  }

  folder_.fold(*step.kernel, std::span(readers).first(arity), writers_, slice_elements(lane),
               phase_->contributors);
  if (output && program_->is_in_place)
    folded_.insert(folded_.end(), output->begin(), output->end());

  for (size_t i = 0; i < arity; ++i) {
    if (std::exchange(lane.borrowed[i], nullptr)) links_[step.sources[i].index]->release();
  }
  for (size_t i = 0; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    if (!is_link(target)) continue;
    if (targets_[i].empty()) {
      links_[target.index]->lend(header, *output, phase_->loan);
    } else {
      links_[target.index]->commit(header);
    }
  }
  step_done(lane);
  return true;
}

// Where a fold's source arrives, if its link has to copy it. The step's output has to be brought
// into the cache in any case, so the last source goes there, and is folded in place.
std::byte* Pump::landing_for(Lane& lane, const Step& step, size_t source) {
  const Operand &from = step.sources[source], &to = step.targets.front();
  const bool is_last = source == 1 || !is_link(step.sources.back()) || step.sources.size() == 1;
  const bool is_long =
      header_for(lane, from).bytes > Extent::kPaddingRunBytes;  // So it is no padding.
  if (is_long && is_last && to.place == Place::kMemory && to.format == from.format &&
      !program_->is_in_place) {
    locate(lane, to, landing_);
    if (landing_.size() == 1) return landing_.front().data();
  }
  return staging(lane, source);
}

std::byte* Pump::reserve_for(const Step& step, const Operand& target, uint32_t bytes) {
  auto is_answered = [&](const Operand& source) {
    return is_link(source) && source.index == target.index && source.format == target.format;
  };
  Link& link = *links_[target.index];
  return std::ranges::any_of(step.sources, is_answered) ? link.reserve_answer(bytes)
                                                        : link.reserve(bytes);
}

// Where a step's current slice lies.

uint64_t Pump::slice_elements(const Lane& lane) const {
  const uint64_t total = (*lane.steps)[lane.step].elements;
  const uint64_t start = lane.slice * phase_->slice_elements;
  return start < total ? std::min(total - start, phase_->slice_elements) : 0;
}

Header Pump::header_for(const Lane& lane, const Operand& operand) const {
  const auto bytes = static_cast<uint32_t>(operand.format.bytes(slice_elements(lane)));
  return {call_.call, call_.signature, bytes};
}

std::byte* Pump::staging(const Lane& lane, size_t source) const {
  return lane.scratch + source * phase_->slice_bytes;
}

std::byte* Pump::start_of(int32_t buffer) {
  if (buffer >= 0) return buffers_[buffer].data();
  if (buffer == Extent::kKept) return keeping_;
  return (buffer == Extent::kZeros ? zeros_ : discard_).take(Extent::kPaddingRunBytes);
}

void Pump::locate(const Lane& lane, const Operand& operand, Spans& spans) {
  spans.clear();
  uint64_t bytes = operand.format.bytes(slice_elements(lane));
  if (operand.place == Place::kScratch) {
    const uint64_t slot =
        kStagingSlices + uint64_t{operand.index} * phase_->window + (lane.slice - lane.batch);
    spans.emplace_back(lane.scratch + slot * phase_->slice_bytes, bytes);
    return;
  }
  const Space& space = program_->spaces[operand.index];
  uint64_t at = operand.offset + operand.format.bytes(lane.slice * phase_->slice_elements);
  size_t index = std::ranges::upper_bound(space.ends, at) - space.ends.begin();
  while (bytes > 0) {
    const Extent& extent = space.extents[index];
    const uint64_t left = space.ends[index] - at;
    uint64_t taken = std::min(bytes, left);
    if (extent.buffer >= 0 || extent.buffer == Extent::kKept) {
      spans.emplace_back(start_of(extent.buffer) + extent.offset + extent.bytes - left, taken);
    } else {
      taken = std::min(taken, Extent::kPaddingRunBytes);
      spans.emplace_back(start_of(extent.buffer), taken);
    }
    index += taken == left;
    at += taken;
    bytes -= taken;
  }
}

}  // namespace ringfold
