"""Environments, requests, steps with no loader, and trainings in turn. The clock is fake."""

import copy
import gc
import inspect
import itertools
import pickle
import pickletools
import weakref

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import phases_ms
from hypothesis import given
from hypothesis import strategies as st
from loop_parts import BACKWARD_MS, FORWARD_MS, OPTIMIZER_MS, STEP_MS, Parts, training_ms

from stepwatch.record.native.events import EVENT, Event
from stepwatch.record.steps.counting import counts
from stepwatch.record.steps.segmenter import Segmenter

BATCH = torch.ones(2, 4)
STEP, RESET = 4, 11
pytestmark = pytest.mark.usefixtures("model_watch")


@pytest.fixture
def parts(clock):
    return Parts(clock)


def environment_on(clock):
    class Walk(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            clock.tick(RESET)
            return np.zeros(4, np.float32), {}

        def step(self, action):
            clock.tick(STEP)
            return np.zeros(4, np.float32), 1.0, False, False, {}

    return gym.wrappers.TimeLimit(Walk(), 1000)


class TestEnvironments:
    @pytest.mark.parametrize("width", [None, 3])
    def test_a_rollout_in_eval_mode_is_no_validation(self, parts, clock, recorded, width):
        with recorded(sample_rate=0) as profiler:
            makers = [lambda: environment_on(clock)] * (width or 1)
            environment = gym.vector.SyncVectorEnv(makers) if width else makers[0]()
            environment.reset()
            parts.tick(500)
            for _ in range(3):
                parts.model.eval()
                for _ in range(20):
                    with torch.no_grad():
                        parts.model(BATCH)
                    environment.step(environment.action_space.sample())
                parts.model.train()
                for _ in range(4):
                    parts.train_on(BATCH)
        report, steps = profiler.report(), 60 * (width or 1)
        assert phases_ms(report) == training_ms(
            12, data=0, rollout=60 * FORWARD_MS, environment=steps * STEP
        )
        assert (report.steps.count, report.environment.steps) == (12, steps)
        assert report.environment.at_once == (width or 1)
        assert report.environment.steps_per_s == pytest.approx(steps / report.loop_s)

    def test_filling_a_buffer_is_in_the_loop_and_so_is_a_reset(self, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            environment, parts = environment_on(clock), Parts(clock)
            environment.reset()
            for turn in range(50):
                environment.step(0)
                if turn == 45:
                    environment.reset()
                if turn >= 40:
                    parts.train_on(BATCH)
        report = profiler.report()
        assert phases_ms(report) == training_ms(10, data=0, environment=50 * STEP + RESET)
        assert report.environment.fill_s * 1e3 == pytest.approx(
            41 * STEP + FORWARD_MS + BACKWARD_MS
        )

    def test_minibatches_from_a_loader(self, parts, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            environment = environment_on(clock)
            environment.reset()
            for _ in range(3):
                for _ in range(10):
                    environment.step(0)
                for x in parts.loader(4):
                    parts.train_on(x)
        assert phases_ms(profiler.report()) == training_ms(12, environment=30 * STEP)

    def test_the_classes_are_as_they_were_afterwards(self, recorded):
        before = dict(vars(gym.Env)), dict(vars(gym.Wrapper)), dict(vars(torch.nn.Module))
        with recorded():
            environment = gym.make("CartPole-v1")
            environment.reset(seed=0)
            twin = pickle.loads(pickle.dumps(copy.deepcopy(environment.unwrapped)))
            assert (environment.step(1)[0] == twin.step(1)[0]).all()
        assert before == (vars(gym.Env), vars(gym.Wrapper), vars(torch.nn.Module))

    @pytest.mark.parametrize("compiles", [False, True])
    def test_a_local_class_is_freed_and_pickles_without_us(self, clock, recorded, compiles):
        with recorded():
            if compiles:
                torch.compile(torch.nn.Linear(4, 1), backend="eager")(BATCH)

            class Local(gym.Env):
                def reset(self, *, seed=None):
                    return seed

            pickled = pickletools.genops(cloudpickle.dumps(Local()))
            assert not [x for _, x, _ in pickled if str(x).startswith("stepwatch")]
            assert inspect.signature(Local().reset).parameters.keys() == {"seed"}
            assert Local().reset(seed=3) == 3
            kind = weakref.ref(Local)
            del Local
            gc.collect()
            assert kind() is None

    def test_an_error_in_a_step_is_the_scripts(self, parts, recorded):
        class Broken(gym.Env):
            def step(self, action):
                parts.tick(STEP)
                raise KeyError(action)

        with recorded(sample_rate=0) as profiler:
            for _ in range(3):
                with pytest.raises(KeyError):
                    Broken().step(1)
                parts.train_on(BATCH)
        assert phases_ms(profiler.report()) == training_ms(3, data=0, environment=3 * STEP)

    @given(st.lists(st.tuples(st.sampled_from("sssssssrgbo"), st.integers(0, 99)), max_size=80))
    def test_adding_up_a_rollout_gives_what_the_rules_do(self, calls):
        codes = {"s": Event.ENVIRONMENT, "r": Event.RESET, "g": Event.GC, "b": Event.BACKWARD}
        gaps = [ns for _, gap in calls for ns in (gap, 2 * gap + 1)]
        begins = (codes.get(kind, Event.OPTIMIZER) for kind, _ in calls)
        both = (code + is_end for code in begins for is_end in (0, 1))
        events = [(x, 0, y, 0) for x, y in zip(itertools.accumulate(gaps), both, strict=True)]

        def segments(feed):
            found = []
            segmenter = Segmenter(0, found.append, lead=True)
            feed(segmenter)
            return [each.pack(0) for each in (*found, segmenter.tail(None))]

        packed = b"".join(EVENT.pack(*each) for each in events)
        assert segments(lambda x: x.feed_packed(packed)) == segments(lambda x: x.feed(events))


class TestStepsFromBackwardPasses:
    def test_with_no_optimizer(self, parts, recorded):
        with recorded(sample_rate=0) as profiler:
            before = counts()
            for _ in range(20):
                parts.model(BATCH).backward()
            live = counts().total_since(before)
        report = profiler.report()
        assert (report.steps.count, report.steps.updates, live) == (20, 0, 20)
        assert report.steps.median_s * 1e3 == pytest.approx(FORWARD_MS + BACKWARD_MS)

    @pytest.mark.parametrize("micro_batches", [2, 5, 100])
    def test_with_accumulation(self, parts, recorded, micro_batches):
        with recorded(sample_rate=0) as profiler:
            before = counts()
            for _ in range(6):
                for _ in range(micro_batches):
                    parts.model(BATCH).backward()
                parts.optimizer.step()
            live = counts().total_since(before)
        report, steps = profiler.report(), 6 * micro_batches
        assert (report.steps.count, report.steps.updates, live) == (steps, 6, steps)
        assert phases_ms(report) == training_ms(steps, 6, data=0)

    def test_two_losses_of_one_batch_are_one_step(self, parts, recorded):
        with recorded(sample_rate=0) as profiler:
            for _ in range(10):
                parts.model(BATCH).backward()
                parts.model(BATCH).backward()
                parts.optimizer.step()
        assert profiler.report().steps.count == 10


class TestSizes:
    def train(self, model, batches, clock):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in batches:
            clock.tick(10)
            output = model(batch["input_ids"] if isinstance(batch, dict) else batch)
            output = output[0] if isinstance(output, tuple) else output
            torch.nn.MSELoss()(output.flatten(0, 1), output.flatten(0, 1).detach()).backward()
            optimizer.step()

    def test_tokens_with_no_loader(self, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            self.train(torch.nn.Embedding(9, 4), [torch.ones(3, 7, dtype=torch.long)] * 20, clock)
        steps = profiler.report().steps
        assert (steps.samples_per_s, steps.tokens_per_s) == pytest.approx((300, 2100))

    def test_time_may_be_the_first_dimension(self, clock, recorded):
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.GRU(4, 4))
        with recorded(sample_rate=0) as profiler:
            self.train(model, [torch.ones(7, 3, dtype=torch.long)] * 20, clock)
        steps = profiler.report().steps
        assert (steps.samples_per_s, steps.tokens_per_s) == (None, pytest.approx(2100))

    def test_tokens_in_a_loaders_dicts(self, clock, recorded):
        rows = [{"label": 1, "input_ids": torch.ones(7, dtype=torch.long)}] * 60
        with recorded(sample_rate=0) as profiler:
            self.train(torch.nn.Embedding(9, 4), torch.utils.data.DataLoader(rows, 3), clock)
        steps = profiler.report().steps
        assert (steps.samples_per_s, steps.tokens_per_s) == pytest.approx((300, 2100))


class TestRequests:
    def test_each_call_of_the_model_is_a_step(self, parts, recorded):
        head = torch.nn.Identity()
        with recorded(sample_rate=0) as profiler, torch.no_grad():
            parts.tick(500)
            for request in range(101):
                head(parts.model(BATCH))
                parts.tick(50 if request in (40, 70) else 1)
            parts.tick(900)
        report = profiler.report()
        assert (report.steps.count, report.steps.updates, report.trainings) == (101, 0, [])
        latencies_s = report.steps.median_s, report.steps.p95_s, report.steps.p99_s
        assert latencies_s == pytest.approx((0.004, 0.004, 0.053))
        assert report.loop_s == pytest.approx(0.004 * 99 + 0.053 * 2)

    def test_gradients_that_are_applied_by_hand(self, parts, recorded):
        with recorded(sample_rate=0) as profiler:
            for _ in range(10):
                torch.autograd.grad(parts.model(BATCH), [parts.model.weight])
        report = profiler.report()
        assert (report.steps.count, report.steps.are_requests) == (10, False)
        assert phases_ms(report) == training_ms(10, 0, data=0)

    def test_calls_before_training_are_no_steps(self, parts, recorded):
        with recorded(sample_rate=0) as profiler:
            for _ in range(5):
                parts.model(BATCH)
            parts.tick(500)
            for x in parts.loader(10):
                parts.train_on(x)
        assert phases_ms(profiler.report()) == training_ms(10)

    @pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
    def test_tracers_and_the_compiler_never_meet_the_probes(self, recorded):
        class Net(torch.nn.Linear):
            def forward(self, x):
                with torch.no_grad():
                    shift = x.mean()
                return torch.nn.functional.linear(x, self.weight) + shift

        call, graphs = torch.nn.Module.__call__, []
        with recorded():
            model = torch.nn.Sequential(Net(4, 4), torch.nn.ReLU())
            expected = model(BATCH)
            assert torch.nn.Module.__call__ is call and model.__call__.__func__ is call
            compiled = torch.compile(
                model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
            )
            for made in (torch.jit.script, lambda x: torch.jit.trace(x, BATCH), copy.deepcopy):
                assert torch.equal(made(model)(BATCH), expected)
            assert torch.equal(compiled(BATCH), expected)
            assert len(graphs) == 1 and vars(torch.nn.Module)["__call__"] is call


class TestTrainings:
    def steps_of(self, profiler):
        return [each.steps for each in profiler.report().trainings]

    @pytest.mark.parametrize("has_loader", [True, False])
    def test_each_new_model_is_one(self, clock, recorded, has_loader):
        with recorded(sample_rate=0) as profiler:
            for steps in (10, 20, 30):
                clock.tick(100)
                parts = Parts(clock)
                for x in parts.loader(steps) if has_loader else [BATCH] * steps:
                    parts.train_on(x)
        report = profiler.report()
        step_ms = STEP_MS if has_loader else FORWARD_MS + BACKWARD_MS + OPTIMIZER_MS
        assert [(x.steps, x.median_s, x.loop_s, x.parameters) for x in report.trainings] == [
            pytest.approx((steps, step_ms / 1e3, steps * step_ms / 1e3, 5))
            for steps in (10, 20, 30)
        ]
        assert [x.setup_s for x in report.trainings] == pytest.approx([None, 0.1, 0.1])
        assert report.loop_s * 1e3 == pytest.approx(60 * step_ms + 200)
        assert report.steps.count == 60

    def test_models_that_were_all_built_first(self, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            for parts in [Parts(clock) for _ in range(3)]:
                for x in parts.loader(10):
                    parts.train_on(x)
        assert self.steps_of(profiler) == [10, 10, 10]

    @pytest.mark.parametrize("how", ["load", "reset", "apply", "kept"])
    def test_one_model_with_a_new_optimizer_for_each_fold(self, clock, recorded, how):
        with recorded(sample_rate=0) as profiler:
            parts = Parts(clock)
            model, first = parts.model, copy.deepcopy(parts.model.state_dict())
            for _ in range(3):
                for x in parts.loader(10):
                    parts.train_on(x)
                parts.optimizer = None
                {
                    "load": lambda: model.load_state_dict(first),
                    "reset": model.reset_parameters,
                    "apply": lambda: model.apply(lambda each: torch.nn.init.ones_(each.weight)),
                    "kept": int,
                }[how]()
                parts.optimizer = parts.new_optimizer(model)
        assert self.steps_of(profiler) == ([30] if how == "kept" else [10, 10, 10])

    def test_a_critic_that_joins_later_is_part_of_the_same(self, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            actor = Parts(clock)
            for x in actor.loader(10):
                actor.train_on(x)
            critic = Parts(clock)
            for x in actor.loader(10):
                critic.train_on(x)
                actor.train_on(x)
        (training,) = profiler.report().trainings
        assert (training.steps, training.parameters) == (20, 10)

    def test_a_new_model_in_each_step_is_an_inner_loop(self, clock, recorded):
        with recorded(sample_rate=0) as profiler:
            for _ in range(20):
                inner = Parts(clock)
                inner.train_on(BATCH)
                inner.train_on(BATCH)
        assert self.steps_of(profiler) == [40]
