"""What each trainer calls the options that advice refers to."""

from typing import Final, NamedTuple


class TrainerOptions(NamedTuple):
    """The names of one trainer's options. The defaults are for a plain loop, which has few."""

    validation: tuple[str, ...] = ()  # intervals, any one of which makes it rarer
    validation_limit: str = ""  # of its batches
    checkpoints: tuple[str, ...] = ()  # intervals likewise
    checkpointer: str = ""  # what takes those, unless the trainer does
    logging: str = ""  # an interval
    no_progress_bar: tuple[str, bool] | None = None  # with the value that turns the bar off
    loader: str = "the DataLoader"  # what takes the loader's options
    loader_prefix: str = ""
    batch_size: str = "batch_size"
    accumulation: str = ""  # batches for each update


OPTIONS: Final = {
    "lightning": TrainerOptions(
        validation=("val_check_interval", "check_val_every_n_epoch"),
        validation_limit="limit_val_batches",
        checkpoints=("every_n_train_steps", "every_n_epochs"),
        checkpointer="ModelCheckpoint",
        logging="log_every_n_steps",
        no_progress_bar=("enable_progress_bar", False),
        accumulation="accumulate_grad_batches",
    ),
    "transformers": TrainerOptions(
        validation=("eval_steps",),
        checkpoints=("save_steps",),
        logging="logging_steps",
        no_progress_bar=("disable_tqdm", True),
        loader="TrainingArguments",
        loader_prefix="dataloader_",
        batch_size="per_device_train_batch_size",
        accumulation="gradient_accumulation_steps",
    ),
}
