"""Run vLLM's NCCL weight transfer without a GPU: sockets carry the bytes, and CUDA streams do nothing."""

import contextlib
from multiprocessing.connection import Client, Listener

import torch
from vllm.distributed.device_communicators import pynccl


class SocketCommunicator:
    """PyNcclCommunicator's broadcast from rank 0. Like NCCL's, it needs every rank and has no timeout."""

    disabled = False

    def __init__(self, group, device):
        self.group, self.rank, self.device = group, group.rank, torch.device("cpu")
        if self.rank == 0:
            with Listener(("127.0.0.1", 0), backlog=group.world_size) as listener:
                group.broadcast_obj(listener.address, src=0)
                self.peers = [listener.accept() for _ in range(group.world_size - 1)]
        else:
            self.peers = [Client(group.broadcast_obj(None, src=0))]

    def broadcast(self, tensor, src, stream=None):
        if self.rank == src:
            for peer in self.peers:
                peer.recv_bytes()
            for peer in self.peers:
                peer.send_bytes(tensor.numpy())
        else:
            self.peers[0].send_bytes(b"ready")
            self.peers[0].recv_bytes_into(tensor.numpy())

    def destroy(self):
        for peer in self.peers:
            peer.close()


def nothing(*args, **kwargs):
    pass


class NoStream(contextlib.nullcontext):
    """A stream, an event or a device guard."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    record = synchronize = wait_event = wait_stream = nothing


class Overlay:
    """A module with some names replaced, so that the replacement reaches only the importer given it."""

    def __init__(self, module, **names):
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def install():
    from vllm.distributed.weight_transfer import base, nccl_common, nccl_engine, packed_tensor

    accelerator = Overlay(
        torch.accelerator,
        is_available=lambda: False,
        current_device_index=nothing,
        synchronize=nothing,
        empty_cache=nothing,
        current_stream=NoStream,
        device_index=NoStream,
    )
    cuda = Overlay(torch.cuda, Stream=NoStream, stream=NoStream)
    for module in (base, nccl_common, nccl_engine, packed_tensor):
        module.torch = Overlay(torch, accelerator=accelerator, cuda=cuda, Event=NoStream)
    torch.Tensor.record_stream = nothing
    pynccl.PyNcclCommunicator = SocketCommunicator
