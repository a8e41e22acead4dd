"""The CUDA communicator."""

from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from allrail.vllm.communicator import CommunicatorMixin


class Communicator(CommunicatorMixin, CudaCommunicator):  # type: ignore[misc]
    pass
