#include "link/tcp/tcp_link.h"

#include <cstring>

#include "base/flag.h"
#include "support.h"

namespace allrail {
namespace {

constexpr uint32_t kRecvBufferSize = 4096;

// A TcpLink whose remote socket the test writes to directly.
struct RawPeer {
  void send(const void* bytes, size_t size) const {
    ASSERT_EQ(::send(sockets[1].get(), bytes, size, 0), size);
  }

  std::array<Fd, 2> sockets = make_tcp_pair();
  MemorySpan recv_buffer = allocate_span(kRecvBufferSize);
  TcpLink link{std::move(sockets[0]), recv_buffer};
};

TEST(TcpLink, ReassemblesFramesReceivedByteByByte) {
  RawPeer peer;
  const TcpFrame frame{TcpFrame::kWrite, 5, 100, 0, 8, 77, 0};
  const std::string stream =
      std::string(reinterpret_cast<const char*>(&frame), sizeof frame) + "hello";
  for (const char byte : stream) {
    EXPECT_FALSE(flag_equals(peer.recv_buffer.data() + 8, 77));
    peer.send(&byte, 1);
    ASSERT_TRUE(wait_until([&] { return peer.link.poll().progressed; }));
  }
  EXPECT_TRUE(flag_equals(peer.recv_buffer.data() + 8, 77));
  EXPECT_EQ(std::memcmp(peer.recv_buffer.data() + 100, "hello", 5), 0);
}

TEST(TcpLink, RedirectsAWriteInProgressOnceItsReceiveIsResumed) {
  const TcpFrame frame{TcpFrame::kWrite, 11, 100, 0, 8, 77, 0};
  const std::string payload = "head:abcdef";
  for (size_t resume_index = 0; resume_index <= payload.size(); ++resume_index) {
    RawPeer peer;
    PostedReceives receives;
    std::string destination = "......";
    peer.link.enable_zero_copy(receives);
    receives.add(105, 77, std::as_writable_bytes(std::span(destination)));
    peer.send(&frame, sizeof frame);
    ASSERT_TRUE(wait_until([&] { return peer.link.poll().progressed; }));
    for (size_t index = 0; index < payload.size(); ++index) {
      receives.set_suspended(index < resume_index);
      peer.send(&payload[index], 1);
      ASSERT_TRUE(wait_until([&] { return peer.link.poll().progressed; }));
    }
    const bool is_redirected = resume_index < payload.size();
    receives.set_suspended(false);
    EXPECT_TRUE(flag_equals(peer.recv_buffer.data() + 8, 77));
    EXPECT_EQ(receives.find(111, 77)->delivered, is_redirected);
    EXPECT_EQ(destination, is_redirected ? "abcdef" : "......");
    EXPECT_EQ(std::memcmp(peer.recv_buffer.data() + 100, payload.data(), is_redirected ? 5 : 11),
              0);
  }
}

TEST(TcpLink, RejectsInvalidFrames) {
  for (const TcpFrame& frame : std::initializer_list<TcpFrame>{
           {TcpFrame::kWrite, 2, kRecvBufferSize - 1, 0, 0, 1, 0},
           {TcpFrame::kWrite, UINT32_MAX, 2, 0, 0, 1, 0},
           {TcpFrame::kWrite, 2, UINT64_MAX, 0, 0, 1, 0},
           {TcpFrame::kWrite, 2, uint64_t{1} << 32, 0, 0, 1, 0},
           {TcpFrame::kWrite, 2, 63, 1, 0, 1, 0},
           {TcpFrame::kWrite, 0, 0, 0, kRecvBufferSize, 1, 0},
           {TcpFrame::kWrite, 0, 0, 0, 4, 1, 0},
           {TcpFrame::kAck, 0, 0, 0, 0, 0, 1},
           {TcpFrame::Kind{9}, 0, 0, 0, 0, 1, 0},
       }) {
    RawPeer peer;
    ASSERT_EQ(peer.link.get_target_regions()->export_region(allocate_span(64)).key, 1);
    peer.send(&frame, sizeof frame);
    peer.send("xx", 2);
    ASSERT_TRUE(wait_until([&] { return peer.link.poll().failed; }));
    EXPECT_EQ(peer.link.get_error(), "the peer sent a frame that breaks the protocol");
    EXPECT_EQ(std::count(peer.recv_buffer.data(), peer.recv_buffer.data() + kRecvBufferSize,
                         std::byte{0}),
              kRecvBufferSize);
  }
}

TEST(TcpLink, RevokingARegionStopsAWriteInProgress) {
  RawPeer peer;
  const MemorySpan target = allocate_span(64);
  const RegionDescriptor descriptor = peer.link.get_target_regions()->export_region(target);
  const TcpFrame frame{TcpFrame::kWrite, 4, 0, static_cast<uint32_t>(descriptor.key), 0, 1, 0};
  peer.send(&frame, sizeof frame);
  peer.send("ab", 2);
  ASSERT_TRUE(wait_until([&] { return peer.link.poll(), target.data()[1] == std::byte{'b'}; }));
  peer.link.get_target_regions()->revoke_region(descriptor);
  peer.send("cd", 2);
  EXPECT_TRUE(peer.link.poll().failed);
  EXPECT_EQ(peer.link.get_error(), "the peer wrote to a region that is not exported");
  EXPECT_EQ(target.data()[2], std::byte{0});
  EXPECT_TRUE(flag_equals(peer.recv_buffer.data(), 0));
}

TEST(TcpLink, WritesBeyondFourGibibytesOfARegion) {
  constexpr size_t kOffset = (size_t{1} << 32) + 8;
  const MemorySpan target{std::make_shared<Memory>(kOffset + 8, true), 0, kOffset + 8};
  RawPeer peer;
  TcpLink sender(std::move(peer.sockets[1]), allocate_span(kRecvBufferSize));
  sender.get_target_regions()->import_region(1,
                                             peer.link.get_target_regions()->export_region(target));
  sender.post({reinterpret_cast<const std::byte*>("hello"), 5, kOffset, 0, 1, true, 1});
  ASSERT_TRUE(
      wait_until([&] { return peer.link.poll(), flag_equals(peer.recv_buffer.data(), 1); }));
  EXPECT_EQ(std::memcmp(target.data() + kOffset, "hello", 5), 0);
}

}  // namespace
}  // namespace allrail
