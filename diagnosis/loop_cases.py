"""Loops other than one model with one DataLoader, and the model-labelled answer for each."""

from cases import Case, Cause, Parts

FIRST_SET: tuple[Case, ...] = (
    Case(
        "rope_crane_dqn",
        Cause("environment", "swing"),
        quick=True,
        parts=Parts(environment=True, rollout=True),
    ),
    Case(
        "paced_vector_a2c",
        Cause("environment", "step"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case(
        "sb3_trading_indicators",
        Cause("environment", "indicators"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case(
        "cave_reinforce",
        Cause("environment", "grow_cave"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case(
        "ppo_acts_per_copy",
        Cause("rollout", "act"),
        quick=True,
        parts=Parts(environment=True, rollout=True),
    ),
    Case("best_of_n_no_cache", Cause("rollout"), parts=Parts(rollout=True)),
    Case("novelty_reward_molecules", Cause("host_code", "fingerprint"), parts=Parts(rollout=True)),
    Case(
        "optuna_reparses_orders",
        Cause("repeated_setup", "load_customers"),
        parts=Parts(trainings=5, validation=True),
    ),
    Case(
        "kfold_band_powers",
        Cause("repeated_setup", "band_powers"),
        quick=True,
        parts=Parts(trainings=5, validation=True),
    ),
    Case(
        "ddpg_restacks_replay", Cause("input", "draw"), parts=Parts(environment=True, rollout=True)
    ),
    Case(
        "detect_python_peaks",
        Cause("host_code", "find_peaks"),
        parts=Parts(trainings=0, rollout=None),
    ),
    Case(
        "sb3_eval_every_few_steps",
        Cause("validation"),
        parts=Parts(environment=True, rollout=True, validation=True),
    ),
    Case("sb3_sac_pendulum", parts=Parts(environment=True, rollout=True)),
    Case("ring_gan", parts=Parts()),
    Case("soft_label_student", quick=True, parts=Parts()),
    Case("grid_search_shared_data", parts=Parts(trainings=6, validation=True)),
    Case("llama_accumulates", parts=Parts(validation=True)),
    Case("gin_graph_batches", parts=Parts()),
    Case("embed_tickets", parts=Parts(trainings=0, rollout=None)),
    Case("catch_pixels_dqn", parts=Parts(environment=True, rollout=True)),
)
SECOND_SET: tuple[Case, ...] = (
    Case(
        "greenhouse_controller",
        Cause("environment", "next_hour"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case(
        "warehouse_stock_service",
        Cause("environment", "request"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case("melody_self_training", Cause("rollout"), parts=Parts(rollout=True)),
    Case("t5_labels_one_by_one", Cause("rollout"), parts=Parts(rollout=True)),
    Case(
        "seed_ensemble_knn_graph",
        Cause("repeated_setup", "neighbour_graph"),
        parts=Parts(trainings=4),
    ),
    Case("meter_windows_manual_sgd", Cause("input", "cut_windows"), parts=Parts()),
    Case(
        "cem_acrobot_collects",
        Cause("gc", "cross_entropy_method"),
        parts=Parts(environment=True, rollout=True),
    ),
    Case("dagger_vector_carts", parts=Parts(environment=True, rollout=True)),
    Case("group_relative_short_answers", parts=Parts(rollout=True)),
    Case("leave_one_site_out", parts=Parts(trainings=4, validation=True)),
    Case("langevin_siren", parts=Parts(validation=True)),
    Case("momentum_twin_encoder", parts=Parts()),
)
LOOP_CASES = FIRST_SET + SECOND_SET
