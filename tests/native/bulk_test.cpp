#include <random>

#include "bulk/block_fetch_queue.h"
#include "bulk/digest.h"
#include "bulk/lossless_chunk.h"
#include "bulk/pull.h"
#include "bulk/server.h"
#include "threaded_group.h"

namespace allrail {
namespace {

std::vector<uint64_t> compute_digests(const bulk::SegmentList& segment_list) {
  std::vector<uint64_t> digests;
  bulk::ChunkDigester digester(segment_list);
  while (digests.size() < segment_list.get_chunk_count())
    digests.push_back(digester(digests.size()));
  return digests;
}

using bulk::SegmentList;

// Returns segments with irregular sizes and alignments, followed by one segment with stride 2.
std::shared_ptr<SegmentList> make_segment_list(std::vector<uint8_t>& bytes) {
  auto segment_list = std::make_shared<SegmentList>(nullptr);
  size_t offset = 0;
  for (size_t size = 1; offset + size < bytes.size() / 2; offset += size, size = size * 3 + 1)
    segment_list->add_array(Array::make_flat(&bytes[offset], size, {"uint8", 1}));
  Array strided = Array::make_flat(&bytes[offset], (bytes.size() - offset) / 2, {"uint8", 1});
  strided.strides[0] = 2;
  segment_list->add_array(strided);
  return segment_list;
}

// The parameter is the number of TCP rails; 0 selects shared memory.
class Pulls : public testing::TestWithParam<size_t> {};

TEST_P(Pulls, TwoSourcesFillOneTarget) {
  std::vector<uint8_t> source_bytes(12'000'001);
  for (size_t i = 0; i < source_bytes.size(); ++i) source_bytes[i] = static_cast<uint8_t>(i % 251);
  std::vector<uint8_t> target_bytes(source_bytes.size());
  const std::vector<uint64_t> digests = compute_digests(*make_segment_list(source_bytes));
  bulk::Server server(make_segment_list(source_bytes), 0);
  bulk::Pull pull(make_segment_list(target_bytes), digests, true, 60s);
  std::array<Counter, 2> written_bytes;
  const bulk::TransferOptions options{Compression::kNone, 8};
  const auto pull_from_source = [&](size_t source_index) {
    ThreadedGroup(Layout::make_bulk_layout(ThreadedGroup::select_transport_type(GetParam())),
                  GetParam())
        .run([&](Communicator& group, Caller& /*caller*/) {
          if (Counter request_count; group.get_rank() == 1)
            return server.serve(group.get_mesh(), request_count, nullptr, options);
          bulk::confirm_lease(group.get_mesh(), 60s);
          pull.fetch_chunks(group.get_mesh(), written_bytes[source_index], options);
          group.get_fabric().fail({.message = "done"});
        });
  };
  {
    const std::jthread second_source(pull_from_source, 1);
    pull_from_source(0);
  }
  EXPECT_TRUE(pull.is_complete());
  EXPECT_EQ(written_bytes[0].get() + written_bytes[1].get(),
            make_segment_list(target_bytes)->size());
  EXPECT_EQ(compute_digests(*make_segment_list(target_bytes)), digests);
}

TEST_P(Pulls, FetchesBlocksAndRejectsExpiredOffer) {
  constexpr size_t kBlockSize = 100'000;
  std::vector<uint8_t> source_bytes(8 * kBlockSize);
  for (size_t i = 0; i < source_bytes.size(); ++i)
    source_bytes[i] = static_cast<uint8_t>(i / kBlockSize);
  std::vector<uint8_t> target_bytes(source_bytes.size());
  const auto make_cache = [](std::vector<uint8_t>& bytes) {
    auto block = std::make_shared<SegmentList>(nullptr);
    block->add_array(Array::make_flat(bytes.data(), kBlockSize, {"uint8", 1}), kBlockSize);
    return block;
  };
  const auto offers = std::make_shared<bulk::OfferTable>();
  const auto completions = std::make_shared<bulk::FetchCompletions>();
  bulk::Server server(make_cache(source_bytes), 0, offers);
  bulk::BlockFetchQueue queue(make_cache(target_bytes), completions, 60s);
  offers->add_offer(1, {{7, 5, 3}}, 60s, 1);
  offers->add_offer(2, {std::vector<uint32_t>{6}}, 0s, 1);
  queue.add_fetch(1, {1, std::nullopt, {0, 4, 2}});
  queue.add_fetch(2, {2, std::nullopt, {1}});
  queue.stop();
  ThreadedGroup(Layout::make_bulk_layout(ThreadedGroup::select_transport_type(GetParam())),
                GetParam())
      .run([&](Communicator& group, Caller& /*caller*/) {
        if (Counter request_count; group.get_rank() == 1)
          return server.serve(group.get_mesh(), request_count);
        queue.run(group.get_mesh(), 60s);
        group.get_fabric().fail({.message = "done"});
      });
  const auto results = completions->take_completions(0s);
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(results[0].error, "");
  EXPECT_TRUE(results[1].offer_not_found);
  constexpr std::array<uint8_t, 8> kExpected{7, 0, 3, 0, 5};
  for (size_t i = 0; i < target_bytes.size(); i += 1000)
    ASSERT_EQ(target_bytes[i], kExpected[i / kBlockSize]);
}

// Peers may have other instruction sets. The value is from the xxhash package for Python.
TEST(Digests, MatchXxh3Reference) {
  std::vector<uint8_t> bytes(100'000, 'a');
  SegmentList segment_list(nullptr);
  segment_list.add_array(Array::make_flat(bytes.data(), bytes.size(), {"uint8", 1}));
  EXPECT_EQ(compute_digests(segment_list), std::vector<uint64_t>{0x08F809EF04C54838});
}

TEST(Digests, InterleavedCopyHasAnySizeAndAlignment) {
  std::mt19937 random(1);
  std::vector<std::byte> source(20'000);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random() | 1); });
  for (int trial = 0; trial < 500; ++trial) {
    const size_t digest_size = random() % source.size() >> random() % 12;
    const size_t copy_size = random() % source.size() >> random() % 12;
    const size_t offset = random() % 64;
    std::vector<std::byte> actual(source.size() + 64);
    std::vector<std::byte> expected = actual;
    std::copy_n(source.begin(), copy_size, &expected[offset]);
    ASSERT_EQ(bulk::compute_digest(source.data(), digest_size,
                                   {&actual[offset], source.data(), copy_size}),
              bulk::compute_digest(source.data(), digest_size));
    ASSERT_TRUE(actual == expected);
  }
}

// The sanitizers check that no payload makes a decoder leave its buffers.
TEST(Payloads, RandomBytesAreRejected) {
  std::mt19937 random(2);
  size_t rejected_delta_count = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<std::byte> payload(random() % 64);
    std::ranges::generate(payload, [&] { return static_cast<std::byte>(random() % 8 - 4); });
    std::vector<std::byte> chunk(random() % 20'000 >> random() % 12);
    rejected_delta_count += bulk::apply_delta(payload, chunk) ? 0 : 1;
    ASSERT_FALSE(bulk::decode_chunk(payload, chunk));
  }
  EXPECT_GT(rejected_delta_count, 1000);
}

INSTANTIATE_TEST_SUITE_P(Rails, Pulls, testing::Values(0, 2));

}  // namespace
}  // namespace allrail
