"""The parts of a real GPU's `Device` that a stand-in for torch.cuda can show, and the interpreter's device."""

from types import SimpleNamespace

import torch

from paceline.backends.cuda.device import Device, InterpretedDevice


def test_the_memory_of_a_pass_leaves_out_what_other_processes_take_meanwhile(monkeypatch):
    memory = SimpleNamespace(reserved=5_000, peak=9_000, free=70_000)

    def work():
        memory.peak = max(memory.peak, memory.reserved + 300)
        memory.free -= 300 + 60_000

    cuda = SimpleNamespace(
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda device: setattr(memory, "peak", memory.reserved),
        memory_reserved=lambda device: memory.reserved,
        max_memory_reserved=lambda device: memory.peak,
        mem_get_info=lambda device: (memory.free, 80_000),
        current_stream=lambda device: SimpleNamespace(synchronize=lambda: None),
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    device = object.__new__(Device)
    device.torch = None
    assert device.peak_bytes(work) == 300


def test_beside_the_queue_the_interpreter_shows_only_what_the_host_has_waited_for():
    device = InterpretedDevice()
    earlier = device.empty(1).fill_(1)
    wait = device.start_download(earlier)
    later = device.empty(1).fill_(2)
    with device.beside_queue():
        assert torch.cat([earlier, later]).isnan().all()
    wait()
    with device.beside_queue():
        assert device.download(earlier) == 1
        assert later.isnan()
    assert later == 2
