#include <system_error>

#include "link/tcp/tcp_connector.h"
#include "support.h"

namespace allrail {
namespace {

const SocketAddress kLoopback{"127.0.0.1"};

int take_error_code(Connector& connector, size_t connection_id) {
  try {
    connector.take_socket(connection_id);
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  return 0;
}

TEST(Connector, AcceptsEachTokenOnce) {
  Connector connector;
  const SocketAddress listener{kLoopback.host, connector.listen(kLoopback)};
  const size_t accepted = connector.add_accept({make_token('a'), make_token('d')}, 10s);
  std::vector<size_t> initiated;
  for (const char fill : {'x', 'd', 'd'})
    initiated.push_back(
        connector.add_connect(kLoopback, listener, {make_token(fill), make_token('a')}, 10s));
  connector.connect_all();
  EXPECT_EQ(take_error_code(connector, accepted), 0);
  EXPECT_EQ(take_error_code(connector, initiated[0]), ECONNRESET);
  EXPECT_EQ(take_error_code(connector, initiated[1]) + take_error_code(connector, initiated[2]),
            ECONNRESET);
}

TEST(Connector, InitiatorRejectsWrongAcceptorToken) {
  Connector connector;
  const SocketAddress listener{kLoopback.host, connector.listen(kLoopback)};
  connector.add_accept({make_token('x'), make_token('d')}, 10s);
  const size_t initiated =
      connector.add_connect(kLoopback, listener, {make_token('d'), make_token('a')}, 10s);
  connector.connect_all();
  EXPECT_EQ(take_error_code(connector, initiated), EKEYREJECTED);
}

TEST(Connector, IdleUnauthenticatedClientsDoNotBlockARank) {
  Connector connector;
  const SocketAddress listener{kLoopback.host, connector.listen(kLoopback)};
  std::vector<Fd> idle_clients(400);
  for (Fd& client : idle_clients) client = start_connect(kLoopback, listener);
  const size_t accepted = connector.add_accept({make_token('a'), make_token('d')}, 10s);
  connector.add_connect(kLoopback, listener, {make_token('d'), make_token('a')}, 10s);
  connector.connect_all();
  EXPECT_EQ(take_error_code(connector, accepted), 0);
}

TcpConnector make_tcp_connector(bool is_listener, char local_secret, char remote_secret) {
  return {
      {kLoopback, kLoopback, is_listener, {make_token(local_secret), make_token(remote_secret)}},
      allocate_span(4096)};
}

// Returns whether both ends got a link. If `stale_offer` is set, the listener gets it instead of
// the client's offer.
bool run_attempt(RailConnector& listener, RailConnector& client,
                 const std::optional<std::string>& stale_offer = {}) {
  Connector connector;
  const std::string listener_offer = listener.make_offer(connector);
  const std::string client_offer = client.make_offer(connector);
  listener.begin_connect(connector, stale_offer.value_or(client_offer), 1ms);
  client.begin_connect(connector, listener_offer, 10s);
  connector.connect_all();
  try {
    return client.finish_connect(connector) && listener.finish_connect(connector);
  } catch (const std::system_error&) {
    return false;
  }
}

TEST(RailConnector, ConnectsRepeatedlyButNotWithTheTokenOfAnotherAttempt) {
  TcpConnector listener = make_tcp_connector(true, 'a', 'd');
  TcpConnector client = make_tcp_connector(false, 'd', 'a');
  EXPECT_TRUE(run_attempt(listener, client));
  Connector unused;
  EXPECT_FALSE(run_attempt(listener, client, client.make_offer(unused)));
  EXPECT_TRUE(run_attempt(listener, client));
}

TEST(RailConnector, OffersWithoutTheSecretDoNotAuthenticate) {
  TcpConnector listener = make_tcp_connector(true, 'a', 'd');
  TcpConnector client = make_tcp_connector(false, 'x', 'a');
  EXPECT_FALSE(run_attempt(listener, client));
}

TEST(RailConnector, RejectsAnOfferOfTheWrongSize) {
  TcpConnector listener = make_tcp_connector(true, 'a', 'd');
  EXPECT_THROW(run_attempt(listener, listener, "short"), std::system_error);
}

}  // namespace
}  // namespace allrail
