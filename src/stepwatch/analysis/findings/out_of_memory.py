"""A run that died for want of memory, and which of the usual reasons it was."""

import math
from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, manual, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.findings._leak_words import cause_of_copying, cause_of_leak, limit_in_words
from stepwatch.analysis.run.death import Death
from stepwatch.analysis.run.job_memory import JobMemory
from stepwatch.analysis.run.memory.leaks import Leak, Memory, in_its_last_step
from stepwatch.analysis.run.memory.limits import use_of
from stepwatch.analysis.run.memory.series import SETTLED, between_steps, size_of
from stepwatch.analysis.run.memory.summary import HOST_OVERHEAD
from stepwatch.analysis.schema.parts import Scaled
from stepwatch.store.memory_records import Exhaustion, HolderRecord, MemoryUse
from stepwatch.store.reader import StoredProcess
from stepwatch.system.units import counted, size

_MUCH = 0.2  # of the room that there was, from which a leak, or another process, is to blame
_MUCH_SLACK = 0.1  # of the device, from which gaps are the cause and not just the last straw
_LIKE_THE_OTHERS = 1.2  # times what a usual step adds, up to which the last was no larger
_NEARLY_ALL = 0.85  # of the room, which weights and their state leave no batch room in
_LARGE, _MUCH_MORE = 0.25, 2  # times what is to be explained, between which a holder is named
_LEAST_STEP_BYTES = 20_000_000  # on the host, where any step's level varies by about that
_HALF = Scaled(0.5)

_SMALLER_BATCHES = option(
    "batch_size", None, _HALF, "Halve the batch size", changes_results=True, is_at_cause=True
)
_TO_VALIDATE = {
    "": "Validate under torch.no_grad(), in smaller batches, and keep no outputs.",
    "lightning": "Validate in smaller batches, and keep no outputs from validation_step.",
    "transformers": "The Trainer gathers every batch's logits for compute_metrics. Reduce them "
    "with preprocess_logits_for_metrics, or validate in smaller batches.",
}
_PASSES = ("data", "forward", "backward", "optimizer", "rollout", "compile")


class _Scene:
    """How the memory that ran out stood."""

    def __init__(self, job: JobMemory, death: Death, exhaustion: Exhaustion) -> None:
        self.job, self.death, self.exhaustion = job, death, exhaustion
        self.failure, self.limit, self.process = death.failure, exhaustion.limit, death.process
        self.is_on_device = exhaustion.shortage == "device"
        self.memory: Memory = "device" if self.is_on_device else "host"
        self.rank = job.rank_of([self.process]) if self.process else None
        self.used = size_of(exhaustion.level, self.is_on_device)
        self.request = exhaustion.requested_bytes or 0
        # A kill comes when nothing is free, whatever was free at the last reading.
        self.free = self.limit.free_bytes if self.limit else 0
        self.lacking = 0 if death.kill else max(0, self.request - self.free)
        levels = between_steps(self.process) if self.process else []
        self.levels = [size_of(each, self.is_on_device) for each in levels]
        use = use_of(self.process) if self.process else None
        self.use = use if use and use.is_on_device == self.is_on_device else None

    @property
    def room(self) -> float:
        """What was free when the loop began."""
        first = self.levels[: SETTLED + 1][-1] if self.levels else 0
        return self.used + self.free + self.exhaustion.device_slack_bytes - first

    @property
    def needed(self) -> float:
        """What the last step had added to the level before it, with what it then lacked."""
        return self.used + max(self.request, self.free) - (self.levels or [0])[-1]

    def cause(self, evidence: str, advice: Advice, holder: HolderRecord | None = None) -> Cause:
        evidence = f"{evidence} {self.how()}"
        name = holder.name if holder else None
        return Cause(self.failure.where, None, evidence, advice, self.rank, holder=name)

    def how(self) -> str:
        within = f" within {limit_in_words(self.limit)}" if self.limit else ""
        who = "a loader's worker" if self.exhaustion.shortage == "killed worker" else "the process"
        if self.death.kill == "counted":
            return f"The kernel's OOM killer ended {who}, which had to stay{within or ' small'}."
        if self.death.kill:
            return f"Most likely {who} was killed for want of memory{within}."
        request = f"A request for {size(self.request)}" if self.request else "An allocation"
        # The host is read after the error has unwound the stack, which may have freed more.
        was_short = bool(within) and self.free < (self.request or math.inf)
        return f"{request} failed{within}{f', of which {size(self.free)} were free' * was_short}."


