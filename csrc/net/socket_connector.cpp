#include "net/socket_connector.h"

#include <array>

#include "base/random.h"

namespace allrail {
namespace {

// Wire format.
struct SocketOffer {
  std::array<char, ConnectionTokens::kSize> nonce;
  uint16_t port;  // 0 at the end that connects.
};

std::string derive_token(std::string secret, const SocketOffer& offer) {
  for (size_t i = 0; i < offer.nonce.size(); ++i)
    secret[i] = static_cast<char>(secret[i] ^ offer.nonce[i]);
  return secret;
}

}  // namespace

SocketConnector::SocketConnector(SocketAddress local, SocketAddress remote, bool is_listener,
                                 ConnectionTokens secrets)
    : local_(std::move(local)),
      remote_(std::move(remote)),
      is_listener_(is_listener),
      secrets_(std::move(secrets)) {
  for (const size_t size : {secrets_.local_token.size(), secrets_.remote_token.size()}) {
    if (size != ConnectionTokens::kSize)
      throw_argument_error("a secret has ", size, " bytes, expected ", ConnectionTokens::kSize);
  }
}

std::string SocketConnector::make_offer(Connector& connector) {
  auto offer = generate_random<SocketOffer>();
  offer.port = is_listener_ ? connector.listen(local_) : uint16_t{0};
  local_token_ = derive_token(secrets_.local_token, offer);
  connection_index_.reset();
  return to_bytes(offer);
}

void SocketConnector::begin_connect(Connector& connector, std::string_view remote_offer,
                                    Duration timeout) {
  const auto offer = parse_offer<SocketOffer>(remote_offer);
  const ConnectionTokens tokens{local_token_, derive_token(secrets_.remote_token, offer)};
  connection_index_ =
      is_listener_ ? connector.add_accept(tokens, timeout)
                   : connector.add_connect(local_, {remote_.host, offer.port}, tokens, timeout);
}

Fd SocketConnector::finish_connect(Connector& connector) {
  if (!connection_index_) throw_argument_error("finish_connect was called before begin_connect");
  return connector.take_socket(*std::exchange(connection_index_, std::nullopt));
}

}  // namespace allrail
