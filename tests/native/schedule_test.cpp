#include "collective/schedule.h"

#include <gtest/gtest.h>

#include <vector>

namespace allrail {
namespace {

constexpr std::array kTransportTypes{TransportType::kShm, TransportType::kLoopback,
                                     TransportType::kVerbs, TransportType::kTcp};

TEST(Layout, SlotsDoNotOverlapAndFitPeerBuffer) {
  for (const TransportType transport_type : kTransportTypes) {
    for (int size = 2; size <= 64; ++size) {
      const Layout layout(size, transport_type);
      EXPECT_GE(layout.get_step_slot_offset(0), Layout::get_credit_flag_offset(1) + 8);
      EXPECT_EQ(layout.get_step_slot_offset(2 * layout.window - 1) + Layout::kPayloadOffset +
                    layout.max_chunk_size + 2 * layout.slot_padding,
                layout.get_message_slot_offset(0));
      EXPECT_LE(layout.get_message_slot_offset(Layout::kMessageSlotCount - 1) +
                    Layout::kPayloadOffset + layout.message_chunk_size,
                layout.get_polled_buffer_offset(0));
      EXPECT_LE(layout.get_polled_buffer_offset(Layout::kPolledBufferCount),
                layout.get_peer_buffer_size());
      EXPECT_EQ(layout.get_send_buffer_offset(0, size - 1) + layout.get_peer_buffer_size(),
                layout.get_arena_size());
    }
  }
}

TEST(Chunks, CoverTheMessageAndFitASlot) {
  for (const TransportType transport_type : kTransportTypes) {
    const Layout layout(4, transport_type);
    for (size_t bytes = 0; bytes < size_t{1} << 36; bytes += bytes / 37 + 1) {
      const Chunks chunks(layout, bytes);
      ASSERT_LE(chunks.size, layout.max_chunk_size);
      ASSERT_GE(chunks.count * chunks.size, bytes);
      ASSERT_TRUE(chunks.count == 1 || chunks.size % 64 == 0);
    }
  }
}

TEST(Chunks, DoNotSplitRows) {
  for (const TransportType transport_type : kTransportTypes) {
    const Layout layout(2, transport_type);
    for (size_t row_bytes = 16; row_bytes <= layout.max_chunk_size;
         row_bytes += row_bytes / 80 * 16 + 16) {
      for (size_t rows = 1; rows < 5000; rows += rows / 7 + 1) {
        const Chunks chunks(layout, rows * row_bytes, row_bytes);
        ASSERT_EQ(chunks.size % row_bytes, 0);
        ASSERT_LE(chunks.size, layout.max_chunk_size);
        ASSERT_GE(chunks.count * chunks.size, rows * row_bytes);
      }
    }
  }
}

TEST(TwoShotSchedule, EachChunkIsScatteredOnceAndGatheredOnceAfterThat) {
  for (const TransportType transport_type : kTransportTypes) {
    for (size_t chunks = 1; chunks < 40; ++chunks) {
      const TwoShotSchedule schedule(Layout(4, transport_type), chunks);
      std::vector<size_t> scatter_steps;
      size_t gathered_count = 0;
      for (size_t step = 0; step < schedule.get_step_count(); ++step) {
        if (schedule[step].is_gather) {
          ASSERT_EQ(schedule[step].chunk_index, gathered_count++);
          ASSERT_EQ(schedule.get_gather_step(schedule[step].chunk_index), step);
          ASSERT_EQ(schedule.get_prerequisite_count(step),
                    scatter_steps.at(schedule[step].chunk_index) + 1);
        } else {
          ASSERT_EQ(schedule[step].chunk_index, scatter_steps.size());
          scatter_steps.push_back(step);
        }
      }
      EXPECT_EQ(gathered_count, chunks);
    }
  }
}

TEST(TwoShotSchedule, BeginsAt91KibForFourRanksAndNeverForAPairOnVerbs) {
  const Layout layout(4, TransportType::kVerbs);
  EXPECT_EQ(compute_min_two_shot_bytes(layout) >> 10, 90);
  EXPECT_EQ(compute_min_two_shot_bytes(layout, {.round_seconds = 15e-6}) >> 10, 249);
  EXPECT_EQ(compute_min_two_shot_bytes(Layout(2, TransportType::kVerbs)), SIZE_MAX);
}

}  // namespace
}  // namespace allrail