def detect(job: JobMemory) -> Iterator[Cause]:
    if job.death and job.death.exhaustion:
        scene = _Scene(job, job.death, job.death.exhaustion)
        reasons = (
            _leak,
            _shared_memory,
            _others,
            _model,
            _fragments,
            _validation,
            _in_one_step,
            _workers,
            _creeping,
            _batch,
        )
        yield next(filter(None, (each(scene) for each in reasons)))


def _leak(scene: _Scene) -> Cause | None:
    own = [x for x in scene.job.leaks if x.process is scene.process]
    leaks = [x for x in own if (x.memory == "device") == scene.is_on_device]
    leak = max(leaks, key=lambda each: each.size_bytes, default=None)
    copying = next((x for x in scene.job.copying if x.process is scene.process), None)
    least = max(_MUCH * scene.room, leak.size_bytes if leak else 0)
    if copying and scene.death.kill and copying.copied_bytes >= least:
        before = f"It was the workers' copies of the dataset. {scene.how()}"
        return cause_of_copying(copying, scene.rank, before)
    if not (leak and _is_to_blame(leak, scene)):
        return None
    reason = "a buffer that outgrew memory" if leak.room_to_grow is not None else "a leak"
    return cause_of_leak(leak, scene.rank, f"It was {reason}. {scene.how()}")


def _is_to_blame(leak: Leak, scene: _Scene) -> bool:
    """Without it there would have been room, and the last step was not what filled it."""
    if scene.exhaustion.shortage == "shared memory":
        shared = max((x.shared_bytes for x in leak.process.resources), default=0)
        return min(shared, leak.size_bytes) >= _MUCH * (
            scene.limit.size_bytes if scene.limit else 0
        )
    if leak.size_bytes < scene.lacking:
        return False
    copies = max((x.workers for x in leak.process.resources), default=1)
    if leak.size_bytes * (copies if leak.memory == "workers" else 1) >= _MUCH * scene.room:
        return True
    return _is_like_the_others(scene)


def _is_like_the_others(scene: _Scene) -> bool:
    usual = _usual_step_bytes(scene)
    return not scene.death.kill and usual is not None and scene.needed <= _LIKE_THE_OTHERS * usual


def _usual_step_bytes(scene: _Scene) -> int | None:
    """What one of the first steps added to the level between steps."""
    uses = [x for x in (scene.process.memory_uses if scene.process else ()) if x.peak_bytes]
    if not uses or uses[0].is_on_device != scene.is_on_device or len(scene.levels) <= SETTLED:
        return None
    if scene.is_on_device:
        return uses[0].peak_bytes - scene.levels[SETTLED]
    return max(_LEAST_STEP_BYTES, HOST_OVERHEAD * (uses[0].activation_bytes or 0))


def _shared_memory(scene: _Scene) -> Cause | None:
    if scene.exhaustion.shortage != "shared memory":
        return None
    process, limit = scene.process, scene.limit
    shared = max((x.shared_bytes for x in process.resources), default=0) if process else 0
    is_ours = limit and shared >= _MUCH * limit.size_bytes
    if process and limit and is_ours and (leak := _piled_up(scene, process, limit.size_bytes)):
        return cause_of_leak(leak, scene.rank, f"It was batches that are kept. {scene.how()}")
    whole = f" It has {size(scene.limit.size_bytes)} in all." if scene.limit else ""
    evidence = f"It was /dev/shm, through which a loader's workers hand over their batches.{whole}"
    advice: Advice = [manual("Give /dev/shm more room, as with `docker run --shm-size=8g`"), "."]
    passes = scene.process.loader_passes if scene.process else []
    if loader := next((x.settings for x in reversed(passes) if x.settings.workers), None):
        waiting = counted(loader.workers * loader.prefetch_factor, "batch", "es")
        evidence += f" The loader keeps up to {waiting} there."
        if loader.prefetch_factor > 1:
            advice = [
                advice[0],
                ", or pass ",
                option("prefetch_factor", loader.prefetch_factor, 1),
                ".",
            ]
    return Cause(scene.failure.where, None, evidence, advice, scene.rank)


