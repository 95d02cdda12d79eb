// What the files of the Python face share. ringfold/_native/extension.pyi gives its types.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <string>

#include "core/call_queue.h"
#include "core/channel.h"
#include "links/links.h"
#include "links/tls_stream.h"

namespace ringfold {

namespace nb = nanobind;

void bind_arrays(nb::module_& m);
void bind_links(nb::module_& m);
void bind_programs(nb::module_& m);
void bind_kernels(nb::module_& m);
void bind_calls(nb::module_& m);
void bind_dispatcher(nb::module_& m);
void bind_jit_calls(nb::module_& m);
void bind_messenger(nb::module_& m);
void bind_acceptor(nb::module_& m);
void bind_interrupts(nb::module_& m);

// arrays.cc. Arrays are NumPy's, and whoever uses their memory keeps a reference to them.

// A plain NumPy array's dtype and shape. Any other value stands for itself, with no shape.
struct Description {
  nb::handle object;
  std::span<const intptr_t> shape;
};
Description describe(nb::handle value);
// Raises ValueError unless it is a C-contiguous array. None has no memory.
Span memory_of(nb::handle array);
Spans memory_of_each(nb::handle arrays);
// Subclasses of ndarray, such as masked arrays, are not plain.
bool is_plain_and_contiguous(nb::handle value);
bool is_writable(nb::handle array);
// A new array, from the result pool if it is large.
nb::object allocate(const std::vector<intptr_t>& shape, nb::handle dtype);

// calls.cc.

// The native half of a prepared call, which ringfold.calls.prepared.PreparedCall extends.
struct PreparedCall {
  Signature signature;  // Both are those of a call without a name.
  std::string label;
  BoundProgram bound = {};

  // Whether it is one program, which takes and returns at most one plain array.
  bool is_native = false;
  bool reads_input = true;
  bool returns_input = false;
  std::string summary = {};  // For a message.
  std::vector<intptr_t> result_shape = {};
  nb::object result_dtype = {};  // Empty if there is no result.
  nb::object last_name = {};
  std::pair<nb::bytes, nb::object> last_named = {};  // The signature and the label under that name.
};

// Returns kQueued, having done nothing, if it cannot take the turn.
Status run_on_this_thread(CallQueue& queue, const Call& call);

// Python handles signals only on its main thread, so only that thread's calls pause for them.
bool is_main_thread();

// messages.cc. The caller keeps the memory alive until the transfer has ended.
TransferPtr make_transfer(uint64_t peer, bool sends, bool is_awaited, int64_t tag,
                          const Signature& signature, std::string_view summary, SpanList data);

// interrupts.cc. A call from a compiled program adds 1 for as long as it lasts.
void count_program_calls(int change);

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_from(std::string_view text) { return nb::bytes(text.data(), text.size()); }

inline Signature signature_from(const nb::bytes& bytes) {
  Signature signature;
  if (bytes.size() != signature.size()) throw nb::value_error("a signature has 16 bytes");
  std::memcpy(signature.data(), bytes.data(), signature.size());
  return signature;
}

inline Clock::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// For an object with a thread. A forked child has no such thread, so destroying its copy would wait
// for ever.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_for_this_process(Arguments... arguments) {
  return {new T(arguments...), [owner = getpid()](T* object) {
            if (getpid() == owner) delete object;
          }};
}

// One end of a finished handshake. The pump or the messenger makes its link from it.
struct LinkEnd {
  std::function<std::unique_ptr<Link>(Traffic&)> make_link;

  static LinkEnd tcp(std::shared_ptr<Stream> stream, bool is_checked) {
    return {[=](Traffic& traffic) { return make_tcp_link(stream, traffic, is_checked); }};
  }
  static LinkEnd shared(int socket, int segment, SegmentShape shape, bool side) {
    return {
        [=](Traffic& traffic) { return make_shared_link(socket, traffic, segment, shape, side); }};
  }
};

}  // namespace ringfold
