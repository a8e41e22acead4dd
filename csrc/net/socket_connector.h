#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/error.h"
#include "net/connector.h"

namespace allrail {

// Throws unless `offer`, which a peer sent, has the size of an `Offer`.
template <class Offer>
Offer parse_offer(std::string_view offer) {
  if (offer.size() != sizeof(Offer)) {
    throw_errno(concat("the peer's offer has ", offer.size(), " bytes, expected ", sizeof(Offer)),
                EPROTO);
  }
  return from_bytes<Offer>(offer);
}

// One end of an authenticated connection. Both ends call make_offer, exchange the offers, and call
// begin_connect, Connector::connect_all and finish_connect. They can repeat that sequence.
//
// A token is a secret XOR a nonce from the offer. So the offers alone do not reveal it, and a
// connection from an earlier attempt is rejected.
class SocketConnector {
 public:
  // Exactly one end must set `is_listener`. The ports of `local` and `remote` must be 0.
  SocketConnector(SocketAddress local, SocketAddress remote, bool is_listener,
                  ConnectionTokens secrets);

  std::string make_offer(Connector& connector);
  void begin_connect(Connector& connector, std::string_view remote_offer, Duration timeout);
  Fd finish_connect(Connector& connector);

 private:
  SocketAddress local_;
  SocketAddress remote_;
  bool is_listener_;
  ConnectionTokens secrets_;
  std::string local_token_;
  std::optional<size_t> connection_index_;
};

}  // namespace allrail
