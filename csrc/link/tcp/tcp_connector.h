#pragma once

#include "link/rail_connector.h"
#include "link/tcp/tcp_link.h"
#include "net/socket_connector.h"

namespace allrail {

class TcpConnector final : public RailConnector {
 public:
  TcpConnector(SocketConnector socket_connector, MemorySpan recv_buffer)
      : socket_connector_(std::move(socket_connector)), recv_buffer_(std::move(recv_buffer)) {}

  std::string make_offer(Connector& connector) override {
    return socket_connector_.make_offer(connector);
  }

  void begin_connect(Connector& connector, std::string_view remote_offer,
                     Duration timeout) override {
    socket_connector_.begin_connect(connector, remote_offer, timeout);
  }

  std::unique_ptr<Link> finish_connect(Connector& connector) override {
    return std::make_unique<TcpLink>(socket_connector_.finish_connect(connector), recv_buffer_);
  }

 private:
  SocketConnector socket_connector_;
  MemorySpan recv_buffer_;
};

}  // namespace allrail
