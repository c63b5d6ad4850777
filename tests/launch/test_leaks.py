"""Real runs whose memory grows, or only seems to."""

import pytest
from harness import TINY_MODEL
from memory_parts import MB, SHOWS_SAVED_TENSORS, line_of


def growth(workspace, script):
    workspace.run(workspace.write(TINY_MODEL, script))
    report = workspace.report()
    return report, [each for each in report.findings if each.kind == "memory_growth"]


def test_a_leak_that_begins_after_a_cache_has_filled(workspace):
    script = """
    class Trainer:
        def fit(self):
            self.history, cache = [], {}
            for step, x in enumerate(batches(500)):
                train_on(x)
                if step < 60:
                    cache[step] = torch.ones(2_500_000)
                if step >= 300:
                    self.history.append(torch.ones(250_000))  # here
                time.sleep(0.01)
    Trainer().fit()
    """
    report, (found,) = growth(workspace, script)
    assert (found.holder, found.since_step) == ("Trainer.history", pytest.approx(300, abs=20))
    assert found.where.line == line_of(workspace.folder / "train.py", "# here")
    assert report.memory.largest_batch is None
    page = (workspace.out / "report.html").read_text()
    assert f'[{found.since_step},"growth starts"]' in page and "self.history.append" in page


@pytest.mark.parametrize(("dataset", "holder"), [("Rows()", "Rows.rows"), ("rows", "rows")])
def test_workers_that_copy_their_dataset_by_reading_it(workspace, dataset, holder):
    script = f"""
    gc.disable()
    rows = [[at + 0.5 for at in range(20)] for _ in range(200_000)]
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = rows
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            return self.rows[index]
    options = dict(shuffle=True, num_workers=2, collate_fn=torch.tensor)
    for x in torch.utils.data.DataLoader({dataset}, 1000, **options):
        train_on(x[:, :4])
        time.sleep(0.015)
    """
    report, (found,) = growth(workspace, script)
    assert found.holder == holder and "reference count" in found.evidence
    used = report.resources
    assert 150 * MB < used.worker_memory_bytes < 500 * MB
    assert used.total_memory_bytes >= used.memory_bytes + 100 * MB


@pytest.mark.parametrize(
    ("store", "is_noted"),
    [("cache.setdefault(step % 100, item)", False), ("replay.append(item)", True)],
)
def test_a_cache_that_levels_off_and_a_buffer_that_will(workspace, store, is_noted):
    script = f"""
    import collections
    cache, replay = {{}}, collections.deque(maxlen=300)
    for step, x in enumerate(batches(200)):
        train_on(x)
        item = torch.ones(500_000)
        {store}
        time.sleep(0.01)
    """
    report, found = growth(workspace, script)
    assert not found and any("replay filled" in each for each in report.notes) == is_noted


def test_where_the_memory_goes_on_the_host(workspace):
    script = """
    frozen = torch.nn.Linear(512, 2048, bias=False).requires_grad_(False)
    model = torch.nn.Sequential(frozen, torch.nn.Linear(2048, 1024, bias=False), torch.nn.Tanh())
    optimizer = torch.optim.Adam(model[1].parameters())
    for x in torch.utils.data.DataLoader(torch.ones(256 * 8, 512), 256):
        train_on(x)
    """
    memory, trained = growth(workspace, script)[0].memory, 2048 * 1024 * 4
    assert (memory.on, memory.batch_size) == ("host", 256)
    sizes = memory.parameter_bytes, memory.gradient_bytes  # with the tiny model, if that is left
    assert sizes == pytest.approx((trained + 512 * 2048 * 4, trained), abs=20)
    assert memory.optimizer_bytes == pytest.approx(2 * trained, abs=8)
    assert memory.activation_bytes == (256 * (2048 + 1024) * 4 if SHOWS_SAVED_TENSORS else None)
