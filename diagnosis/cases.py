"""The suite's scripts, and the answer expected for each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Cause:
    kind: str
    # co_name of the innermost function of the script that holds the time, if one does.
    function: str | None = None
    # The rank to blame. "moving" expects a finding that names none; None leaves it unjudged.
    rank: int | Literal["moving"] | None = None


@dataclass(frozen=True)
class Parts:
    """What a loop is made of: how many trainings, and which phases it has. None is not judged."""

    trainings: int = 1
    environment: bool | None = False
    rollout: bool | None = False
    validation: bool | None = False


@dataclass(frozen=True)
class Case:
    name: str
    # None for a healthy script. Running a faulty script with --fixed removes this cause.
    fault: Cause | None = None
    # A smaller fault, which --fixed leaves in place.
    second: Cause | None = None
    # Fast and clear-cut enough to judge from one run on a noisy machine.
    quick: bool = False
    # More than one are started by torchrun, and talk through gloo on loopback.
    ranks: int = 1
    # For a case that shares another's script: that case's name, and the arguments that differ.
    script_name: str | None = None
    arguments: tuple[str, ...] = ()
    parts: Parts | None = None
    # The rest is for the CUDA cases. The emulator's settings for the run, and for its twin.
    environment: tuple[tuple[str, str], ...] = ()
    fixed_environment: tuple[tuple[str, str], ...] = ()
    # The report's `bound` for the run, not for its twin. None leaves it unjudged.
    bound: str | None = None
    # Its fault or its truth is a setting of the emulator.
    emulated_only: bool = False
    # It needs what the emulator lacks, such as CUDA graphs, Triton or cuDNN.
    real_only: bool = False

    def script(self, suite_folder: Path) -> Path:
        kind = "faults" if self.fault else "healthy"
        return suite_folder / kind / f"{self.script_name or self.name}.py"

    @property
    def saves_time(self) -> bool:
        """Whether the twin is expected to be faster: a leak costs memory, not time."""
        return self.fault is not None and self.fault.kind not in ("memory_growth", "hang")

    @property
    def hangs(self) -> bool:
        return self.fault is not None and self.fault.kind == "hang"


CASES: tuple[Case, ...] = (
    Case("jpeg_decode", Cause("input", "decode"), quick=True),
    Case("python_transform", Cause("input", "__call__")),
    Case("slow_collate", Cause("input", "pad_batch")),
    Case("json_stream", Cause("input", "__iter__")),
    Case("generator_wait", Cause("input", "download_shard")),
    Case("get_batch_copy", Cause("input", "get_batch")),
    Case("remote_samples", Cause("input", "__getitem__")),
    Case("fork_worker_inflate", Cause("input", "inflate")),
    Case("spawn_worker_wait", Cause("input", "query_row")),
    Case("forkserver_worker_fft", Cause("input", "resample")),
    Case("refork_each_epoch", Cause("loader_startup")),
    Case("respawn_each_epoch", Cause("loader_startup")),
    Case("save_every_step", Cause("checkpoint", "save_checkpoint"), quick=True),
    Case("gzip_checkpoint", Cause("checkpoint", "snapshot")),
    Case("safetensors_export", Cause("checkpoint", "export")),
    Case("validate_too_often", Cause("validation", "evaluate"), quick=True),
    Case("estimate_loss", Cause("validation", "estimate_loss")),
    Case("explicit_collect", Cause("gc", "free_memory"), quick=True),
    Case("automatic_gc", Cause("gc")),
    # A function is compiled before its frame starts, so it is not on the stack meanwhile.
    Case("recompile_shapes", Cause("recompile")),
    Case("recompile_attribute", Cause("recompile")),
    Case("sklearn_metrics", Cause("host_code", "compute_metrics")),
    Case("edit_distance", Cause("host_code", "levenshtein"), quick=True),
    Case("inline_json_log", Cause("host_code", "<module>")),
    Case("blocking_callback", Cause("host_code", "post")),
    Case("gradient_quantiles", Cause("host_code", "gradient_summary")),
    Case("dense_embedding_adam", Cause("optimizer")),
    Case("rowwise_optimizer", Cause("optimizer", "update_rows"), quick=True),
    Case("rare_png_dump", Cause("spikes", "write_preview")),
    Case("rare_stall", Cause("spikes", "renew_lease")),
    Case("growing_history", Cause("slowdown", "median")),
    Case("rewritten_journal", Cause("slowdown", "pack_journal")),
    Case("kept_outputs", Cause("memory_growth")),
    Case("too_many_threads", Cause("oversubscription")),
    Case("tokenize_and_save", Cause("input", "tokenize"), Cause("checkpoint", "store")),
    Case("hash_and_wait", Cause("host_code", "fingerprint"), Cause("input", "read_file")),
    Case("validate_and_collect", Cause("validation", "test_error"), Cause("gc", "tidy_up")),
    Case(
        "augment_and_notify",
        Cause("input", "random_rotation"),
        Cause("host_code", "notify_dashboard"),
    ),
    Case("lightning_weight_spectrum", Cause("host_code", "on_train_batch_end"), quick=True),
    Case("lightning_remote_logger", Cause("host_code", "upload")),
    Case("lightning_median_filter", Cause("input", "denoise")),
    Case("lightning_save_too_often", Cause("checkpoint")),
    Case("lightning_validate_too_often", Cause("validation", "validation_step")),
    Case("lightning_pairwise_auc", Cause("host_code", "area_under_curve")),
    Case("lightning_manual_collect", Cause("gc", "release_memory")),
    Case("transformers_tokenize_in_collator", Cause("input", "split_into_pieces"), quick=True),
    Case("transformers_save_too_often", Cause("checkpoint")),
    Case("transformers_evaluate_too_often", Cause("validation")),
    Case("transformers_weight_percentiles", Cause("host_code", "weight_percentiles")),
    Case("ranks_slow_data", Cause("straggler", "read_record", rank=1), ranks=2),
    Case(
        "ranks_slow_data_batch_norm",
        Cause("straggler", "read_record", rank=1),
        ranks=2,
        script_name="ranks_slow_data",
        arguments=("--batch-norm",),
    ),
    Case("ranks_slow_forward", Cause("straggler", "activation_range", rank=0), ranks=2),
    Case(
        "ranks_slow_forward_batch_norm",
        Cause("straggler", "activation_range", rank=0),
        ranks=2,
        script_name="ranks_slow_forward",
        arguments=("--batch-norm",),
    ),
    Case("ranks_slow_backward", Cause("straggler", "trace_gradient", rank=1), ranks=2),
    Case(
        "ranks_slow_backward_batch_norm",
        Cause("straggler", "trace_gradient", rank=1),
        ranks=2,
        script_name="ranks_slow_backward",
        arguments=("--batch-norm",),
        quick=True,
    ),
    Case("ranks_slow_optimizer", Cause("straggler", "median_gradient", rank=1), ranks=2),
    Case(
        "ranks_slow_optimizer_batch_norm",
        Cause("straggler", "median_gradient", rank=1),
        ranks=2,
        script_name="ranks_slow_optimizer",
        arguments=("--batch-norm",),
    ),
    Case("ranks_slow_between_steps", Cause("straggler", "post_metrics", rank=0), ranks=2),
    Case(
        "ranks_slow_between_steps_batch_norm",
        Cause("straggler", "post_metrics", rank=0),
        ranks=2,
        script_name="ranks_slow_between_steps",
        arguments=("--batch-norm",),
    ),
    # The longer batch costs time in forward and in backward, so no one function holds it.
    Case("ranks_uneven_lengths", Cause("straggler", rank="moving"), ranks=2),
    Case("ranks_staggered_collect", Cause("straggler", "free_memory", rank="moving"), ranks=2),
    Case("ranks_fsdp_slow_data", Cause("straggler", "download_clips", rank=1), ranks=2),
    Case("ranks_lightning_callback", Cause("straggler", "send_progress", rank=0), ranks=2),
    Case("ranks_sync_every_batch", Cause("communication"), ranks=2),
    Case("mlp"),
    Case("cnn", quick=True),
    Case("transformer", quick=True),
    Case("unrolled_rnn"),
    Case("gan"),
    Case("accumulation"),
    Case("bare_tensors"),
    Case("persistent_workers"),
    Case("variable_length"),
    Case("compiled"),
    Case("lightning_cnn"),
    Case("lightning_accumulation"),
    Case("transformers_classifier"),
    Case("transformers_language_model"),
    Case("ranks_ddp", ranks=2),
    Case("ranks_ddp_batch_norm", ranks=2, script_name="ranks_ddp", arguments=("--batch-norm",)),
    Case("ranks_fsdp", ranks=2),
)
