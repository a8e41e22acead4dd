// Bindings for publishing and pulling weights and KV blocks.
#include "base/assert.h"
#include "bindings/native_group.h"
#include "bindings/operand.h"
#include "bindings/parameters.h"
#include "bindings/storage_pin.h"
#include "bulk/block_fetch_queue.h"
#include "bulk/digest.h"
#include "bulk/pull.h"
#include "bulk/server.h"

namespace allrail {
namespace {

using bulk::BlockFetchQueue;
using bulk::ChangeMask;
using bulk::FetchCompletions;
using bulk::OfferTable;
using bulk::Pull;
using bulk::SegmentList;
using bulk::Selection;
using bulk::Server;
using bulk::Snapshot;

template <class Values>
py::tuple to_tuple(const Values& values, size_t count) {
  py::tuple result(count);
  for (size_t i = 0; i < count; ++i) result[i] = values[i];
  return result;
}

// Returns (address, dtype, element size, shape, strides in bytes, GPU index or -1, current stream).
py::tuple describe_tensor(py::handle tensor, const std::string& name, bool is_write) {
  const Operand operand(tensor, name.c_str(), is_write ? Operand::kWrite : Operand::kRead,
                        Operand::kAnyGpu);
  const Array& array = operand.get_array();
  return py::make_tuple(reinterpret_cast<uintptr_t>(array.data), array.dtype.get_name(),
                        array.dtype.size, to_tuple(array.extents, array.ndim),
                        to_tuple(array.strides, array.ndim),
                        array.stream ? operand.get_gpu_index() : -1,
                        reinterpret_cast<uintptr_t>(array.stream.value_or(Stream{}).handle));
}

// The address of `tensor`'s memory, and an object that keeps its DLPack or buffer export alive.
py::tuple hold_export(py::handle tensor, const std::string& name, bool is_write) {
  auto operand = std::make_unique<Operand>(
      tensor, name.c_str(), is_write ? Operand::kWrite : Operand::kRead, Operand::kAnyGpu);
  const auto address = reinterpret_cast<uintptr_t>(operand->get_array().data);
  return py::make_tuple(address, py::capsule(operand.release(), [](void* pointer) {
                          delete static_cast<Operand*>(pointer);
                        }));
}

using Dims = std::vector<std::pair<size_t, ptrdiff_t>>;

// Returns a uint8 array of contiguous runs of `run_size` bytes. `dims` has the (extent, stride in
// bytes) of each outer dimension.
Array make_strided_array(uintptr_t address, size_t run_size, const Dims& dims) {
  if (dims.size() >= kMaxDims)
    throw_argument_error("a tensor has ", dims.size(), " strided dimensions; the limit is ",
                         kMaxDims - 1);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Array array = Array::make_flat(reinterpret_cast<void*>(address), run_size, {"uint8", 1});
  array.ndim = 0;
  for (const auto& [extent, stride] : dims) {
    array.extents[array.ndim] = extent;
    array.strides[array.ndim++] = stride;
  }
  array.extents[array.ndim] = run_size;
  array.strides[array.ndim++] = 1;
  return array;
}

void add_memory(SegmentList& segment_list, uintptr_t address, size_t run_size, const Dims& dims,
                bool on_gpu, ptrdiff_t block_stride) {
  Array array = make_strided_array(address, run_size, dims);
  if (on_gpu) array.stream.emplace();
  segment_list.add_array(array, block_stride);
}

template <class T>
std::vector<T> unpack_values(std::string_view packed) {
  ALLRAIL_ASSERT(packed.size() % sizeof(T) == 0);
  std::vector<T> values(packed.size() / sizeof(T));
  packed.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

// Calls visit(chunk index, bytes) for each chunk, without the GIL. A signal can interrupt it.
template <class Visitor>
void read_all_chunks(const SegmentList& segment_list, Visitor visit) {
  constexpr Duration kSignalCheckInterval = 50ms;
  bulk::ChunkDigester reader(segment_list);
  for (size_t index = 0; index < segment_list.get_chunk_count();) {
    run_without_gil([&] {
      for (const Time deadline = Clock::now() + kSignalCheckInterval;
           index < segment_list.get_chunk_count() && Clock::now() < deadline; ++index)
        visit(index, reader.read_chunk(index));
    });
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

py::bytes compute_digests(const SegmentList& segment_list) {
  std::vector<uint64_t> values(segment_list.get_chunk_count());
  read_all_chunks(segment_list, [&](size_t index, std::span<const std::byte> bytes) {
    values[index] = bulk::compute_digest(bytes.data(), bytes.size());
  });
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(uint64_t)};
}

std::unique_ptr<Snapshot> take_snapshot(const SegmentList& content) {
  auto snapshot = std::make_unique<Snapshot>(content.size());
  read_all_chunks(content, std::bind_front(&Snapshot::store_chunk, snapshot.get()));
  return snapshot;
}

// Returns null if the sizes differ.
std::shared_ptr<ChangeMask> find_changes(const Snapshot& previous,
                                         const std::shared_ptr<SegmentList>& content) {
  if (previous.size() != content->size()) return nullptr;
  auto changes = std::make_shared<ChangeMask>(content);
  read_all_chunks(*content, [&](size_t index, std::span<const std::byte> bytes) {
    changes->compare_chunk(index, bytes, previous);
  });
  return changes;
}

std::unique_ptr<Server> create_server(const std::shared_ptr<SegmentList>& content,
                                      double bytes_per_second,
                                      const std::shared_ptr<OfferTable>& offers,
                                      const std::shared_ptr<ChangeMask>& changes) {
  std::unique_ptr<Server> server;
  run_without_gil(
      [&] { server = std::make_unique<Server>(content, bytes_per_second, offers, changes); });
  return server;
}

// `connection` is an allrail.transfer.net.connection.Connection.
bulk::TransferOptions get_transfer_options(py::handle connection) {
  const py::object compression = connection.attr("config").attr("compression");
  return {*parse_compression(compression), connection.attr("free_core_count").cast<size_t>()};
}

std::shared_ptr<Pull> create_full_pull(const std::shared_ptr<SegmentList>& target,
                                       std::string_view packed_digests, bool verify,
                                       Duration timeout) {
  std::shared_ptr<Pull> pull;
  run_without_gil([&] {
    pull = std::make_shared<Pull>(target, unpack_values<uint64_t>(packed_digests), verify, timeout);
  });
  return pull;
}

void bind_blocks(py::module_& module) {
  py::class_<OfferTable, std::shared_ptr<OfferTable>>(module, "OfferTable")
      .def(py::init<>())
      .def("add_offer",
           [](OfferTable& self, uint64_t offer_id,
              const std::vector<std::string_view>& packed_sections, Duration lease,
              uint32_t reader_count) {
             OfferTable::SectionBlocks section_blocks(packed_sections.size());
             std::ranges::transform(packed_sections, section_blocks.begin(),
                                    unpack_values<uint32_t>);
             self.add_offer(offer_id, std::move(section_blocks), lease, reader_count);
           })
      .def("withdraw_offer", &OfferTable::withdraw_offer)
      .def("take_ended_offers", &OfferTable::take_ended_offers);
  py::class_<FetchCompletions, std::shared_ptr<FetchCompletions>>(module, "FetchCompletions")
      .def(py::init<>())
      .def("wake_waiter", [](FetchCompletions& self) { self.add_completion({0, {}}); })
      .def("take_completions", [](FetchCompletions& self, Duration timeout) {
        std::vector<FetchCompletions::Completion> completions;
        const auto take_completions = [&] { completions = self.take_completions(timeout); };
        timeout > Duration::zero() ? run_without_gil(take_completions) : take_completions();
        py::list rows;
        for (const auto& [fetch_id, error, offer_not_found] : completions)
          rows.append(py::make_tuple(fetch_id, decode_utf8(error), offer_not_found));
        return rows;
      });
  py::class_<BlockFetchQueue>(module, "BlockFetchQueue")
      .def(py::init<std::shared_ptr<SegmentList>, std::shared_ptr<FetchCompletions>, Duration>())
      .def("add_fetch",
           [](BlockFetchQueue& self, uint64_t fetch_id, uint64_t offer_id,
              std::optional<size_t> first_block, std::string_view block_indices,
              uint32_t section_index) {
             self.add_fetch(fetch_id, {offer_id, first_block,
                                       unpack_values<uint32_t>(block_indices), section_index});
           })
      .def("release_offer", &BlockFetchQueue::release_offer)
      .def("cancel_fetch", &BlockFetchQueue::cancel_fetch)
      .def("empty", &BlockFetchQueue::empty)
      .def("stop", &BlockFetchQueue::stop)
      .def("fail_all_fetches", &BlockFetchQueue::fail_all_fetches)
      .def("run", [](BlockFetchQueue& self, py::handle connection, Duration idle_timeout) {
        Mesh& mesh = as_native_group(connection).get_mesh();
        const bulk::TransferOptions options = get_transfer_options(connection);
        run_without_gil([&] { self.run(mesh, idle_timeout, options); });
      });
}

}  // namespace

void bind_bulk(py::module_& module) {
  module.attr("BULK_CHUNK_SIZE") = bulk::kChunkSize;
  module.def("describe_tensor", describe_tensor);
  module.def("hold_export", hold_export);
  py::class_<StoragePin>(module, "StoragePin").def(py::init<py::object, uintptr_t, uintptr_t>());
  py::class_<SegmentList, std::shared_ptr<SegmentList>>(module, "SegmentList")
      .def(py::init<std::shared_ptr<gpu::Device>>())
      .def("add_memory", add_memory)
      .def("add_file",
           [](SegmentList& self, int fd, size_t offset, size_t run_size, const Dims& dims) {
             self.add_file(fd, offset, make_strided_array(0, run_size, dims));
           })
      .def("start_section", &SegmentList::start_section)
      .def_property_readonly("size", &SegmentList::size)
      .def("compute_digests", compute_digests);
  py::class_<Selection>(module, "Selection")
      .def(py::init([](std::shared_ptr<SegmentList> slices, std::string_view published_digests) {
        return Selection(std::move(slices), unpack_values<uint64_t>(published_digests));
      }))
      .def("add_origin", &Selection::add_origin);
  bind_blocks(module);
  const py::class_<ChangeMask, std::shared_ptr<ChangeMask>> change_mask(module, "ChangeMask");
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init(&take_snapshot))
      .def("find_changes", find_changes);
  py::class_<Server>(module, "Server")
      .def(py::init(&create_server))
      .def_property_readonly("zero_copy_bytes", &Server::get_zero_copy_bytes)
      .def_property_readonly("bytes_sent", &Server::get_bytes_sent)
      .def("serve", [](Server& self, py::handle connection, Counter& request_count,
                       const Selection* selection) {
        Mesh& mesh = as_native_group(connection).get_mesh();
        const bulk::TransferOptions options = get_transfer_options(connection);
        run_without_gil([&] { self.serve(mesh, request_count, selection, options); });
      });
  py::class_<Pull, std::shared_ptr<Pull>>(module, "Pull")
      .def_static("create_full", create_full_pull)
      .def_static("create_gather", &Pull::create_gather)
      .def(
          py::init<std::shared_ptr<SegmentList>, const std::vector<Pull::Range>&, bool, Duration>())
      .def("cancel", &Pull::cancel)
      .def_property_readonly("complete", &Pull::is_complete)
      .def_property_readonly("bytes_done", &Pull::get_bytes_done)
      .def_property_readonly("dirty", &Pull::is_dirty)
      .def_property_readonly("write_failed", &Pull::has_write_failed)
      .def("fetch_chunks", [](Pull& self, py::handle connection, Counter& transferred_bytes) {
        Mesh& mesh = as_native_group(connection).get_mesh();
        const bulk::TransferOptions options = get_transfer_options(connection);
        run_without_gil([&] { self.fetch_chunks(mesh, transferred_bytes, options); });
      });
  module.def("confirm_lease", [](py::handle connection, Duration timeout) {
    Mesh& mesh = as_native_group(connection).get_mesh();
    run_without_gil([&] { bulk::confirm_lease(mesh, timeout); });
  });
}

}  // namespace allrail
