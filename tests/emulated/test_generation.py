"""transformers' `generate` on a device: its tokens and times are right, and no wait is added."""

import ctypes
import functools
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import stepwatch

sys.path.insert(0, str(Path(__file__).parents[2] / "diagnosis" / "cuda"))
from models import llama

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs the emulator")

CALLS = 4


@functools.cache
def model_for(tokens):
    model = llama(width=2048, depth=2, new_tokens=tokens)
    model.generate(prompts_of(2, 8), do_sample=False)
    return model


def generate(model, prompts, **options):
    model.generate(prompts, do_sample=False, **options)


def prompts_of(count, length):
    return torch.zeros(count, length, dtype=torch.long, device="cuda")


def synchronisations_in(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def kernel_seconds_in(work):
    queued_s = ctypes.CDLL(None).emulated_gpu_seconds
    queued_s.restype = ctypes.c_double
    before_s = queued_s(0)
    work()
    return queued_s(0) - before_s


def test_a_batchs_tokens_are_counted_with_no_synchronisation(tmp_path):
    model, prompts = model_for(5), prompts_of(3, 16)

    def work():
        for _ in range(CALLS):
            generate(model, prompts)

    unwatched = synchronisations_in(work)
    with stepwatch.profile(tmp_path, quiet=True) as recording:
        watched = synchronisations_in(work)
    generation = recording.report().generation
    assert watched == unwatched > 0
    assert (generation.calls, generation.at_once) == (CALLS, 3)
    assert (generation.prompt_tokens, generation.tokens) == (CALLS * 3 * 16, CALLS * 3 * 5)


@pytest.mark.parametrize(("tokens", "use_cache"), [(2, True), (4, False)])
def test_the_prefill_lasts_until_the_device_has_the_first_token(tmp_path, tokens, use_cache):
    first_only, model, prompts = model_for(1), model_for(tokens), prompts_of(16, 512)
    prefill_s = kernel_seconds_in(lambda: generate(first_only, prompts, use_cache=use_cache))
    with stepwatch.profile(tmp_path, quiet=True) as recording:
        began = time.monotonic()
        for _ in range(CALLS):
            generate(model, prompts, use_cache=use_cache)
        total_s = time.monotonic() - began
    generation = recording.report().generation
    assert generation.prefill_s == pytest.approx(CALLS * prefill_s, rel=0.2)
    assert generation.prefill_s + generation.decode_s == pytest.approx(total_s, rel=0.1)
