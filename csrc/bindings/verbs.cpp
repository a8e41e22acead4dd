#include "bindings/python.h"
#include "context/process_context.h"
#include "link/verbs/verbs_connector.h"

namespace allrail {

void bind_verbs(py::module_& module) {
  py::class_<GidEntry>(module, "GidEntry")
      .def_readonly("index", &GidEntry::index)
      .def_readonly("gid", &GidEntry::gid)
      .def_readonly("roce_version", &GidEntry::roce_version)
      .def_readonly("interface_index", &GidEntry::interface_index);
  py::class_<PortInfo>(module, "PortInfo")
      .def_readonly("port_num", &PortInfo::port_num)
      .def_readonly("active", &PortInfo::active)
      .def_property_readonly(
          "infiniband",
          [](const PortInfo& port) { return port.link_layer == LinkLayer::kInfiniband; })
      .def_property_readonly("link_layer",
                             [](const PortInfo& port) {
                               constexpr std::array kNames{"InfiniBand", "RoCE", "iWARP", "other"};
                               return kNames.at(static_cast<size_t>(port.link_layer));
                             })
      .def_readonly("lid", &PortInfo::lid)
      .def_readonly("mtu", &PortInfo::mtu)
      .def_readonly("max_message_size", &PortInfo::max_message_size)
      .def_readonly("nominal_gbps", &PortInfo::nominal_gbps)
      .def_readonly("default_pkey_index", &PortInfo::default_pkey_index)
      .def_readonly("gids", &PortInfo::gids);
  module.def("list_verbs_devices", &list_verbs_devices, WithoutGil());
  module.def("query_verbs_ports", &query_ports, WithoutGil());

  py::class_<VerbsConnector, RailConnector, std::shared_ptr<VerbsConnector>>(module,
                                                                             "VerbsConnector")
      .def(py::init([](MemorySpan recv_buffer, std::string device, uint8_t port, std::string gid,
                       int roce_version, std::optional<int> gid_index,
                       std::optional<uint16_t> pkey_index, uint8_t traffic_class,
                       uint8_t service_level, uint32_t flow_label, bool is_transfer,
                       bool is_unordered) {
             return std::make_shared<VerbsConnector>(
                 ProcessContext::get().verbs_devices,
                 VerbsOptions{
                     std::move(device), port, GidSelector{std::move(gid), roce_version, gid_index},
                     pkey_index, traffic_class, service_level, flow_label,
                     is_transfer ? ProtectionDomain::kTransfers : ProtectionDomain::kGroups,
                     is_unordered ? OrderingMode::kUnordered : OrderingMode::kOrdered},
                 std::move(recv_buffer));
           }),
           py::kw_only(), py::arg("recv_buffer"), py::arg("device"), py::arg("port"),
           py::arg("gid"), py::arg("roce_version"), py::arg("gid_index"), py::arg("pkey_index"),
           py::arg("traffic_class"), py::arg("service_level"), py::arg("flow_label"),
           py::arg("is_transfer"), py::arg("is_unordered"))
      .def(
          "register_arena", [](VerbsConnector& self) { self.register_arena(); }, WithoutGil())
      .def_property_readonly("gid_index", &VerbsConnector::get_gid_index);
}

}  // namespace allrail
