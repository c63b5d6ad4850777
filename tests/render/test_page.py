"""Pages in a real browser."""

import re
import shutil
from pathlib import Path

import pytest
from harness import HOSTILE, TINY_MODEL, public_trace
from memory_parts import CAP
from rank_parts import LEAVE, LOOPBACK, RANK, torchrun
from simulated_ranks import write_job
from trace_builder import small_gpu_trace

import stepwatch
from stepwatch.store.rows import DATA

DEMO = Path(__file__).parents[2] / "examples" / "digits.py"


def sections(page):
    return page.locator("nav button").all_inner_texts()


def picture(chart):
    chart.page.evaluate("new Promise(requestAnimationFrame)")
    return hash(chart.locator("canvas").first.evaluate("canvas => canvas.toDataURL()"))


def changes(chart, action, *arguments):
    before = picture(chart)
    action(*arguments)
    return picture(chart) != before


def drag(chart, *shares):
    chart.scroll_into_view_if_needed()
    box, mouse = chart.locator(".u-over").bounding_box(), chart.page.mouse
    for share, press in zip(shares, (mouse.down, mouse.up), strict=True):
        mouse.move(box["x"] + share * box["width"], box["y"] + share * box["height"], steps=2)
        press()


def use_zoom(section):
    chart = section.locator(".plot")
    whole = picture(chart)
    assert changes(chart, section.locator("[data-zoom=in]").click)
    assert changes(chart, section.locator("[data-zoom=out]").click)
    for zoom, undo in (
        (lambda: drag(chart, 0.3, 0.45), section.locator("[data-zoom=all]").click),
        (lambda: chart.press("+"), lambda: chart.press("Escape")),
    ):
        assert changes(chart, zoom)
        undo()
        assert picture(chart) == whole


def use_chart(chart, says):
    tip = chart.page.locator("#tip")
    chart.locator(".u-over").hover()
    assert re.match(says, tip.inner_text())
    chart.page.mouse.move(0, 0)
    assert tip.is_hidden()
    chart.press("ArrowRight")
    assert re.match(says, tip.inner_text())
    chart.blur()


def use_picker(section, selector, chart):
    if section.locator(selector).count():
        assert changes(chart, lambda: section.locator(selector).select_option(index=1))


def use_steps(section):
    chart, title = section.locator(".plot"), section.locator(".detail h3")
    if len(buttons := section.locator(".slowest button").all()) > 4:
        use_zoom(section)
    use_chart(chart, "Step")
    for button in buttons:
        button.click()
        assert re.match(f"Step {button.inner_text()}[: ]", title.inner_text())
    chart.press("Home")
    chart.press("Enter")
    first = title.inner_text()
    chart.locator(".u-over").click(position={"x": 900, "y": 100})
    assert title.inner_text() != first
    section.locator(".timeline").press("ArrowRight")
    assert "Time" in section.page.inner_text("#tip")
    section.locator(".fit").check()
    assert "cut off" not in section.locator(".grouping").inner_text()
    use_picker(section, ".track", chart)


def use_flames(section):
    boxes = section.locator(".box")
    for tab in reversed(section.locator(".choices button:visible").all()):
        tab.click()
        assert boxes.first.inner_text() == tab.inner_text().lower()
    whole = boxes.count()
    section.locator("[type=search]").fill(boxes.nth(1).inner_text()[:4].upper())
    assert section.locator(".match").count() and "Matches hold" in section.inner_text()
    section.locator("[type=search]").fill("")
    boxes.nth(1).click()
    assert boxes.nth(1).bounding_box()["width"] == boxes.first.bounding_box()["width"]
    section.locator(".reset").click()
    assert boxes.count() == whole
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        section.locator(".flame").press(key)
    assert boxes.nth(1).bounding_box()["width"] == boxes.first.bounding_box()["width"]
    section.locator(".flame").press("Escape")
    if section.locator(".libraries").is_visible():
        section.locator(".libraries input").check()
        assert boxes.count() > whole
    section.locator("select.phase").select_option(index=1)
    assert section.locator(".box.phase").count() == 1


