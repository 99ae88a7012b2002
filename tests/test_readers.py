"""Whatever a reader is given, it returns what was meant or refuses in a short error."""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from urllib.parse import urlencode

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_random_source, stored

from truejepa.comparison.rows import read_rows
from truejepa.data.importers.tables import read_table
from truejepa.data.shards import Shards
from truejepa.data.simulated.grasp import GraspSource
from truejepa.data.simulated.gym import GymSource
from truejepa.data.simulated.sites import SwipeDotSitesSource
from truejepa.data.sources import build_simulator
from truejepa.data.windows import Windows, WindowShape
from truejepa.errors import ConfigError, DataError
from truejepa.report import Sample, write_samples

SCALARS = st.integers() | st.integers(-2, 12) | st.floats() | st.booleans() | st.none() | st.text(max_size=8)
JSON = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)
SCRAPS = ["0", "1.5", "-2,5", "1e999", "nan", "x", "é", '"', ",", ";", "\t", " ", "\n", "\r", "\0", "#"]
TEXT = st.lists(st.sampled_from(SCRAPS), max_size=30).map("".join)
NAMES = st.from_regex(r"[a-zé<][\w <>&\"',;/\n]{0,8}[a-zß>]", fullmatch=True)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "table.csv"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return stored(
        build_random_source([4, 3, 5]), tmp_path_factory.mktemp("readers") / "data", shard_bytes=3000
    )


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


@settings(max_examples=200)
@given(kind=st.sampled_from([SwipeDotSitesSource, GraspSource, GymSource]), data=st.data())
def test_a_uri_is_refused_or_round_trips(kind, data):
    keys = st.sampled_from([*kind.model_fields, "env.size", "é"])
    query = data.draw(st.dictionaries(keys, SCALARS, max_size=2))
    with suppress(ConfigError):
        source = build_simulator(f"{kind.address}{'Env-v0' * (kind is GymSource)}?{urlencode(query)}")
        assert kind.from_uri(source.uri) == source


@settings(max_examples=200)
@given(value=JSON, data=st.data())
def test_an_edited_manifest_is_refused_or_keeps_windows_within_their_episodes(sound, value, data):
    fields = sound.manifest.model_dump(mode="json")
    *parents, key = data.draw(st.sampled_from(places(fields)))
    reduce(getitem, parents, fields)[key] = value
    (sound.directory / "manifest.json").write_text(json.dumps(fields))
    with suppress(DataError):
        windows = Windows(Shards(sound.directory), np.arange(3), WindowShape(), with_state=True)
        batch = windows.gather(np.arange(len(windows)))
        assert (batch.frame[:, 0].numpy() < sound.lengths[batch.episode.numpy()]).all()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"dropouts":[]', '"dropouts":[7]'),
        lambda text: text.replace('"frames":4', f'"frames":{10**30}'),
        lambda text: text.replace('"start":0', f'"start":{10**30}'),
        lambda text: "[" * 10**6,
    ],
)
def test_a_manifest_beyond_all_bounds_is_damaged(sound, edit):
    (sound.directory / "manifest.json").write_text(edit(sound.manifest.model_dump_json()))
    with pytest.raises(DataError, match="damaged"):
        Shards(sound.directory)


@given(
    rows=st.lists(st.tuples(*[st.floats(-(2**20), 2**20, width=32)] * 2), min_size=1, max_size=8),
    dialect=st.sampled_from([(",", "."), (";", "."), ("\t", "."), (";", ",")]),
    title=st.sampled_from(["", "Trial of today\n\n"]),
)
def test_a_table_gives_the_numbers_that_were_saved(table, rows, dialect, title):
    separator, mark = dialect
    lines = [("dx", "dy"), *([f"{number:.9e}".replace(".", mark) for number in row] for row in rows)]
    table.write_text(title + "\n".join(map(separator.join, lines)))
    np.testing.assert_array_equal(np.float32(read_table(table).values), np.float32(rows))


@given(rows=st.lists(st.tuples(NAMES, NAMES, st.floats(-1e30, 1e30)), min_size=1, max_size=5))
def test_samples_come_back_as_they_were_written(table, rows):
    write_samples([(0, Sample("error", name, name, group, value)) for name, group, value in rows], table)
    read = read_rows(table).to_pydict()
    assert list(zip(read["episode"], read["group"], read["value"], strict=True)) == rows


@settings(max_examples=200)
@given(header=st.sampled_from(["", "dx,dy\n", "metric,sample_id,episode,value\nm,s,e,"]), text=TEXT)
def test_any_text_is_refused_or_gives_finite_numbers(table, header, text):
    table.write_bytes((header + text).encode())
    with suppress(DataError):
        assert np.isfinite(read_table(table).values).all()
    with suppress(DataError):
        assert np.isfinite(read_rows(table)["value"].drop_null().to_numpy()).all()
