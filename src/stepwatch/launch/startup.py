"""What `import stepwatch` sets going. It loads nothing heavy unless it is part of a run."""

from types import ModuleType

from stepwatch.instrument.import_hooks import when_imported
from stepwatch.record.lifecycle import environment


def on_import() -> None:
    when_imported("torch._dynamo", _teach_dynamo)
    if environment.inherited_launch_files() and not environment.is_disabled():
        from stepwatch.instrument.session import join_inherited_runs

        join_inherited_runs()


def _teach_dynamo(dynamo: ModuleType) -> None:
    from stepwatch.instrument.torch.dynamo import teach

    teach(dynamo)
