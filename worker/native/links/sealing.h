// AES-128-GCM on one whole message, which starts with its random nonce and ends with its tag.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ringfold {

// Both throw std::invalid_argument unless the key has 16 bytes.
std::string seal(std::string_view key, std::string_view plain);
// Empty if another key sealed it, or if it has been changed.
std::optional<std::string> unseal(std::string_view key, std::string_view sealed);

}  // namespace ringfold
