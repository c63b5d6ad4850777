"""Time for each module, from hooks that leave the model as it was."""

import copy
import io
import sys
import time

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from window_parts import Trainer, plan


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.1)
        return gradient


class Attention(nn.Module):
    slow_in = None

    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        if self.slow_in == "forward":
            time.sleep(0.1)
        x = self.inner(x, x, x)[0]
        return SlowBackward.apply(x) if self.slow_in == "backward" else x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = Attention(), nn.Linear(4, 4)

    def forward(self, x):
        return self.mlp(x + self.attn(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(5))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x):
        return self.encoder(x)


def modules_of(recorded, model, **options):
    with recorded(schedule=plan(), **options) as profiler:
        Trainer(model).fit(4)
    return {each.path: each for each in profiler.report().modules}, profiler.report()


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize(("slow", "quick"), [("forward", "backward"), ("backward", "forward")])
@pytest.mark.process
def test_a_slow_layer_is_named_by_its_path(recorded, slow, quick, with_stack):
    model = Transformer()
    model.encoder.layers[3].attn.slow_in = slow
    modules, report = modules_of(recorded, model, with_stack=with_stack)
    slowest = max(modules.values(), key=lambda each: each.self_s)
    assert (slowest.path, slowest.calls) == ("Transformer.encoder.layers.3.attn", 2)
    assert getattr(slowest, f"{slow}_s") >= 0.2 > getattr(slowest, f"{quick}_s")
    assert slowest.parent == "Transformer.encoder.layers.3"
    assert modules[slowest.parent].parent == "Transformer.encoder"
    assert getattr(modules["Transformer"], f"{slow}_s") >= 0.2
    assert "Costliest   Transformer.encoder.layers.3.attn" in str(report)


@pytest.mark.process
def test_flops_and_memory(recorded):
    modules, _ = modules_of(recorded, Transformer(), with_flops=True, profile_memory=True)
    linear = modules["Transformer.encoder.layers.1.mlp"]
    assert (linear.flops, linear.memory_bytes) == (2 * 3 * (2 * 2 * 4 * 4), 2 * 2 * 4 * 4)


MODEL = Transformer()


@pytest.mark.process
def test_parts_of_a_model_and_several_models(recorded):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    with recorded(operators=True) as profiler:
        nn.ReLU()(second(first(MODEL.encoder.layers[2].mlp(torch.ones(4)))))
    paths = {each.path for each in profiler.report().modules}
    assert paths == {"Transformer.encoder.layers.2.mlp", "Linear", "Linear#2", "ReLU"}


@pytest.mark.process
def test_a_step_makes_the_same_calls_after_a_window_as_before(
    recorded, no_collections, monkeypatch
):
    # Memory is read at some steps, by the clock.
    monkeypatch.setattr("stepwatch.instrument.session._Session._watch_memory", lambda self: None)
    model, batch = Transformer(), torch.ones(2, 4)

    def calls_of_a_step():
        called = []
        sys.setprofile(lambda frame, event, _: called.append((frame.f_code.co_name, event)))
        try:
            model(batch)
            profiler.step()
        finally:
            sys.setprofile(None)
        return called

    with recorded(census=False) as profiler:
        before = [calls_of_a_step() for _ in range(3)][-1]
        profiler.capture(steps=2)
        later = [calls_of_a_step() for _ in range(8)]
    assert later[-1] == before and max(map(len, later)) > len(before)


@pytest.mark.process
def test_the_model_holds_nothing_of_ours_and_the_patch_ends_with_the_window(recorded):
    model, untouched = Transformer(), nn.Module._call_impl

    def saved():
        torch.save(copy.deepcopy(model), buffer := io.BytesIO())
        return buffer.getvalue()

    with (
        pytest.raises(AssertionError, match="embedding dimension"),
        recorded(schedule=plan(active=9)) as profiler,
    ):
        assert nn.Module._call_impl is untouched
        profiler.step()
        model(torch.ones(2, 4))
        assert nn.Module._call_impl is not untouched and b"stepwatch" not in saved()
        model(torch.ones(2, 5))
    assert nn.Module._call_impl is untouched
    assert profiler.report().windows.captured == 1


