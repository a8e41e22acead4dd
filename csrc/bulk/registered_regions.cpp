#include "bulk/registered_regions.h"

#include <sys/resource.h>

#include "base/thread.h"

namespace allrail::bulk {
namespace {

// Regions end at multiples of this content offset, so no chunk spans two of one segment. It bounds
// the time of one registration, which a closing connection waits for.
constexpr size_t kMaxRegionSize = 256 * kChunkSize;

// Under a limit, a pinned model could make the registration of a later group's arena fail.
bool is_locked_memory_unlimited() {
  rlimit limit{};
  return ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

}  // namespace

RegionTable::RegionTable(const SegmentList& content) {
  for (const SegmentList::Run& run : content.list_contiguous_segments()) {
    if (run.on_gpu) continue;
    for (size_t offset = 0, size = 0; offset < run.size; offset += size) {
      size = std::min(run.size - offset, kMaxRegionSize - (run.start + offset) % kMaxRegionSize);
      if (size < kChunkSize) continue;
      starts_.push_back(run.start + offset);
      regions_.push_back(std::make_unique<SourceRegion>(MemorySpan{
          std::make_shared<Memory>(std::span(run.data + offset, size), nullptr), 0, size}));
    }
  }
}

// A forked child shares the parent's verbs contexts, so it would destroy the parent's
// registrations.
RegionTable::~RegionTable() {
  if (::getpid() == owner_pid_) return;
  for (auto& region : regions_) static_cast<void>(region.release());
}

size_t RegionTable::find_region(size_t offset, size_t byte_count) const {
  const auto next = std::ranges::upper_bound(starts_, offset);
  if (next == starts_.begin()) return size();
  const auto index = static_cast<size_t>(next - starts_.begin()) - 1;
  return is_within_bounds(offset - starts_[index], byte_count, regions_[index]->get_span().size)
             ? index
             : size();
}

RegionRegistrar::RegionRegistrar(const RegionTable& table, const Channel& channel) : table_(table) {
  std::vector<Link::RegisterFunction> functions;
  for (const auto& rail : channel.get_rails()) {
    if (!rail->link) continue;
    if (auto function = rail->link->get_register_function())
      functions.push_back(std::move(function));
  }
  if (functions.empty() || table.size() == 0 || !is_locked_memory_unlimited()) return;
  thread_ =
      std::jthread([this, functions = std::move(functions)](const std::stop_token& stop_token) {
        init_background_thread("allrail-pin");
        try {
          for (; registered_count_ < table_.size() && !stop_token.stop_requested();
               ++registered_count_) {
            for (const auto& register_region : functions)
              register_region(table_[registered_count_]);
          }
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the rest stays staged.
        }
      });
}

}  // namespace allrail::bulk
