"""The accelerator check after a source has updated its publication."""

import numpy as np
import pytest

from allrail import Identity, Node, PullError


@pytest.mark.parametrize("track_changes", [False, True])
def test_a_renewed_lease_is_checked_against_the_new_content(node, track_changes):
    source, target = {"weight": np.ones(64, np.float32)}, {"weight": np.zeros(64, np.float32)}
    publication = node.publish(Identity("model", accelerator="rocm"), source)
    with Node() as reader:
        plan = reader.prepare(Identity("model", accelerator="cuda"), target, [node.address])
        with publication.update(track_changes=track_changes):
            source["weight"] = np.ones(256, np.int8)
        with pytest.raises(PullError, match="laid out for accelerator rocm") as raised:
            plan.start()
    assert not raised.value.dirty
    assert not target["weight"].any()
