import json
import os
import random
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import autopm
from planner.report import storage
from planner.report.palette import layout_in_words
from planner.words import printable
from tests.jobs import ROOT
from tests.planned import HOSTILE, corpus_plan, hostile_plan, line_of, smooth, smooth_plan

STORED = ROOT / "tests" / "data" / "plan-v1.json"


def loaded(tmp_path, data):
    (path := tmp_path / "plan.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return autopm.load_plan(path)


@pytest.mark.parametrize("make", [smooth_plan, hostile_plan, lambda: corpus_plan("corpus.nbody")])
def test_json_reads_back(make, tmp_path):
    plan = make()
    text = plan.to_json(tmp_path / "plan.json")
    again = autopm.load_plan(tmp_path / "plan.json")
    assert again == plan and again.to_json() == text and again.to_html() == plan.to_html()
    assert json.loads(text)["version"] == 1 and os.getcwd() not in text


def test_a_file_that_lacks_newer_keys_is_upgraded():
    assert "is_launch" not in STORED.read_text()
    plan = autopm.load_plan(STORED)
    assert {op.kind for op in plan.ops if op.is_launch} == {"region"}
    assert autopm.plan_from_json(plan.to_json()) == plan


def test_a_version_1_file_still_opens():
    plan = autopm.load_plan(STORED)
    assert (plan.name, plan.mesh) == ("kick", autopm.ProcessMesh((4, 2), ("x", "y")))
    assert plan.moved_bytes == sum(op.moved_bytes * op.trips for op in plan.ops) > 0
    assert plan.in_shardings[0].spec == P("x", "y") and plan.findings
    assert {"scan", "region", "halo_fill", "reshard"} <= {op.kind for op in plan.ops}
    assert re.search(r"sim.py:\d+ +gather .* halo 2, strays routed +3 ", str(plan))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_read_the_same(encoding, tmp_path):
    assert loaded(tmp_path, STORED.read_text().replace("\n", "\r\n").encode(encoding)) == autopm.load_plan(STORED)


def changed(*path, to):
    place = document = json.loads(STORED.read_text())
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = to
    return document


BAD_FILES = {
    "empty": (lambda: b"", "it is empty"),
    "cut short": (lambda: STORED.read_bytes()[:900], "damaged or not JSON.* line"),
    "binary": (lambda: b"\x89PNG\xff\xfe", "damaged or not JSON"),
    "deep": (lambda: b"[" * 10**6, "nested too deeply"),
    "other JSON": (lambda: [1, 2], "not a plan file"),
    "newer": (lambda: changed("version", to=2), "version 2.* Upgrade"),
    "no version": (lambda: changed("version", to=None), "damaged.*version"),
    "wrong type": (lambda: changed("ops", 3, "trips", to="many"), r"ops\[3\].trips"),
    "lost tensor": (lambda: changed("ops", 3, "inputs", to=[10**6]), "tensor 1000000"),
    "made twice": (lambda: changed("ops", 3, "outputs", to=[0]), "exactly once"),
    "own parent": (lambda: changed("ops", 3, "parent", to=3), "op 3 is not in a body"),
    "bad layout": (lambda: changed("layouts", 0, "partial", to=[5]), "layout 0"),
    "huge mesh": (lambda: changed("mesh", "shape", to=[10**6, 10**6]), "limit of 1,048,576 devices"),
    "huge count": (lambda: changed("peak_bytes", to=10**400), "limit"),
}


@pytest.mark.parametrize(("make", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_line(make, complaint, tmp_path):
    with pytest.raises(ValueError, match=rf"plan\.json .*{complaint}") as caught:
        loaded(tmp_path, make())
    assert "\n" not in str(caught.value)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(storage.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        autopm.load_plan(tmp_path / "huge.json")


def test_any_damage_is_refused_or_harmless(tmp_path):
    chance, outcomes = random.Random(0), set()
    for _ in range(150):
        path, place = [], json.loads(STORED.read_text())
        while isinstance(place, dict | list) and place and (not path or chance.random() < 0.9):
            path.append(chance.choice(list(place) if isinstance(place, dict) else range(len(place))))
            place = place[path[-1]]
        try:
            plan = loaded(tmp_path, changed(*path, to=chance.choice([0, 1, -1, 7, 2**70, None, "", [], [0], 0.5])))
        except ValueError as error:
            outcomes.add("refused")
            assert "plan.json" in str(error)
        else:
            outcomes.add("read")
            assert all([str(plan), plan.to_html(), plan.to_dot(), plan.to_json()])
    assert outcomes == {"refused", "read"}


@pytest.mark.slow
def test_hash_seeds_do_not_change_the_file():
    command = [sys.executable, "-m", "autopm", "plan", "bench.corpus.nbody:build", "--mesh=4x2", "-n64", "--json"]
    texts = [
        subprocess.run(
            command,
            env={**os.environ, "PYTHONHASHSEED": seed},
            cwd=STORED.parents[2],
            capture_output=True,
            check=True,
        ).stdout
        for seed in ("1", "2")
    ]
    assert texts[0] == texts[1] and len(json.loads(texts[0])["ops"]) > 500


def drawn(dot):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    done = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    return [text.text for text in ElementTree.fromstring(done.stdout).iter("{http://www.w3.org/2000/svg}text")]


def test_graphviz_draws_lines_or_ops_and_loops():
    plan = smooth_plan()
    folded, unfolded = drawn(plan.to_dot()), drawn(plan.to_dot(by_line=False))
    assert f"scan at {line_of(smooth, 7)}, 7 trips a call" in folded
    assert folded.count(line_of(smooth, 4)) == 1
    assert sum(text.startswith("planned.py") for text in unfolded) == len(plan.ops)


def test_names_stay_text_in_graphviz_and_terminals():
    assert drawn(hostile_plan().to_dot())[0].startswith(printable(HOSTILE))
    assert all(
        line.isprintable() for text in (hostile_plan(), *hostile_plan().ops) for line in str(text).split("\n")
    )
    assert "<b id" not in hostile_plan()._repr_html_()


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-sandbox"])


@pytest.fixture
def opened(browser, tmp_path):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def show(plan):
        plan.to_html(tmp_path / "plan.html")
        page.goto((tmp_path / "plan.html").as_uri())
        return page

    yield show
    page.close()
    assert not errors and len(requests) == 1


def test_the_page_shows_the_graph_and_each_op(opened):
    plan = corpus_plan("corpus.nbody")
    page = opened(plan)

    def distinct(selector, attribute):
        return set(
            page.eval_on_selector_all(selector, f"all => all.map(each => each.getAttribute('{attribute}'))")
        )

    assert 20 < page.locator(".fold").count() < len(plan.ops) / 5
    assert page.locator(".loop", has_text="5 trips a call").count() == 1
    assert len(distinct(".fold > rect", "fill")) >= 3 and len(distinct(".edge path", "stroke-width")) >= 3
    assert page.locator("figure", has_text="[0, 1, ...]").locator("svg path").count() > 3
    page.locator(".fold.moving", has_text="rfft").first.click()
    transpose = next(op for op in plan.ops if op.collectives)
    assert page.locator("#detail div").all_text_contents() == str(transpose).splitlines()
    assert page.locator(".edge.lit").count() > 0
    button = page.locator("#ops button").first
    button.click()
    assert (
        page.locator("#detail div").all_text_contents()
        == str(plan.ops[int(button.inner_text().split()[0])]).splitlines()
    )
    page.locator("tr", has_text="scatter-add").first.press("Enter")
    assert "halo" in page.inner_text("#detail")


def test_names_stay_text_on_the_page(opened):
    page = opened(hostile_plan())
    assert page.inner_text("h1").startswith(printable(HOSTILE))
    page.locator(".fold.moving").first.click()
    assert printable(HOSTILE) in page.text_content("#detail")
    assert page.locator("#x, i").count() == 0 and page.locator("script").count() == 2


def test_a_row_names_the_line_inside_a_library(tmp_path):
    library = {"jnp": jnp}
    exec(compile("\n\ndef solve(x): return jnp.fft.fftn(x)", "/site-packages/gravity/pm.py", "exec"), library)
    run = autopm.parallelize(lambda x: library["solve"](x), autopm.ProcessMesh((4,)))
    plan = run.plan(jax.ShapeDtypeStruct((16, 16, 16), "float32"))
    plan.to_json(tmp_path / "plan.json")
    for each in (plan, autopm.load_plan(tmp_path / "plan.json")):
        assert re.search(r"test_export.py:\d+ > pm.py:3 +fft", str(each))


def test_the_page_has_the_time_the_peak_and_each_layout_in_words():
    def paint(shift):
        cells = (jnp.indices((64,) * 3).reshape(3, -1).T + shift).astype(int) % 64
        return jnp.zeros((64,) * 3).at[tuple(cells.T)].add(1.0)

    mesh = autopm.ProcessMesh((8, 8), hardware="h100")
    plan = autopm.parallelize(paint, mesh, out_specs=[0, 1, -1], halo=1).plan(
        jax.ShapeDtypeStruct((64**3, 3), float)
    )
    page = plan.to_html()
    assert f"<b>{plan.seconds:.2g} s</b>" in page and plan.alive[0].what in page.partition('id="peak"')[2]
    assert "Dimension 0 is split over mesh axis x. Dimension 1 is split over mesh axis y." in page
    assert "No time estimate" in smooth_plan().to_html()


def test_a_factored_layout_is_explained():
    mesh = autopm.ProcessMesh((4, 2), ("x", "y"))
    layout = autopm.Layout.blocks(mesh, (8, 8, 16), [(0,), (1,), ()]).reshaped((1024,))
    assert layout_in_words(layout) == (
        "Dimension 0 is viewed as 4 × 2 × 2 × 64: "
        "factor 1 is split over mesh axis x, and factor 3 is split over mesh axis y."
    )
