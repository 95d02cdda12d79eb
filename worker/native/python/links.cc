// What Python needs to set links up, and to measure them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "links/bandwidth.h"
#include "links/crc32c.h"
#include "links/sealing.h"
#include "python/bindings.h"

namespace ringfold {
namespace {

std::shared_ptr<TlsStream> make_tls_stream(int socket, const nb::bytes& bytes, bool is_client) {
  TlsStream::Key key;
  if (bytes.size() != key.size()) throw nb::value_error("a key has 32 bytes");
  std::memcpy(key.data(), bytes.data(), key.size());
  return std::make_shared<TlsStream>(socket, key, is_client);
}

// By each method that this CPU supports, so that tests can hold them all to the standard.
std::vector<uint32_t> crc32c_by_each_method(const nb::bytes& bytes, uint32_t crc) {
  std::vector<uint32_t> results;
  for (int method = 0; method <= static_cast<int>(fastest_crc_method()); ++method) {
    const std::span data(static_cast<const std::byte*>(bytes.data()), bytes.size());
    results.push_back(crc32c(data, crc, static_cast<CrcMethod>(method)));
  }
  return results;
}

}  // namespace

void bind_links(nb::module_& m) {
  m.attr("OPENSSL_VERSION") = OpenSSL_version(OPENSSL_VERSION);
  m.def("seal", [](const nb::bytes& key, const nb::bytes& plain) {
    return bytes_from(seal(view_of(key), view_of(plain)));
  });
  m.def("unseal", [](const nb::bytes& key, const nb::bytes& sealed) {
    const std::optional<std::string> plain = unseal(view_of(key), view_of(sealed));
    return plain ? nb::object(bytes_from(*plain)) : nb::none();
  });
  nb::class_<TlsStream>(m, "TlsStream")
      .def(nb::new_(&make_tls_stream))
      .def("shake_hands", &TlsStream::shake_hands);
  m.def("crc32c_by_each_method", &crc32c_by_each_method);

  nb::class_<SegmentShape>(m, "SegmentShape")
      .def(nb::init<uint32_t, uint64_t>())
      .def_prop_ro("bytes", &SegmentShape::bytes);
  nb::class_<LinkEnd>(m, "LinkEnd")
      .def_static("plain",
                  [](int socket) { return LinkEnd::tcp(make_plain_stream(socket), false); })
      .def_static("checked",
                  [](int socket) { return LinkEnd::tcp(make_plain_stream(socket), true); })
      // shared_from_this() takes the C++ owner, so that no thread needs the GIL to let go of it.
      .def_static("encrypted",
                  [](TlsStream& stream) { return LinkEnd::tcp(stream.shared_from_this(), false); })
      .def_static("shared", &LinkEnd::shared);

  m.def(
      "measure_incoming_rate",
      [](const std::vector<int>& sockets, double shortest, double longest) {
        return measure_incoming_rate(sockets, from_seconds(shortest), from_seconds(longest));
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace ringfold
