"""The contract of `Device`, on the CPU, and on a GPU or with --device a simulated one."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hpctrain.base.errors import InputError
from hpctrain.cluster.device import (
    Accelerator,
    Cpu,
    Device,
    choose_device,
    device_of,
    devices_in_use,
    gpu_of,
)

HAS_GPU = torch.accelerator.is_available()
SETTINGS = {Cpu: "cpu", Accelerator: HAS_GPU and torch.accelerator.current_accelerator().type}


@pytest.fixture(params=SETTINGS, ids=lambda kind: kind.__name__)
def device(request):
    if request.param is Accelerator and not HAS_GPU:
        pytest.skip("needs a GPU")
    chosen = choose_device(SETTINGS[request.param], local_rank=0)
    assert type(chosen) is request.param
    return chosen


def draw(device):
    return torch.rand(4, device=device.torch_device).tolist()


def test_every_implementation_is_tested():
    assert set(Device.__subclasses__()) == set(SETTINGS)


def test_a_chosen_device_is_in_use_and_is_found_from_its_tensors(device):
    assert type(device) in map(type, devices_in_use())  # or the model's seed would miss it
    tensor = torch.zeros(1, device=device.torch_device)
    assert tensor.device.type == SETTINGS[type(device)]
    assert type(device_of(tensor.device)) is type(device)


def test_a_seed_draws_what_torchs_own_seed_draws(device):
    torch.manual_seed(5)
    expected = draw(device)
    device.seed(6)
    assert draw(device) != expected
    device.seed(5)
    assert draw(device) == expected


def test_a_seed_leaves_other_devices_alone(device):
    others = [other for other in devices_in_use() if type(other) is not type(device)]
    before = [other.generator_state().tolist() for other in others]
    device.seed(7)
    draw(device)
    assert [other.generator_state().tolist() for other in others] == before


def test_a_restored_generator_repeats_its_draws(device):
    state = device.generator_state()
    assert (state.device.type, state.dtype) == ("cpu", torch.uint8)
    first = draw(device)
    assert not device.generator_state().equal(state)
    device.set_generator_state(state)
    assert draw(device) == first


def test_the_name_identity_and_memory_are_those_that_torch_reports(device):
    assert device.name()
    if isinstance(device, Cpu):
        assert (device.unique_id(), device.peak_memory()) == (None, None)
        return
    torch.zeros(1 << 20, device=device.torch_device)
    module = torch.get_device_module(SETTINGS[Accelerator])
    assert device.name() == module.get_device_name(0)
    assert device.unique_id() == str(module.get_device_properties(0).uuid)
    assert device.peak_memory() == module.max_memory_reserved(0)


def test_the_collective_library_takes_the_devices_tensors(device):
    ranks = device.process_group(dist.HashStore(), 0, 1, timedelta(seconds=60))
    sent = torch.arange(4.0, device=device.torch_device)
    received = torch.zeros_like(sent)
    ranks.allgather([[received]], [sent]).wait()
    assert received.tolist() == [0, 1, 2, 3]


def test_deterministic_algorithms_are_on_only_inside(device):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with device.deterministic():
            assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(threads)
    assert not torch.are_deterministic_algorithms_enabled()


def test_auto_takes_a_gpu_if_there_is_one():
    assert type(choose_device("auto", 0)) is (Accelerator if HAS_GPU else Cpu)


@pytest.mark.skipif(HAS_GPU, reason="needs a host without a GPU")
def test_a_missing_gpu_is_refused():
    with pytest.raises(InputError, match="torch sees no GPU"):
        choose_device("cuda", 0)


def test_ranks_take_different_gpus_or_the_one_that_they_see():
    assert [[gpu_of(rank, visible) for rank in (0, 1)] for visible in (1, 2)] == [[0, 0], [0, 1]]
