// all_to_all with counts: the ranks all-gather a CountTable, then exchange the rows.
#include "collective/arguments.h"
#include "collective/communicator.h"

namespace allrail {

Failure CountMismatch::to_failure(int rank) const {
  if (receiver == kInput) {
    return {ErrorKind::kMismatch,
            concat("rank ", sender, "'s send_counts contain ", sent_rows, " where its x has ",
                   expected_rows,
                   " rows left. Counts must not be negative or add up to more than its rows"),
            sender != rank ? sender : -1};
  }
  const int peer = receiver != rank || sender == kOutput ? receiver : sender;
  return {ErrorKind::kMismatch,
          sender == kOutput
              ? concat("rank ", receiver, " receives ", sent_rows, " rows but its out has ",
                       expected_rows, ". out must have one row for each row received")
              : concat("rank ", sender, " sends ", sent_rows, " rows to rank ", receiver,
                       ", which expects ", expected_rows,
                       ". send_counts and recv_counts must match across ranks"),
          peer != rank ? peer : -1};
}

Job Job::make_count_gather_job(const Header& header, int64_t* table, int rank, int rank_count) {
  const size_t row_width = CountTable::get_row_width(rank_count);
  const DType int64("int64", sizeof(int64_t));
  return {header, Algorithm::kAllGather,
          ArrayBlocks(
              Array::make_flat(table + static_cast<size_t>(rank) * row_width, row_width, int64)),
          ArrayBlocks(Array::make_flat(table, static_cast<size_t>(rank_count) * row_width, int64),
                      0, rank_count)};
}

void Communicator::all_to_all(Caller& caller, const Array& x, const RowCounts& send_counts,
                              const RowCounts& recv_counts, const Array* out,
                              const MakeOutput& make_output) {
  if (x.ndim == 0)
    throw_argument_error("x has no dimensions; all_to_all needs at least one dimension");
  const size_t row_width = CountTable::get_row_width(size());
  std::vector<int64_t> table_data(static_cast<size_t>(size()) * row_width, CountTable::kAny);
  const auto row =
      std::span(table_data).subspan(static_cast<size_t>(get_rank()) * row_width, row_width);
  const auto check_gpu_counts = [&](const Array& counts, const char* name) {
    check_index_dtype(counts, name);
    if (counts.ndim != 1 || counts.extents[0] != static_cast<size_t>(size()))
      throw_argument_error(name, " has shape ", counts.to_string(), " for ", size(), " ranks");
    row.back() = static_cast<int64_t>(x.extents[0]);
  };
  if (recv_counts.on_gpu != nullptr) check_gpu_counts(*recv_counts.on_gpu, "recv_counts");
  if (send_counts.on_gpu != nullptr) {
    check_gpu_counts(*send_counts.on_gpu, "send_counts");
  } else if (send_counts.is_empty()) {
    check_divisible(x, 0, size());
    std::fill_n(row.begin(), size(), static_cast<int64_t>(x.extents[0]) / size());
  } else if (const size_t row_count = check_counts("send_counts", send_counts.on_host, size());
             row_count != x.extents[0]) {
    throw_argument_error("send_counts add up to ", row_count, " but the input has ", x.extents[0],
                         " rows");
  }
  Shape shape = x;
  if (!recv_counts.on_host.empty()) {
    shape.extents[0] = check_counts("recv_counts", recv_counts.on_host, size());
    if (out == nullptr && x.stream) out = &make_output(shape);
  } else if (out != nullptr && out->ndim != 0) {
    shape.extents[0] = out->extents[0];
  }
  if (out != nullptr) {
    check_output(*out, x, shape);
    if (x.overlaps(*out))
      return all_to_all(caller, make_packed_copy(x), send_counts, recv_counts, out, make_output);
    row[row_width - 2] = static_cast<int64_t>(out->extents[0]);
  } else if (x.stream) {
    throw_argument_error(
        "x is on the GPU, so the output size must be known at launch. Pass recv_counts or out");
  }
  std::ranges::copy(send_counts.on_host, row.begin());
  std::ranges::copy(recv_counts.on_host, row.begin() + size());

  Header header{.operation = Operation::kAllToAllCounts,
                .dtype = x.dtype,
                .element_count = x.multiply_extents(1, x.ndim)};
  header.encoding = compression_.select_encoding(header, CompressionPolicy::kUnknownSize);
  const auto make_exchange_job = [&] {
    return Job{header, Algorithm::kUnevenAllToAll, ArrayBlocks(x), ArrayBlocks(*out),
               false,  table_data.data()};
  };
  if (x.stream) {
    return launch_collective(caller, header, x, [&](Offload& offload) {
      offload.launch_uneven_all_to_all(make_exchange_job(), row,
                                       {send_counts.on_gpu, recv_counts.on_gpu}, *x.stream);
    });
  }

  HostCall call(*this, caller, header, &x);
  call.run_job(Job::make_count_gather_job(header, table_data.data(), get_rank(), size()));
  const CountTable table(table_data.data(), size());
  if (const CountMismatch mismatch = table.find_mismatch(); mismatch.found)
    call.get_waiter().fail(mismatch.to_failure(get_rank()));
  if (out == nullptr) {
    shape.extents[0] = static_cast<size_t>(table.get_total_recv_count(get_rank()));
    call.get_waiter().run_unlocked([&] { out = &make_output(shape); });
  }
  call.run_job(make_exchange_job());
}

}  // namespace allrail
