"""The Hopper kernel's tile scheduler, run on the host."""

import ctypes
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

Tile = namedtuple("Tile", "group start size feature column width depth step")
CLUSTER_FEATURES = 256


def schedule(library, ragged_depth, sizes, rows, features, shared, skip=False, first=0, stride=1):
    """The tiles that one cluster gets, or None if it traps."""
    sizes, tiles = np.array(sizes, np.int64), np.zeros((20_000, len(Tile._fields)), np.int32)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (sizes, tiles)]
    extents = (len(sizes), rows, features, shared, skip)
    count = library.schedule(ragged_depth, pointers[0], *extents, first, stride, pointers[1])
    assert count >= -1, "more tiles than most_tiles()"
    return None if count < 0 else [Tile(*row) for row in tiles[:count].tolist()]


size = st.one_of(st.just(0), st.integers(0, 200), st.integers(0, 4000))
problems = (st.lists(size, max_size=32), size, st.integers(1, 800), st.integers(1, 3))


def all_tiles(library, clusters, *problem):
    return [t for first in range(clusters) for t in schedule(library, *problem, first, clusters)]


@settings(max_examples=100)
@given(*problems, st.booleans())
@example([0, 0, 0, 0, 0, 0], 0, 8, 1, False)
@example([192, 193, 1], 1, 257, 2, False)
def test_ragged_rows_are_covered_once(host_code, sizes, unused, features, clusters, skip):
    rows = sum(sizes) + unused
    covered = np.zeros((rows, features), np.int8)
    for tile in all_tiles(host_code, clusters, False, sizes, rows, features, 77, skip):
        assert (tile.start, tile.size) == (sum(sizes[: tile.group]), [*sizes, unused][tile.group])
        assert tile.depth == (77 if tile.group < len(sizes) else 0)
        assert tile.width in range(32, 193, 32)
        group = covered[tile.start : tile.start + tile.size]
        part = group[tile.column :, tile.feature :][: tile.width, :CLUSTER_FEATURES]
        assert len(part) > tile.width - 32
        part += 1
    assert (covered[: sum(sizes)] == 1).all()
    assert (covered[sum(sizes) :] == (not skip)).all()


@settings(max_examples=60)
@given(*problems, st.booleans(), st.integers(1, 3500))
def test_weight_gradients_are_covered_once(
    host_code, sizes, unused, features, clusters, skip, columns
):
    covered = np.zeros((len(sizes), columns, features), np.int8)
    problem = (True, sizes, sum(sizes) + unused, features, columns, skip)
    for tile in all_tiles(host_code, clusters, *problem):
        assert tile.start == sum(sizes[: tile.group])
        assert tile.size == tile.depth == sizes[tile.group]
        assert tile.width in (64, 128, 192)
        covered[tile.group, tile.column :, tile.feature :][: tile.width, :CLUSTER_FEATURES] += 1
    for group, rows in zip(covered, sizes, strict=True):
        assert (group == (rows > 0 or not skip)).all()


def test_rows_are_shared_evenly_among_the_fewest_tiles(host_code):
    tiles = schedule(host_code, False, [160, 200, 400], 760, 256, 64)
    assert [tile.width for tile in tiles] == [160, 128, 96, 160, 128, 128]


@pytest.mark.parametrize(("rows", "width"), [(256, 64), (512, 128), (1024, 256), (1280, 160)])
def test_a_dense_products_tiles_narrow_to_fill_its_waves(host_code, rows, width):
    assert host_code.best_width(rows, 4096, 66) == width


@given(st.integers(1, 4000))
def test_a_tile_knows_its_place_in_its_group(host_code, rows):
    tiles = schedule(host_code, False, [rows], rows, 8, 8)
    places = [host_code.column_tile(t.size, t.column, t.width) for t in tiles]
    assert places == list(range(-(-rows // 192)))


@pytest.mark.parametrize("ragged_depth", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [[5, -1, 2], [0, 0, 0, 0, 11], [4, 4, 0, 3], [2**32 + 1], [2**63 - 1] * 2 + [3], [2**31] * 2],
)
@pytest.mark.parametrize("around", [0, 6, 23])
def test_bad_sizes_trap(host_code, ragged_depth, sizes, around):
    assert schedule(host_code, ragged_depth, [0] * around + sizes + [0] * around, 10, 8, 8) is None


def test_the_longest_weight_gradients_come_first(host_code):
    sizes = [1] * 30 + [60, 200, 0, 900]
    tiles = schedule(host_code, True, sizes, sum(sizes), 8, 8)
    assert [tile.group for tile in tiles] == [33, 31, 30, *range(30), 32]
