#include "collective/rank_reports.h"

#include <map>

#include "base/bytes.h"

namespace allrail {
namespace {

constexpr Duration kStatusTimeout = 1s;
constexpr size_t kMaxReportedErrorBytes = 2000;

// Begins a kReportResponse. The CallRecords and the rank's state in JSON follow it.
// Wire format.
struct ReportHeader {
  uint64_t sequence;
  uint64_t call_count;
};

std::string quote_json(std::string_view text) {
  std::string quoted = "\"";
  for (const char character : text) {
    if (character == '"' || character == '\\') quoted += '\\';
    quoted += static_cast<unsigned char>(character) < ' ' ? ' ' : character;
  }
  return quoted + '"';
}

void append_item(std::string& list, const char* separator, const std::string& item) {
  list += list.empty() ? item : separator + item;
}

std::string join_ranks(RankSet ranks) {
  std::string text;
  for_each_rank(ranks, [&](int rank) { append_item(text, ", ", std::to_string(rank)); });
  return text;
}

std::string format_ranks(RankSet ranks) {
  return (std::has_single_bit(ranks) ? "rank " : "ranks ") + join_ranks(ranks);
}

// Lists the nonempty descriptions, each once, with its ranks. `descriptions` is indexed by rank.
std::string group_descriptions(const std::vector<std::string>& descriptions) {
  std::map<std::string, RankSet> ranks_by_description;
  for (size_t rank = 0; rank < descriptions.size(); ++rank)
    ranks_by_description[descriptions[rank]] |= make_rank_mask(static_cast<int>(rank));
  std::string text;
  for (const std::string& description : descriptions) {
    const RankSet ranks = std::exchange(ranks_by_description[description], 0);
    if (ranks != 0 && !description.empty())
      append_item(text, "; ", concat(format_ranks(ranks), ": ", description));
  }
  return text;
}

bool are_calls_equal(const CallRecord& first, const CallRecord& second) {
  const Operation operation = first.header.operation;
  if (!first.has_arguments() || !second.has_arguments())
    return operation == second.header.operation;
  if (operation == Operation::kAllToAllCounts || operation == Operation::kUnevenAllGather ||
      operation == Operation::kDispatchTokens || operation == Operation::kCombineTokens)
    return first.header == second.header;  // Each rank's input has its own shape.
  return first.header == second.header && first.to_string() == second.to_string();
}

std::string format_call_json(const CallRecord& call) {
  return concat(
      R"({"operation":)", quote_json(get_operation_name(call.header.operation)), R"(,"sequence":)",
      call.is_collective() ? std::to_string(call.get_sequence()) : "null", R"(,"description":)",
      quote_json(call.to_string()), R"(,"waits_for":[)", join_ranks(call.awaited_peers), "]}");
}

}  // namespace

RankReports::RankReports(Fabric& fabric, const CallRecorder& recorder)
    : fabric_(fabric),
      recorder_(recorder),
      answered_request_ids_(static_cast<size_t>(fabric.size())),
      peer_reports_(static_cast<size_t>(fabric.size())) {}

uint64_t RankReports::request_reports() {
  const uint64_t request_id = ++last_request_id_;
  fabric_.send_control_message(ControlMessage::kAllRanks,
                               {.type = ControlMessage::Type::kReportRequest, .id = request_id});
  return request_id;
}

bool RankReports::wait_for_reports(uint64_t request_id, Duration timeout) {
  const auto have_all_responded = [&] {
    bool is_complete = true;
    for_each_rank(fabric_.get_peers(), [&](int peer) {
      is_complete &= peer_reports_[static_cast<size_t>(peer)].request_id >= request_id ||
                     fabric_.get_peer_status(peer).state != PeerState::kAlive;
    });
    return is_complete;
  };
  Runtime& runtime = fabric_.get_runtime();
  std::unique_lock lock(mutex_);
  runtime.wait_until(report_arrived_, lock, runtime.get_time() + timeout, have_all_responded);
  return have_all_responded();
}

void RankReports::handle_message(int sender, ControlMessage message) {
  const auto rank = static_cast<size_t>(sender);
  if (message.type == ControlMessage::Type::kReportRequest) {
    if (message.id <= answered_request_ids_[rank]) return;
    answered_request_ids_[rank] = message.id;
    const Report report = make_local_report(message.id);
    std::string payload = to_bytes(ReportHeader{report.sequence, report.calls.size()});
    for (const CallRecord& call : report.calls) payload += to_bytes(call);
    if (payload.size() + report.state_json.size() <= ControlMessage::kMaxPayload)
      payload += report.state_json;
    fabric_.send_control_message(sender, {.type = ControlMessage::Type::kReportResponse,
                                          .id = message.id,
                                          .payload = std::move(payload)});
    return;
  }
  std::string_view payload = message.payload;
  const auto header = from_bytes<ReportHeader>(payload);
  if (payload.size() < sizeof header) return;
  payload.remove_prefix(sizeof header);
  if (header.call_count > payload.size() / sizeof(CallRecord)) return;
  Report report{message.id, header.sequence};
  for (; report.calls.size() < header.call_count; payload.remove_prefix(sizeof(CallRecord)))
    report.calls.push_back(from_bytes<CallRecord>(payload));
  report.state_json = payload;
  const std::scoped_lock lock(mutex_);
  if (message.id > peer_reports_[rank].request_id) peer_reports_[rank] = std::move(report);
  fabric_.get_runtime().notify_all(report_arrived_);
}

RankReports::Report RankReports::make_local_report(uint64_t request_id) const {
  Report report{request_id, 0, recorder_.read_calls(), format_local_state()};
  report.sequence = fabric_.get_sequence().get();  // Read last, so it covers all of the calls.
  return report;
}

std::string RankReports::format_local_state() const {
  std::string waits;
  for (const double seconds : recorder_.read_statistics().straggler_wait_seconds)
    append_item(waits, ",", concat(static_cast<uint64_t>(seconds * 1e6)));
  std::string links;
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    const bool is_alive = fabric_.get_peer_status(peer).state == PeerState::kAlive;
    for (const auto& rail : fabric_.get_channel(peer).get_rails()) {
      append_item(links, ",",
                  concat("[", peer, ",", quote_json(rail->name), ",",
                         quote_json(is_alive ? rail->get_state_name() : "down"), ",",
                         rail->degraded ? "true," : "false,", rail->current_rate.get(), ",",
                         rail->bytes_sent.get(), ",", rail->failover_count.get(), "]"));
    }
  });
  const Time start_time = recorder_.get_start_time();
  const Time now = fabric_.get_runtime().get_time();
  return concat("[", ::getpid(), ",", start_time == Time{} ? 0 : (now - start_time) / 1us, ",",
                fabric_.has_failed()
                    ? quote_json(fabric_.get_failure().message.substr(0, kMaxReportedErrorBytes))
                    : "null",
                ",[", waits, "],[", links, "]]");
}