class CallsItsBase(nn.Linear):
    """As transformers' layers do."""

    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize("wait", [0, 3], ids=["compiled in the window", "compiled before"])
@pytest.mark.parametrize("how", ["module", "function", "in place"])
def test_compiled_code_keeps_its_one_graph(recorded, capfd, recwarn, how, wait):
    torch.compiler.reset()
    counter, inner = CompileCounter(), nn.Sequential(CallsItsBase(4, 4), nn.ReLU(), nn.Linear(4, 4))
    options = {"backend": counter, "fullgraph": True}

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = inner, nn.Linear(4, 1)
            if how == "in place":
                self.run = Layer()
                self.run.compile(**options)
            else:
                self.run = torch.compile(
                    inner if how == "module" else lambda x: inner(x), **options
                )

        def forward(self, x):
            return self.head(self.run(x))

    trainer = Trainer(Outer())

    def schedule(step):
        return plan(warmup=1, active=2)(step - wait + 1) if step >= wait else plan(wait=1)(0)

    with recorded(schedule=schedule) as profiler:
        trainer.fit(8)
    paths = {each.path for each in profiler.report().modules}
    assert counter.frame_count == 1
    assert paths == {"Outer", "Outer.head", *["Outer.run"] * (how == "module")}
    assert "stepwatch" not in capfd.readouterr().err
    assert not [each for each in recwarn if "on Python 3.13.0" not in str(each.message)]


class Checkpointed(Encoder):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = x.requires_grad_()
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.process
def test_a_checkpointed_layer_keeps_its_backward_and_its_recomputing(recorded, is_reentrant):
    model = Checkpointed(is_reentrant)
    model.layers[1].attn.slow_in, model.layers[3].attn.slow_in = "forward", "backward"
    modules, _ = modules_of(recorded, model)
    slow = {path for path, each in modules.items() if each.backward_s > 0.19}
    assert slow == {
        "Checkpointed",
        *(f"Checkpointed.layers.{x}" for x in (1, 3, "1.attn", "3.attn")),
    }
    assert modules["Checkpointed.layers.1.attn"].calls == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.process
def test_a_scripted_module_does_not_cost_the_others_their_rows(recorded):
    teacher, trainer = torch.jit.script(nn.Sequential(nn.Linear(4, 4))), Trainer()
    with recorded(schedule=plan()) as profiler:
        for x in trainer.batches(4):
            trainer.step(teacher(x))
    assert "Sequential.1" in [each.path for each in profiler.report().modules]


@pytest.mark.parametrize("after", range(8))
@pytest.mark.process
def test_nor_from_one_with_a_validation_in_a_loop_with_no_fetch(recorded, after):
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    with recorded(schedule=plan(wait=2, warmup=1, active=2), record_shapes=True) as profiler:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            model(x).sum().backward()
            optimizer.step()
            if step == after:
                with torch.no_grad():
                    model.eval()(x)
                model.train()
    # The window opens as step 2's optimizer returns, and its last step is step 4.
    assert profiler.report().windows.flops_per_step == (None if 2 <= after <= 4 else 2 * 64)


@pytest.mark.parametrize(("epoch_steps", "is_given"), [(12, True), (2, False)])
@pytest.mark.process
def test_flops_are_not_taken_from_a_window_with_a_validation(recorded, epoch_steps, is_given):
    trainer = Trainer()
    with recorded(schedule=plan(active=3), record_shapes=True) as profiler:
        for _ in range(12 // epoch_steps):
            trainer.fit(epoch_steps)
            with torch.no_grad():
                for x in trainer.batches(5):
                    trainer.model(x)
    report = profiler.report()
    # Both layers forward and to their weights, and the second to its input.
    assert report.windows.flops_per_step == (2 * (64 + 16) + 16 if is_given else None)
    assert ("FLOP/s is not given" in " ".join(report.notes)) != is_given
    assert profiler.key_averages().total_average().flops >= 3 * 176
    if is_given:
        assert sum(each.flops for each in profiler.key_averages()) == 3 * 176
        assert "Self CPU %" in profiler.key_averages().table(max_name_column_width=20)
