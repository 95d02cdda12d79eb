// The first bytes that reach a data port. Only a whole probe is answered, and anything that does
// not begin as one is passed on with all its bytes.
#include <sys/socket.h>
#include <sys/un.h>

#include <cassert>
#include <cstring>
#include <string>

#include "links/acceptor.h"

using namespace ringfold;

namespace {

constexpr uint64_t kMember = 7;

struct Port {
  Port() {
    auto* any = reinterpret_cast<sockaddr*>(&address);
    // Given no name, Linux picks an abstract one.
    assert(bind(listening, any, sizeof address.sun_family) == 0 && listen(listening, 8) == 0);
    getsockname(listening, any, &address_bytes);
    acceptor.emplace(listening, std::chrono::seconds(60)).add_member(kMember);
  }

  const int listening = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  sockaddr_un address{AF_UNIX, {}};
  socklen_t address_bytes = sizeof address;
  std::optional<Acceptor> acceptor;
};

// It also closes the connection.
std::string read_all(int connection) {
  std::string all;
  pollfd watched{connection, POLLIN, 0};
  for (char byte; poll(&watched, 1, -1) && read(connection, &byte, 1) == 1;) all += byte;
  close(connection);
  return all;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Port port;
  const std::string bytes(data, data + std::min<size_t>(size, 64));
  const int client = socket(AF_UNIX, SOCK_STREAM, 0);
  assert(connect(client, reinterpret_cast<sockaddr*>(&port.address), port.address_bytes) == 0);
  // One at a time, so that the acceptor finds them in pieces.
  for (char byte : bytes) send(client, &byte, 1, MSG_NOSIGNAL);
  shutdown(client, SHUT_WR);

  if (!bytes.empty() && bytes[0] != Acceptor::kProbeMagic[0]) {
    pollfd watched{port.acceptor->ready_descriptor(), POLLIN, 0};
    while (poll(&watched, 1, -1) != 1) continue;
    assert(read_all(port.acceptor->take().at(0)) == bytes);
  }
  std::string expected;
  if (bytes.starts_with(Acceptor::kProbeMagic) && bytes.size() >= 16) {
    expected = std::memcmp(&bytes[8], &kMember, 8) ? Acceptor::kRefused : Acceptor::kBusy;
  }
  assert(read_all(client) == expected);
  return 0;
}