std::vector<RankReports::Report> RankReports::collect_reports(uint64_t request_id) const {
  std::unique_lock lock(mutex_);
  std::vector<Report> reports = peer_reports_;
  lock.unlock();
  for (Report& report : reports) {
    if (report.request_id < request_id) report = {};
  }
  reports[static_cast<size_t>(fabric_.get_rank())] = make_local_report(request_id);
  return reports;
}

std::string RankReports::describe_pending_calls(const Report& report) {
  constexpr int kMaxDescribedCalls = 3;
  if (report.request_id == 0) return "no response";
  std::string text;
  int pending_count = 0;
  for (const CallRecord& call : report.calls) {
    if (call.awaited_peers == 0 || ++pending_count > kMaxDescribedCalls) continue;
    append_item(text, " and ",
                call.is_collective() ? concat(call.to_string(), ", sequence ", call.get_sequence(),
                                              ", waiting for ", format_ranks(call.awaited_peers))
                                     : call.to_string());
  }
  if (pending_count > kMaxDescribedCalls)
    return concat(text, " and ", pending_count - kMaxDescribedCalls, " more");
  if (pending_count != 0) return text;
  return report.calls.empty() ? "none" : "none, after " + report.calls.back().to_string();
}

std::string RankReports::describe_first_difference(const std::vector<Report>& reports) {
  std::map<uint64_t, std::map<size_t, const CallRecord*>> calls_by_sequence;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    for (const CallRecord& call : reports[rank].calls) {
      if (call.is_collective()) calls_by_sequence[call.get_sequence()][rank] = &call;
    }
  }
  for (const auto& [sequence, calls_by_rank] : calls_by_sequence) {
    std::vector<std::string> descriptions(reports.size());
    bool is_different = false;
    for (size_t rank = 0; rank < reports.size(); ++rank) {
      if (const auto entry = calls_by_rank.find(rank); entry != calls_by_rank.end()) {
        descriptions[rank] = entry->second->to_string();
        is_different |= !are_calls_equal(*entry->second, *calls_by_rank.begin()->second);
      } else if (reports[rank].request_id != 0 && reports[rank].sequence < sequence) {
        descriptions[rank] = "not called";
        is_different = true;
      }
    }
    if (is_different)
      return concat("The calls first differ at sequence ", sequence, ": ",
                    group_descriptions(descriptions));
  }
  return "";
}

std::string RankReports::describe_calls(uint64_t request_id) const {
  const std::vector<Report> reports = collect_reports(request_id);
  std::vector<std::string> descriptions(reports.size());
  std::ranges::transform(reports, descriptions.begin(), describe_pending_calls);
  const std::string difference = describe_first_difference(reports);
  return concat("Pending calls: ", group_descriptions(descriptions), difference.empty() ? "" : ". ",
                difference);
}

std::string RankReports::gather_status() {
  constexpr std::array kPeerStateNames{"alive", "closed", "dead", "unresponsive", "unreachable"};
  const uint64_t request_id = request_reports();
  wait_for_reports(request_id, kStatusTimeout);
  const std::vector<Report> reports = collect_reports(request_id);
  std::string ranks;
  for (int rank = 0; rank < fabric_.size(); ++rank) {
    const Report& report = reports[static_cast<size_t>(rank)];
    const PeerStatus status = report.request_id != 0 ? PeerStatus{} : fabric_.get_peer_status(rank);
    std::string calls;
    for (const CallRecord& call : report.calls) append_item(calls, ",", format_call_json(call));
    append_item(ranks, ",",
                concat(R"({"liveness":")", kPeerStateNames.at(static_cast<size_t>(status.state)),
                       R"(","sequence":)", std::max(report.sequence, status.sequence),
                       R"(,"calls":[)", calls, R"(],"state":)",
                       report.state_json.empty() ? "null" : report.state_json, "}"));
  }
  return concat(R"({"first_difference":)", quote_json(describe_first_difference(reports)),
                R"(,"ranks":[)", ranks, "]}");
}

}  // namespace allrail
