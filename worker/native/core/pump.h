// The pump runs the programs of one call over the links of one epoch.
//
// The thread that has the turn (see call_queue.h) owns it. Any thread may call interrupt() and
// read traffic().
//
// Signatures. Every frame carries the call's number and signature, and a frame that differs is
// never used. That alone would leave two workers in different calls waiting for each other, and
// would let a worker hold a call that another never made. So a worker also makes sure that its
// successor on ring 0 gets some frame of the call, an empty one if need be, and it holds the call
// only after it has seen one from its predecessor. In an all-reduce the data already proves that
// all ranks agree, so there this check is made only by a worker that is about to sleep.
//
// Kept results. A small call has no closing barrier, so a worker may return it while another still
// lacks the result. The pump therefore keeps that until the next such call is done, which proves
// that every worker has finished this one. It has two buffers, which take turns.
#pragma once

#include <exception>
#include <unordered_map>

#include "core/folder.h"
#include "core/link.h"
#include "core/program.h"
#include "core/waiting.h"

namespace ringfold {

enum class Status {
  kDone,
  kQueued,       // Another call has the turn, so this one must queue behind it.
  kNotStarted,   // Nothing has been sent, and Python must start the call.
  kNeedsLinks,   // Nothing has been sent, since a link of the program has not been added.
  kPaused,       // So that Python can handle signals.
  kInterrupted,  // Until clear_interrupt().
  kBroken,       // faulty_link() has failed.
  kMismatch,     // faulty_link() has brought a frame of another call.
  kFailed,       // Something threw, and resume() throws it again.
};

class Pump {
 public:
  explicit Pump(Clock::duration spin) : spinner_(spin) {}

  void add_link(uint64_t key, std::unique_ptr<Link> link) { links_by_key_[key] = std::move(link); }
  // Also drops the program, and with the links whatever they still had to send.
  void drop_links();

  // The programs that follow belong to this call. With `pauses`, they return now and then.
  void begin(int64_t call, const Signature& signature, bool pauses);
  // The program and the buffers must stay alive until kDone, or else until drop_links().
  Status start(const Program& program, SpanList buffers, BeforeWaiting before_waiting = {});
  Status resume();

  // Whether a frame of this call has been seen from the predecessor.
  bool has_checked_signature() const { return has_heard_predecessor_; }
  // Whether it is in the closing barrier: the signature is checked and the output complete.
  bool holds() const { return holds_; }
  // The number of the last call that was done without a closing barrier, or -1, and its result.
  int64_t kept_call() const { return kept_call_; }
  Span kept_result() const { return kept_result_; }
  // The parts of its buffers that this call's folds have written, if its program is in place.
  const Spans& folded() const { return folded_; }
  uint64_t faulty_link() const { return faulty_link_; }
  Traffic& traffic() { return traffic_; }

  void interrupt();
  void clear_interrupt() { interrupted_ = false; }
  bool interrupted() const { return interrupted_.load(); }

 private:
  // A lane's scratch begins with a slice for each source to arrive in, and one for a fold's result.
  static constexpr size_t kStagingSlices = 3;

  struct Lane {
    const std::vector<Step>* steps;
    uint64_t slices;
    std::byte* scratch;
    uint64_t batch = 0;  // The first slice of the window.
    size_t step = 0;
    uint64_t slice = 0;
    std::array<std::byte*, 2> borrowed = {};  // The frames that a fold has received so far.
  };
  struct Mismatch {
    const Link* link;
  };

  // pump.cc: which step comes next, and waiting when none can be done.
  bool find_links(const Program& program);
  Status advance();
  Status finish();
  void prepare_to_wait();
  Status fail(Status status, const Link* link);
  bool work();
  bool sleep();
  bool is_time_to_pause();
  void enter_phase(size_t index);
  bool finish_phase();
  void skip_to_work(Lane& lane) const;
  void step_done(Lane& lane);
  bool check_signature();
  void tell_successor();
  void listen_to_predecessor();
  const Header* peek(uint32_t link);
  void check_belongs(uint32_t link, const Header& header);
  bool has_frame(uint32_t link, const Header& expected);
  bool wait_for_frame(uint32_t link);
  bool has_room(uint32_t link);
  bool flush_all();

  // pump_steps.cc: one slice of one step.
  bool try_copy(Lane& lane, const Step& step);
  bool try_fold(Lane& lane, const Step& step);
  uint64_t slice_elements(const Lane& lane) const;
  Header header_for(const Lane& lane, const Operand& operand) const;
  std::byte* staging(const Lane& lane, size_t source) const;
  void locate(const Lane& lane, const Operand& operand, Spans& spans);
  std::byte* reserve_for(const Step& step, const Operand& target, uint32_t bytes);
  std::byte* start_of(int32_t buffer);
  std::byte* landing_for(Lane& lane, const Step& step, size_t source);

  // pump_straight.cc: a phase whose steps are each done at once.
  bool work_straight();
  bool try_whole(Lane& lane, const Step& step);
  std::byte* address_of(const Lane& lane, const Operand& operand);

  std::atomic<bool> interrupted_ = false;
  Wakeup wakeup_;
  Spinner spinner_;
  Traffic traffic_;
  std::unordered_map<uint64_t, std::unique_ptr<Link>> links_by_key_;

  // Of the call.
  Header call_{};
  bool pauses_ = false;
  std::optional<Clock::time_point> pause_at_;
  bool has_told_successor_ = false;
  bool has_heard_predecessor_ = false;
  bool holds_ = false;
  uint64_t faulty_link_ = 0;
  std::exception_ptr error_;
  Spans folded_;

  // Of the last small call, and the buffers for such calls.
  int64_t kept_call_ = -1;
  Span kept_result_;
  Arena kept_, next_kept_;

  // Of the program.
  const Program* program_ = nullptr;
  const Phase* phase_ = nullptr;  // Null once all have run.
  BeforeWaiting before_waiting_;  // Only during start(), and only until it is called.
  Spans buffers_;
  std::byte* keeping_ = nullptr;
  std::vector<Link*> links_;
  uint64_t serial_of_links_ = 0;  // The program whose links those are.
  std::vector<Link::Wants> wants_, slept_on_;
  std::vector<Lane> lanes_;
  size_t next_lane_ = 0;

  // Kept between steps, so that a warm call allocates nothing.
  Folder folder_;
  Arena scratch_, zeros_, discard_;
  std::array<Spans, 2> sources_;
  std::vector<Spans> targets_;
  Spans landing_;
  std::vector<SpanCursor> writers_;
  std::vector<pollfd> watched_;
};

}  // namespace ringfold
