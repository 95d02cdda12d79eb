#include "core/trace.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <string>
#include <utility>

namespace ringfold {
namespace {

constexpr std::string_view kEnd = "\n]\n";

template <typename... Numbers>
std::string formatted(const char* format, Numbers... numbers) {
  char text[256];
  return {text, static_cast<size_t>(std::snprintf(text, sizeof text, format, numbers...))};
}

// The text is UTF-8, which JSON takes as it is.
std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (unsigned char each : text) {
    const bool is_plain = each >= ' ' && each != '"' && each != '\\';
    quoted += is_plain ? std::string(1, each) : formatted("\\u%04x", each);
  }
  return quoted + '"';
}

// printf's %f would follow the locale's decimal separator.
std::string microseconds(int64_t ns) {
  return formatted("%" PRId64 ".%03" PRId64, ns / 1000, ns % 1000);
}

}  // namespace

int64_t Trace::now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void Trace::record(const Span& span) {
  const int64_t duration = std::max<int64_t>(span.end_ns - span.start_ns, 0);  // Clocks get set.
  append(span.track, span.label,
         R"("ph": "X", "ts": )" + microseconds(span.start_ns) + R"(, "dur": )" +
             microseconds(duration) +
             formatted(R"(, "args": {"call": %)" PRId64 R"(, "epoch": %u, "bytes": %)" PRIu64,
                       span.call, span.epoch, span.bytes) +
             R"(, "error": )" + (span.error.empty() ? "null" : json_string(span.error)) + "}");
}

int Trace::close() {
  const std::lock_guard lock(mutex_);
  if (file_ >= 0) ::close(std::exchange(file_, -1));
  return failure_;
}

void Trace::name_of(const char* kind, int track, std::string_view name) {
  append(track, std::string(kind) + "_name",
         R"("ph": "M", "args": {"name": )" + json_string(name) + "}");
}

void Trace::append(int track, std::string_view name, std::string_view other_fields) {
  std::string entry = ",\n" + formatted(R"({"pid": %d, "tid": %d, "name": )", process_, track);
  entry.append(json_string(name)).append(", ").append(other_fields).append("}").append(kEnd);
  const std::lock_guard lock(mutex_);
  if (file_ < 0 || failure_) return;
  if (length_ == 0) entry[0] = '[';
  const ssize_t written = pwrite(file_, entry.data(), entry.size(), length_);
  if (written != static_cast<ssize_t>(entry.size())) failure_ = written < 0 ? errno : ENOSPC;
  length_ += entry.size() - kEnd.size();
}

}  // namespace ringfold
