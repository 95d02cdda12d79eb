#include "links/sealing.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <memory>
#include <stdexcept>

namespace ringfold {
namespace {

constexpr size_t kKeyBytes = 16, kNonceBytes = 12, kTagBytes = 16;

unsigned char* bytes_at(const char* text) {
  return reinterpret_cast<unsigned char*>(const_cast<char*>(text));
}

// It writes the tag when it encrypts, and checks the tag when it decrypts.
bool crypt(bool encrypts, std::string_view key, const char* nonce, std::string_view from, char* to,
           const char* tag) {
  if (key.size() != kKeyBytes) throw std::invalid_argument("a key has 16 bytes");
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* cipher = owner.get();
  int written;
  return cipher &&
         EVP_CipherInit(cipher, EVP_aes_128_gcm(), bytes_at(key.data()), bytes_at(nonce),
                        encrypts) &&
         EVP_CipherUpdate(cipher, bytes_at(to), &written, bytes_at(from.data()), from.size()) &&
         (encrypts ||
          EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, kTagBytes, bytes_at(tag))) &&
         EVP_CipherFinal_ex(cipher, bytes_at(to + written), &written) &&
         (!encrypts ||
          EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, kTagBytes, bytes_at(tag)));
}

}  // namespace

std::string seal(std::string_view key, std::string_view plain) {
  std::string sealed(kNonceBytes + plain.size() + kTagBytes, '\0');
  char* body = sealed.data() + kNonceBytes;
  if (RAND_bytes(bytes_at(sealed.data()), kNonceBytes) != 1 ||
      !crypt(true, key, sealed.data(), plain, body, body + plain.size())) {
    throw std::runtime_error("OpenSSL cannot encrypt");
  }
  return sealed;
}

std::optional<std::string> unseal(std::string_view key, std::string_view sealed) {
  if (sealed.size() < kNonceBytes + kTagBytes) return std::nullopt;
  const std::string_view body = sealed.substr(kNonceBytes, sealed.size() - kNonceBytes - kTagBytes);
  std::string plain(body.size(), '\0');
  if (!crypt(false, key, sealed.data(), body, plain.data(), body.data() + body.size())) {
    return std::nullopt;
  }
  return plain;
}

}  // namespace ringfold
