"""The CUDA scripts under cuda/, and the answer expected for each.

They are sized for the emulated A100. There a healthy script on one rank keeps the device at least
92% busy. Ranks talk through NCCL, with one device each.
"""

from cases import Case, Cause, Parts

SLOW_LINK = (("EMULATED_LINK_GBPS", "4"),)
MODEST_LINK = (("EMULATED_LINK_GBPS", "16"),)
FAST_LINK = (("EMULATED_LINK_GBPS", "100"),)
RL = Parts(environment=True, rollout=True)
GENERATION, INFERENCE = Parts(trainings=0, rollout=True), Parts(trainings=0)

CUDA_CASES: tuple[Case, ...] = (
    Case("python_filter", Cause("input", "smooth"), bound="data", quick=True),
    Case("one_slow_worker", Cause("input", "download"), bound="data"),
    Case("lightning_remote_clips", Cause("input", "get_object"), bound="data"),
    Case("transformers_tokenize_in_collator", Cause("input", "tokenize"), bound="data"),
    Case("accelerate_row_queries", Cause("input", "query"), bound="data"),
    Case("narrow_blocks", Cause("launch_bound"), bound="host", quick=True),
    Case("unrolled_cell", Cause("launch_bound"), bound="host"),
    Case("lightning_tiny_batch", Cause("launch_bound"), bound="host"),
    Case("pageable_table", Cause("transfer", "look_up"), quick=True),
    Case("logits_to_host", Cause("transfer", "last_predictions")),
    # Lightning makes the copy, so no function of the script holds it.
    Case("lightning_whole_recordings", Cause("transfer")),
    Case("item_before_loading", Cause("device_sync", "train"), quick=True),
    Case("print_before_heartbeat", Cause("device_sync", "show_progress")),
    Case("nan_check", Cause("device_sync", "count_nan")),
    Case("masked_metric", Cause("device_sync", "foreground_loss")),
    Case("scalar_to_device", Cause("device_sync", "temperature_at")),
    Case("lightning_callback_item", Cause("device_sync", "on_train_batch_end")),
    Case("edit_distance", Cause("host_code", "levenshtein"), bound="host", quick=True),
    Case("blocking_tracker", Cause("host_code", "upload"), bound="host"),
    Case("save_too_often", Cause("checkpoint", "save_checkpoint")),
    Case("validate_too_often", Cause("validation", "evaluate"), bound="device", quick=True),
    Case("explicit_collect", Cause("gc", "free_memory")),
    Case("ppo_slow_rod", Cause("environment", "relax"), parts=RL, bound="host", quick=True),
    Case("acts_for_each_walker", Cause("rollout", "collect"), parts=RL, bound="host"),
    Case("generate_one_by_one", Cause("rollout"), parts=GENERATION, bound="host"),
    Case("generate_without_cache", Cause("rollout"), parts=GENERATION, bound="device"),
    Case("sweep_reparses_table", Cause("repeated_setup", "parse_table"), parts=Parts(trainings=5)),
    Case("ranks_slow_gpu", Cause("straggler", rank=1), ranks=2, emulated_only=True, quick=True),
    Case("ranks_slow_loader", Cause("straggler", "read_remote", rank=1), ranks=2),
    Case("ranks_alternating_lengths", Cause("straggler", rank="moving"), ranks=2, quick=True),
    Case(
        "ranks_slow_link",
        Cause("communication"),
        ranks=2,
        environment=SLOW_LINK,
        fixed_environment=FAST_LINK,
        bound="communication",
        emulated_only=True,
    ),
    Case(
        "ranks_sync_every_batch",
        Cause("communication"),
        ranks=2,
        environment=MODEST_LINK,
        fixed_environment=MODEST_LINK,
        emulated_only=True,
    ),
    # These two do not end by themselves before NCCL's timeout.
    Case("ranks_uneven_batches", Cause("hang", rank=1), ranks=2, quick=True),
    Case("ranks_lone_validation", Cause("hang", rank=0), ranks=2),
    Case("item_each_step", bound="device", quick=True),
    Case("tqdm_postfix", bound="device"),
    Case("print_loss", bound="device"),
    Case("blocking_copy", bound="device", quick=True),
    Case("labels_after_forward", bound="device"),
    Case("full_queue", bound="device", quick=True),
    Case("log_every_fifty", bound="device"),
    Case("deep_model", bound="device"),
    Case("hidden_loader", bound="device", quick=True),
    Case("hidden_metric", bound="device"),
    Case("grad_scaler", bound="device"),
    Case("accumulate_and_clip", bound="device"),
    Case("variable_lengths", bound="device"),
    Case("validate_each_epoch", bound="device"),
    Case("frozen_backbone", bound="device"),
    Case("mask_in_forward", bound="device"),
    Case("pinned_worker", bound="device"),
    Case("lightning_progress_bar", bound="device"),
    Case("transformers_default", bound="device"),
    Case("transformers_no_nan_filter", bound="device", quick=True),
    Case("accelerate_loop", bound="device"),
    Case("ppo_bound_by_learning", parts=RL, bound="device"),
    Case("decoder_runs_ahead", parts=GENERATION, bound="device"),
    Case("inference_over_a_list", parts=INFERENCE, bound="device", quick=True),
    Case("hidden_get_batch", parts=Parts(), bound="device", quick=True),
    Case("hidden_environment", parts=Parts(environment=True, rollout=None), bound="device"),
    Case("ranks_ddp", ranks=2, bound="device"),
    Case("cuda_graph", bound="device", real_only=True),
    # Compiling takes longer than the steps that follow it, so the bound is left unjudged.
    Case("compiled", real_only=True),
    # The emulator would run torch's fallback kernels in place of cuDNN's, for nearly a minute.
    Case("convolutions", bound="device", real_only=True),
)
