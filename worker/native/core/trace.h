// A JSON trace in the format that Perfetto opens. It is native so that recording a call does not
// take it off its usual path. The file is whole after every event, and any thread may add one.
#pragma once

#include <cstdint>
#include <mutex>
#include <string_view>

namespace ringfold {

class Trace {
 public:
  static constexpr int kCollectivesTrack = 1;

  struct Span {
    int track;
    std::string_view label;
    int64_t start_ns, end_ns;
    int64_t call;
    uint32_t epoch;
    uint64_t bytes;
    std::string_view error;  // Empty if the call succeeded.
  };

  // From the wall clock, so that several workers' files line up.
  static int64_t now_ns();

  // It owns the file, which is empty.
  Trace(int file, int32_t process) : file_(file), process_(process) {}
  Trace(const Trace&) = delete;
  ~Trace() { close(); }

  void name_process(std::string_view name) { name_of("process", 0, name); }
  void name_track(int track, std::string_view name) { name_of("thread", track, name); }
  void record(const Span& span);
  // Returns the errno of a write that has ended the trace early, or else 0.
  int close();

 private:
  void name_of(const char* kind, int track, std::string_view name);
  void append(int track, std::string_view name, std::string_view other_fields);

  std::mutex mutex_;
  int file_;
  const int32_t process_;
  int64_t length_ = 0;
  int failure_ = 0;
};

}  // namespace ringfold
