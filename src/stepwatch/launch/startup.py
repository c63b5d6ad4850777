"""What `import stepwatch` sets going. It loads nothing heavy unless it is part of a run."""

from types import ModuleType

from stepwatch.instrument.import_hooks import when_imported
from stepwatch.record.lifecycle import environment


def on_import() -> None:
    when_imported("torch._dynamo", _install_dynamo_rules)
    if environment.inherited_launch_files() and not environment.is_disabled():
        from stepwatch.instrument.session import join_inherited_runs  # the whole recorder

        join_inherited_runs()


def _install_dynamo_rules(dynamo: ModuleType) -> None:
    from stepwatch.instrument.torch.dynamo import install_rules  # only Dynamo needs them

    install_rules(dynamo)
