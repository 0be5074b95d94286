"""A structured array or a compound dataset is a dict of its fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from autopm.io import records
from tests.helpers import assert_close, mesh_of, noise

SHAPE = [("ratio", "f4"), ("angle", "f4")]
HALOES = np.zeros(1003, [("id", "i8"), ("pos", ">f4", 3), ("name", "S5"), ("mass", "f4"), ("shape", SHAPE)])
HALOES["id"], HALOES["pos"], HALOES["mass"] = 2**40, noise(1003, 3), np.arange(1003)
HALOES["shape"]["ratio"] = 2


def moment(haloes, scale=1.0):
    return scale * (haloes["mass"] * haloes["shape"]["ratio"]) @ haloes["pos"]


EXPECTED = 2 * np.arange(1003) @ noise(1003, 3)


def in_a_file(kind, folder):
    if kind == "hdf5":
        return pytest.importorskip("h5py").File(folder / "haloes.h5", "w").create_dataset("x", data=HALOES)
    np.save(folder / "haloes.npy", HALOES)
    return {"npy": np.load(folder / "haloes.npy", mmap_mode="r"), "memory": HALOES.view(np.recarray)}[kind]


@pytest.mark.parametrize("kind", ["memory", "npy", "hdf5"])
def test_only_the_fields_that_are_used_are_read(kind, tmp_path, monkeypatch):
    haloes, names, read = in_a_file(kind, tmp_path), set(), records.Field.__getitem__
    monkeypatch.setattr(records.Field, "__getitem__", lambda self, at: names.add(self.name) or read(self, at))
    with jax.enable_x64(False):  # The IDs would not fit.
        run = autopm.parallelize(moment, mesh_of(4, 2))
        found = [run(haloes), run(haloes), run.lower(haloes).compile()(haloes), autopm.parallelize(moment)(haloes)]
        found.append(jax.jacfwd(lambda scale: run(haloes, scale))(1.0))
        np.testing.assert_allclose(found, [EXPECTED] * 5, rtol=1e-4)
        assert names == {"pos", "mass", "shape", "ratio"}
        with pytest.raises(ValueError, match=r"field 'id' .* would change as int32"):
            autopm.parallelize(lambda haloes: haloes["id"].max(), mesh_of(4, 2))(haloes)


def test_a_list_of_them_is_joined_and_unused_fields_take_no_memory():
    def joined(files):
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *files)["mass"].sum()

    run, files = autopm.parallelize(joined, mesh_of(2, 2)), [HALOES[:400], HALOES[400:]]
    assert_close(run(files), HALOES["mass"].sum())
    assert run.plan(files).peak_bytes == run.plan([{"mass": each["mass"]} for each in files]).peak_bytes
