import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bench import cases, hlo, measure, native, tables, targets
from bench.__main__ import main, obstacle, publish
from tests.helpers import mesh_of


def test_moved_bytes_count_only_loops_of_known_trip_count():
    def shift(x):
        return jnp.sin(lax.ppermute(x, "x", [(0, 1), (1, 0)]))

    def local(x, iterations):
        x = lax.fori_loop(0, 5, lambda _, x: lax.fori_loop(0, 3, lambda _, x: shift(x), x), x)
        return lax.all_to_all(lax.fori_loop(0, iterations, lambda _, x: shift(x), x), "x", 1, 0, tiled=True)

    specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
    compiled = jax.jit(jax.shard_map(local, mesh=mesh_of(2), **specs)).lower(jnp.ones((8, 6), "f4"), 7).compile()
    assert hlo.moved_bytes(compiled) == (5 * 3 + 1) * 4 * 6 * 4


@pytest.mark.slow
def test_a_subset_refreshes_its_own_figures_and_keeps_the_rest(tmp_path, capsys, monkeypatch):
    entries = [("force", n, "autopm") for n in (8, 16)]  # a catalogue takes several times as long to compile
    race = cases.Case("race", 2, {"mesh": (2, 1), "entries": entries, "rounds": 1})
    monkeypatch.setattr(cases, "subsets", lambda _: {"catalogue": [race]})
    docs, page, aims = tmp_path / "docs", tmp_path / "docs/performance.md", tmp_path / "bench/README.md"
    for path, names in ((page, ("catalogue", "sort", "step")), (aims, ("targets",))):
        path.parent.mkdir()
        path.write_text("\nprose\n".join(f"<!-- bench:{name} -->\nold {name}\n<!-- /bench -->" for name in names))
    step = {"program": "step", "n": 4096, "mesh": [32, 32], "compiling": 61, "peak": 2**30, "machine": "abacus"}
    publish({"step": [step]}, docs)
    assert main(["--quick", "--docs", str(docs), "catalogue"]) == 0
    text = page.read_text()
    assert text.count("prose") == 2 and "old sort" in text and "old catalogue" not in text and "abacus" in text
    text = aims.read_text()
    assert "| < 60 | 61 | **no** |" in text and "| < 8 | 1 | yes |" in text and "time over 8³" in text
    assert "time over 8³" in capsys.readouterr().out
    rows = json.loads((docs / "performance.json").read_text())["catalogue"]
    assert len(rows) == 2 and all(row["error"] < 1e-4 and row["moved"] and row["bytes"] for row in rows)


def test_every_race_and_compilation_has_targets_and_pictures(tmp_path):
    def invented(case):
        for name, n, way, *mesh in case.options["entries"]:
            figures = dict.fromkeys(
                ("seconds", "cpu", "bytes", "peak", "moved", "planned_peak", "compiling"),
                1 if way in ("autopm", cases.DEFAULT, cases.PLAIN) else 5,
            )
            yield {
                "program": name,
                "n": n,
                "way": way,
                "mesh": mesh[0] if mesh else case.options["mesh"],
                "machine": "",
                "error": 0,
                "replicated": 0,
                **figures,
            }

    subsets = cases.subsets(cases.FULL)
    assert subsets.keys() >= targets.JUDGES.keys()
    results = {
        name: [row for case in own for row in invented(case)]
        for name, own in subsets.items()
        if own[0].function in ("race", "compile_only")
    }
    measured = [(row["program"], row["n"], row["way"], row["mesh"]) for rows in results.values() for row in rows]
    assert len(set(measured)) == len(measured)
    assert all(target.holds for target in targets.targets(results))
    assert "`force`, 128³ on 2×2 | speed over `by_hand.py` | ≥ 1.3 | 5 |" in tables.blocks(results)["targets"]
    assert "`multigrid`, 256³ on 1×1 | speed over C | ≥ 0.8 | 5 |" in tables.blocks(results)["targets"]
    results["force"][0]["error"] = float("nan")
    assert [target.work for target in targets.targets(results) if not target.holds] == ["`force`, 256³ on 1×1"]
    (tmp_path / "performance.json").write_text(json.dumps(results))
    (tmp_path / "performance.md").write_text("<!-- bench:force -->\n<!-- /bench -->")
    assert main(["--redraw", "--docs", str(tmp_path)]) == 0
    assert "| `force`, 256³ on 2×1 | C | 5 |" in (tmp_path / "performance.md").read_text()
    assert sorted(path.name for path in (tmp_path / "img").iterdir()) == ["scaling.png", "speed.png"]


@pytest.mark.parametrize(("name", "n"), [("force", 64), ("multigrid", 8), ("pairs", 8), ("ranges", 8)])
def test_a_c_program_gives_the_answer_of_its_jax_program(name, n):
    if not native.is_available():
        pytest.skip("needs gcc and FFTW")
    with jax.enable_x64(False):
        fn, (x,) = measure.program(name, n)
        with jax.disable_jit(name == "multigrid"):  # XLA recomputes its chain of stencils exponentially
            assert measure._error(native.runner(name, n, np.asarray(x))(), jax.jit(fn)(x)) < 1e-5


def test_without_gcc_the_comparison_with_c_is_left_out(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native, "is_available", native.is_available.__wrapped__)
    assert "needs gcc" in obstacle("multigrid", 0)
    assert measure.race([1, 1], [["force", 8, "C"]], 1) == []


def test_a_damaged_record_is_refused_and_kept(tmp_path):
    (tmp_path / "performance.json").write_text("{")
    with pytest.raises(SystemExit, match="is damaged"):
        main(["--quick", "--docs", str(tmp_path)])
    assert (tmp_path / "performance.json").read_text() == "{"
