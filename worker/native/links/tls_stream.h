// A stream under TLS 1.3. The two ends prove themselves with a pre-shared key, and have no
// certificates. OpenSSL mixes in an ephemeral Diffie-Hellman secret.
#pragma once

#include <openssl/ssl.h>

#include <array>
#include <string>

#include "links/stream.h"

namespace ringfold {

class TlsStream final : public Stream, public std::enable_shared_from_this<TlsStream> {
 public:
  using Key = std::array<unsigned char, 32>;

  // The socket must be non-blocking.
  TlsStream(int socket, const Key& key, bool is_client);

  // Call it again whenever the socket is readable, until it returns true. It throws
  // std::runtime_error if the handshake fails.
  bool shake_hands();

  ssize_t read(std::span<iovec> ranges) override;
  ssize_t write(std::span<iovec> ranges, bool has_more) override;
  bool has_backlog() const override { return sent_ < records_.size(); }

 private:
  static unsigned copy_key(SSL* ssl, unsigned char* to, unsigned room);
  bool seal(const void* data, size_t bytes);
  bool send_backlog();
  void drop_records();

  const Key key_;
  // OpenSSL writes its records here, so that many leave in one system call, and none raises
  // SIGPIPE.
  std::string records_;
  size_t sent_ = 0;  // How much of them the socket has taken.
  const std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  size_t records_under_key_ = 0;
  int failure_ = 0;  // The errno that every call gives after a fault.
};

}  // namespace ringfold