def use_table(section):
    def column(index):
        cells = f"rows => rows.map(row => Number(row.cells[{index}].dataset.v)).filter(isFinite)"
        return section.locator("tbody tr:not([data-depth]), [data-depth='0']").evaluate_all(cells)

    rows = section.locator("tbody tr:not([hidden])")
    count = rows.count()
    for index, heading in enumerate(section.locator("th").all()):
        for _ in range(2):
            heading.locator("button").dispatch_event("click")
            is_descending = heading.get_attribute("aria-sort") == "descending"
            assert column(index) == sorted(column(index), reverse=is_descending)
    section.locator("input").fill(rows.last.locator("td").first.text_content())
    assert 0 < rows.count() <= count
    section.locator("input").fill("no such name")
    assert rows.count() == 0
    section.locator("input").fill("")
    for fold in section.locator("td button").all()[:1]:
        fold.press("Enter")
        assert rows.count() < count
        fold.press("Enter")
    assert rows.count() == count


def use_heat(section):
    use_zoom(section)
    use_chart(section.locator(".plot"), "Rank")
    use_picker(section, "select", section.locator(".plot"))


def use_usage(section):
    for chart in section.locator(".plot").all():
        use_chart(chart, "At ")
    use_picker(section, ".track", section.locator(".plot").last)


def use_everything(page):
    uses = {"steps": use_steps, "flames": use_flames, "table": use_table}
    for name, use in (uses | {"heat": use_heat, "usage": use_usage}).items():
        for section in page.locator(f"main > article > section.{name}").all():
            use(section)
    for link in page.locator("nav button").all():
        link.click()
        assert page.evaluate("document.activeElement.dataset.nav") == link.inner_text()
    assert changes(page.locator(".steps .plot"), page.click, "#theme")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_the_demo(workspace, opened):
    done = workspace.run("--operators", str(DEMO), "--epochs", "2", "--workers", "1")
    assert "out/report.html" in done.stderr
    page = opened(workspace.out / "report.html")
    assert sections(page)[:10] == [
        *("Verdict", "Steps", "Flame graph", "Functions", "Lines", "Model", "In workers"),
        *("Lines in workers", "Operators", "Modules"),
    ]
    assert "DigitFiles" in page.inner_text(".settings")
    page.click("text=Loader workers")
    assert "augment (digits.py" in page.inner_text(".flames .flame")
    use_everything(page)


def test_a_run_that_ran_out_of_memory(workspace, opened):
    loop = """
    kept = []
    cap(400)
    for x in batches(400):
        train_on(x)
        kept.append(torch.ones(1_500_000))
        time.sleep(0.02)
    """
    workspace.run(workspace.write(TINY_MODEL, CAP, loop), exit_code=1)
    page = opened(workspace.out / "report.html")
    assert sections(page)[:2] == ["Verdict", "Resources"]
    assert "can't allocate memory" in page.locator(".finding").first.inner_text()
    assert "kept.append" in page.locator(".finding .hot").last.inner_text()
    chart = page.locator(".usage .plot").first
    assert re.search(r"0: growth starts\. At step \d+: died", chart.get_attribute("aria-label"))
    use_chart(chart, "At step")


def test_a_ddp_run(workspace, opened):
    script = """
    import stepwatch
    def dawdle(place, step):
        if place == "data" and rank == 1:
            with stepwatch.span(sys.argv[1]):
                time.sleep(0.04)
    train(DDP(net), 40, dawdle)
    """
    workspace.run(*torchrun(), workspace.write(RANK, script, LEAVE), HOSTILE, **LOOPBACK)
    page = opened(workspace.out / "report.html")
    assert "A straggler on rank 1" in page.inner_text(".finding")
    assert page.inner_text(".hot").strip() == "time.sleep(0.04)"
    assert page.locator(".steps .track").input_value().startswith("Rank 1")
    for place in ("h1", ".timeline", "[data-nav=Spans]", ".settings"):
        assert HOSTILE in page.inner_text(place)
    assert page.locator("img").count() == 0 and "Ranks" in sections(page)
    use_everything(page)


@pytest.mark.parametrize("name", ["v100-ddp-memory", "dlrm-8rank"])
def test_real_gpu_traces(cli, opened, tmp_path, name):
    cli("report", public_trace(name), "--html", "page.html")
    page = opened(tmp_path / "page.html")
    assert {"Kernels", "Resources"} < set(sections(page)) and "Functions" not in sections(page)
    if name == "dlrm-8rank":  # of one step
        use_chart(page.locator(".heat .plot"), "Rank")
        use_table(page.locator("[data-nav=Collectives]"))
    else:
        use_everything(page)