def _others(scene: _Scene) -> Cause | None:
    if not (scene.limit and scene.limit.kind == "device"):
        return None
    own = scene.used + scene.exhaustion.device_slack_bytes
    theirs = scene.limit.size_bytes - scene.free - own
    if theirs < max(_MUCH * scene.limit.size_bytes, scene.lacking) or theirs < own / 2:
        return None
    evidence = (
        f"It was memory outside torch's allocator: other processes or libraries held "
        f"{size(theirs)} of the device, and this one's tensors {size(scene.used)}."
    )
    return scene.cause(evidence, [manual("See what else is on the GPU, with nvidia-smi.")])


def _model(scene: _Scene) -> Cause | None:
    use = scene.use
    advice: Advice = [
        manual("Shard the model with FSDP", changes_results=False),
        ", or ",
        edit("use bfloat16 weights, an optimizer with less state, or LoRA.", changes_results=True),
    ]
    if scene.exhaustion.is_in_model:
        return scene.cause(
            "It was a model that never fit: memory ran out while it was built or moved.", advice
        )
    has_state = use and use.optimizer_bytes is not None and scene.failure.phase != "optimizer"
    if not use or (has_state and (scene.failure.step or 0) > SETTLED):
        return None
    state_bytes = max(use.optimizer_bytes or 0, use.expected_optimizer_bytes)
    is_new = (use.optimizer_bytes or 0) < use.expected_optimizer_bytes
    needed = use.parameter_bytes + use.gradient_bytes + state_bytes
    room = scene.used + scene.free + scene.exhaustion.device_slack_bytes
    if not scene.is_on_device:
        room -= max(0, (scene.levels or [scene.used])[0] - use.parameter_bytes)
    if needed < _NEARLY_ALL * room and not (
        scene.failure.phase == "optimizer" and is_new and needed > room / 2
    ):
        return None
    evidence = (
        f"It was a model that never fit: {size(use.parameter_bytes)} of parameters, "
        f"{size(use.gradient_bytes)} of gradients and {size(state_bytes)} of optimizer state are "
        f"{size(needed)} before any batch."
    )
    return scene.cause(evidence, advice)


def _fragments(scene: _Scene) -> Cause | None:
    slack = scene.exhaustion.device_slack_bytes
    if not (scene.limit and scene.request and slack >= _MUCH_SLACK * scene.limit.size_bytes):
        return None
    if slack + scene.free < scene.request:
        return None
    evidence = (
        f"It was fragmentation: torch's allocator had {size(slack)} to spare beside "
        f"{size(scene.used)} of tensors, but in no one piece that was large enough."
    )
    setting = "PYTORCH_CUDA_ALLOC_CONF", None, "expandable_segments:True"
    advice: Advice = [
        option(*setting, "Set {setting}={value}"),
        ", or ",
        edit("pad batches to a few shapes."),
    ]
    return scene.cause(evidence, advice)


def _validation(scene: _Scene) -> Cause | None:
    if scene.failure.phase != "validation" or not scene.process:
        return None
    evidence = "It was validation, which needs more than the training steps did."
    leak = in_its_last_step(scene.process, scene.memory)
    if not (leak and leak.holders):
        leak = _piled_up(scene, scene.process, scene.used - (scene.levels or [0])[-1])
    if not leak:
        trainer = next((x.trainer for x, _ in scene.process.stages if x.trainer), "")
        return scene.cause(evidence, [edit(_TO_VALIDATE.get(trainer, _TO_VALIDATE[""]))])
    cause = cause_of_leak(leak, scene.rank, f"{evidence} {scene.how()}")
    has_graphs = leak.holders[0].contents == "graphs"
    return cause._replace(advice=[edit("Validate under torch.no_grad().")]) if has_graphs else cause


def _in_one_step(scene: _Scene) -> Cause | None:
    """As in a long rollout, or in the work after the last step."""
    leak = in_its_last_step(scene.process, scene.memory) if scene.process else None
    if not (leak and leak.holders and leak.holders[0].place) or scene.failure.phase == "forward":
        return None
    if leak.size_bytes < max(_MUCH * scene.room, scene.lacking):
        return None
    return cause_of_leak(leak, scene.rank, f"It piled up while no step ended. {scene.how()}")


