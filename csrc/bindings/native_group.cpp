// The native types under allrail's meshes and groups, and their life cycle as functions.
#include "bindings/native_group.h"

#include <array>

#include "bindings/operand.h"

namespace allrail {
namespace {

// The group takes ownership of the links and descriptors in these tuples.
using RailArguments = std::tuple<LinkHolder*, std::string, std::string, double, bool>;
using ControlArguments = std::tuple<int, SocketAddress, SocketAddress, ConnectionTokens>;
using PeerArguments = std::pair<std::vector<RailArguments>, std::vector<ControlArguments>>;

PyTypeObject* mesh_type = nullptr;

void deallocate_group(PyObject* self) {
  if (const NativeGroup& group = *reinterpret_cast<NativeGroup*>(self);
      !group.is_inherited_by_fork) {
    run_without_gil([&] {
      delete group.communicator;
      delete group.mesh;
    });
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

void start_mesh(py::handle object, const FabricOptions& options, const Layout& layout,
                std::shared_ptr<Memory> arena, const std::vector<PeerArguments>& peers,
                const std::vector<int>& listeners, const std::vector<RankSet>& neighbours) {
  PeerConnections connections{.peers = {}, .neighbours = neighbours};
  for (const int listener : listeners) connections.listeners.emplace_back(listener);
  for (const auto& [rails, control] : peers) {
    PeerConnections::Peer& peer = connections.peers.emplace_back();
    for (const auto& [socket, local, remote, tokens] : control)
      peer.control.push_back({Fd(socket), local, remote, tokens});
    for (const auto& [holder, name, endpoints, rate, standby] : rails) {
      peer.rails.push_back(
          {std::move(holder->link), name, endpoints, rate, standby, std::move(holder->reconnect)});
    }
  }
  NativeGroup& group = as_native_group(object);
  if (group.mesh != nullptr) throw_argument_error("the group has started already");
  group.mesh = new Mesh(options, layout, std::move(arena), std::move(connections));
}

void start_collectives(py::handle object, Duration timeout) {
  NativeGroup& group = as_native_group(object);
  if (group.communicator != nullptr) throw_argument_error("the group has started already");
  group.communicator = new Communicator(group.get_mesh(), {timeout});
  group.gpu_index = Operand::kNoGpu;
}

// Calls `visit` with the Communicator, or with the Mesh if there is none. They share
// `end_self_test`, `get_failure` and `close`.
template <class Visitor>
auto visit_top_layer(const NativeGroup& group, Visitor visit) {
  return group.communicator != nullptr ? visit(group.get_communicator()) : visit(group.get_mesh());
}

std::optional<Failure> get_failure(py::handle object) {
  return visit_top_layer(as_native_group(object), [](auto& layer) { return layer.get_failure(); });
}

// Returns (collective count, rails, relays). `rails` has (state, bytes sent, failover count) for
// each rail, ordered by peer. `relays` has (peer, state, bytes sent, mask of first-hop ranks) for
// each peer that has a relayed rail.
py::tuple get_counters(py::handle object) {
  const NativeGroup& group = as_native_group(object);
  Fabric& fabric = group.get_mesh().get_fabric();
  const Offload::GpuCounters gpu_counters = group.communicator != nullptr
                                                ? group.communicator->get_gpu_counters()
                                                : Offload::GpuCounters{};
  py::list rails;
  py::list relays;
  for_each_rank(fabric.get_all_peers(), [&](int peer) {
    const bool alive = fabric.get_peer_status(peer).state == PeerState::kAlive;
    for (const auto& rail : fabric.get_channel(peer).get_rails()) {
      const char* state = alive ? rail->get_state_name() : "down";
      if (rail->relayed) {
        relays.append(
            py::make_tuple(peer, state, rail->bytes_sent.get(), fabric.get_first_hops(peer)));
        continue;
      }
      rails.append(py::make_tuple(
          state, rail->bytes_sent.get() + gpu_counters.bytes_sent[static_cast<size_t>(peer)],
          rail->failover_count.get()));
    }
  });
  return py::make_tuple(std::max(fabric.get_sequence().get(), gpu_counters.sequence), rails,
                        relays);
}

// Returns (bytes per second, whether it is degraded) for each of `get_counters`' rails.
std::vector<std::pair<uint64_t, bool>> get_rail_rates(py::handle object) {
  const Fabric& fabric = as_native_group(object).get_mesh().get_fabric();
  std::vector<std::pair<uint64_t, bool>> rates;
  for_each_rank(fabric.get_all_peers(), [&](int peer) {
    for (const auto& rail : fabric.get_channel(peer).get_rails()) {
      if (!rail->relayed) rates.emplace_back(rail->current_rate.get(), rail->degraded);
    }
  });
  return rates;
}

template <class Predicate>
RankSet select_peers(const Fabric& fabric, Predicate predicate) {
  RankSet ranks = 0;
  for_each_rank(fabric.get_peers(), [&](int peer) {
    if (predicate(fabric.get_peer_status(peer))) ranks |= make_rank_mask(peer);
  });
  return ranks;
}

RankSet get_live_ranks(py::handle object) {
  const Fabric& fabric = as_native_group(object).get_mesh().get_fabric();
  return make_rank_mask(fabric.get_rank()) | select_peers(fabric, [](const PeerStatus& view) {
           return view.state == PeerState::kAlive;
         });
}

RankSet get_exited_ranks(py::handle object) {
  return select_peers(as_native_group(object).get_mesh().get_fabric(),
                      [](const PeerStatus& view) { return view.exit_confirmed; });
}

RankSet get_closed_ranks(py::handle object) {
  return select_peers(as_native_group(object).get_mesh().get_fabric(),
                      [](const PeerStatus& view) { return view.state == PeerState::kClosed; });
}

void close_group(py::handle object) {
  const NativeGroup& group = as_native_group(object);
  if (group.mesh == nullptr || group.is_inherited_by_fork) return;
  run_without_gil([&] { visit_top_layer(group, [](auto& layer) { layer.close(); }); });
}

void close_after_fork(py::handle object) {
  NativeGroup& group = as_native_group(object);
  if (group.mesh == nullptr || std::exchange(group.is_inherited_by_fork, true)) return;
  group.mesh->get_fabric().close_after_fork();
  if (group.communicator != nullptr) group.communicator->close_after_fork();
}

void bind_subgroup_messages(py::module_& module) {
  py::class_<SubgroupMessageQueue, std::shared_ptr<SubgroupMessageQueue>>(module,
                                                                          "SubgroupMessageQueue")
      .def("stop", &SubgroupMessageQueue::stop)
      .def("wait_for_item",
           [](SubgroupMessageQueue& self) {
             bool has_item = false;
             run_without_gil([&] { has_item = self.wait_for_item(); });
             return has_item;
           })
      .def("try_pop", [](SubgroupMessageQueue& self) -> py::object {
        const auto message = self.try_pop();
        if (!message) return py::none();
        return py::make_tuple(message->first, py::bytes(message->second));
      });
  module.def("get_subgroup_messages", [](py::handle object) {
    return as_native_group(object).get_mesh().get_fabric().get_subgroup_messages();
  });
  module.def("send_subgroup_message", [](py::handle object, int peer, std::string payload) {
    Fabric& fabric = as_native_group(object).get_mesh().get_fabric();
    if (peer < 0 || peer >= fabric.size())
      throw_argument_error("peer=", peer, " is not a rank of this group of ", fabric.size());
    if (payload.size() > ControlMessage::kMaxPayload)
      throw_argument_error("the subgroup message has ", payload.size(), " bytes; the limit is ",
                           ControlMessage::kMaxPayload);
    fabric.send_control_message(
        peer, {.type = ControlMessage::Type::kSubgroup, .payload = std::move(payload)});
  });
}

py::object create_type(const char* name, PyObject* base, PyMethodDef* methods) {
  std::array<PyType_Slot, 4> slots{{{Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate_group)},
                                    {methods != nullptr ? Py_tp_methods : 0, methods},
                                    {}}};
  PyType_Spec spec{name, sizeof(NativeGroup), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                   slots.data()};
  return steal_or_throw(PyType_FromSpecWithBases(&spec, base));
}

}  // namespace

NativeGroup& as_native_group(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), mesh_type) == 0) throw py::type_error("not a group");
  return *reinterpret_cast<NativeGroup*>(object.ptr());
}

