#include "links/tls_stream.h"

#include <openssl/err.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace ringfold {
namespace {

constexpr size_t kRecordBytes = 16 << 10;
// What is sealed for one system call, or read in one. It is still in cache when it is used.
constexpr size_t kBatchBytes = 128 << 10;
// RFC 8446 allows AES-GCM 2^24.5 records under one key, and OpenSSL leaves the counting to us.
constexpr size_t kRecordsPerKey = 1 << 16;
constexpr char kIdentity[] = "ringfold";

[[noreturn]] void throw_last_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  throw std::runtime_error(reason ? reason : "the connection was lost");
}

template <typename T>
T checked(T result) {
  if (!result) throw_last_error();
  return result;
}

SSL_CTX* make_context() {
  SSL_CTX* context = checked(SSL_CTX_new(TLS_method()));
  checked(SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION));
  checked(SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"));
  checked(SSL_CTX_set_num_tickets(context, 0));
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  return context;
}

SSL* make_ssl() {
  static SSL_CTX* const context = make_context();
  return checked(SSL_new(context));
}

// OpenSSL's own BIO for memory would clear its buffer twice for each use.
BIO* make_appending_bio(std::string& records) {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = checked(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "records"));
    BIO_meth_set_write(made, [](BIO* bio, const char* data, int bytes) {
      try {
        static_cast<std::string*>(BIO_get_data(bio))->append(data, bytes);
        return bytes;
      } catch (const std::bad_alloc&) {
        return -1;
      }
    });
    BIO_meth_set_ctrl(
        made, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return made;
  }();
  BIO* bio = checked(BIO_new(method));
  BIO_set_data(bio, &records);
  BIO_set_init(bio, 1);
  return bio;
}

ssize_t fail_with(int error) {
  errno = error;
  return -1;
}

}  // namespace

TlsStream::TlsStream(int socket, const Key& key, bool is_client)
    : Stream(socket), key_(key), ssl_(make_ssl(), SSL_free) {
  SSL* ssl = ssl_.get();
  SSL_set0_wbio(ssl, make_appending_bio(records_));
  // OpenSSL's own read-ahead would move all that it holds to the front, for every record.
  SSL_set0_rbio(ssl, checked(BIO_new(BIO_f_buffer())));
  checked(BIO_set_read_buffer_size(SSL_get_rbio(ssl), kBatchBytes));
  BIO_push(SSL_get_rbio(ssl), checked(BIO_new_socket(socket, BIO_NOCLOSE)));
  checked(SSL_set_ex_data(ssl, 0, this));
  if (!is_client) {
    SSL_set_psk_server_callback(ssl, [](SSL* ssl, const char*, unsigned char* to, unsigned room) {
      return copy_key(ssl, to, room);
    });
    SSL_set_accept_state(ssl);
    return;
  }
  SSL_set_psk_client_callback(ssl, [](SSL* ssl, const char*, char* identity, unsigned identity_room,
                                      unsigned char* to, unsigned room) {
    if (identity_room < sizeof kIdentity) return 0u;
    std::memcpy(identity, kIdentity, sizeof kIdentity);
    return copy_key(ssl, to, room);
  });
  // No authority is trusted, so a server that shows a certificate in place of the key is refused.
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
  SSL_set_connect_state(ssl);
}

unsigned TlsStream::copy_key(SSL* ssl, unsigned char* to, unsigned room) {
  const Key& key = static_cast<TlsStream*>(SSL_get_ex_data(ssl, 0))->key_;
  if (room < key.size()) return 0;
  std::ranges::copy(key, to);
  return key.size();
}

bool TlsStream::shake_hands() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  const bool is_sound = result == 1 || SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
  // A new socket has room for a whole handshake.
  if (!send_backlog() || !is_sound) throw_last_error();
  return result == 1;
}

ssize_t TlsStream::read(std::span<iovec> ranges) {
  if (failure_) return fail_with(failure_);
  ERR_clear_error();
  size_t total = 0;
  for (const iovec& range : ranges) {
    for (size_t done = 0, got; done < range.iov_len; done += got, total += got) {
      char* to = static_cast<char*>(range.iov_base) + done;
      if (SSL_read_ex(ssl_.get(), to, range.iov_len - done, &got)) continue;
      if (SSL_get_error(ssl_.get(), 0) == SSL_ERROR_WANT_READ) {
        return total ? total : fail_with(EAGAIN);
      }
      // What came before the fault is sound, and is delivered. The shutdown makes poll() announce
      // the fault. OpenSSL may have queued an alert, which nobody needs.
      const bool is_corrupt =
          ERR_GET_REASON(ERR_peek_last_error()) == SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC;
      failure_ = is_corrupt ? EBADMSG : EPROTO;
      drop_records();
      shutdown(socket, SHUT_RD);
      return total ? total : fail_with(failure_);
    }
  }
  return total;
}

ssize_t TlsStream::write(std::span<iovec> ranges, bool) {
  if (failure_) return fail_with(failure_);
  if (!send_backlog()) return -1;
  // Short ranges, such as a header and the start of its frame, share a record.
  std::array<char, kRecordBytes> record;
  size_t total = 0, gathered = 0;
  for (const iovec& range : ranges) {
    std::string_view rest(static_cast<const char*>(range.iov_base), range.iov_len);
    while (!rest.empty() && total < kBatchBytes) {
      const size_t taken = std::min(rest.size(), kRecordBytes - gathered);
      if (taken < kRecordBytes) rest.copy(&record[gathered], taken);
      gathered = (gathered + taken) % kRecordBytes;
      const char* whole = taken < kRecordBytes ? record.data() : rest.data();
      if (gathered == 0 && !seal(whole, kRecordBytes)) return fail_with(EPROTO);
      rest.remove_prefix(taken);
      total += taken;
    }
  }
  if (gathered > 0 && !seal(record.data(), gathered)) return fail_with(EPROTO);
  return send_backlog() || errno == EAGAIN ? total : -1;
}

bool TlsStream::seal(const void* data, size_t bytes) {
  if (++records_under_key_ % kRecordsPerKey == 0) {
    if (!SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED)) return false;
  }
  size_t written;
  return SSL_write_ex(ssl_.get(), data, bytes, &written);
}

// If it returns false, errno says why.
bool TlsStream::send_backlog() {
  while (sent_ < records_.size()) {
    const ssize_t sent =
        send(socket, &records_[sent_], records_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return false;
    sent_ += sent;
  }
  drop_records();
  return true;
}

void TlsStream::drop_records() {
  records_.clear();
  sent_ = 0;
}

}  // namespace ringfold
