"""What only a GPU reaches, as far as fake tensors, threads and stand-ins show it without one."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lowtide
from lowtide.backends.torch import devices, eager, private
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.emit.movers import Frame
from lowtide.errors import TraceError


def test_a_trace_on_the_cpu_refuses_a_tensor_on_a_gpu():
    with private.fake_mode():
        elsewhere = torch.empty(4, device="cuda:0")
    recorder = Recorder([torch.ones(4)])
    with pytest.raises(TraceError, match="uses cuda:0, but no argument is there"):
        session.symbols_for(recorder, [elsewhere], stays=lambda _: False)


def test_a_limit_is_about_the_device_of_the_calls_tensors(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", asked.append)
    lowtide.limit(nn.Linear(4, 4), "auto")(torch.ones(2, 4))
    assert devices.current().type == "cuda"
    assert not asked


class Outputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        y = self.layers(x)
        return y.sum(), y


def test_a_backward_pass_is_traced_and_run_on_another_thread():
    def gradients(wrap):
        torch.manual_seed(0)
        model = wrap(Outputs())
        loss = model(torch.randn(64, 8))[1].square().sum()  # not the result that was expected
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
        return [each.grad for each in model.parameters()], torch.rand(1)

    actual = gradients(lambda model: lowtide.limit(model, "1GB"))
    torch.testing.assert_close(actual, gradients(lambda model: model), rtol=0, atol=0)


def test_a_kernel_with_a_dropout_state_of_its_own_is_not_repeated():
    @torch.library.custom_op("lowtide_tests::rnn", mutates_args=())
    def rnn(x: torch.Tensor, dropout: float, dropout_state: torch.Tensor) -> torch.Tensor:
        return x + next(masks)

    masks, weight = iter([1.0, 2.0]), torch.ones(3, requires_grad=True)

    def block(x):
        return (weight * rnn(x, 0.5, torch.zeros(1))).sum() * x.sum().item()

    lowtide.checkpoint(block)(torch.ones(3)).backward()
    assert weight.grad.tolist() == [6, 6, 6]


def test_a_step_that_is_given_up_holds_its_memory_until_the_copies_are_waited_for(monkeypatch):
    frame, held = Frame({0: torch.ones(4)}, "host"), []
    frame.swap_out(0)
    frame.wait(0)
    frame.swap_in(0)
    memory = weakref.ref(frame.values[0].untyped_storage())
    monkeypatch.setattr(torch.cpu.Event, "wait", lambda *_: held.append(memory() is not None))
    frame.values.clear()
    del frame
    assert held == [True]
    assert memory() is None


@pytest.mark.parametrize("whole", [False, True])
def test_a_weight_stands_for_the_device_if_the_batch_is_moved_inside(whole, monkeypatch):
    def train(plan):
        torch.manual_seed(0)
        model, x = Outputs(), torch.randn(64, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            model(x)[0].backward()
            optimizer.step()

        step = plan(model, step)
        step(x), step(x)
        return list(model.parameters())

    def plan(model, step):
        return lowtide.function(step, None) if whole else lowtide.limit(model, "1GB") and step

    seen, device_of = [], devices.device_of
    monkeypatch.setattr(eager, "on_accelerator", lambda found: [*filter(torch.is_tensor, found)])
    monkeypatch.setattr(devices, "device_of", lambda x: seen.append(list(x)) or device_of(x))
    torch.testing.assert_close(train(plan), train(lambda _, step: step), rtol=0, atol=0)
    assert [type(each) for each in seen[0]] == [torch.Tensor, nn.Parameter]