void bind_communicator(py::module_& module) {
  const py::object type = create_type("allrail._core.NativeMesh", nullptr, nullptr);
  mesh_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  module.attr("NativeMesh") = type;
  module.attr("NativeGroup") =
      create_type("allrail._core.NativeGroup", type.ptr(), get_native_group_methods());
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_RELAY_RANKS") = kMaxRelayRanks;
  module.attr("MAX_RAILS") = Channel::kMaxRails;
  module.attr("MAX_STANDBY") = Channel::kMaxStandby;

  py::class_<FabricOptions>(module, "FabricOptions").def(py::init<int, Duration, bool>());
  py::class_<CostModel>(module, "CostModel").def(py::init<double, double, double>());
  py::class_<LogQueue, std::shared_ptr<LogQueue>>(module, "LogQueue")
      .def("stop", &LogQueue::stop)
      .def("pop", [](LogQueue& self) -> py::object {
        std::optional<LogEntry> entry;
        run_without_gil([&] { entry = self.pop(); });
        if (!entry) return py::none();
        const auto& [event, peer, rail] = entry->fields;
        return py::make_tuple(decode_utf8(entry->message), event, peer, decode_utf8(rail));
      });
  module.def("get_log_queue", [](py::handle group) {
    return as_native_group(group).get_mesh().get_fabric().get_options().log_queue;
  });
  module.def("start_mesh", start_mesh);
  module.def("start_collectives", start_collectives);
  module.def("exchange_test_pattern", [](py::handle object) {
    Mesh& mesh = as_native_group(object).get_mesh();
    Caller caller;
    bool is_intact = false;
    run_without_gil([&] { is_intact = mesh.exchange_test_pattern(caller); });
    return is_intact;
  });
  module.def("end_self_test", [](py::handle object) {
    const NativeGroup& group = as_native_group(object);
    run_without_gil([&] { visit_top_layer(group, [](auto& layer) { layer.end_self_test(); }); });
  });
  module.def("set_cost_model", [](py::handle object, const CostModel& model) {
    as_native_group(object).get_communicator().set_cost_model(model);
  });
  module.def("set_timeout", [](py::handle object, Duration timeout) {
    Communicator& group = as_native_group(object).get_communicator();
    run_without_gil([&] { group.set_timeout(timeout); });
  });
  module.def("fail_group", [](py::handle object, const std::string& reason) {
    as_native_group(object).get_mesh().get_fabric().fail({.message = reason});
  });
  module.def("get_failure", [](py::handle object) -> py::object {
    const std::optional<Failure> failure = get_failure(object);
    return failure ? decode_utf8(failure->message) : py::none();
  });
  module.def("has_failed", [](py::handle object) {
    return get_failure(object) && as_native_group(object).get_mesh().get_fabric().has_failed();
  });
  module.def("defer_signals",
             [](py::handle object) { as_native_group(object).defers_signals = true; });
  bind_async_transfers(module);
  module.def("get_live_ranks", get_live_ranks);
  module.def("get_exited_ranks", get_exited_ranks);
  module.def("get_closed_ranks", get_closed_ranks);
  module.def("send_regroup_message", [](py::handle object, bool is_odd_round, std::string text) {
    as_native_group(object).get_mesh().get_fabric().send_regroup_message(is_odd_round,
                                                                         std::move(text));
  });
  module.def("get_regroup_messages", [](py::handle object, int peer) {
    const auto [even_message, odd_message] =
        as_native_group(object).get_mesh().get_fabric().get_regroup_messages(peer);
    return py::make_tuple(py::bytes(even_message), py::bytes(odd_message));
  });
  bind_subgroup_messages(module);
  module.def("get_counters", get_counters);
  module.def("get_rail_rates", get_rail_rates);
  module.def("get_call_statistics", [](py::handle object) {
    const auto [waits, counts, sum] =
        as_native_group(object).get_communicator().get_recorder().read_statistics();
    return py::make_tuple(waits, counts, sum);
  });
  module.def("start_status_server",
             [](py::handle object, int listener, std::string token_proof, std::string description) {
               Fd socket(listener);
               as_native_group(object).get_communicator().start_status_server(
                   std::move(socket), std::move(token_proof), std::move(description));
             });
  module.def("close_group", close_group);
  module.def("close_after_fork", close_after_fork);
}

}  // namespace allrail
