"""The simulated GPU refuses what it claims to, and otherwise computes what a CPU does."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.simulated_gpu.graphs import FreedMemoryRead

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("simulated_gpu")


def each(cases):
    return pytest.mark.parametrize("call", cases.values(), ids=cases)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_values_and_gradients_are_the_cpus_in_any_thread():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    x, on_card = torch.rand(5, 3, 4, 4), copy.deepcopy(model.cuda())

    def gradient(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0]

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(gradient, on_card, x.cuda()).result()
    assert found.device == torch.device("cuda:0")
    torch.testing.assert_close(found.cpu(), gradient(model.cpu(), x))
    torch.testing.assert_close(on_card.cpu().state_dict(), model.state_dict())


def test_a_saved_tensor_returns_to_the_card():
    file = io.BytesIO()
    torch.save(torch.arange(6, device="cuda")[2:], file)
    found = torch.load(io.BytesIO(file.getvalue()))
    assert found.is_cuda and found.tolist() == [2, 3, 4, 5]


def test_the_card_has_a_generator_of_its_own():
    state, first = torch.get_rng_state(), torch.rand(4, device="cuda")
    assert not torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


@each(
    {
        "sum": lambda x: x + torch.ones(3),
        "list": lambda x: torch.cat([x, torch.ones(3)]),
        "into a number": lambda x: torch.zeros(()).add_(x.sum()),
        "indices": lambda x: torch.ones(3)[x.long()],
        "assigned values": lambda x: x.index_put_((x.long(),), torch.ones(3)),
        "weights": lambda x: nn.Linear(3, 2)(x),
    }
)
def test_mixed_devices_are_refused(call):
    with pytest.raises(RuntimeError, match="same device"):
        call(torch.ones(3, device="cuda"))


@each(
    {
        "item": lambda x: x[0].item(),
        "branch": lambda x: bool(x.any()),
        "to the host": lambda x: x.tolist(),
        "from the host": lambda x: x.new_tensor([1.0]),
        "mask": lambda x: x[x > 0],
        "host indices": lambda x: x[torch.arange(2)],
        "nonzero": lambda x: x.nonzero(),
        "unique": lambda x: x.unique(),
        "equal": lambda x: torch.equal(x, x + 1),
        "inverse": lambda x: x.diag().inverse(),
    }
)
def test_a_wait_is_refused_in_a_capture_and_in_the_debug_mode(call):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"):
        captured(lambda: call(x))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    call(x)


def test_a_wait_spoils_the_capture_even_if_its_error_is_caught():
    x = torch.ones(3, device="cuda")

    def caught():
        with pytest.raises(RuntimeError, match="stream is capturing"):
            x.cpu()

    with pytest.raises(RuntimeError, match="previous error"):
        captured(caught)


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(simulated_gpu):
    x, factor = torch.ones(3, device="cuda"), torch.tensor(2.0)
    graph, result = captured(lambda: (x.add_(1) * factor)[1:] + 1)
    assert x.tolist() == [1, 1, 1] and result.isnan().all()
    factor += 5
    for expected in (5, 7):
        graph.replay()
        assert result.tolist() == [expected] * 2
    assert (simulated_gpu.captures, simulated_gpu.replays) == (1, 2)


def test_a_replay_fails_on_a_freed_input():
    inputs = [torch.ones(3, device="cuda")]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs[0] = torch.ones(3, device="cuda")
    with pytest.raises(FreedMemoryRead):
        graph.replay()


def test_live_tensors_fill_the_memory(simulated_gpu):
    simulated_gpu.limit_memory(3)
    view = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")[:1]
    assert torch.cuda.mem_get_info()[0] == 1 << 20
    with pytest.raises(torch.OutOfMemoryError):
        view.new_empty(2 << 20)
    del view
    assert torch.empty(3 << 20, dtype=torch.uint8, device="cuda").is_cuda


def test_a_replaced_kernel_runs_on_the_card_only_until_it_is_restored(simulated_gpu):
    x = torch.ones(1, device="cuda")
    simulated_gpu.replace_kernel(aten.neg.default, lambda x: 3 * aten.neg.default(x))
    graph, replayed = captured(x.neg)
    graph.replay()
    assert [found.item() for found in (-x, replayed, -x.cpu())] == [-3, -3, -1]
    simulated_gpu.restore()
    assert (-x).item() == -1
    with pytest.raises(ValueError, match="no kernel"):
        simulated_gpu.replace_kernel(aten.linear.default, None)


def test_a_recurrent_layer_in_evaluation_mode_has_no_gradient_under_cudnn():
    lstm, x = nn.LSTM(2, 3).cuda().eval(), torch.rand(4, 1, 2, device="cuda")
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        lstm(x)[0].sum().backward()
    lstm.train()(x)[0].sum().backward()
