"""The CPU communicator."""

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from allrail.vllm.communicator import CommunicatorMixin


class Communicator(CommunicatorMixin, CpuCommunicator):  # type: ignore[misc]
    pass