def _workers(scene: _Scene) -> Cause | None:
    if scene.exhaustion.shortage != "killed worker" and not _is_in_a_worker(scene):
        return None
    readings = scene.process.resources if scene.process else []
    workers = max((each.workers for each in readings), default=0)
    own = max((each.worker_memory_bytes + each.shared_bytes for each in readings), default=0)
    seen = f" At most {size(own)} were seen in {counted(workers, 'worker')}." * bool(own)
    evidence = (
        "No leak was seen, so it was one large batch in a worker, or too many at once." + seen
    )
    advice: Advice = [edit("Look for a sample that is far larger than the others"), "."]
    if workers > 1:
        advice = [advice[0], ", or pass ", option("num_workers", workers, workers // 2), "."]
    return scene.cause(evidence, advice)


def _is_in_a_worker(scene: _Scene) -> bool:
    return scene.failure.message.startswith("In DataLoader worker")


def _creeping(scene: _Scene) -> Cause | None:
    """Growth that was too brief or too uneven to pass for a leak."""
    grown = scene.levels[-1] - scene.levels[SETTLED] if len(scene.levels) > SETTLED else 0
    if not scene.process or grown < max(_MUCH * scene.room, scene.lacking, 1):
        return None
    evidence = f"What is held between steps had grown by {size(grown)} since the first ones."
    if leak := _piled_up(scene, scene.process, grown):
        return cause_of_leak(leak, scene.rank, f"{evidence} {scene.how()}")
    advice = "Look at the page's chart of memory for the steps at which it rose."
    return scene.cause(f"{evidence} Nothing was seen to pile up.", [manual(advice)])


def _piled_up(scene: _Scene, process: StoredProcess, added: float) -> Leak | None:
    """What the last search found a line adding to, if that has about so many bytes."""
    for search in process.holder_searches[-1:]:
        for each in sorted(search.holders, key=lambda each: -each.size_bytes):
            is_a_pile = each.place and (each.items > SETTLED or each.contents == "graphs")
            is_as_large = _LARGE * added <= each.size_bytes <= _MUCH_MORE * added
            if is_a_pile and is_as_large and each.is_on_device == scene.is_on_device:
                return Leak(process, scene.memory, None, [each], search)
    return None


def _batch(scene: _Scene) -> Cause:
    step = scene.failure.step
    if step is None:
        searches = scene.process.holder_searches[-1:] if scene.process else []
        large = [x for y in searches for x in y.holders if x.size_bytes >= _LARGE * scene.used]
        holder = max(large, key=lambda each: each.size_bytes, default=None)
        held = f" {holder.name} held {size(holder.size_bytes)}." if holder else ""
        advice = "Load less at once: map the data from disk, or read it in the dataset."
        return scene.cause(f"It was the set-up, before any step.{held}", [edit(advice)], holder)
    if not scene.death.kill and scene.failure.phase not in _PASSES:
        evidence = (
            "It was one large batch or allocation, outside the model's passes: "
            f"step {step:,} needed over {size(scene.needed)}."
        )
        return scene.cause(evidence, [edit("Do the work of that line in smaller pieces.")])
    smaller: Advice = [
        _SMALLER_BATCHES,
        " and accumulate gradients, or ",
        edit("use gradient checkpointing."),
    ]
    if step < SETTLED:
        return scene.cause(
            f"It was one large batch: even the first is too large{_beside(scene.use)}.", smaller
        )
    usual = _usual_step_bytes(scene)
    if _is_like_the_others(scene):
        return scene.cause(
            "It was a batch like the others, which left too little to spare.", smaller
        )
    against = f", where one of the first took {size(usual)}" if usual and scene.is_on_device else ""
    if scene.death.kill:
        evidence = (
            "No leak was seen, so it was most likely one large batch or allocation: "
            f"{size(scene.used)} were in use at the last reading."
        )
    elif scene.needed > (usual or 0):
        evidence = (
            f"It was one large batch: step {step:,} needed over {size(scene.needed)}{against}."
        )
    else:
        advice = "Look at what the line of the failure allocates."
        return scene.cause("The records don't show why.", [manual(advice)])
    advice = "Cap the size of a sample, or make batches of an equal number of tokens or pixels."
    return scene.cause(evidence, [edit(advice, changes_results=True)])


def _beside(use: MemoryUse | None) -> str:
    return f" beside {size(use.parameter_bytes)} of parameters" if use else ""


KIND = Kind(
    name="out_of_memory",
    title="Out of memory",
    checks=[
        Check(
            JobMemory,
            detect,
            when="The run died of a failed allocation on the device or the host, of the kernel's "
            "OOM killer, of a worker that was killed for want of memory, or of a full `/dev/shm`",
            saving="None. It gives [the reason](memory.md#running-out-of-memory)",
        )
    ],
    is_threat=True,
)
