"""What each trainer calls the options that advice refers to."""

from typing import Final, NamedTuple


class TrainerOptions(NamedTuple):
    validation: str = ""
    checkpoints: str = ""
    logging: str = ""
    no_progress_bar: str = ""
    loader: str = "the DataLoader"
    loader_prefix: str = ""


OPTIONS: Final = {
    "lightning": TrainerOptions(
        "val_check_interval, check_val_every_n_epoch or limit_val_batches",
        "ModelCheckpoint's every_n_train_steps or every_n_epochs",
        "log_every_n_steps",
        "enable_progress_bar=False",
    ),
    "transformers": TrainerOptions(
        "eval_steps",
        "save_steps",
        "logging_steps",
        "disable_tqdm=True",
        "TrainingArguments",
        "dataloader_",
    ),
}
