"""Chains of torch views, compared with the boxes that allrail derives from them."""

import math
import random
from types import SimpleNamespace

import torch

from allrail.engines.updates.deferred import DeferredLoad
from allrail.engines.updates.index import TensorInfo


def apply_random_view(tensor, generator):
    dim = generator.randrange(tensor.ndim)
    size = tensor.shape[dim]
    match generator.choice(["narrow", "step", "transpose", "split", "flatten", "clone", "t_"]):
        case "narrow":
            start = generator.randrange(size)
            return tensor.narrow(dim, start, generator.randint(1, size - start))
        case "step":
            return tensor[::2]
        case "transpose":
            return tensor.transpose(0, dim)
        case "split":
            divisor = generator.choice([each for each in range(1, size + 1) if size % each == 0])
            return tensor.unflatten(dim, (divisor, -1))
        case "flatten":
            return tensor.reshape(*tensor.shape[:dim], -1)
        case "clone":
            return tensor.contiguous()
        case "t_":
            return tensor.detach().transpose_(0, dim)


def test_a_deferred_copy_of_any_view_writes_what_torch_writes():
    for seed in range(300):
        generator = random.Random(seed)
        shape = tuple(generator.choice([1, 2, 4, 6]) for _ in range(generator.randint(1, 3)))
        checkpoint = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)

        def pull_boxes(targets, checkpoint=checkpoint):
            for view, box in targets:
                slices = (slice(o, o + n) for o, n in zip(box.offset, view.shape, strict=True))
                values = checkpoint[tuple(slices)]
                assert values.shape == view.shape
                view.copy_(values)

        info = TensorInfo("weight", "float32", shape)
        reader = SimpleNamespace(tensors={"weight": info}, pull_boxes=pull_boxes)
        load = DeferredLoad(reader, torch.device("cpu"))
        with torch.inference_mode(seed % 4 == 0):
            expected, (_, remote) = checkpoint, next(load.list_weights())
            for step in range(generator.randint(0, 5)):
                expected = apply_random_view(expected, random.Random(seed * 10 + step))
                with load.track_operators():
                    remote = apply_random_view(remote, random.Random(seed * 10 + step))
            target = torch.full(expected.shape, -1.0)
            if seed % 2:
                target = target.transpose(0, -1).contiguous().transpose(0, -1)
            load.model_storages.add(target.untyped_storage().data_ptr())
            with load.track_operators():
                target.copy_(remote)
            assert (target == -1).all()
            load.complete_copies()
        assert torch.equal(target, expected), seed