def test_a_trace_of_our_own_with_hostile_names(cli, opened, tmp_path):
    trace = small_gpu_trace()
    trace.operator(HOSTILE, 200, 900)
    trace.kernel(300, 910, 990, name="\u202e<b>k</b>")
    cli("report", trace.save(tmp_path / "<i>.json"), "--html", "page.html")
    page = opened(tmp_path / "page.html")
    assert HOSTILE in page.inner_text("[data-nav=Operators]") and "<i>.json" in page.title()
    assert "\u202e" not in page.content() and page.locator("img, td b, .box b").count() == 0
    use_everything(page)


def test_a_slow_step_shows_what_it_did_in_order(cli, opened, exact_run, tmp_path):
    cli("report", exact_run, "--html", "page.html")
    page = opened(tmp_path / "page.html", color_scheme="dark")
    assert page.inner_text(".detail h3").startswith("Step 30: 118 ms")
    labels = [" ".join(x.split()) for x in page.locator(".timeline .box").all_text_contents()]
    assert labels[:3] + labels[-2:-1] == [
        *("data 7.00 ms", "forward 103 ms", "backward 5.00 ms", "pause 100 ms")
    ]
    assert "usual order" not in page.inner_text(".detail")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 27)"


def test_without_scripts_the_text_is_all_there(cli, opened, exact_run, tmp_path):
    cli("report", exact_run, "--html", "page.html")
    page = opened(tmp_path / "page.html", java_script_enabled=False)
    text, report = page.inner_text("main"), stepwatch.load(exact_run).report()
    assert all(each in text for each in (report.verdict, report.findings[0].evidence, HOSTILE))
    assert page.locator("button:visible, input:visible, select:visible").count() == 0


def test_one_spike_in_many_steps_is_drawn_and_opens(cli, opened, tmp_path):
    def spike(rank, work_ms):
        work_ms[77_777, DATA] += 200

    write_job(tmp_path / "run", 1, 100_000, spike)
    cli("report", "run", "--html", "page.html")
    page = opened(tmp_path / "page.html")
    page.locator(".slowest button").last.click()
    chart = page.locator(".steps .u-over")
    box = chart.bounding_box()
    x = box["width"] * 77_777 / 100_000
    colours = page.locator(".steps canvas").evaluate(
        "c => [...new Uint32Array(c.getContext('2d').getImageData(0, 110, c.width, 1).data.buffer)]"
    )
    assert 1 <= colours.count(0xFF009FE6) <= 6  # the colour of data, above all other steps
    chart.click(position={"x": x, "y": 50})
    assert page.inner_text(".detail h3").startswith("Step 77,777")


def test_a_report_displays_itself_in_a_notebook(opened, exact_run, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    report = stepwatch.load(exact_run).report()
    shown, _ = DisplayFormatter().format(report)
    assert shown["text/plain"] == str(report)
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{shown['text/html']}")
    frame = opened(tmp_path / "cell.html").frame_locator("iframe")
    assert frame.locator(".detail h3").inner_text().startswith("Step 30")

    shutil.rmtree(exact_run)
    (tmp_path / "gone.html").write_text(report.to_html())
    assert sections(opened(tmp_path / "gone.html"))[:2] == ["Verdict", "Phases"]


def test_each_stage_of_a_trainer_has_its_part(clock, opened, tmp_path, monkeypatch):
    from lightning_parts import Net, run_stage, ticking, trainer_with

    from stepwatch.lightning import StepwatchProfiler

    monkeypatch.chdir(tmp_path)
    trainer, model = (
        trainer_with(profiler := StepwatchProfiler("out", quiet=True)),
        Net(ticking(clock)),
    )
    for stage in ("fit", "test"):
        run_stage(trainer, stage, model)
    (tmp_path / "page.html").write_text(profiler.report().to_html())
    page = opened(tmp_path / "page.html")
    assert "run_training_batch" in page.locator(".timeline").first.inner_text()
    page.click("nav >> text=test")
    assert "test_step" in page.locator(".stage .timeline:has(.box)").inner_text()
