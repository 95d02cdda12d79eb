// One slice of one step. pump.cc chooses which, and waits when none can be done.
#include <stdexcept>
#include <utility>

#include "pump.h"

namespace ringfold {
namespace {

// A short tile is padded with zeros this far, so that the last block of a format is whole.
constexpr uint64_t kPaddingElements = 256;

}  // namespace

// Steps that only move bytes.

bool Pump::try_copy(Lane& lane, const Step& step) {
  const Operand* holder = step.sources.empty() ? nullptr : &step.sources.front();
  const Header header = header_for(lane, holder ? *holder : step.targets.front());
  data_.clear();
  if (holder && is_link(*holder)) {
    const uint32_t link = holder->index;
    auto landing = std::find_if_not(step.targets.begin(), step.targets.end(), is_link);
    if (landing == step.targets.end()) {
      data_.emplace_back(staging(lane, 0), header.bytes);
    } else {
      locate(lane, *(holder = &*landing), data_);
    }
    if (!is_greeted(link) || !links_[link]->receive(header, data_)) return wait_for_frame(link);
  } else if (holder) {
    locate(lane, *holder, data_);
  }

  for (const Operand& target : step.targets) {
    if (&target == holder) continue;
    if (!is_link(target)) {
      locate(lane, target, target_);
      SpanCursor writer(target_);
      for (Span span : data_) writer.write(span.data(), span.size());
    } else if (!holder || holder->place == Place::kMemory) {
      // Inputs never change, and outputs only once.
      links_[target.index]->lend(header, data_, phase_->lends_pages);
    } else {
      links_[target.index]->send_copy(header, data_);
    }
  }
  step_done(lane);
  return true;
}

// Steps with a kernel, which takes the slice a tile at a time.

bool Pump::try_begin_fold(Lane& lane, const Step& step) {
  for (size_t i = 0; i < step.sources.size(); ++i) {
    const Operand& source = step.sources[i];
    if (!is_link(source) || lane.borrowed[i]) continue;
    if (is_greeted(source.index)) {
      lane.borrowed[i] = links_[source.index]->borrow(header_for(lane, source), staging(lane, i));
    }
    if (!lane.borrowed[i]) return wait_for_frame(source.index);
  }

  for (size_t i = 0; i < step.sources.size(); ++i) {
    const Operand& source = step.sources[i];
    if (is_link(source)) {
      folding_.sources[i].assign(1, Span(lane.borrowed[i], header_for(lane, source).bytes));
    } else {
      locate(lane, source, folding_.sources[i]);
    }
    folding_.readers[i] = SpanCursor(folding_.sources[i]);
  }

  folding_.targets.resize(std::max(folding_.targets.size(), step.targets.size()));
  folding_.writers.clear();
  folding_.loan = nullptr;
  for (size_t i = 0; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    Spans& spans = folding_.targets[i];
    if (!is_link(target)) {
      locate(lane, target, spans);
      if (target.place == Place::kMemory) folding_.loan = &spans;
    } else if (folding_.loan && links_[target.index]->takes_loans()) {
      spans.clear();
      continue;
    } else {
      uint64_t bytes = header_for(lane, target).bytes;
      spans.assign(1, Span(links_[target.index]->reserve(bytes), bytes));
    }
    folding_.writers.emplace_back(spans,
                                  is_link(target) ? links_[target.index]->writer(true) : nullptr);
  }
  folding_.remaining = slice_elements(lane);
  folding_.lane = &lane;
  return true;
}

// The kernel reads a source where it lies, unless the tile is short, split or misaligned there.
Tile Pump::gather_tile() {
  const Step& step = (*folding_.lane->steps)[folding_.lane->step];
  const uint64_t elements = std::min(folding_.remaining, phase_->tile_elements);
  Tile tile{*step.kernel, {}, phase_->contributors};
  for (size_t i = 0; i < step.sources.size(); ++i) {
    const Format& format = step.sources[i].format;
    const uint64_t bytes = format.bytes(elements);
    SpanCursor ahead = folding_.readers[i];
    Span piece = ahead.take(bytes);
    if (piece.size() == format.bytes(phase_->tile_elements) &&
        reinterpret_cast<uintptr_t>(piece.data()) % format.alignment() == 0) {
      folding_.readers[i] = ahead;
      tile.sources[i] = piece.data();
      continue;
    }
    std::byte* copy = tiles_.take(2 * phase_->tile_bytes) + i * phase_->tile_bytes;
    folding_.readers[i].read(copy, bytes);
    uint64_t padded = std::min(elements + kPaddingElements, phase_->tile_elements);
    std::memset(copy + bytes, 0, format.bytes(padded) - bytes);
    tile.sources[i] = copy;
  }
  return tile;
}

void Pump::scatter_tile(Span result) {
  const Step& step = (*folding_.lane->steps)[folding_.lane->step];
  const uint64_t elements = std::min(folding_.remaining, phase_->tile_elements);
  const uint64_t bytes = step.targets.front().format.bytes(elements);
  if (result.size() < bytes) throw std::logic_error("a kernel's result is too short");
  for (SpanCursor& writer : folding_.writers) writer.write(result.data(), bytes);
  folding_.remaining -= elements;
}

void Pump::finish_fold() {
  Lane& lane = *std::exchange(folding_.lane, nullptr);
  const Step& step = (*lane.steps)[lane.step];
  for (size_t i = 0; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    if (!is_link(target)) continue;
    if (folding_.targets[i].empty()) {
      links_[target.index]->lend(header_for(lane, target), *folding_.loan, phase_->lends_pages);
    } else {
      links_[target.index]->commit(header_for(lane, target));
    }
  }
  for (size_t i = 0; i < step.sources.size(); ++i) {
    if (std::exchange(lane.borrowed[i], nullptr)) links_[step.sources[i].index]->release();
  }
  step_done(lane);
}

// Where a step's current slice lies.

uint64_t Pump::slice_elements(const Lane& lane) const {
  const uint64_t total = (*lane.steps)[lane.step].elements;
  const uint64_t start = lane.slice * phase_->slice_elements;
  return start < total ? std::min(total - start, phase_->slice_elements) : 0;
}

Header Pump::header_for(const Lane& lane, const Operand& operand) const {
  return {call_.call, call_.signature, operand.format.bytes(slice_elements(lane))};
}

std::byte* Pump::staging(const Lane& lane, size_t source) const {
  return lane.scratch + source * phase_->slice_bytes;
}

void Pump::locate(const Lane& lane, const Operand& operand, Spans& spans) const {
  spans.clear();
  uint64_t bytes = operand.format.bytes(slice_elements(lane));
  if (operand.place == Place::kScratch) {
    uint64_t slot = 2 + uint64_t{operand.index} * phase_->window + (lane.slice - lane.batch);
    spans.emplace_back(lane.scratch + slot * phase_->slice_bytes, bytes);
    return;
  }
  const Space& space = program_->spaces[operand.index];
  uint64_t at = operand.offset + operand.format.bytes(lane.slice * phase_->slice_elements);
  size_t index = std::upper_bound(space.ends.begin(), space.ends.end(), at) - space.ends.begin();
  for (; bytes > 0; ++index) {
    const Segment& segment = space.segments[index];
    uint64_t left = space.ends[index] - at;
    uint64_t taken = std::min(bytes, left);
    spans.push_back(buffers_[segment.buffer].subspan(segment.offset + segment.bytes - left, taken));
    at += taken;
    bytes -= taken;
  }
}

}  // namespace ringfold
