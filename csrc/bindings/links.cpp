// Bindings with which the Python start-up code creates and probes links.
#include "base/flag.h"
#include "bindings/python.h"
#include "fabric/probe.h"
#include "link/shm/shm_link.h"
#include "link/tcp/reconnect.h"
#include "mesh/layout.h"

namespace allrail {
namespace {

void bind_memory(py::module_& module) {
  py::enum_<TransportType>(module, "TransportType")
      .value("shm", TransportType::kShm)
      .value("loopback", TransportType::kLoopback)
      .value("verbs", TransportType::kVerbs)
      .value("tcp", TransportType::kTcp);
  py::class_<Layout>(module, "Layout")
      .def(py::init<int, TransportType, bool, uint8_t>(), py::arg("size"), py::arg("transport"),
           py::arg("relay_enabled"), py::arg("relay_only_count") = 0)
      .def_static("make_bulk_layout", &Layout::make_bulk_layout)
      .def("adapt_to_rate", &Layout::adapt_to_rate)
      .def_readonly("max_chunk_size", &Layout::max_chunk_size)
      .def_property_readonly("peer_buffer_size", &Layout::get_peer_buffer_size)
      .def_property_readonly("arena_size", &Layout::get_arena_size)
      .def("get_recv_buffer_offset", &Layout::get_recv_buffer_offset)
      .def("get_send_buffer_offset", &Layout::get_send_buffer_offset);
  py::class_<Memory, std::shared_ptr<Memory>>(module, "Memory")
      .def(py::init<size_t, bool>())
      .def_property_readonly("fd", &Memory::get_fd);
  py::class_<MemorySpan>(module, "MemorySpan")
      .def(py::init([](std::shared_ptr<Memory> memory, size_t offset, size_t size) {
        if (!memory) throw_argument_error("memory must not be None");
        if (!is_within_bounds(offset, size, memory->get_bytes().size()))
          throw_argument_error("offset=", offset, " size=", size, " exceeds ",
                               memory->get_bytes().size(), " bytes");
        return MemorySpan{std::move(memory), offset, size};
      }));
}

void bind_connector(py::module_& module) {
  module.def("list_interface_addresses", [] {
    py::list rows;
    for (const InterfaceAddress& row : list_interface_addresses()) {
      rows.append(py::make_tuple(decode_utf8(row.interface), row.index, row.running, row.address));
    }
    return rows;
  });
  py::class_<SocketAddress>(module, "SocketAddress")
      .def(py::init<std::string, uint16_t, std::string, PortRange>());
  // The caller owns the descriptor.
  module.def("listen_on", [](const SocketAddress& local) { return listen_on(local).release(); });
  py::class_<ConnectionTokens>(module, "ConnectionTokens")
      .def(py::init<std::string, std::string>());
  py::class_<Connector>(module, "Connector")
      .def(py::init<>())
      .def("connect_all", &Connector::connect_all, WithoutGil());
  py::class_<SocketConnector>(module, "SocketConnector")
      .def(py::init<SocketAddress, SocketAddress, bool, ConnectionTokens>())
      .def("make_offer", [](SocketConnector& self,
                            Connector& connector) { return py::bytes(self.make_offer(connector)); })
      .def("begin_connect", &SocketConnector::begin_connect)
      // The caller owns the descriptor.
      .def("finish_connect", [](SocketConnector& self, Connector& connector) {
        return self.finish_connect(connector).release();
      });
}

// A group reconnects through the connector of a link that it has taken, so Python must not call
// that connector any more.
void bind_rail_connector(py::module_& module) {
  using SharedConnector = std::shared_ptr<RailConnector>;
  py::class_<RailConnector, SharedConnector>(module, "RailConnector")
      .def("make_offer", [](RailConnector& self,
                            Connector& connector) { return py::bytes(self.make_offer(connector)); })
      .def("begin_connect", &RailConnector::begin_connect, WithoutGil())
      .def("finish_connect",
           [](const SharedConnector& self, Connector& connector) {
             return LinkHolder{self->finish_connect(connector), make_reconnect_function(self)};
           })
      .def("make_unconnected_link", [](const SharedConnector& self) {
        self->cancel_attempt();
        return LinkHolder{nullptr, make_reconnect_function(self)};
      });
  py::class_<TcpConnector, RailConnector, std::shared_ptr<TcpConnector>>(module, "TcpConnector")
      .def(py::init<SocketConnector, MemorySpan>());
}

void bind_probe(py::module_& module) {
  py::class_<ProbeTask>(module, "ProbeTask")
      .def(py::init([](const LinkHolder& link, MemorySpan recv_buffer, MemorySpan send_buffer,
                       size_t partition_index, size_t partition_count, uint64_t send_seed,
                       uint64_t receive_seed, Duration timeout,
                       std::optional<Duration> measure_delay) {
             const size_t probe_buffer_size = recv_buffer.size;
             return ProbeTask{&link.get_link(),       std::move(recv_buffer),
                              std::move(send_buffer), 0,
                              probe_buffer_size,      partition_index,
                              partition_count,        send_seed,
                              receive_seed,           timeout,
                              measure_delay};
           }),
           py::keep_alive<1, 2>());
  py::class_<ProbeResult>(module, "ProbeResult")
      .def_readonly("small_arrived", &ProbeResult::small_arrived)
      .def_readonly("large_arrived", &ProbeResult::large_arrived)
      .def_readonly("intact", &ProbeResult::intact)
      .def_readonly("finished", &ProbeResult::finished)
      .def_readonly("bytes_per_second", &ProbeResult::bytes_per_second)
      .def_readonly("round_trip", &ProbeResult::round_trip_seconds)
      .def_readonly("fault", &ProbeResult::error);
  module.def(
      "run_probes", [](const std::vector<ProbeTask>& tasks) { return run_probes(tasks); },
      WithoutGil());
}

}  // namespace

void bind_links(py::module_& module) {
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  py::class_<Counter, std::shared_ptr<Counter>>(module, "Counter")
      .def(py::init<>())
      .def("get", &Counter::get);
  bind_memory(module);
  bind_connector(module);
  py::class_<LinkHolder>(module, "Link").def("close", [](LinkHolder& self) { self = {}; });
  bind_rail_connector(module);
  // Both functions take ownership of the descriptor.
  module.def("make_tcp_link",
             [](int socket, const MemorySpan& recv_buffer, const SocketAddress& local,
                const SocketAddress& remote, bool is_listener) {
               return LinkHolder{std::make_unique<TcpLink>(Fd(socket), recv_buffer),
                                 make_tcp_reconnect(local, remote, is_listener, recv_buffer)};
             });
  module.def("make_shm_link", [](int memory_fd, size_t offset, size_t size) {
    const Fd owner(memory_fd);
    return LinkHolder{std::make_unique<ShmLink>(
        MemorySpan{std::make_shared<Memory>(memory_fd, offset, size), 0, size})};
  });
  bind_probe(module);
}

}  // namespace allrail
