// The part of OpenSSL 3's ABI that Ringfold uses. It is declared here and loaded on first use, so
// that building needs no headers, and a job that does not encrypt needs no library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringfold::openssl {

struct Method;
struct Context;
struct Ssl;
struct Bio;

constexpr long kTls13 = 0x0304;
constexpr int kVerifyPeer = 1;
constexpr int kErrorWantRead = 2;
constexpr int kKeyUpdateNotRequested = 0;
constexpr int kCtrlSetReadAhead = 41;
constexpr int kCtrlSetSessionCacheMode = 44;
constexpr int kCtrlSetMinProtoVersion = 123;
constexpr unsigned long kReasonMask = 0x7fffff;
constexpr unsigned long kReasonBadRecord = 281;  // SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC
constexpr int kBioCtrlReset = 1;
constexpr int kBioCtrlInfo = 3;
constexpr int kBioNoClose = 0;

using PskClientCallback = unsigned(Ssl*, const char* hint, char* identity, unsigned identity_room,
                                   unsigned char* key, unsigned key_room);
using PskServerCallback = unsigned(Ssl*, const char* identity, unsigned char* key,
                                   unsigned key_room);

#define RINGFOLD_OPENSSL_FUNCTIONS(F)                            \
  F(TLS_method, const Method*())                                 \
  F(SSL_CTX_new, Context*(const Method*))                        \
  F(SSL_CTX_ctrl, long(Context*, int, long, void*))              \
  F(SSL_CTX_set_ciphersuites, int(Context*, const char*))        \
  F(SSL_CTX_set_num_tickets, int(Context*, size_t))              \
  F(SSL_CTX_set_default_read_buffer_len, void(Context*, size_t)) \
  F(SSL_new, Ssl*(Context*))                                     \
  F(SSL_free, void(Ssl*))                                        \
  F(SSL_set_verify, void(Ssl*, int, void*))                      \
  F(SSL_set_psk_client_callback, void(Ssl*, PskClientCallback*)) \
  F(SSL_set_psk_server_callback, void(Ssl*, PskServerCallback*)) \
  F(SSL_set_ex_data, int(Ssl*, int, void*))                      \
  F(SSL_get_ex_data, void*(const Ssl*, int))                     \
  F(SSL_set_bio, void(Ssl*, Bio*, Bio*))                         \
  F(SSL_set_connect_state, void(Ssl*))                           \
  F(SSL_set_accept_state, void(Ssl*))                            \
  F(SSL_do_handshake, int(Ssl*))                                 \
  F(SSL_key_update, int(Ssl*, int))                              \
  F(SSL_read_ex, int(Ssl*, void*, size_t, size_t*))              \
  F(SSL_write_ex, int(Ssl*, const void*, size_t, size_t*))       \
  F(SSL_get_error, int(const Ssl*, int))                         \
  F(BIO_s_mem, const Method*())                                  \
  F(BIO_new, Bio*(const Method*))                                \
  F(BIO_new_socket, Bio*(int, int))                              \
  F(BIO_ctrl, long(Bio*, int, long, void*))                      \
  F(ERR_clear_error, void())                                     \
  F(ERR_peek_last_error, unsigned long())                        \
  F(ERR_reason_error_string, const char*(unsigned long))

struct Library {
  template <typename Function>
  using Pointer = Function*;

#define RINGFOLD_DECLARE(name, type) Pointer<type> name;
  RINGFOLD_OPENSSL_FUNCTIONS(RINGFOLD_DECLARE)
#undef RINGFOLD_DECLARE
};

// Throws std::runtime_error, with the loader's reason, if libssl.so.3 cannot be loaded.
const Library& library();

}  // namespace ringfold::openssl
