// The destinations to which links deliver the chunks of a collective zero-copy.
#pragma once

#include "array/array.h"
#include "mesh/mesh.h"

namespace allrail {

inline bool can_use_zero_copy(const Channel& channel, const ArraySlice& chunk) {
  return chunk.size() >= size_t{32} << 10 && channel.supports_zero_copy() &&
         chunk.get_contiguous_data() != nullptr;
}

class StepReceives {
 public:
  explicit StepReceives(const Mesh& mesh) : mesh_(mesh) {}

  // Does nothing if the link cannot deliver to `destination`. With `suspend`, chunks from `peer` go
  // to their slots until `resume_peers`.
  void post_destination(int peer, uint64_t step, const ArraySlice& destination, bool suspend) {
    if (!can_use_zero_copy(get_channel(peer), destination)) return;
    PostedReceives& receives = get_channel(peer).get_posted_receives();
    if (suspend) {
      receives.set_suspended(true);
      suspended_peers_ |= make_rank_mask(peer);
    }
    receives.add(get_payload_offset(step), step + 1,
                 {destination.get_contiguous_data(), destination.size()});
  }

  // Whether the chunk of `step`, which has arrived, is in `destination` rather than in its slot.
  bool is_delivered(int peer, uint64_t step, const ArraySlice& destination) const {
    if (!can_use_zero_copy(get_channel(peer), destination)) return false;
    const auto* receive = get_channel(peer).get_posted_receives().find(
        get_payload_offset(step) + destination.size(), step + 1);
    return receive != nullptr && receive->delivered;
  }

  bool has_suspended_peers() const { return suspended_peers_ != 0; }
  void resume_peers() {
    for_each_rank(std::exchange(suspended_peers_, 0),
                  [&](int peer) { get_channel(peer).get_posted_receives().set_suspended(false); });
  }

 private:
  Channel& get_channel(int peer) const { return mesh_.get_peer_slots(peer).get_channel(); }
  size_t get_payload_offset(uint64_t step) const {
    return mesh_.get_layout().get_step_slot_offset(step) + Layout::kPayloadOffset;
  }

  const Mesh& mesh_;
  RankSet suspended_peers_ = 0;
};

}  // namespace allrail
