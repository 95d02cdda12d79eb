#include "core/pump.h"

#include <stdexcept>
#include <utility>

namespace ringfold {
namespace {

constexpr auto kPauseInterval = std::chrono::milliseconds(100);
// Reading the clock would cost a small call a noticeable part of its time.
constexpr uint32_t kTurnsPerClockReading = 64;

}  // namespace

void Pump::drop_links() {
  program_ = nullptr;
  holds_ = false;
  links_.clear();
  serial_of_links_ = 0;
  links_by_key_.clear();
  kept_call_ = -1;
  scratch_ = {};
  folder_ = {};
}

void Pump::interrupt() {
  interrupted_ = true;
  wakeup_.signal();
}

// Running a program.

void Pump::begin(int64_t call, const Signature& signature, bool pauses) {
  call_ = {call, signature, 0};
  pauses_ = pauses;
  pause_at_.reset();
  has_told_successor_ = has_heard_predecessor_ = holds_ = false;
  folded_.clear();
}

Status Pump::start(const Program& program, SpanList buffers, BeforeWaiting before_waiting) {
  program_ = nullptr;
  try {
    if (program.serial != serial_of_links_ && !find_links(program)) return Status::kNeedsLinks;
    program_ = &program;
    buffers_.assign(buffers.begin(), buffers.end());
    keeping_ = next_kept_.take(program.kept_bytes);
    enter_phase(0);
  } catch (const std::exception&) {
    error_ = std::current_exception();
    return fail(Status::kFailed, nullptr);
  }
  before_waiting_ = std::move(before_waiting);
  if (!program.is_brief) prepare_to_wait();
  const Status status = resume();
  before_waiting_ = nullptr;
  return status;
}

void Pump::prepare_to_wait() {
  if (before_waiting_) std::exchange(before_waiting_, nullptr)();
}

bool Pump::find_links(const Program& program) {
  serial_of_links_ = 0;
  links_.clear();
  for (uint64_t key : program.links) {
    auto found = links_by_key_.find(key);
    if (found == links_by_key_.end()) return false;
    links_.push_back(found->second.get());
    if (!links_.back()->fits(program.largest_frame_bytes, program.largest_window)) {
      throw std::invalid_argument("the program's slices do not fit a link");
    }
  }
  wants_.resize(links_.size());
  serial_of_links_ = program.serial;
  return true;
}

Status Pump::resume() {
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  if (!program_) throw std::logic_error("the pump has no program");
  try {
    return advance();
  } catch (const LinkBroken& fault) {
    return fail(Status::kBroken, fault.link);
  } catch (const Mismatch& fault) {
    return fail(Status::kMismatch, fault.link);
  } catch (const std::exception&) {
    error_ = std::current_exception();
    return fail(Status::kFailed, nullptr);
  }
}

Status Pump::fail(Status status, const Link* link) {
  if (link) faulty_link_ = program_->links[std::ranges::find(links_, link) - links_.begin()];
  program_ = nullptr;
  return status;
}

Status Pump::advance() {
  spinner_.restart();
  for (uint32_t turn = 1; !interrupted_.load(std::memory_order_relaxed); ++turn) {
    bool has_slept = false;
    if (work() || finish_phase()) {
      spinner_.restart();
    } else if (flush_all() && !phase_) {
      return finish();
    } else {
      if (!spinner_.is_busy()) prepare_to_wait();
      has_slept = !spinner_.spin();
      if (has_slept && sleep()) spinner_.restart();
    }
    if (pauses_ && (has_slept || turn % kTurnsPerClockReading == 0) && is_time_to_pause()) {
      return Status::kPaused;
    }
  }
  return Status::kInterrupted;
}

Status Pump::finish() {
  if (program_->ending == Ending::kKeeps) {
    kept_call_ = call_.call;
    kept_result_ = {keeping_, program_->kept_bytes};
    std::swap(kept_, next_kept_);
  }
  program_ = nullptr;
  holds_ = false;
  return Status::kDone;
}

bool Pump::is_time_to_pause() {
  const auto now = Clock::now();
  if (!pause_at_) pause_at_ = now + kPauseInterval;
  if (now < *pause_at_) return false;
  pause_at_ = now + kPauseInterval;
  return true;
}

// Does one slice of one step, if any can be done. Otherwise wants_ says what they all wait for.
bool Pump::work() {
  std::ranges::fill(wants_, Link::Wants{});
  const bool is_straight = phase_ && phase_->is_straight;
  if (is_straight && work_straight()) return true;
  for (size_t tried = 0; !is_straight && tried < lanes_.size(); ++tried) {
    if (++next_lane_ >= lanes_.size()) next_lane_ = 0;
    Lane& lane = lanes_[next_lane_];
    if (lane.batch >= lane.slices) continue;
    const Step& step = (*lane.steps)[lane.step];
    auto is_full = [&](const Operand& target) {
      return is_link(target) && !has_room(target.index);
    };
    if (std::ranges::any_of(step.targets, is_full)) continue;
    if (step.kernel ? try_fold(lane, step) : try_copy(lane, step)) return true;
  }
  if (program_->signature_check && !program_->signature_check->is_implied) check_signature();
  return false;
}

// Returns whether its last look before sleeping found work.
bool Pump::sleep() {
  check_signature();
  slept_on_ = wants_;
  watched_.clear();
  for (size_t index = 0; index < links_.size(); ++index) {
    const short events = links_[index]->prepare_to_sleep(wants_[index]);
    watched_.push_back({events ? links_[index]->socket : -1, events, 0});
  }
  watched_.push_back(wakeup_.watch());

  // The check may take in a frame that a step is waiting for, and poll() would not announce it.
  const bool had_heard = has_heard_predecessor_;
  bool worked = work() || finish_phase();
  if (!worked) {
    check_signature();
    worked = wants_ != slept_on_ || has_heard_predecessor_ != had_heard;
  }
  if (!worked && !interrupted_) {
    const auto start = Clock::now();
    // Even a thread that never pauses wakes now and then, or a long wait would show in no metric.
    const int timeout_ms = (pauses_ ? 1 : 5) * kPauseInterval.count();
    // After a timeout or a signal, Python gets its turn at once.
    if (poll(watched_.data(), watched_.size(), timeout_ms) <= 0) pause_at_ = start;
    count(traffic_.slept_ns, std::chrono::nanoseconds(Clock::now() - start).count());
  }
  wakeup_.clear(watched_.back());
  for (size_t index = 0; index < links_.size(); ++index) {
    if (watched_[index].events) links_[index]->wake(watched_[index].revents);
  }
  return worked;
}

// Phases and lanes.

void Pump::enter_phase(size_t index) {
  lanes_.clear();
  phase_ = index < program_->phases.size() ? &program_->phases[index] : nullptr;
  if (!phase_) return;
  holds_ = program_->ending == Ending::kBarrier && index + 1 == program_->phases.size();
  const size_t lane_bytes =
      (kStagingSlices + size_t{phase_->registers} * phase_->window) * phase_->slice_bytes;
  std::byte* scratch = scratch_.take(lane_bytes * phase_->lanes.size());
  for (size_t i = 0; i < phase_->lanes.size(); ++i) {
    lanes_.push_back({&phase_->lanes[i], phase_->slices_of_lane[i], scratch + i * lane_bytes});
    if (!phase_->is_straight) skip_to_work(lanes_.back());
  }
}

bool Pump::finish_phase() {
  auto is_busy = [](const Lane& lane) { return lane.batch < lane.slices; };
  if (!phase_ || std::ranges::any_of(lanes_, is_busy)) return false;
  if (program_->signature_check && program_->signature_check->is_implied) {
    has_told_successor_ = has_heard_predecessor_ = true;
  }
  if (!check_signature()) return false;
  enter_phase(phase_ - program_->phases.data() + 1);
  return true;
}

// Chunks differ in length, so a step may have nothing in a slice. Both ends of a link skip it.
void Pump::skip_to_work(Lane& lane) const {
  while (lane.batch < lane.slices) {
    if (lane.slice < lane.batch + phase_->window && slice_elements(lane) > 0) return;
    if (++lane.step == lane.steps->size()) {
      lane.step = 0;
      lane.batch += phase_->window;
    }
    lane.slice = lane.batch;
  }
}

void Pump::step_done(Lane& lane) {
  const Step& step = (*lane.steps)[lane.step];
  const auto& check = program_->signature_check;
  ++lane.slice;
  skip_to_work(lane);
  for (const Operand& target : step.targets) {
    if (!is_link(target)) continue;
    has_told_successor_ |= check && target.index == check->successor;
    links_[target.index]->flush();
  }
}

// Links.

// Does what it can of the check, and returns whether it is complete.
bool Pump::check_signature() {
  const auto& check = program_->signature_check;
  if (!check) return true;
  if (!has_told_successor_) tell_successor();
  if (!has_heard_predecessor_) listen_to_predecessor();
  return has_told_successor_ && has_heard_predecessor_;
}

// Without a closing barrier a neighbour may have finished the call, and begun the next or left. Any
// fault that matters to this worker then shows on a link that carries its data.
void Pump::tell_successor() {
  const uint32_t link = program_->signature_check->successor;
  try {
    if (!has_room(link)) return;
  } catch (const LinkBroken&) {
    if (program_->ending != Ending::kKeeps) throw;
    has_told_successor_ = true;
    return;
  }
  links_[link]->lend({call_.call, call_.signature, 0, FrameKind::kSignature}, {});
  links_[link]->flush();
  has_told_successor_ = true;
}

void Pump::listen_to_predecessor() {
  const uint32_t link = program_->signature_check->predecessor;
  const bool may_be_ahead = program_->ending == Ending::kKeeps;
  try {
    const Header* header = peek(link);
    if (header && may_be_ahead && header->call == call_.call + 1) {
      has_heard_predecessor_ = true;
    } else if (header) {
      check_belongs(link, *header);
    }
  } catch (const LinkBroken&) {
    if (!may_be_ahead) throw;
    has_heard_predecessor_ = true;
  }
  if (!has_heard_predecessor_) wait_for_frame(link);
}

// The header of the link's next frame, after those that only carry a signature up to this call's.
const Header* Pump::peek(uint32_t index) {
  Link& link = *links_[index];
  while (const Header* header = link.peek()) {
    const bool is_empty = header->kind == FrameKind::kSignature && header->bytes == 0;
    if (!is_empty || header->call > call_.call) return header;
    // An earlier call may have ended without any need of the signature that was sent for it.
    if (header->call == call_.call) check_belongs(index, *header);
    link.receive({});
  }
  return nullptr;
}

void Pump::check_belongs(uint32_t link, const Header& header) {
  const bool is_signed = header.signature == call_.signature || program_->is_sibling[link];
  if (header.call != call_.call || !is_signed) throw Mismatch{links_[link]};
  const auto& check = program_->signature_check;
  has_heard_predecessor_ |= check && link == check->predecessor;
}

bool Pump::has_frame(uint32_t link, const Header& expected) {
  const Header* header = peek(link);
  if (!header) return false;
  check_belongs(link, *header);
  if (header->bytes != expected.bytes || header->kind != expected.kind) {
    throw Mismatch{links_[link]};
  }
  return true;
}

bool Pump::wait_for_frame(uint32_t link) {
  wants_[link].frame = true;
  return false;
}

bool Pump::has_room(uint32_t link) {
  const bool room = links_[link]->has_room(phase_ ? phase_->window : 1);
  wants_[link].room |= !room;
  return room;
}

bool Pump::flush_all() {
  bool flushed = true;
  for (Link* link : links_) flushed &= link->flush();
  return flushed;
}

}  // namespace ringfold
